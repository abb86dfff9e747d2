"""The state that one call shares with the engine threads."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from .events import Event

_ids = count()


@dataclass(eq=False)
class Channel:
    deliver: Callable[[list[Event]], None]  # called on an engine thread, so it must not block
    timeout: float | None = None
    cancelled: bool = False  # written by the caller
    started: bool = False  # written by an engine, once a row has been in a step
    answered: bool = False  # written by an engine, once a row has had an output
    id: int = field(default_factory=lambda: next(_ids))
    opened: float = field(default_factory=time.monotonic)

    def cancel(self) -> None:
        self.cancelled = True

    def remaining(self) -> float | None:
        return None if self.timeout is None else self.opened + self.timeout - time.monotonic()

    def expired(self) -> bool:
        remaining = self.remaining()
        return remaining is not None and remaining <= 0
