"""Writes responses: JSON, errors and server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from starlette import routing
from starlette.responses import Response, StreamingResponse

from ..errors import StokerError
from ..json_pieces import dump_json, dump_large_json
from ..mlflow_compat.codes import scoring_error_body
from ..protocols.route import Route
from ..services.output_processor import Result, Value

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def endpoint(method: str, path: str, answer: Callable[..., Any]) -> routing.Route:
    route = routing.Route(path, answer)
    route.methods = {method}  # Starlette would add HEAD
    return route


def json_response(content: Any, status: int = 200) -> Response:
    # ASCII, because a message may quote a lone surrogate, which UTF-8 cannot hold.
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")


def error_response(error: StokerError, route: Route | None = None) -> Response:
    """The body has MLflow's `error_code` and `message`, and the `error` object of the route's
    protocol, which is OpenAI's unless it has its own."""
    own = dict(route.error_body(error)) if route else {}
    return json_response(scoring_error_body(error) | own, error.status)


def event_stream(
    chunks: AsyncIterator[list[Result]],
    failure: Callable[[StokerError], Mapping[str, Value]],
    *,
    named: bool = False,
    large: bool = False,
) -> StreamingResponse:
    """A `named` stream names each event by its `type`, and has no `[DONE]`. Chunks that may be
    `large` are written off the event loop."""
    dumps = dump_large_json if large else dump_json

    def event(chunk: Mapping[str, Value]) -> bytes:
        name = f"event: {chunk['type']}\n".encode() if named else b""
        return b"%bdata: %b\n\n" % (name, dumps(chunk))  # JSON has no line break

    async def events() -> AsyncIterator[bytes]:
        try:
            async for some in chunks:
                if some:
                    written = map(event, some)
                    yield await asyncio.to_thread(b"".join, written) if large else b"".join(written)
        except StokerError as error:  # the status has gone, so the error is the last event
            yield event(failure(error))
        else:
            if not named:
                yield b"data: [DONE]\n\n"

    return StreamingResponse(events(), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
