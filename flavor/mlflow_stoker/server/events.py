"""Server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.sse import EventSourceResponse, format_sse_event

from ..errors import StokerError
from . import large_json

Chunk = dict[str, Any]


def event_stream(
    chunks: AsyncIterator[list[Chunk]],
    failure: Callable[[StokerError], Chunk],
    *,
    named: bool = False,
    large: bool = False,
) -> EventSourceResponse:
    """A `named` stream names each event by its `type`, and has no `[DONE]`. Chunks that may be
    `large` are written off the event loop."""
    dumps = large_json.in_pieces if large else large_json.dumps

    def event(chunk: Chunk) -> bytes:
        return format_sse_event(
            data_str=dumps(chunk).decode(), event=chunk["type"] if named else None
        )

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
                yield format_sse_event(data_str="[DONE]")

    return EventSourceResponse(events(), headers={"Cache-Control": "no-cache"})
