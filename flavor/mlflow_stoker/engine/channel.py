"""The state that one call shares with the engine threads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from ..cancellation import Deadline
from .events import Event

_ids = count()


@dataclass(eq=False)
class Channel:
    deliver: Callable[[list[Event]], None]  # called on an engine thread, so it must not block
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
