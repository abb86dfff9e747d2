"""The routes of MLflow's scoring protocol. The first call of one imports MLflow and pandas."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from ..errors import error_body
from ..imports import importing
from ..services.output_processor import Result
from .bodies import JSON
from .context import RequestContext
from .protocol_routes import score
from .responses import endpoint, event_stream
from .service import Served, Service


@cache
def import_scoring() -> Any:
    with importing(freeze=True):
        from . import scoring
    return scoring


async def load_scoring() -> Any:
    """Other requests go on meanwhile."""
    known = import_scoring.cache_info().currsize
    return import_scoring() if known else await asyncio.to_thread(import_scoring)


def mlflow_route(path: str) -> str | None:
    """The path without the name of a model, if it is one of these routes."""
    found = re.fullmatch(r"(?:/models/.+)?(/invocations(?:/stream)?)", path)
    return found[1] if found else None


def invocation_routes(service: Service) -> Iterator[BaseRoute]:
    async def read(request: Request) -> tuple[Any, Served, bytes, str]:
        target = service.choose(request.path_params.get("name"))
        body, kind = await request.body(), request.headers.get("content-type", "")
        return await load_scoring(), target, body, kind

    async def whole(request: Request) -> Response:
        scoring, target, body, kind = await read(request)
        asks = b'"stream"' in body
        if asks and (route := await asyncio.to_thread(scoring.stream_route, target, body, kind)):
            return await score(service, request, route.path, target)
        RequestContext.of(request.scope).admit(target)
        answer = await asyncio.to_thread(scoring.invoke, target.scorer, body, kind)
        return Response(answer, media_type=JSON)

    async def streamed(request: Request) -> Response:
        scoring, target, body, kind = await read(request)
        RequestContext.of(request.scope).admit(target)
        chunks = await asyncio.to_thread(scoring.predict_stream, target, body, kind)
        # Before the status goes, so that a full queue is a 429.
        first = await asyncio.to_thread(next, chunks, None)

        async def rest(chunk: Result | None) -> AsyncIterator[list[Result]]:
            while chunk is not None:
                yield [chunk]
                chunk = await asyncio.to_thread(next, chunks, None)

        return event_stream(rest(first), error_body)

    for start in ("", "/models/{name:path}"):
        yield endpoint("POST", f"{start}/invocations", whole)
        yield endpoint("POST", f"{start}/invocations/stream", streamed)
