"""Lets a server count the tokens of calls that are made deep inside a request."""

from collections.abc import Callable
from contextvars import ContextVar

from .events import Event, Finished

Deliver = Callable[[list[Event]], None]

# Prompt and completion tokens of each row that has finished. Engines append on their own threads.
current_usage: ContextVar[list[tuple[int, int]] | None] = ContextVar("stoker_usage", default=None)


def count_usage(deliver: Deliver) -> Deliver:
    if (usage := current_usage.get()) is None:
        return deliver

    def count(events: list[Event]) -> None:
        usage.extend(
            [(e.prompt_tokens, e.completion_tokens) for e in events if isinstance(e, Finished)]
        )
        deliver(events)

    return count
