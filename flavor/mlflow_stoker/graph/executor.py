"""Runs a graph: on a CPU in one call of the compiled library, and elsewhere node by node."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..backends.backend import Backend
from ..backends.cpu.backend import CpuBackend
from . import ops
from .fuse import fuse, select_tokens
from .ops import Graph, Node, Step, Value
from .program import Program

# They compute in the type of their result, to which the stock model had cast their first inputs.
_CAST: dict[type, int] = {
    **dict.fromkeys([ops.RoutedLinear, ops.Sum, ops.SpanSum, ops.Convolution, ops.Scatter], 1),
    ops.Linear: 2,
    ops.Pointwise: 3,
    ops.Scan: 5,
}
_Form = tuple[torch.device, torch.dtype | None]
_UNCAST = {ops.Pointwise(name) for name in ("eq", "ne", "lt", "le", "trunc")}


class Executor(Protocol):
    graph: Graph

    def __call__(self, inputs: Sequence[Tensor], step: Step) -> Tensor:
        """Each input, and the result, is [tokens, width]."""


def compile_graph(
    graph: Graph,
    backend: Backend,
    *,
    selects: bool = False,
    adapted: bool = False,
    prefiltered: bool = False,
) -> Executor:
    """One that `selects` gives the rows of a step's selected tokens. If it is `adapted`, its linear
    layers know a token's adapter by the token's place, and so must be given all."""
    graph = fuse(graph, launches=not isinstance(backend, CpuBackend))
    if selects:
        graph = select_tokens(graph, head_only=adapted)
    if isinstance(backend, CpuBackend):
        return Program(graph, backend, prefiltered=prefiltered)
    return Interpreter(graph, backend)


class Interpreter:
    """With the reference backend, it specifies what a graph computes."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.graph, self._backend = graph, backend
        constants, nodes = graph.split_constants()
        last = {value: at for at, node in enumerate(nodes) for value in node.inputs}
        last.pop(graph.output, None)
        self._nodes = [
            (node, _reads(node, constants), {v for v in node.inputs if last.get(v) == at})
            for at, node in enumerate(nodes)
        ]

    def __call__(self, inputs: Sequence[Tensor], step: Step) -> Tensor:
        # Each value as it was made, under None, and in the forms that it has been read in.
        held: dict[Value, dict[_Form | None, Tensor]] = {
            value: {None: x} for value, x in zip(self.graph.inputs, inputs, strict=True)
        }
        rows = len(inputs[0])
        for (op, values, outputs), reads, freed in self._nodes:
            if isinstance(op, ops.Select) and step.selected is not None:
                rows = len(step.selected)
            given = []
            for value, read in zip(values, reads, strict=True):
                if isinstance(read, Tensor):
                    given.append(read.expand(rows, -1) if read.dim() else read)
                    continue
                if read not in (forms := held[value]):
                    forms[read] = forms[None].to(*read)
                given.append(forms[read])
            made = op.run(self._backend, step, *given)
            for value, x in zip(outputs, [made] if isinstance(made, Tensor) else made, strict=True):
                held[value] = {None: x}
            for value in freed:
                held.pop(value, None)
        return held[self.graph.output][None]


def _reads(node: Node, constants: dict[Value, Tensor]) -> list[Tensor | _Form]:
    """For each input, its numbers if it is a constant, or else the form to give it. A recording has
    no casts and no moves between devices. Constants get theirs here, so that no step copies one."""
    op, reads = node.op, list[Tensor | _Form]()
    pointwise, where = isinstance(op, ops.Pointwise), op == ops.Pointwise("where")
    for at, value in enumerate(node.inputs):
        result, dtype = (node.outputs or node.inputs)[0], None
        if isinstance(op, ops.Normalize):  # its input may be too large for the type of its result
            dtype = torch.promote_types(value.dtype, result.dtype)
        elif at < _CAST.get(type(op), 0) and not (pointwise and op in _UNCAST):
            dtype = torch.bool if where and not at else result.dtype
        if (own := constants.get(value)) is None:
            reads.append((result.device, dtype))
        elif own.dim() or where or not pointwise or constants.keys() >= {*node.inputs}:
            reads.append(own.to(result.device, dtype).flatten())
        else:  # arithmetic takes one number from the host as an argument, and in float32
            reads.append(own)
    return reads
