"""Writes responses: JSON, errors and server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from starlette import routing
from starlette.responses import Response, StreamingResponse

from ..errors import StokerError
from ..mlflow_compat.codes import scoring_error_body
from ..protocols.route import Route
from ..services.output_processor import Result, Value

_ITEMS = 1024  # of a list, that are written at once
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


def dump_json(value: Any) -> bytes:
    """At once, for what is small."""
    return json.dumps(value).encode()


def dump_large_json(value: Any, dumps: Callable[[Any], bytes] = dump_json) -> bytes:
    """In many calls, since one of a writer in C holds the interpreter's lock to its end."""
    return b"".join(dump_pieces(value, dumps))


def dump_pieces(value: Any, dumps: Callable[[Any], bytes], depth: int = 0) -> Iterator[bytes]:
    """Joined, they are `value` as JSON. A reply's choices or vectors are written one by one, and
    the long lists inside them in slices."""
    if not isinstance(value, dict | list) or not value:
        yield dumps(value)
    elif isinstance(value, dict):
        for at, (key, item) in enumerate(value.items()):
            yield (b"," if at else b"{") + dumps(str(key)) + b":"
            yield from dump_pieces(item, dumps, depth + 1)
        yield b"}"
    elif depth == 1 and isinstance(value[0], dict):
        for at, item in enumerate(value):
            yield b"," if at else b"["
            yield from dump_pieces(item, dumps, depth + 1)
        yield b"]"
    else:
        for at in range(0, len(value), _ITEMS):
            yield (b"," if at else b"[") + dumps(value[at : at + _ITEMS])[1:-1]
        yield b"]"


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
