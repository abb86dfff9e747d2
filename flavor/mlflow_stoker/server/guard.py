"""What stands between a client and any route that scores."""

import asyncio
import hmac
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..engine.cancellation import CancelScope, current_scope
from ..errors import DeadlineError, OverloadedError, StokerError
from ..logs import logger
from .limits import HttpError, check_json, check_size
from .metrics import Metrics
from .responses import error_response
from .service import ROUTES, Service

_OPEN = {"/ping", "/health", "/livez", "/readyz", "/version", "/metrics"}
_KNOWN = {*ROUTES, "/v1/models", "/invocations"}
_GRACE = 5  # seconds past the model's own timeout, for a client that is slow to send or read
_SMALL_BODY = 2**16


class Guard:
    """Checks the key, the load and the limits, in that order, before the costly work. Then it
    runs the route until it ends, the client leaves or time runs out."""

    def __init__(self, app: ASGIApp, service: Service, metrics: Metrics, key: str | None) -> None:
        self._app = app
        self._service = service
        self._metrics = metrics
        self._key = key
        self._in_progress = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN:
            return await self._app(scope, receive, send)
        status, start = None, time.perf_counter()

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._admit(scope, receive, note_status)
        except Exception as error:
            if not isinstance(error, StokerError):
                logger.exception("A request to %r failed.", scope["path"])
                error = StokerError("The server failed on this request. Its log has the cause.")
            if status is None:
                await error_response(error)(scope, receive, note_status)
        route = scope["path"] if scope["path"] in _KNOWN else "other"
        self._metrics.request(route, status or 499, time.perf_counter() - start)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        timeout = self._service.scorer.settings.timeout if self._service.loaded else None
        try:
            async with asyncio.timeout(timeout + _GRACE if timeout else 60):
                try:
                    self._check(headers)
                except StokerError:
                    await _discard_body(receive)
                    raise
                self._in_progress += 1
                try:
                    await self._serve(scope, headers, receive, send)
                finally:
                    self._in_progress -= 1
        except TimeoutError as error:
            if isinstance(error, DeadlineError):
                raise
            raise DeadlineError("The request ran past the server's timeout.") from None

    def _check(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(key.encode("latin-1"), self._key.encode())
        ):
            raise HttpError(401, "Send this server's API key as `Authorization: Bearer KEY`.")
        if self._in_progress >= self._service.capacity:
            raise OverloadedError("The queue is full (`max_queue`). Retry soon.")
        check_size(int(headers.get("content-length", 0)))

    async def _serve(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        if (body := await _read_body(receive)) is None:
            return
        if scope["path"] != "/invocations" or "json" in headers.get("content-type", ""):
            if len(body) < _SMALL_BODY:
                check_json(body)
            else:
                await asyncio.to_thread(check_json, body)
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        work = CancelScope()
        current_scope.set(work)
        route = asyncio.ensure_future(self._app(scope, replay.get, send))
        # This returns when the client leaves, or once the whole response has been sent.
        ended = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, ended], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            work.cancel()
            route.cancel()
            ended.cancel()


async def _read_body(receive: Receive) -> bytes | None:
    """None if the client left."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message["body"]
        check_size(len(body))
        if not message.get("more_body"):
            return bytes(body)
    return None


async def _discard_body(receive: Receive) -> None:
    """A client that is cut off while it sends sees a reset, and not the reason for it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(0.5):
            while (await receive()).get("more_body"):
                pass
