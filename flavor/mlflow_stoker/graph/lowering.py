"""From a graph's nodes to the structs that csrc/graph.h runs. C trusts them, so each size is
checked here."""

from collections.abc import Callable, Container, Iterator, Sequence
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
    panels,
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

    def lower_all(
        self, graph: ops.Graph, nodes: Sequence[Node], constants: Container[Value]
    ) -> list[Lowered]:
        lowered, selected = list[Lowered](), False
        rows = dict.fromkeys(graph.inputs, False)  # whether a value has only the selected tokens'
        for node in nodes:
            select = isinstance(node.op, ops.Select)
            known = (
                v in constants or rows.get(v) == (selected and not select) for v in node.inputs
            )
            require(all(known), "values that were made earlier, for the same tokens")
            selected |= select
            rows |= dict.fromkeys(node.outputs, selected)
            for own in self._lower(node):
                own.selected = selected
                lowered.append(own)
                by_place = own.bind or own.kind in ("attention", "span_sum")
                by_place = by_place or any(matrix.lora for matrix in own.matrices)
                require(not (selected and by_place), "every token, to know a token by its place")
        computes = rows.get(graph.output) == selected and graph.output not in graph.inputs
        require(computes, "a graph that computes")
        whole = any(own.kind == "attention" and not own.bind for own in lowered)
        require(not (whole and any(own.bind for own in lowered)), "a cache for all layers, or none")
        return lowered

    def _lower(self, node: Node) -> Iterator[Lowered]:
        op, inputs, outputs = node
        widths, made = [value.width for value in inputs], sum(value.width for value in outputs)

        def of(kind: str, **fields: Any) -> Lowered:
            return Lowered(kind, inputs, outputs, fields)

        match op:
            case ops.Pointwise(function):
                require(len(inputs) == structs.arity(function), "each operand of a function")
                require({*widths, 1} == {made, 1}, "operands of one width")
                yield of("pointwise", function=structs.FUNCTIONS.index(function))
            case ops.Gather(columns):
                require(len(columns) == made, "a column for each number")
                require(0 <= columns.min() <= columns.max() < sum(widths), "columns that exist")
                for value, start in zip(inputs, np.cumsum([0, *widths]), strict=False):
                    (places,) = np.nonzero((columns >= start) & (columns < start + value.width))
                    runs = self._keep(_runs(columns[places] - start, places))
                    fields = {"count": len(runs), "data": runs.data_ptr()}
                    yield Lowered("copy", [value], outputs, fields)
            case ops.Select():
                require(widths == [made], "operands of one width")
                yield of("select")
            case ops.Sum(groups, size):
                _require_groups(groups, made)
                require(widths == [made * size], "whole groups")
                yield of("sum", count=groups, size=size)
            case ops.Maximum(groups) | ops.TopK(groups):
                _require_groups(groups, widths[0])
                kind, each = ("top_k", op.k) if isinstance(op, ops.TopK) else ("maximum", 1)
                require(made == groups * each <= widths[0], "whole groups")
                yield of(kind, count=groups)
            case ops.Take(groups) | ops.Scatter(groups):
                _require_groups(groups, *widths)
                take = isinstance(op, ops.Take)
                wanted = [widths[0], made] if take else [made, widths[1], widths[1]]
                require(widths == wanted, "an index for each number")
                yield of("take" if take else "scatter", count=groups)
            case ops.Embedding(table):
                count, size = table.shape
                require(table.is_cpu and count and made == widths[0] * size, "a row for each id")
                table = table if table.dtype in (torch.float16, torch.bfloat16) else table.float()
                format = structs.FORMATS.index(str(table.dtype).removeprefix("torch."))
                data = self._keep(table.contiguous()).data_ptr()
                yield of("embedding", function=format, count=count, size=size, data=data)
            case ops.TiedEmbedding(head):
                self._kept.append(tied := panels(head, size := head.inputs, head.outputs))
                require(tied.struct.format < structs.FORMATS.index("int8"), "a table of floats")
                require(widths == [made / size], "a row for each id")
                yield of("embedding", count=1, size=size, matrices=tied.pointer)
            case ops.Normalize(norm):
                _require_groups(size := len(norm.gain), made)
                require(widths == [made], "operands of one width")
                yield of("norm", count=made // size, norm=pointer(norm_struct(norm, size)))
            case ops.Rotary():
                require(widths == [made, size := widths[1], size], "angles of one width")
                require(made % size == size % 2 == 0, "heads of an even width")
                yield of("rotary", count=made // size)
            case ops.Linear():
                yield from self._linears(op, inputs, outputs)
            case ops.RoutedLinear(grouped):
                matrices = [*map(self._packed, grouped.matrices)]
                size, chosen = matrices[0].inputs, widths[1]
                require(widths[0] in (size, chosen * size), "a row for each choice, or one for all")
                require(made == chosen * matrices[0].outputs, "a result for each choice")
                gates = [*map(self._packed, grouped.gates or ())]
                require(len(gates) in (0, len(matrices)), "a gate for each matrix")
                fields = _matrix_fields(matrices, gates, grouped.activation, matrices[0])
                written = [*outputs, temporary(chosen * (size + 5))]
                yield Lowered("routed_linear", inputs, written, fields, matrices=matrices + gates)
            case ops.Store(layer, window):
                own = of("store")
                own.bind = lambda cache: _bind_store(cache.layers[layer], window, widths)
                yield own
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

    def _linears(
        self, op: ops.Linear, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> Iterator[Lowered]:
        if any(map(callable, (*op.matrices, op.gate))):  # such as a layer that ranks share
            yield from self._layers(op, inputs, outputs)
            return
        matrices, gates = (
            [*map(self._packed, op.matrices)],
            [self._packed(op.gate)] if op.gate else [],
        )
        x, *residuals = (value.width for value in inputs)
        shapes = [(x, value.width) for value in outputs]
        fit = [(m.inputs, m.outputs) for m in matrices + gates] == shapes + shapes[: len(gates)]
        require(fit and residuals in ([], [outputs[0].width]), "matrices of their rows' widths")
        plain = op == ops.Linear(op.matrices) and not residuals
        require(len(matrices) <= (structs.MOST_MATRICES if plain else 1), "fewer matrices at once")
        fields = _matrix_fields(matrices, gates, op.activation, None)
        yield Lowered("linear", inputs, outputs, fields, matrices=matrices + gates)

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

        tables = len(inputs) - (3 if op.layer is None else 1)
        require(tables == len(op.biases) <= structs.MOST_BIASES, "values for each bias")
        if (layer := op.layer) is not None:  # the queries fill the places of keys and values
            require(not any(bias.by_key for bias in op.biases), "biases of the queries")
            inputs = [inputs[0], inputs[0], *inputs]
            own = Lowered("attention", inputs, [output], {}, lambda c: bind(c.layers[layer]))
        else:
            _require_groups(op.key_heads, *(value.width for value in inputs[1:3]))
            shapes = ((1, op.key_heads, value.width // op.key_heads) for value in inputs[1:3])
            fields = bind(LayerCache(*(torch.empty(own, dtype=torch.float32) for own in shapes)))
            fields["attention"].contents.keys.data = fields["attention"].contents.values.data = None
            own = Lowered("attention", inputs, [output], fields)
        _require_groups(op.heads, *(value.width for value in inputs[3:]))
        if op.biases:
            biases = [
                bias_struct(self._keep(columns.contiguous()), value.width // op.heads, by_key)
                for (columns, by_key), value in zip(op.biases, inputs[3:], strict=True)
            ]
            own.fields["biases"] = (structs.Bias * structs.MOST_BIASES)(*biases)
            self.reach = min(self.reach, *(bias.reach + 1 for bias in biases))
        return own

    def _scan(self, op: ops.Scan, inputs: Sequence[Value], output: Value) -> Iterator[Lowered]:
        queries, keys, values, decay, *strength = inputs
        _require_groups(op.key_heads, keys.width, op.heads)
        _require_groups(op.heads, values.width)
        shape = heads, key_width, _ = op.heads, keys.width // op.key_heads, values.width // op.heads
        require((queries.width, output.width) == (keys.width, values.width), "whole heads")
        require(decay.width in (heads, heads * key_width), "a decay for each head, or each row")
        require([value.width for value in strength] in ([], [heads]), "a strength for each head")
        fields: dict[str, Any] = {"count": heads, "size": op.key_heads}
        if op.rates is None:
            kept, exp = temporary(decay.width), structs.FUNCTIONS.index("exp")
            yield Lowered("pointwise", [decay], [kept], {"function": exp})
        else:
            alone = values.width == decay.width == heads and not strength
            require(alone, "heads of one channel, to have rates")
            kept, fields["data"] = decay, address(self._keep(wide(op.rates)), (heads, key_width))
        own = Lowered("scan", [queries, keys, values, kept, *strength], [output], fields)
        own.bind = lambda cache: _bind_states(cache.states[op.state], *shape)
        yield own


def _matrix_fields(
    matrices: Sequence[Matrix], gates: Sequence[Matrix], activation: str, like: Matrix | None
) -> dict[str, Any]:
    return {
        "count": len(matrices),
        "function": structs.FUNCTIONS.index(activation),
        "matrices": matrix_array(matrices, like),
        "gates": matrix_array(gates, like) if gates else None,
    }


def _require_groups(groups: int, *widths: int) -> None:
    require(groups > 0 and all(width % groups == 0 for width in widths), "whole groups")


def _bind_store(cache: LayerCache, window: int | None, widths: list[int]) -> dict[str, Any]:
    held = [part[0].numel() for part in (cache.keys, cache.values)]
    require(widths == held, "heads of the cache's widths")
    own = attention_struct(cache.keys.shape[1], cache, ops.AttentionOptions(1, window))
    return {"attention": pointer(own)}


def _bind_states(states: Tensor, *shape: int) -> dict[str, Any]:
    return {"states": address(states, (len(states), *shape))}


def _runs(sources: np.ndarray, targets: np.ndarray) -> Tensor:
    """As `structs.Run` has them: the longest in which both are evenly spaced."""
    steps = np.stack([np.diff(own, append=own[-1:]) for own in (sources, targets)], 1)
    ends = np.append(np.flatnonzero(np.diff(steps, axis=0).any(1)) + 1, len(sources) - 1)
    runs, start = list[tuple[int, ...]](), 0
    while start < len(sources):
        last = ends[min(int(ends.searchsorted(start, "right")), len(ends) - 1)]
        own = last + 1 - start, sources[start], steps[start, 0], targets[start], steps[start, 1]
        runs.append(own)
        start = last + 1
    return torch.tensor(runs, dtype=torch.int64)
