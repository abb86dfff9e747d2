"""Lays out the memory of a graph's values for the CPU's kernels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..backends.cpu import structs
from .ops import Value

_LINE = 16  # floats


class Access(NamedTuple):
    """What one node reads and writes."""

    phase: int  # the threads wait for each other between two, and not within one
    by_row: bool  # a thread takes a token through all of this phase's nodes before the next token
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    overwrites: Sequence[Value] = ()  # inputs, of which it is done with each number that it writes


class Buffers:
    """A value that outlives its phase has a row of scratch memory for each token, which is used
    again once it is dead. Any other has one row for each thread, which stays in its cache."""

    def __init__(self, accesses: Sequence[Access], fixed: Mapping[Value, structs.Operand]) -> None:
        self.operands = dict(fixed)
        self.scratch_width = self.local_width = 0
        last = {v: at for at, node in enumerate(accesses) for v in (*node.outputs, *node.inputs)}
        held: dict[Value, range] = {}
        phase = local = -1
        for at, node in enumerate(accesses):
            if node.phase != phase:
                phase, local = node.phase, 0
                held = {value: own for value, own in held.items() if last[value] >= at}
            for value in (each for each in node.outputs if each not in self.operands):
                size = -(-value.width // _LINE) * _LINE
                if node.by_row and accesses[last[value]].phase == phase:
                    space, offset, local = "local", local, local + size
                    self.local_width = max(self.local_width, local)
                else:
                    dying = (
                        v
                        for v in node.overwrites
                        if v in held and last[v] == at and v.width == value.width
                    )
                    old = next(dying, None)
                    held[value] = own = held.pop(old) if old else _first_gap(held, size)
                    space, offset = "scratch", own.start
                    self.scratch_width = max(self.scratch_width, own.stop)
                self.operands[value] = structs.Operand(
                    structs.SPACES.index(space), offset, value.width, value.width
                )


def _first_gap(held: Mapping[Value, range], size: int) -> range:
    start = 0
    for taken in sorted(held.values(), key=lambda own: own.start):
        if taken.start - start >= size:
            break
        start = taken.stop
    return range(start, start + size)
