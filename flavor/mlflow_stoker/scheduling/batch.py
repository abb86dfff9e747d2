"""What passes between a scheduler, the engine and a runner."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from .request import Request, Sequence


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's part in a step: compute `history[start:end]`. Runners only read it.

    Further spans with the same id are a draft: each one's history ends in one more guess.
    """

    id: int
    request: Request
    history: list[int]
    start: int
    end: int
    blocks: list[int]

    @classmethod
    def of(cls, sequence: Sequence, count: int) -> "Span":
        start = sequence.computed
        return cls(
            sequence.id, sequence.request, sequence.tokens, start, start + count, sequence.blocks
        )

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def samples(self) -> bool:
        """Whether the span reaches the last known token, so that a new one follows it."""
        return self.end == len(self.history)

    @property
    def generated(self) -> list[int]:
        return self.history[len(self.request.tokens) :]


Batch = list[Span]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


# A runner reports, by sequence id, a Token, an encoder's array, or that row's own error. It gets
# back the ids that are still wanted. A runner that generates many tokens reports after each.
Report = Callable[[Mapping[int, Any]], Container[int]]


class Runner(Protocol):
    def run(self, batch: Batch, report: Report) -> None:
        """Compute the batch. Raises MemoryError if a smaller one might succeed."""


class Scheduler(Protocol):
    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None:
        """Forget a finished or cancelled sequence, and free what it holds."""

    def next_batch(self, max_rows: int, max_tokens: int) -> Batch: ...

    def commit(self, batch: Batch) -> None:
        """The batch was computed."""

    def abort(self, batch: Batch) -> None:
        """The batch failed part-way: its sequences wait for another turn."""

    def isolate(self, sequence: Sequence) -> bool:
        """The row's output was NaN. A mask does not hide NaN, so it may have spoiled a prefix that
        others share, or met one. Recompute it with no sharing; False if it had none."""

    def usage(self) -> dict[str, int]:
        """Counts for monitoring. Safe to call from any thread."""
