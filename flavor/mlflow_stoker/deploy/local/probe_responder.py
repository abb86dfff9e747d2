"""Answers a deployment's probes while it has no worker, and keeps other requests for the next.

Connections are only peeked at, so a worker can take one over with its request unread.
"""

import json
import os
import re
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus

from ...errors import ClosedError, error_body

MAX_WAITING = 4096  # as many as the listener's backlog would hold
_HEAD = 2**16  # bytes
_PROBE = re.compile(rb"GET (/livez|/ping|/health|/readyz|/metrics)[ ?]")


def _render_response(status: HTTPStatus, body: str, kind: str = "application/json") -> bytes:
    head = [f"HTTP/1.1 {status.value} {status.phrase}", f"content-type: {kind}"]
    head += [f"content-length: {len(body)}", "connection: close"]
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        head.append("retry-after: 5")
    return "\r\n".join([*head, "", body]).encode()


_LOADING = ClosedError("The deployment has no worker that is ready. `get` gives its status.")
_NOT_READY = _render_response(
    HTTPStatus.SERVICE_UNAVAILABLE,
    json.dumps(
        {"error_code": "TEMPORARILY_UNAVAILABLE", "message": str(_LOADING)} | error_body(_LOADING)
    ),
)
_ANSWERS = {
    b"/livez": _render_response(HTTPStatus.OK, "\n"),
    b"/metrics": _render_response(
        HTTPStatus.OK,
        "# HELP stoker_ready 1 while the model can score.\n"
        "# TYPE stoker_ready gauge\n"
        "stoker_ready 0.0\n",
        "text/plain; version=0.0.4; charset=utf-8",
    ),
}


class ProbeResponder:
    def __init__(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listener = listener
        # A worker needs files too.
        self._capacity = min(MAX_WAITING, os.sysconf("SC_OPEN_MAX") // 2)
        self._incomplete: deque[socket.socket] = deque()  # their request's head has not all come
        self._waiting: deque[socket.socket] = deque()

    def poll(self) -> None:
        """Never blocks."""
        for _ in range(len(self._incomplete)):
            self._peek(self._incomplete.popleft())
        with suppress(OSError):  # usually, nobody else is there
            for _ in range(self._capacity):
                connection = self._listener.accept()[0]
                connection.setblocking(False)
                self._peek(connection)
                if len(self._waiting) + len(self._incomplete) > self._capacity:
                    # The oldest, whose client is the likeliest to have given up.
                    _answer((self._waiting or self._incomplete).popleft(), _NOT_READY)

    def hand_over(self) -> Iterator[socket.socket]:
        """Each connection that is still open. Our copy is closed once the next is asked for."""
        for connections in (self._waiting, self._incomplete):
            while connections:
                with connections.popleft() as connection:
                    yield connection

    def _peek(self, connection: socket.socket) -> None:
        try:
            start = connection.recv(_HEAD, socket.MSG_PEEK)
        except BlockingIOError:
            start = None
        except OSError:
            start = b""
        if start == b"":  # the client has left
            connection.close()
        elif start is None or b"\r\n\r\n" not in start:
            self._incomplete.append(connection)
        elif probe := _PROBE.match(start):
            _answer(connection, _ANSWERS.get(probe[1], _NOT_READY))
        else:
            self._waiting.append(connection)


def _answer(connection: socket.socket, response: bytes) -> None:
    with connection, suppress(OSError):
        connection.recv(_HEAD)  # closing with bytes unread would reset the connection
        connection.send(response)
