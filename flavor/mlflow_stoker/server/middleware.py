"""What stands between a client and any route that scores."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..cancellation import CancelScope, current_scope
from ..errors import DeadlineError, OverloadedError, StokerError
from ..logs import logger
from .auth import Policy
from .context import HEADERS, RequestContext
from .invocations import mlflow_route
from .limits import SMALL_BODY, HttpError, Uploads, check_json, check_size, discard_body
from .metrics import Metrics
from .responses import error_response
from .service import QUEUE_FULL, Service

_PROBES = {"/ping", "/health", "/livez", "/readyz", "/version"}
_CLIENT_LEFT = 499
_SLICE = 2**20  # bytes
_GRACE = 5  # seconds past the model's own timeout, for a client that is slow to send or read


class RequestMiddleware:
    """Checks the caller, the load and the limits, in that order, before the costly work. Then it
    runs the route until it ends, the client leaves or time runs out.

    A request takes a place only once its body is in, so a stalled upload keeps nobody out.
    """

    def __init__(
        self, app: ASGIApp, service: Service, metrics: Metrics, policy: Callable[[], Policy]
    ) -> None:
        self._app = app
        self._service = service
        self._known = {*service.routes, "/v1/models"}
        self._metrics = metrics
        self._policy = policy
        self._in_progress: set[CancelScope] = set()
        self._uploads = Uploads()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        policy = self._policy()
        app: ASGIApp = partial(self._answer, policy)
        if policy.origins:  # first: a preflight has no key, and a refusal must be readable
            readable = ["Retry-After", *HEADERS]
            app = CORSMiddleware(
                app, policy.origins, ("GET", "POST"), ["*"], expose_headers=readable
            )
        await app(scope, receive, send)

    async def _answer(self, policy: Policy, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path in _PROBES or (path == "/metrics" and not _find_refusal(policy, scope)):
            return await self._app(scope, receive, send)
        context = RequestContext(scope)

        async def sign(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = message["status"]
                message["headers"] = [*message.get("headers", []), *context.headers()]
            await _send_in_slices(message, send)

        try:
            await self._admit(policy, scope, receive, sign)
        except Exception as error:
            if not isinstance(error, StokerError):
                logger.exception("The request %s to %r failed.", context.id, path)
                error = StokerError("The server failed on this request. Its log has the cause.")
            if context.status is None:
                await error_response(error, self._service.routes.get(path))(scope, receive, sign)
        route = path if path in self._known else mlflow_route(path) or "other"
        context.log(status := context.status or _CLIENT_LEFT)
        self._metrics.request(route, context.target, status, context.seconds)

    async def _admit(self, policy: Policy, scope: Scope, receive: Receive, send: Send) -> None:
        timeout = self._service.timeout
        try:
            async with asyncio.timeout(timeout + _GRACE if timeout else 60):
                with ExitStack() as request:
                    try:
                        work = CancelScope(cache_salt=_authenticate(policy, scope))
                        self._require_place()  # so that a body is not read only to be refused
                        check_size(int(Headers(scope=scope).get("content-length", 0)))
                        body = await self._uploads.read(receive, request)
                    except StokerError:
                        await discard_body(receive)
                        raise
                    if body is not None:
                        self._require_place()
                        self._in_progress.add(work)
                        request.callback(self._in_progress.remove, work)
                        await self._serve(work, scope, body, receive, send)
        except TimeoutError as error:
            if isinstance(error, DeadlineError):
                raise
            raise DeadlineError("The request ran past the server's timeout.") from None

    def _require_place(self) -> None:
        if len(self._in_progress) >= self._service.capacity:
            raise OverloadedError(QUEUE_FULL)

    async def _serve(
        self, work: CancelScope, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        kind = Headers(scope=scope).get("content-type", "").lower()
        form = (own := self._service.routes.get(scope["path"])) and own.form
        table = bool(mlflow_route(scope["path"]))
        if not (form or table) or "json" in kind:
            if len(body) < SMALL_BODY:
                check_json(body, table=table)
            else:
                await asyncio.to_thread(check_json, body, table=table)
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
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


async def _send_in_slices(message: Message, send: Send) -> None:
    """The transport would copy a large body whole, on the event loop."""
    body, start = message.get("body", b""), 0
    while len(body) - start > _SLICE:
        await send({**message, "body": body[start : start + _SLICE], "more_body": True})
        start += _SLICE
        await asyncio.sleep(0)
    await send({**message, "body": body[start:]} if start else message)


def _find_refusal(policy: Policy, scope: Scope) -> str | None:
    headers, (address, _) = Headers(scope=scope), scope.get("server") or (None, None)
    return policy.refusal(headers.get("host"), headers.get("origin"), address)


def _authenticate(policy: Policy, scope: Scope) -> bytes:
    """What tells this caller from those with other keys. Raises if it may not call."""
    if refusal := _find_refusal(policy, scope):
        raise HttpError(403, refusal)
    headers = Headers(scope=scope)
    scheme, _, key = headers.get("authorization", "").partition(" ")
    offered = (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if (caller := policy.keys.caller(offered) if policy.keys else b"") is None:
        raise HttpError(
            401, "Send this server's API key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )
    return caller
