"""From a graph's nodes to the structs that csrc/graph.h runs. C trusts them, so each size is
checked here."""

from collections.abc import Callable, Iterator, Sequence
from ctypes import pointer
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.cpu import structs
from ..backends.cpu.arguments import (
    address,
    attention_struct,
    bias_struct,
    matrix_array,
    norm_struct,
    require,
    wide,
)
from ..backends.cpu.backend import CpuBackend
from ..backends.cpu.matrix import PanelMatrix
from ..backends.kv_cache import LayerCache, PagedCache
from ..backends.operands import Matrix, Weight
from . import ops
from .ops import Node, Value


@dataclass
class Lowered:
    kind: str  # one of `structs.KINDS`, or "torch"
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    fields: dict[str, Any] = field(default_factory=dict)  # of its struct
    bind: Callable[[PagedCache], dict[str, Any]] | None = None  # gives those that name the cache
    function: Callable[..., Tensor] | None = None  # that torch runs
    matrices: Sequence[PanelMatrix] = ()
    selected: bool = False


def temporary(width: int) -> Value:
    return Value(width, torch.float32, torch.device("cpu"))


class Lowering:
    """It keeps alive what the structs point to."""

    def __init__(self, backend: CpuBackend, bfloat16: bool) -> None:
        self._backend, self._bfloat16 = backend, bfloat16
        self._kept: list[object] = []
        self.reach = 2**31  # the most tokens in a row, where attention has a bias

    def __call__(self, node: Node) -> Iterator[Lowered]:
        op, inputs, outputs = node
        widths, made = [value.width for value in inputs], sum(value.width for value in outputs)

        def of(kind: str, **fields: Any) -> Lowered:
            return Lowered(kind, inputs, outputs, fields)

        match op:
            case ops.Pointwise(function):
                require(
                    len(inputs) == structs.arity(function) and {*widths} <= {1, made},
                    "operands of one width",
                )
                yield of("pointwise", function=structs.FUNCTIONS.index(function))
            case ops.Gather(columns):
                require(
                    len(columns) == made and 0 <= columns.min() <= columns.max() < sum(widths),
                    "columns that exist",
                )
                for value, start in zip(inputs, np.cumsum([0, *widths]), strict=False):
                    (places,) = np.nonzero((columns >= start) & (columns < start + value.width))
                    runs = self._keep(
                        torch.tensor(_runs(columns[places] - start, places), dtype=torch.int64)
                    )
                    yield Lowered(
                        "copy", [value], outputs, {"count": len(runs), "data": runs.data_ptr()}
                    )
            case ops.Select():
                require(widths == [made], "operands of one width")
                yield of("select")
            case ops.Sum(groups, size):
                require(widths == [made * size] and made % groups == 0, "whole groups")
                yield of("sum", count=groups, size=size)
            case ops.Maximum(groups) | ops.TopK(groups):
                _require_groups(groups, widths[0], made)
                require(
                    made <= widths[0] and (made == groups or isinstance(op, ops.TopK)),
                    "whole groups",
                )
                yield of("top_k" if isinstance(op, ops.TopK) else "maximum", count=groups)
            case ops.Take(groups) | ops.Scatter(groups):
                _require_groups(groups, *widths)
                take = isinstance(op, ops.Take)
                require(
                    widths[1:] == [made] if take else widths == [made, widths[1], widths[1]],
                    "an index for each number",
                )
                yield of("take" if take else "scatter", count=groups)
            case ops.Embedding(table):
                format = str(table.dtype).removeprefix("torch.")
                table, format = (
                    (table, format) if format in structs.FORMATS[:3] else (table.float(), "float32")
                )
                require(
                    table.is_cpu and made == widths[0] * table.shape[1],
                    "a row of a table for each id",
                )
                data = self._keep(table.contiguous()).data_ptr()
                yield of(
                    "embedding",
                    function=structs.FORMATS.index(format),
                    count=len(table),
                    size=table.shape[1],
                    data=data,
                )
            case ops.Normalize(norm):
                require(widths == [made] and made % len(norm.gain) == 0, "whole groups")
                yield of(
                    "norm",
                    count=made // len(norm.gain),
                    norm=pointer(norm_struct(norm, len(norm.gain))),
                )
            case ops.Rotary():
                require(
                    widths == [made, widths[1], widths[1]]
                    and made % widths[1] == widths[1] % 2 == 0,
                    "heads of an even width",
                )
                yield of("rotary", count=made // widths[1])
            case ops.Linear():
                yield from self._linears(op, inputs, outputs)
            case ops.RoutedLinear(grouped):
                matrices = [*map(self._packed, grouped.matrices)]
                size, chosen = matrices[0].inputs, widths[1]
                require(
                    widths[0] in (size, chosen * size) and made == chosen * matrices[0].outputs,
                    "a row for each choice",
                )
                own = self._matrices(
                    "routed_linear",
                    inputs,
                    [*outputs, temporary(chosen * (size + 5))],
                    matrices,
                    grouped.gates,
                    grouped.activation,
                )
                yield own
            case ops.Store(layer, window):
                yield Lowered(
                    "store",
                    inputs,
                    (),
                    bind=lambda cache: _bind_store(cache.layers[layer], window, widths),
                )
            case ops.Attention():
                yield self._attention(op, inputs, outputs[0])
            case ops.Convolution(state, taps):
                require(widths == [made], "operands of one width")
                data = address(self._keep(wide(taps)), (len(taps), made))
                own = of("convolution", count=len(taps), data=data)
                own.bind = lambda cache: _bind_states(cache.states[state], len(taps) - 1, made)
                yield own
            case ops.Scan():
                yield from self._scan(op, inputs, outputs[0])
            case ops.SpanSum(kind, skipped):
                require(widths == [made], "operands of one width")
                yield of("span_sum", function=structs.SPAN_SUMS.index(kind), size=skipped)
            case ops.Torch(_, function):
                yield Lowered("torch", inputs, outputs, function=function)
            case _:
                require(False, f"a kernel for {type(op).__name__}")

    def _keep(self, tensor: Tensor) -> Tensor:
        self._kept.append(tensor)
        return tensor

    def _packed(self, matrix: Matrix) -> PanelMatrix:
        packed = self._backend.pack(matrix) if isinstance(matrix, Weight) else matrix
        assert isinstance(packed, PanelMatrix)
        return packed

    def _matrices(
        self,
        kind: str,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        matrices: Sequence[PanelMatrix],
        gates: Sequence[Matrix] | None,
        activation: str,
    ) -> Lowered:
        own = [*map(self._packed, gates or ())]
        fields = {"count": len(matrices), "function": structs.FUNCTIONS.index(activation)}
        alike = matrices[0] if kind == "routed_linear" or own else None
        require(len(own) in (0, len(matrices)), "a gate for each matrix")
        arrays = {
            "matrices": matrix_array(matrices, alike),
            "gates": matrix_array(own, alike) if own else None,
        }
        return Lowered(kind, inputs, outputs, fields | arrays, matrices=[*matrices, *own])

    def _linears(
        self, op: ops.Linear, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> Iterator[Lowered]:
        if any(map(callable, (*op.matrices, op.gate))):  # such as a layer that ranks share
            yield from self._layers(op, inputs, outputs)
            return
        matrices = [*map(self._packed, op.matrices)]
        shapes = [(inputs[0].width, value.width) for value in outputs]
        require(
            [(m.inputs, m.outputs) for m in matrices] == shapes, "matrices of their rows' widths"
        )
        alone = len(matrices) == 1 and all(value.width == outputs[0].width for value in inputs[1:])
        require(
            alone or (len(inputs) == 1 and not op.gate and len(matrices) <= structs.MOST_MATRICES),
            "one matrix, to add to",
        )
        yield self._matrices(
            "linear", inputs, outputs, matrices, [op.gate] if op.gate else None, op.activation
        )

    def _layers(
        self, op: ops.Linear, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> Iterator[Lowered]:
        for matrix, output in zip(op.matrices, outputs, strict=True):

            def call(x: Tensor, residual: Tensor | None = None, matrix: Any = matrix) -> Tensor:
                layers = (
                    each if callable(each) else lambda x, m=each: self._backend.linear(x, m)
                    for each in (op.gate or matrix, matrix)
                )
                y = ops.FUNCTIONS[op.activation](next(layers)(x := x.to(outputs[0].dtype)))
                y = y * next(layers)(x) if op.gate else y
                return y if residual is None else residual + y

            yield Lowered("torch", inputs, [output], function=call)

    def _attention(self, op: ops.Attention, inputs: Sequence[Value], output: Value) -> Lowered:
        def bind(cache: LayerCache) -> dict[str, Any]:
            widths = [op.heads * part.shape[2] for part in (cache.keys, cache.values)]
            require(widths == [inputs[0].width, output.width], "heads of the cache's widths")
            own = attention_struct(op.heads, cache, op.options)
            own.bfloat16 = self._bfloat16
            return {"attention": pointer(own)}

        if (layer := op.layer) is not None:
            return Lowered(
                "attention", inputs[:1], [output], bind=lambda cache: bind(cache.layers[layer])
            )
        parts = (
            torch.empty(1, value.width, dtype=torch.float32).unflatten(1, (op.key_heads, -1))
            for value in inputs[1:3]
        )
        fields = bind(LayerCache(*parts))
        fields["attention"].contents.keys.data = fields["attention"].contents.values.data = None
        if op.biases:
            _require_groups(op.heads, *(value.width for value in inputs[3:]))
            require(len(op.biases) == len(inputs) - 3 <= structs.MOST_BIASES, "fewer biases")
            biases = [
                bias_struct(self._keep(columns.contiguous()), value.width // op.heads, by_key)
                for (columns, by_key), value in zip(op.biases, inputs[3:], strict=True)
            ]
            fields["biases"] = (structs.Bias * structs.MOST_BIASES)(*biases)
            self.reach = min(self.reach, *(bias.reach + 1 for bias in biases))
        return Lowered("attention", inputs, [output], fields)

    def _scan(self, op: ops.Scan, inputs: Sequence[Value], output: Value) -> Iterator[Lowered]:
        queries, keys, values, decay, *strength = inputs
        key_width, value_width = keys.width // op.key_heads, values.width // op.heads
        _require_groups(op.key_heads, keys.width, op.heads)
        require(
            queries.width == keys.width and values.width == output.width == op.heads * value_width,
            "whole heads",
        )
        require(
            decay.width in (op.heads, op.heads * key_width),
            "a decay for each head, or each number of a key",
        )
        require(all(value.width == op.heads for value in strength), "a strength for each head")
        fields: dict[str, Any] = {"count": op.heads, "size": op.key_heads}
        if op.rates is None:
            yield Lowered(
                "pointwise",
                [decay],
                [kept := temporary(decay.width)],
                {"function": structs.FUNCTIONS.index("exp")},
            )
        else:
            require(
                value_width == 1 and decay.width == op.heads and not strength,
                "heads of one channel, to have rates",
            )
            kept, fields["data"] = decay, address(self._keep(wide(op.rates)), (op.heads, key_width))
        shape = op.heads, key_width, value_width
        yield Lowered(
            "scan",
            [queries, keys, values, kept, *strength],
            [output],
            fields,
            lambda cache: _bind_states(cache.states[op.state], *shape),
        )


def _require_groups(groups: int, *widths: int) -> None:
    require(groups > 0 and all(width % groups == 0 for width in widths), "whole groups")


def _bind_store(cache: LayerCache, window: int | None, widths: list[int]) -> dict[str, Any]:
    require(
        widths == [part[0].numel() for part in (cache.keys, cache.values)],
        "heads of the cache's widths",
    )
    return {
        "attention": pointer(
            attention_struct(cache.keys.shape[1], cache, ops.AttentionOptions(1, window))
        )
    }


def _bind_states(states: Tensor, *shape: int) -> dict[str, Any]:
    return {"states": address(states, (len(states), *shape))}


def _runs(sources: np.ndarray, targets: np.ndarray) -> list[tuple[int, ...]]:
    """As `structs.Run` has them: the longest in which both are evenly spaced."""
    steps = np.stack(
        [np.diff(sources, append=sources[-1:]), np.diff(targets, append=targets[-1:])], 1
    )
    ends = np.append(np.flatnonzero(np.diff(steps, axis=0).any(1)) + 1, len(sources) - 1)
    runs, start = list[tuple[int, ...]](), 0
    while start < len(sources):
        last = ends[min(int(ends.searchsorted(start, "right")), len(ends) - 1)]
        runs.append(
            (last + 1 - start, sources[start], steps[start, 0], targets[start], steps[start, 1])
        )
        start = last + 1
    return runs
