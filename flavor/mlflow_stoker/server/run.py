"""Runs the server: listen first, load meanwhile, and drain on SIGTERM."""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from ..logs import logger
from ..tasks.scorer import Scorer
from .app import App


def serve(
    load: Callable[[], Scorer],
    listener: socket.socket,
    *,
    api_key: str | None,
    stalled_after: float,
) -> None:
    """Returns once the requests in progress at SIGTERM have been answered. Raises what `load`
    raises."""
    app = App(api_key=api_key, stalled_after=stalled_after)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", timeout_keep_alive=75))
    failures: list[BaseException] = []

    def start(loop: asyncio.AbstractEventLoop) -> None:
        try:
            scorer = load()
            # Each call of /invocations waits on a thread. They start as they are needed.
            loop.set_default_executor(ThreadPoolExecutor(10**5))
            app.attach(scorer)
            logger.info("Serving on http://%s:%d", *listener.getsockname()[:2])
        except BaseException as error:
            failures.append(error)
            server.should_exit = True

    async def main() -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=start, args=[loop], name="stoker-load", daemon=True).start()
        await server.serve([listener])

    # uvicorn raises the signal again after draining, which would skip the clean-up below.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    asyncio.run(main())
    if failures:
        raise failures[0]
    if not app.service.loaded:
        os._exit(0)  # a thread inside torch cannot be stopped, and aborts an orderly exit
    app.service.scorer.close()
