"""Lets a server count the tokens of calls that are made deep inside a request."""

from collections.abc import Callable
from contextvars import ContextVar

from .events import Event, Finished

Deliver = Callable[[list[Event]], None]

# Prompt and completion tokens of each row that has finished. Engines append on their own threads.
current_tally: ContextVar[list[tuple[int, int]] | None] = ContextVar("stoker_tally", default=None)


def tallied(deliver: Deliver) -> Deliver:
    if (tally := current_tally.get()) is None:
        return deliver

    def count(events: list[Event]) -> None:
        tally.extend(
            [(e.prompt_tokens, e.completion_tokens) for e in events if isinstance(e, Finished)]
        )
        deliver(events)

    return count
