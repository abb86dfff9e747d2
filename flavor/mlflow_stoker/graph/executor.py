"""Runs a graph: on a CPU in one call of the compiled library, and elsewhere node by node."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ..backends.backend import Backend
from ..backends.cpu.backend import CpuBackend
from . import ops
from .fuse import fuse, select_tokens
from .ops import Graph, Step, Value
from .program import Program

# They compute in the type of their result, to which the stock model had cast their first inputs.
_CAST: dict[type, int] = {
    ops.Linear: 2,
    ops.RoutedLinear: 1,
    ops.Sum: 1,
    ops.SpanSum: 1,
    ops.Convolution: 1,
    ops.Scan: 5,
    ops.Pointwise: 3,
}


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
        last = {value: at for at, node in enumerate(graph.nodes) for value in node.inputs}
        last.pop(graph.output, None)
        self._freed = [
            {v for v in node.inputs if last.get(v) == at} for at, node in enumerate(graph.nodes)
        ]

    def __call__(self, inputs: Sequence[Tensor], step: Step) -> Tensor:
        held: dict[Value, Tensor] = dict(zip(self.graph.inputs, inputs, strict=True))
        for (op, reads, outputs), freed in zip(self.graph.nodes, self._freed, strict=True):
            casts = _CAST.get(type(op), 0) if outputs and outputs[0].dtype.is_floating_point else 0
            given = []
            for at, value in enumerate(reads):
                if (x := held[value]).dim() and outputs:  # layers may be split among devices
                    x = held[value] = x.to(outputs[0].device)
                    x = x.to(outputs[0].dtype) if at < casts else x
                given.append(x)
            made = op.run(self._backend, step, *given)
            held.update(zip(outputs, [made] if isinstance(made, Tensor) else made, strict=True))
            for value in freed:
                del held[value]
        return held[self.graph.output]
