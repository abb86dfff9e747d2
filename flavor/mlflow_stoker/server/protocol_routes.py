"""The routes of all protocols but MLflow's. They wait on the event loop, and hold no thread."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from ..api.tracing import Call
from ..cancellation import Deadline, current_scope
from ..engine.events import Delta, Event, Failed, Finished
from ..engine.job import AnyJob, Job
from ..json_pieces import dump_json, dump_large_json
from ..protocols.route import PLAIN_TEXT, Route
from ..services.output_processor import OutputProcessor, Result
from .bodies import read_form, read_json_object
from .context import RequestContext
from .responses import endpoint, event_stream, json_response
from .service import Served, Service

# Tokenizing this much takes less than a hand-over to a thread. A chat template or a schema can take
# long whatever its size.
_INLINE_BYTES = 1024
# A reply for more than this may take long enough to delay other requests.
_INLINE_ROWS, _INLINE_TOKENS = 16, 1024


def protocol_routes(service: Service) -> Iterator[BaseRoute]:
    def describe(target: Served) -> dict[str, Any]:
        scorer = target.scorer
        return {
            "id": target.name,
            "object": "model",
            "created": service.created,
            "owned_by": "stoker",
            "type": "model",  # this and the next four are Anthropic's
            "display_name": target.name,
            "created_at": datetime.fromtimestamp(service.created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": scorer.plan.max_context,
            "max_context": scorer.plan.max_context,
            "task": scorer.task.name,
            **({"parent": parent} if (parent := target.parent) else {}),
            **asdict(target.identity),
        }

    async def models(_: Request) -> Response:
        data = [*map(describe, service.targets.values())]
        page = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return json_response({"object": "list", "data": data, **page})

    async def model(request: Request) -> Response:
        return json_response(describe(service.choose(request.path_params["name"])))

    async def answer(request: Request) -> Response:
        return await score(service, request, request.scope["path"])

    yield endpoint("GET", "/v1/models", models)
    yield endpoint("GET", "/v1/models/{name:path}", model)
    yield from (endpoint("POST", path, answer) for path in service.routes)


async def score(
    service: Service, request: Request, path: str, chosen: Served | None = None
) -> Response:
    """Answers as the route at `path` does, with the body's `model` unless one is `chosen`."""
    route, body = service.routes[path], await request.body()
    kind = request.headers.get("content-type", "")
    read = partial(read_form, kind, body) if route.form else partial(read_json_object, body)
    begin = partial(_begin, service, RequestContext.of(request.scope), route, path, read, chosen)
    inline = route.vectors and len(body) <= _INLINE_BYTES and b'"image"' not in body
    begun = begin() if inline else await asyncio.to_thread(begin)
    target, processor, deadline, streaming = begun
    # pydantic writes floats faster than `json` does, but refuses a lone surrogate.
    dumps = to_json if route.vectors else dump_json

    def reply(*, large: bool) -> Response:
        if PLAIN_TEXT in (result := processor.result()):
            return Response(result[PLAIN_TEXT], media_type=PLAIN_TEXT)
        content = target.stamp(result)
        written = dump_large_json(content, dumps) if large else dumps(content)
        return Response(written, media_type="application/json")

    if not route.computes:
        return await asyncio.to_thread(reply, large=True)
    chunks = _submit(target, processor, deadline)
    if streaming:
        large = any(map(_echoes, processor.jobs))
        return event_stream(chunks, processor.failure, named=route.named_events, large=large)
    async for _ in chunks:
        pass
    tokens = sum(end.prompt_tokens + end.completion_tokens for end in processor.finished)
    if sum(job.rows for job in processor.jobs) > _INLINE_ROWS or tokens > _INLINE_TOKENS:
        return await asyncio.to_thread(reply, large=True)
    return reply(large=False)


def _begin(
    service: Service,
    context: RequestContext,
    route: Route,
    path: str,
    read: Callable[[], dict[str, Any]],
    chosen: Served | None,
) -> tuple[Served, OutputProcessor, Deadline, bool]:
    fields = read()
    context.admit(target := chosen or service.choose(fields.get("model")))
    scorer, streaming = target.scorer, fields.get("stream") is True
    model = replace(service.context(target, path), stream=streaming)
    start = partial(route.start, fields, model)
    if scorer.settings.tracing and route.computes and (scope := current_scope.get()):
        call = Call(scorer, route=route)
        scope.watch(call.end)
        start = partial(call.watch, fields, start)
    deadline = Deadline(scorer.settings.timeout)
    processor = deadline.run(start)
    scorer.warn_of_truncation(processor.truncated)
    return target, processor, deadline, streaming


def _echoes(job: AnyJob) -> bool:
    """Its end brings the log-probabilities of a whole prompt at once."""
    return isinstance(job, Job) and bool(job.request.sampling.forced)


def _submit(
    target: Served, processor: OutputProcessor, deadline: Deadline
) -> AsyncIterator[list[Result]]:
    """Submits at once, so that a refusal has its own status even where a stream was asked for.
    The middleware cancels the work when the request ends, however it does."""
    scorer = target.scorer
    loop = asyncio.get_running_loop()
    arrivals: asyncio.Queue[list[Event]] = asyncio.Queue()

    def deliver(events: list[Event]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(arrivals.put_nowait, events)

    channel = scorer.replicas.open(deliver, deadline)
    if scope := current_scope.get():
        scope.watch(channel.cancel)
    scorer.replicas.submit(channel, processor.jobs)

    def feed(event: Delta | Finished) -> list[Result]:
        return [*map(target.stamp, processor.feed(event.key, event))]

    async def chunks() -> AsyncIterator[list[Result]]:
        while not processor.done:
            if not arrivals.empty():  # or other requests would wait until it is
                await asyncio.sleep(0)
            for event in await arrivals.get():
                if isinstance(event, Failed):
                    raise event.error
                long = isinstance(event, Finished) and _echoes(processor.jobs[event.key])
                yield await asyncio.to_thread(feed, event) if long else feed(event)

    return chunks()
