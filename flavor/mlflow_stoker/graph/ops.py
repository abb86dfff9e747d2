"""A graph, and its operators. Each one's `run` specifies it in plain torch, on a backend.

A value is a row of numbers for each token of a step, so a graph holds at any length and for any
batch. Where an operator speaks of groups, a row is cut into equal parts that are taken alone. An
index that is out of range is an error in torch, and gives NaN in the kernels.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..backends.backend import Backend
from ..backends.cuda.indices import indices_on
from ..backends.kv_cache import LayerCache, PagedCache
from ..backends.metadata import AttentionMetadata
from ..backends.operands import (
    Activation,
    AttentionOptions,
    GroupedLinear,
    Matrix,
    Norm,
    Recurrence,
    RelativeBias,
)
from ..backends.reference import ACTIVATIONS

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{str(name): function for name, function in ACTIVATIONS.items()},
    **{
        name: getattr(torch, name)
        for name in (
            *("neg", "abs", "exp", "log", "log1p", "sqrt", "sigmoid", "tanh", "erf", "sin", "cos"),
            *("floor", "trunc", "add", "sub", "mul", "div", "pow", "maximum", "minimum"),
            *("eq", "ne", "lt", "le"),
        )
    },
    "where": lambda condition, yes, no: torch.where(condition.bool(), yes, no),
}


@dataclass(frozen=True, eq=False)
class Value:
    width: int
    # As in the stock model. The CPU's kernels hold every value in float32.
    dtype: torch.dtype
    device: torch.device


class Step(NamedTuple):
    """What a run of a graph is given, besides its inputs."""

    metadata: AttentionMetadata
    cache: PagedCache | None = None  # None if each span is a whole sequence
    selected: np.ndarray | Tensor | None = None  # the tokens that `Select` keeps, or all
    greedy: bool = False  # only the largest number in each row of the output need be exact
    banned: np.ndarray | None = None  # [2, n]: rows and places that do not count as the largest


class Op(Protocol):
    @property
    def run(self) -> Callable[..., Tensor | Sequence[Tensor]]:
        """Given a backend, a step and its inputs, it returns its outputs."""


class Node(NamedTuple):
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def device(self) -> torch.device:
        op = self.op
        return op.device if isinstance(op, Fused) else (self.outputs or self.inputs)[0].device

    def input_types(self) -> list[torch.dtype | None]:
        """That to which each input must be cast, if any. A recording has no casts."""
        op, result = self.op, (self.outputs or self.inputs)[0].dtype
        if isinstance(op, Normalize):  # its input may be too large for the type of its result
            return [torch.promote_types(self.inputs[0].dtype, result)]
        if op == Pointwise("where"):
            return [torch.bool, result, result]
        count = (
            0 if isinstance(op, Pointwise) and op.function in _UNCAST else _CAST.get(type(op), 0)
        )
        return [result if at < count else None for at in range(len(self.inputs))]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]  # in the order in which they run
    output: Value
    token: Literal["each", "first", "last"] = "each"  # whose rows are a sequence's result

    def with_nodes(self, nodes: Iterable[Node]) -> "Graph":
        """Without those that lead neither to the output nor to the cache."""
        needed, kept = {self.output}, []
        for node in reversed([*nodes]):
            if isinstance(node.op, Store) or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=tuple(reversed(kept)))

    def split_constants(self) -> tuple[dict[Value, Tensor], list[Node]]:
        """The numbers of its constants, and its other nodes."""
        numbers = {n.outputs[0]: n.op.numbers for n in self.nodes if isinstance(n.op, Constant)}
        return numbers, [node for node in self.nodes if not isinstance(node.op, Constant)]


def _groups(x: Tensor, count: int) -> Tensor:
    return x.unflatten(1, (count, -1))


@dataclass(frozen=True, eq=False)
class Constant:
    numbers: Tensor  # [width], or one number with no axis

    def run(self, backend: Backend, step: Step) -> Tensor:
        return self.numbers


@dataclass(frozen=True, eq=False)
class Gather:
    """Columns of its inputs, which lie side by side. It slices, joins, permutes and repeats."""

    columns: np.ndarray
    device: torch.device

    @cached_property
    def in_order(self) -> bool:
        return bool((np.diff(self.columns) == 1).all())

    @cached_property
    def _index(self) -> Tensor:
        return torch.from_numpy(self.columns).to(self.device)

    def run(self, backend: Backend, step: Step, *inputs: Tensor) -> Tensor:
        joined = inputs[0] if len(inputs) == 1 else torch.cat(inputs, 1)
        if self.in_order:
            return joined.narrow(1, int(self.columns[0]), len(self.columns))
        return joined.index_select(1, self._index)


@dataclass(frozen=True)
class Pointwise:
    """An input of one number stands for a row of it."""

    function: str

    def run(self, backend: Backend, step: Step, *inputs: Tensor) -> Tensor:
        return FUNCTIONS[self.function](*inputs)


@dataclass(frozen=True)
class Sum:
    """Each group is [size, the rest], and its first axis is added up."""

    groups: int
    size: int

    def run(self, backend: Backend, step: Step, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.groups, self.size, -1)).sum(2).flatten(1)


@dataclass(frozen=True)
class Maximum:
    groups: int

    def run(self, backend: Backend, step: Step, x: Tensor) -> Tensor:
        return _groups(x, self.groups).amax(2)


@dataclass(frozen=True)
class TopK:
    """The indices of each group's largest numbers, from the largest down. NaN is the largest."""

    groups: int
    k: int

    def run(self, backend: Backend, step: Step, x: Tensor) -> Tensor:
        order = _groups(x, self.groups).argsort(dim=2, descending=True, stable=True)
        return order[..., : self.k].flatten(1)


@dataclass(frozen=True)
class Take:
    groups: int

    def run(self, backend: Backend, step: Step, x: Tensor, indices: Tensor) -> Tensor:
        return _groups(x, self.groups).gather(2, _groups(indices.long(), self.groups)).flatten(1)


@dataclass(frozen=True)
class Scatter:
    groups: int

    def run(self, backend: Backend, step: Step, x: Tensor, indices: Tensor, new: Tensor) -> Tensor:
        x, indices, new = (_groups(each, self.groups) for each in (x, indices.long(), new))
        return x.scatter(2, indices, new.to(x.dtype)).flatten(1)


@dataclass(frozen=True, eq=False)
class Embedding:
    table: Tensor  # [ids, width]

    def run(self, backend: Backend, step: Step, ids: Tensor) -> Tensor:
        return torch.nn.functional.embedding(ids.long(), self.table).flatten(1)


@dataclass(frozen=True, eq=False)
class TiedEmbedding:
    """Its table is the weights of a linear layer, which are not quantized."""

    head: Matrix

    def run(self, backend: Backend, step: Step, ids: Tensor) -> Tensor:
        return Embedding(self.head.unpacked().values).run(backend, step, ids)


@dataclass(frozen=True)
class Normalize:
    """Each group is as wide as the gain."""

    norm: Norm

    def run(self, backend: Backend, step: Step, x: Tensor) -> Tensor:
        return backend.norm(x.unflatten(1, (-1, len(self.norm.gain))), self.norm).flatten(1)


@dataclass(frozen=True)
class Rotary:
    def run(self, backend: Backend, step: Step, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = x.unflatten(1, (-1, cos.shape[1]))
        return backend.rotary(heads, cos.to(x.dtype), sin.to(x.dtype)).flatten(1)


@dataclass(frozen=True)
class Linear:
    """An output for each matrix. One matrix alone may have a gate, an activation, and a second
    input that is added at the end."""

    matrices: tuple[Matrix, ...]
    gate: Matrix | None = None
    activation: Activation = "identity"

    def run(
        self, backend: Backend, step: Step, x: Tensor, residual: Tensor | None = None
    ) -> Tensor | Sequence[Tensor]:
        if len(self.matrices) > 1:
            return backend.linears(x, self.matrices)
        return backend.linear(
            x, self.matrices[0], gate=self.gate, activation=self.activation, residual=residual
        )


@dataclass(frozen=True)
class RoutedLinear:
    """The second input has the matrices that each token chooses."""

    grouped: GroupedLinear

    def run(self, backend: Backend, step: Step, x: Tensor, choices: Tensor) -> Tensor:
        rows = x.unflatten(1, (-1, self.grouped.matrices[0].inputs))
        return backend.routed_linear(rows, self.grouped, choices.long()).flatten(1)


@dataclass(frozen=True)
class Store:
    """Writes keys and values to a layer of the cache."""

    layer: int
    window: int | None

    def run(self, backend: Backend, step: Step, keys: Tensor, values: Tensor) -> Sequence[Tensor]:
        assert step.cache
        cache = step.cache.layers[self.layer]
        parts = (_groups(x, cache.keys.shape[1]).to(cache.keys.dtype) for x in (keys, values))
        cache.store(step.metadata.of_layer(self.window), *parts)
        return ()


class BiasColumns(NamedTuple):
    """A `RelativeBias` but for its values, which are an input."""

    columns: Tensor
    by_key: bool


@dataclass(frozen=True, eq=False)
class Attention:
    """Over a layer of the cache, where it reads the row's source unless it is causal. With no
    layer, its next inputs are keys and values. Its last inputs are those of biases."""

    heads: int
    key_heads: int
    options: AttentionOptions
    layer: int | None = None
    biases: tuple[BiasColumns, ...] = ()

    @property
    def is_cross(self) -> bool:
        return self.layer is not None and not self.options.causal

    def run(self, backend: Backend, step: Step, queries: Tensor, *others: Tensor) -> Tensor:
        options = self.options
        if self.layer is None:
            cache = LayerCache(*(_groups(x, self.key_heads) for x in others[:2]))
        else:
            assert step.cache
            cache = step.cache.layers[self.layer]
        if self.biases:
            tables = (_groups(x, self.heads) for x in others[-len(self.biases) :])
            biases = (RelativeBias(x, *own) for x, own in zip(tables, self.biases, strict=True))
            options = replace(options, biases=tuple(biases))
        metadata = step.metadata.cross if self.is_cross else step.metadata.of_layer(options.window)
        assert metadata
        heads = _groups(queries, self.heads)
        return backend.attention(heads.to(cache.keys.dtype), cache, metadata, options).flatten(1)


@dataclass(frozen=True, eq=False)
class Convolution:
    state: int
    taps: Tensor

    def run(self, backend: Backend, step: Step, x: Tensor) -> Tensor:
        assert step.cache
        return backend.convolution(x, self.taps, step.cache.states[self.state], step.metadata)


@dataclass(frozen=True, eq=False)
class Scan:
    """Its inputs are the first fields of a `Recurrence`."""

    state: int
    heads: int
    key_heads: int
    rates: Tensor | None

    def run(self, backend: Backend, step: Step, *inputs: Tensor) -> Tensor:
        assert step.cache
        queries, keys = (_groups(x, self.key_heads) for x in inputs[:2])
        values, decay, *strength = (_groups(x, self.heads) for x in inputs[2:])
        recurrence = Recurrence(queries, keys, values, decay, *strength)._replace(rates=self.rates)
        return backend.scan(recurrence, step.cache.states[self.state], step.metadata).flatten(1)


@dataclass(frozen=True)
class SpanSum:
    """Over the tokens of a whole sequence, but for the first `skipped`. Each token gets the sum up
    to itself, or that of all, or their mean."""

    kind: Literal["running", "total", "mean"]
    skipped: int = 0

    def run(self, backend: Backend, step: Step, x: Tensor) -> Tensor:
        bounds = indices_on(step.metadata, x.device).query_start_loc
        tokens = torch.arange(len(x), dtype=bounds.dtype, device=x.device)
        spans = torch.searchsorted(bounds[1:], tokens, right=True)
        starts = bounds.index_select(0, spans)
        positions = (tokens - starts).unsqueeze(1)
        x = x.masked_fill(positions < self.skipped, 0) if self.skipped else x
        if self.kind != "running":
            sums = torch.nn.functional.embedding_bag(tokens, x.float(), bounds[:-1], mode="sum")
            if self.kind == "mean":
                sums = sums / (bounds.diff() - self.skipped).unsqueeze(1)
            return sums.to(x.dtype).index_select(0, spans)
        if not x.is_floating_point():
            return (sums := x.cumsum(0)) - (sums - x).index_select(0, starts)
        sums = x.float()  # a difference would depend on the spans before, and spread their NaN
        for shift in (1 << bit for bit in range((len(x) - 1).bit_length())):
            sums = sums + sums.roll(shift, 0).masked_fill(positions < shift, 0)
        return sums.to(x.dtype)


@dataclass(frozen=True)
class Select:
    """The rows of the step's selected tokens. Every node after the first of these has only
    those."""

    def run(self, backend: Backend, step: Step, x: Tensor) -> Tensor:
        if step.selected is None:
            return x
        return x.index_select(0, torch.as_tensor(step.selected).to(x.device))


@dataclass(frozen=True)
class Torch:
    """Something that takes each token alone, and for which there is no operator."""

    name: str
    function: Callable[..., Tensor]

    def run(self, backend: Backend, step: Step, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class Fused:
    """Several nodes as one kernel. It reads any type, and writes those of its outputs."""

    device: torch.device


# They compute in the type of their result, to which the stock model had cast so many inputs.
_CAST: dict[type, int] = {
    **dict.fromkeys([RoutedLinear, Sum, SpanSum, Scatter], 1),
    Linear: 2,
    Pointwise: 3,
    Attention: 3,
    Scan: 5,
}
_UNCAST = ("eq", "ne", "lt", "le", "trunc")
