"""uvicorn's server, with the threads, signals and shutdown that our app needs."""

import asyncio
import gc
import math
import signal
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send

from ..api.scorer import Scorer
from .app import App
from .listener import allow_many_connections

IDLE = 2  # seconds without new work, after which the threads of a burst end
_LAST_REQUEST = 6  # seconds past `timeout`, by when the middleware has ended every request


class _Threads(ThreadPoolExecutor):
    """Each call of /invocations waits on a thread, so as many start as are needed."""

    def __init__(self) -> None:
        super().__init__(10**5)
        self.last_used: float | None = None

    def submit(self, *arguments: Any, **options: Any) -> Future:
        self.last_used = time.monotonic()
        return super().submit(*arguments, **options)


class HttpServer(uvicorn.Server):
    def __init__(self, app: App) -> None:
        options = {"interface": "asgi3", "lifespan": "off", "timeout_keep_alive": 75}
        options["access_log"] = False  # the middleware writes a fuller line
        super().__init__(uvicorn.Config(self.answer, backlog=4096, **options))  # type: ignore[arg-type]
        self.app = app
        self._threads = _Threads()

    def attach(self, scorers: list[Scorer]) -> None:
        gc.freeze()  # or each full collection stops all requests while it walks torch and MLflow
        self.app.attach(*scorers)

    def run_on(self, listener: socket.socket) -> None:
        """Returns once a drain has ended."""
        allow_many_connections()
        # uvicorn raises the signal again after draining, which would skip the caller's clean-up.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.drain())
        # Not `asyncio.run`, which would wait for threads that a stalled engine never releases.
        loop = asyncio.new_event_loop()
        loop.set_default_executor(self._threads)
        loop.run_until_complete(self.serve([listener]))
        gc.unfreeze()

    def drain(self) -> None:
        """Stop accepting, and answer the requests in progress. Any thread may call it."""
        self.should_exit = True

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)

    async def on_tick(self, counter: int) -> bool:
        used = self._threads.last_used
        if used is not None and time.monotonic() - used > IDLE:  # a pool never shrinks by itself
            self._threads.shutdown(wait=False)
            self._threads = _Threads()
            asyncio.get_running_loop().set_default_executor(self._threads)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would wait for ever on a client that has stopped reading its response."""
        if timeout := self.app.service.timeout:
            self.config.timeout_graceful_shutdown = math.ceil(timeout) + _LAST_REQUEST
        await super().shutdown(sockets)
