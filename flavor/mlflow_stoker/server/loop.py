"""A way past the stock MLflow server's small thread pool, which caps a batch across requests.

    UVICORN_LOOP=mlflow_stoker.server.loop:wide mlflow models serve ...

This module's path and the name `wide` are public.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor


def wide() -> asyncio.AbstractEventLoop:
    """An event loop with threads for a full step and a full queue. They start as needed."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(2048))
    return loop
