"""A way past the stock MLflow server's small thread pool, which caps a batch across requests.

    UVICORN_LOOP=mlflow_stoker.server.loop:wide mlflow models serve ...

This module's path and the name `wide` are public.
"""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class ElasticPool(ThreadPoolExecutor):
    """An event loop's threads, of which one starts only if all are busy. Python 3.12's own pool
    loses count of its idle threads, and under steady load starts more until it is full. Past
    `most` threads, calls queue for the few of that pool."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most
        self._all: list[ThreadPoolExecutor] = []  # of one thread each
        self._idle: list[ThreadPoolExecutor] = []

    def submit(self, *arguments: Any, **options: Any) -> Future:
        if self._idle:  # only the loop's thread takes from it
            thread = self._idle.pop()
        elif len(self._all) < self._most:
            self._all.append(thread := ThreadPoolExecutor(1))
        else:
            return super().submit(*arguments, **options)
        future = thread.submit(*arguments, **options)
        future.add_done_callback(lambda _: self._idle.append(thread))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        for thread in self._all:
            thread.shutdown(wait, cancel_futures=cancel_futures)


def wide() -> asyncio.AbstractEventLoop:
    """An event loop with threads for a full step and a full queue. They start as needed."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ElasticPool(2048))
    return loop
