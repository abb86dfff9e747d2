"""Padded micro-batches, for runners that take a batch from start to end with no newcomers."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

from .batch import Batch, Span
from .request import Request, Sequence

# A pass has a fixed cost, so a little padding is cheaper than a second pass.
_FREE_PADDING = 48  # tokens
_FREE_IDLE_ROWS = 8  # rows that sit finished through a batch's decoding steps


@dataclass(frozen=True)
class Padding:
    """What a runner allows in one padded batch."""

    share: float = 0.03  # padding, as a share of the useful tokens
    max_length: int | None = None  # the longest prompt plus the longest output
    max_cached: int | None = None  # that length, times the rows
    equal_prompts: bool = False  # for models whose answer padding would change
    equal_limits: bool = False


class _Shape(NamedTuple):
    rows: int = 0
    width: int = 0
    steps: int = 0
    useful: int = 0

    def plus(self, sequence: Sequence) -> "_Shape":
        width, steps = len(sequence.request.tokens), sequence.request.max_tokens
        rows = sequence.request.sampling.beams
        return _Shape(
            self.rows + rows,
            max(self.width, width),
            max(self.steps, steps),
            self.useful + rows * (width + steps),
        )

    @property
    def padded(self) -> int:
        return self.rows * (self.width + self.steps)


_Order = tuple[int, int, int, tuple[int, ...], int]


def _order(sequence: Sequence) -> _Order:
    """Equal rows lie together, so that they can be computed once."""
    request = sequence.request
    return request.max_tokens, len(request.begun), len(request.tokens), request.tokens, sequence.id


def _search(request: Request) -> object:
    """Equal for rows that can share one beam search. A penalty would count padding as tokens."""
    beams, penalty = request.sampling.beams, request.sampling.repetition_penalty
    return beams > 1 and (beams, request.max_tokens, penalty, penalty != 1 and len(request.tokens))


class MicroBatcher:
    """Callers take turns. A batch starts from the oldest row of the caller whose turn it is, and
    grows over the waiting rows of all callers that are nearest to it in length. Nothing waits for
    a batch to fill. A batch that generates then has every step until its last row ends."""

    def __init__(self, padding: Padding) -> None:
        self._padding = padding
        self._sorted: list[Sequence] = []
        self._orders: list[_Order] = []  # theirs
        self._callers: dict[int, dict[int, Sequence]] = {}  # in order of turn, then of arrival
        self._running: dict[int, Sequence] = {}
        self._first_step: Batch = []

    def add(self, sequence: Sequence) -> None:
        place = self._place_of(sequence)
        self._sorted.insert(place, sequence)
        self._orders.insert(place, _order(sequence))
        self._callers.setdefault(sequence.caller, {})[sequence.id] = sequence

    def remove(self, sequence: Sequence) -> None:
        self._running.pop(sequence.id, None)
        place = self._place_of(sequence)
        del self._sorted[place], self._orders[place]
        del self._callers[sequence.caller][sequence.id]
        if not self._callers[sequence.caller]:
            del self._callers[sequence.caller]

    def restart(self, sequence: Sequence, request: Request) -> None:
        self.remove(sequence)
        sequence.turn_to(request)
        sequence.computed = 0
        self.add(sequence)

    def next_batch(self, max_rows: int, max_tokens: int) -> Batch:
        if self._running or not self._callers:
            return [Span.of(row, row.pending) for row in self._running.values()]
        caller = next(iter(self._callers))
        self._callers[caller] = self._callers.pop(caller)
        first = next(iter(self._callers[caller].values()))
        low = high = self._place_of(first)
        shape = _Shape().plus(first)
        while shape.rows < max_rows:
            options = [
                (grown, index)
                for index in (high + 1, low - 1)
                if 0 <= index < len(self._sorted)
                and self._allows(grown := shape.plus(self._sorted[index]), max_tokens)
                and self._matches(first, self._sorted[index])
            ]
            if not options:
                break
            shape, index = min(options, key=lambda option: option[0].padded - option[0].useful)
            low, high = min(low, index), max(high, index)
        self._running = {row.id: row for row in self._sorted[low : high + 1]}
        self._first_step = [Span.of(row, row.pending) for row in self._running.values()]
        return self._first_step

    def commit(self, batch: Batch) -> None:
        for span in batch:
            if row := self._running.get(span.id):
                row.computed = span.end

    def abort(self, batch: Batch) -> Batch:
        for row in self._running.values():
            row.computed = 0
        self._running = {}
        return self._first_step

    def isolate(self, sequence: Sequence) -> bool:
        return False  # its rows share nothing

    def usage(self) -> dict[str, int]:
        running = min(len(self._running), len(self._sorted))
        return {"running": running, "waiting": max(0, len(self._sorted) - running)}

    def _place_of(self, sequence: Sequence) -> int:
        return bisect_left(self._orders, _order(sequence))

    def _allows(self, shape: _Shape, max_tokens: int) -> bool:
        rules = self._padding
        allowance = rules.share * shape.useful + _FREE_PADDING + _FREE_IDLE_ROWS * shape.steps
        return (
            shape.rows * shape.width <= max_tokens
            and shape.padded - shape.useful <= allowance
            and (rules.max_length is None or shape.width + shape.steps <= rules.max_length)
            and (rules.max_cached is None or shape.padded <= rules.max_cached)
        )

    def _matches(self, first: Sequence, other: Sequence) -> bool:
        a, b, rules = first.request, other.request, self._padding
        return (
            first.generated == other.generated  # after a failure, rows retrace their tokens in step
            and _search(a) == _search(b)
            and (not rules.equal_prompts or len(a.tokens) == len(b.tokens))
            and (not rules.equal_limits or a.max_tokens == b.max_tokens)
        )
