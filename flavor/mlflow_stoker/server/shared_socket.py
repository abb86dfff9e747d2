"""Serves from a socket that other processes share, and leaves it without failing a request."""

import asyncio
import socket
import time
from collections.abc import Callable
from queue import SimpleQueue

from starlette.types import Message, Receive, Scope, Send

from ..api.scorer import Scorer
from . import defaults
from .app import App
from .http_server import HttpServer
from .policy import Policy

LINGER = 5  # seconds for which a kept-alive connection may still bring one last request


class _Server(HttpServer):
    def __init__(self, app: App, accepted: SimpleQueue[socket.socket]) -> None:
        super().__init__(app)
        self._accepted = accepted
        self.fault: str | None = None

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
        while self.server_state.connections and not self.fault and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if not self.fault:
            await super().shutdown(sockets)


def serve_shared(
    scorers: list[Scorer],
    listener: socket.socket,
    accepted: SimpleQueue[socket.socket],
    *,
    policy: Callable[[], Policy],
    ready: Callable[[Callable[[], None]], None],
) -> str | None:
    """`ready` is given the function that starts the drain; accepting begins when it returns.
    `accepted` brings connections that another process took from the listener.

    Returns None once drained, or else the fault that calls for a restart.
    """
    app = App(policy=policy, stalled_after=defaults.STALLED_AFTER, several=len(scorers) > 1)
    server = _Server(app, accepted)
    server.attach(scorers)
    ready(server.drain)
    server.run_on(listener)
    return server.fault
