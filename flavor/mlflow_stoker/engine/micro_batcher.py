"""Micro-batches, for runners that take a batch from start to end with no newcomers.

Callers take turns. A batch starts from the oldest row of the caller whose turn it is, and grows
over the waiting rows of all callers that are nearest to it in length. Nothing waits for a batch
to fill.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple, TypeVar, cast

from .batch import Batch, EncodeRow, Span
from .request import EncodeRequest, Request, Sequence
from .step import EncodeResult

T = TypeVar("T")

# A pass has a fixed cost, so a little padding is cheaper than a second pass.
_FREE_PADDING = 48  # tokens
_FREE_IDLE_ROWS = 8  # rows that sit finished through a batch's decoding steps


class _Shape(NamedTuple):
    rows: int
    width: int
    steps: int
    useful: int

    def plus(self, row: "_Shape", count: int = 1) -> "_Shape":
        width, steps = max(self.width, row.width), max(self.steps, row.steps)
        return _Shape(self.rows + count * row.rows, width, steps, self.useful + count * row.useful)

    @property
    def padded(self) -> int:
        return self.rows * (self.width + self.steps)


@dataclass(frozen=True)
class Padding:
    """What a runner allows in one padded batch."""

    share: float = 0.03  # padding, as a share of the useful tokens
    max_length: int | None = None  # the longest prompt plus the longest output
    max_cached: int | None = None  # that length, times the rows
    equal_prompts: bool = False  # for models whose answer padding would change
    equal_limits: bool = False

    def allows(self, shape: _Shape, max_tokens: int) -> bool:
        allowance = self.share * shape.useful + _FREE_PADDING + _FREE_IDLE_ROWS * shape.steps
        return (
            shape.rows * shape.width <= max_tokens
            and shape.padded - shape.useful <= allowance
            and (self.max_length is None or shape.width + shape.steps <= self.max_length)
            and (self.max_cached is None or shape.padded <= self.max_cached)
        )

    def grow_batch(
        self,
        first: int,
        row_at: Callable[[int], tuple[_Shape, int] | None],
        max_rows: int,
        max_tokens: int,
    ) -> slice:
        """Over sorted rows, to whichever side adds less padding. `row_at` gives a row's shape, and
        how many from it outwards have that shape, or None if it cannot join the first."""
        low = high = first
        shape, _ = cast(tuple[_Shape, int], row_at(first))

        def too_many(count: int) -> bool:
            return not self.allows(shape.plus(row, count), max_tokens)

        while shape.rows < max_rows:
            options = [
                (grown.padded - grown.useful, index < first, *found)
                for index in (high + 1, low - 1)
                if (found := row_at(index))
                and self.allows(grown := shape.plus(found[0]), max_tokens)
            ]
            if not options:
                break
            _, below, row, alike = min(options)
            counts = range(2, min(alike, max_rows - shape.rows) + 1)
            count = 1 + bisect_left(counts, True, key=too_many)
            shape = shape.plus(row, count)
            low, high = (low - count, high) if below else (low, high + count)
        return slice(low, high + 1)


def _take_turn(callers: dict[int, dict[int, T]]) -> T:
    """The oldest work of the first caller, who goes to the back."""
    caller = next(iter(callers))
    callers[caller] = callers.pop(caller)
    return next(iter(callers[caller].values()))


def _leave(callers: dict[int, dict[int, T]], caller: int, id: int) -> None:
    del callers[caller][id]
    if not callers[caller]:
        del callers[caller]


class _Slice(NamedTuple):
    caller: int
    waiting: dict[int, EncodeRow]  # by place
    results: dict[int, EncodeResult]


class EncodeBatcher:
    """Rows arrive and leave in slices. A batch takes its rows from any of them."""

    def __init__(self, padding: Padding) -> None:
        self._padding = padding
        self._sorted: list[EncodeRow] = []
        self._slices: dict[int, _Slice] = {}
        self._callers: dict[int, dict[int, _Slice]] = {}  # in order of turn, then of arrival
        self._running = 0

    def add(self, id: int, caller: int, request: EncodeRequest) -> None:
        types = request.token_types or repeat(())
        rows = [
            EncodeRow(len(tokens), tokens, id, place, own, request.unpooled)
            for place, (tokens, own) in enumerate(zip(request.tokens, types, strict=False))
        ] or [
            EncodeRow(request.positions, (), id, place, media=media)
            for place, media in enumerate(request.media)
        ]
        for row in rows:
            insort(self._sorted, row)
        self._slices[id] = _Slice(caller, dict(enumerate(rows)), {})
        self._callers.setdefault(caller, {})[id] = self._slices[id]

    def remove(self, id: int) -> None:
        caller, waiting, _ = self._slices.pop(id)
        _leave(self._callers, caller, id)
        for row in waiting.values():
            del self._sorted[bisect_left(self._sorted, row)]

    def next_batch(self, max_rows: int, max_tokens: int) -> list[EncodeRow]:
        if not (rows := self._sorted):
            return []
        first = bisect_left(rows, next(iter(_take_turn(self._callers).waiting.values())))

        def row_at(index: int) -> tuple[_Shape, int] | None:
            size = rows[index].size if 0 <= index < len(rows) else None
            if size is None or (self._padding.equal_prompts and size != rows[first].size):
                return None
            low, high = (bisect_left(rows, (edge,)) for edge in (size, size + 1))
            return _Shape(1, size, 0, size), index - low + 1 if index < first else high - index

        batch = rows[self._padding.grow_batch(first, row_at, max_rows, max_tokens)]
        self._running = len(batch)
        return batch

    def commit(
        self, batch: list[EncodeRow], results: list[EncodeResult]
    ) -> dict[int, list[EncodeResult]]:
        """By id, the results of the slices that these rows complete."""
        low, self._running, complete = bisect_left(self._sorted, batch[0]), 0, {}
        del self._sorted[low : low + len(batch)]
        for row, result in zip(batch, results, strict=True):
            _, waiting, own = self._slices[row.id]
            own[row.place] = result
            del waiting[row.place]
            if not waiting:
                complete[row.id] = [own[place] for place in range(len(own))]
        return complete

    def usage(self) -> dict[str, int]:
        return _usage(self._running, len(self._sorted))


def _usage(running: int, rows: int) -> dict[str, int]:
    return {"running": min(running, rows), "waiting": max(0, rows - running)}


_Order = tuple[int, int, int, tuple[int, ...], int]


def _order(sequence: Sequence) -> _Order:
    request = sequence.request
    return request.max_tokens, len(request.begun), len(request.tokens), request.tokens, sequence.id


def _search(request: Request) -> object:
    """Equal for rows that can share one beam search. A penalty would count padding as tokens."""
    beams, penalty = request.sampling.beams, request.sampling.repetition_penalty
    return beams > 1 and (beams, request.max_tokens, penalty, penalty != 1 and len(request.tokens))


class MicroBatcher:
    """For transformers' `generate`. A batch has every step until its last row ends."""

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
        _leave(self._callers, sequence.caller, sequence.id)

    def restart(self, sequence: Sequence, request: Request) -> None:
        self.remove(sequence)
        sequence.turn_to(request)
        sequence.computed = 0
        self.add(sequence)

    def next_batch(self, max_rows: int, max_tokens: int) -> Batch:
        if self._running or not self._callers:
            return [Span.of(row, row.pending) for row in self._running.values()]
        first, rows = _take_turn(self._callers), self._sorted

        def row_at(index: int) -> tuple[_Shape, int] | None:
            if not (0 <= index < len(rows) and self._matches(first, rows[index])):
                return None
            request = rows[index].request
            beams, width, steps = request.sampling.beams, request.size, request.max_tokens
            return _Shape(beams, width, steps, beams * (width + steps)), 1

        chosen = self._padding.grow_batch(self._place_of(first), row_at, max_rows, max_tokens)
        self._running = {row.id: row for row in rows[chosen]}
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
        return _usage(len(self._running), len(self._sorted))

    def _place_of(self, sequence: Sequence) -> int:
        return bisect_left(self._orders, _order(sequence))

    def _matches(self, first: Sequence, other: Sequence) -> bool:
        a, b, rules = first.request, other.request, self._padding
        return (
            first.generated == other.generated  # after a failure, rows retrace their tokens in step
            and _search(a) == _search(b)
            and (not rules.equal_prompts or len(a.tokens) == len(b.tokens))
            and (not rules.equal_limits or a.max_tokens == b.max_tokens)
        )
