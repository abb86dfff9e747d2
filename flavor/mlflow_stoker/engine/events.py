"""What the engine tells a caller, and how. Each job ends with exactly one Finished or Failed."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count

from ..cancellation import Deadline
from ..errors import StokerError
from .batch import Token
from .step import EncodeResult


@dataclass(frozen=True, slots=True)
class Delta:
    """A new token and the text that it released. Only jobs that ask for deltas get them."""

    key: int
    text: str
    token: Token
    offset: int = 0  # where the token begins in the text, released or not


@dataclass(frozen=True, slots=True)
class Finished:
    key: int
    value: str  # the whole text, if the job generates
    prompt_tokens: int
    completion_tokens: int = 0
    reason: str = "stop"
    cached_tokens: int = 0  # of the prompt, which the prefix cache spared computing
    outputs: Sequence[EncodeResult] = ()  # if it encodes, one for each row


@dataclass(frozen=True, slots=True)
class Failed:
    key: int
    error: StokerError


Event = Delta | Finished | Failed
Deliver = Callable[[list[Event]], None]

_ids = count()


@dataclass(eq=False)
class Channel:
    """The state that one call shares with the engine threads."""

    deliver: Deliver  # called on an engine thread, so it must not block
    deadline: Deadline = field(default_factory=Deadline)
    cancelled: bool = False  # written by the caller
    started: bool = False  # written by an engine, once a row has been in a step
    answered: bool = False  # written by an engine, once a row has had an output
    id: int = field(default_factory=lambda: next(_ids))

    @property
    def over(self) -> bool:
        return self.cancelled or self.deadline.expired()

    def cancel(self) -> None:
        self.cancelled = True


# Prompt and completion tokens of each row that has finished. Engines append on their own threads.
current_usage: ContextVar[list[tuple[int, int]] | None] = ContextVar("stoker_usage", default=None)


def count_usage(deliver: Deliver) -> Deliver:
    """Lets a server count the tokens of calls that are made deep inside a request."""
    if (usage := current_usage.get()) is None:
        return deliver

    def count(events: list[Event]) -> None:
        usage.extend(
            [(e.prompt_tokens, e.completion_tokens) for e in events if isinstance(e, Finished)]
        )
        deliver(events)

    return count
