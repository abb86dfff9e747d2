"""What passes between a scheduler and the engine."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import StokerError
from .request import Request, Sequence


class StateSegment(NamedTuple):
    """Tokens that carry a recurrent state from one slot to another, or to the same one."""

    size: int
    source: int  # -1 at the start of a sequence
    target: int


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's part in a step: compute `history[start:end]`."""

    id: int
    request: Request
    history: list[int]
    start: int
    end: int
    blocks: list[int]
    draft: bool = False  # it follows a span with the same id, and its last token is a draft token
    window_blocks: list[int] = field(default_factory=list)  # those behind the window are not read
    state_segments: tuple[StateSegment, ...] = ()  # more than one where a snapshot is taken
    token_array: array = field(default_factory=lambda: array("i"))  # its sequence's

    @classmethod
    def of(cls, sequence: Sequence, count: int) -> "Span":
        return cls(
            sequence.id,
            sequence.request,
            sequence.tokens,
            sequence.computed,
            sequence.computed + count,
            sequence.blocks,
            window_blocks=sequence.window_blocks,
            token_array=sequence.token_array,
        )

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def samples(self) -> bool:
        """Whether the span reaches the last known token, so that a new one follows it."""
        return self.end == len(self.history) and self.request.max_tokens > 0

    @property
    def generated(self) -> list[int]:
        return self.history[len(self.request.tokens) :]

    def history_array(self) -> array:
        """Tokens that cannot change are kept from step to step, so a long row costs no more."""
        if not self.draft:
            self.token_array.extend(self.history[len(self.token_array) : -1])
        return self.token_array + array("i", self.history[len(self.token_array) :])


Batch = list[Span]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    watched: tuple[float, ...] = ()  # the log-probabilities of those that its request watches


Result = Token | np.ndarray | StokerError  # a row's next token, an encoder's vector, or its failure


class Scheduler(Protocol):
    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None:
        """Forget a finished or cancelled sequence, and free what it holds."""

    def restart(self, sequence: Sequence, request: Request) -> None:
        """Between steps, turn a sequence to another output for the same prompt."""

    def next_batch(self, max_rows: int, max_tokens: int) -> Batch: ...

    def commit(self, batch: Batch) -> None:
        """The batch was computed."""

    def abort(self, batch: Batch) -> Batch:
        """The batch failed part-way: its sequences wait for another turn. Returns the work that
        was lost, which for a micro-batch is all of it from its first step."""

    def isolate(self, sequence: Sequence) -> bool:
        """The row's output was NaN. A mask does not hide NaN, so it may have spoiled a prefix that
        others share, or met one. Recompute it with no sharing; False if it had none."""

    def usage(self) -> dict[str, int]:
        """Counts for monitoring. Safe to call from any thread."""
