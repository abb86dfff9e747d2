"""Runs the app under uvicorn: in the foreground, or as a deployment's worker."""

import asyncio
import gc
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import uvicorn
from starlette.types import Message, Receive, Scope, Send

from ..api.scorer import Scorer
from ..flavor.multi_model import Wanted, open_models
from ..logs import is_verbose, logger
from .app import App
from .auth import Policy
from .listener import allow_many_connections, listen
from .loop import ElasticPool
from .options import STALLED_AFTER, TIMEOUT, ServerOptions, Sources, select_settings

IDLE = 2  # seconds without new work, after which the threads of a burst end
_LAST_REQUEST = 6  # seconds past `timeout`, by when the middleware has ended every request
LINGER = 5  # seconds for which a kept-alive connection may still bring one last request


class _Threads(ElasticPool):
    """Each call of /invocations waits on a thread, so as many start as are needed."""

    def __init__(self) -> None:
        super().__init__(10**5)
        self.last_used: float | None = None

    def submit(self, *arguments: Any, **options: Any) -> Future:
        self.last_used = time.monotonic()
        return super().submit(*arguments, **options)


class HttpServer(uvicorn.Server):
    """uvicorn's server, with the threads, signals and shutdown that our app needs."""

    def __init__(self, app: App) -> None:
        options: dict[str, Any] = {"interface": "asgi3", "lifespan": "off", "backlog": 4096}
        # httptools, which uvicorn prefers if it is installed, holds headers of any size, and drops
        # the body of a request that offers HTTP/2.
        options["http"] = "h11"
        options["access_log"] = False  # the middleware writes a fuller line
        options["log_level"] = "info" if is_verbose() else "warning"
        super().__init__(uvicorn.Config(self.answer, timeout_keep_alive=75, **options))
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


class SharedSocketServer(HttpServer):
    """Serves from a socket that other processes share, and leaves it without failing a request."""

    def __init__(self, app: App, accepted: SimpleQueue[socket.socket]) -> None:
        super().__init__(app)
        self._accepted = accepted  # connections that another process took from the socket
        self.fault: str | None = None  # why it ended without a drain, and needs a restart

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def say_if_last(message: Message) -> None:
            if self.should_exit and message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"connection", b"close")]
            await send(message)

        await self.app(scope, receive, say_if_last)

    async def on_tick(self, counter: int) -> bool:
        while not self._accepted.empty():
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(self._protocol, self._accepted.get())
        if counter % 10 == 0 and (fault := self.app.service.fault()):
            self.fault, self.should_exit, self.force_exit = fault, True, True
        return await super().on_tick(counter)

    def _protocol(self) -> asyncio.Protocol:
        """As uvicorn makes one for a connection that it has accepted itself."""
        return self.config.http_protocol_class(  # type: ignore[call-arg]
            config=self.config, server_state=self.server_state, app_state=self.lifespan.state
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn closes idle connections at once, and a client may be writing to one."""
        for listener in sockets or []:
            # Closing it now would make asyncio drop connections that it has only just accepted.
            asyncio.get_running_loop().remove_reader(listener)
        deadline = time.monotonic() + LINGER
        await asyncio.sleep(0.1)
        # After a fault, only the calls in progress are waited for, so that they can be told why.
        pending = self.server_state.tasks if self.fault else self.server_state.connections
        while pending and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if not self.fault:
            await super().shutdown(sockets)


def serve(
    sources: Sources,
    settings: Mapping[str, Any],
    options: ServerOptions,
    *,
    policy: Policy,
    timeout: float | str = TIMEOUT,
    stalled_after: float = STALLED_AFTER,
) -> None:
    """Listens first and loads meanwhile. Returns once the requests in progress at SIGTERM have
    been answered. Raises if a model cannot load. `settings` may have `task` and `revision`."""
    models = []
    for name, source in sources.items():
        own = select_settings(name, settings)
        models.append(Wanted(name, source, own, own.pop("task", None), own.pop("revision", None)))
    shared, adapters = {"max_memory": settings.get("max_memory")}, options.adapters()
    app = App(lambda: policy, stalled_after, several=len(models) > 1)
    server, listener = HttpServer(app), listen(*options.address)
    address = listener.getsockname()[:2]
    failures: list[BaseException] = []

    def start() -> None:
        try:
            server.attach(open_models(models, shared, {"timeout": timeout}, adapters))
            logger.info("Serving on http://%s:%d", *address)
        except BaseException as error:
            failures.append(error)
            server.drain()

    threading.Thread(target=start, name="stoker-load", daemon=True).start()
    server.run_on(listener)
    if failures:
        raise failures[0]
    if not app.service.models:
        os._exit(0)  # a thread inside torch cannot be stopped, and aborts an orderly exit
    for model in app.service.models:
        model.scorer.close()
