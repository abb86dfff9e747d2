"""Turns the operators of a forward pass into nodes, as torch calls them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..backends.operands import GroupedLinear, Norm, Weight
from . import ops
from .compat import DispatchMode
from .decompositions import DECOMPOSITIONS
from .shadow import MOST_TOKENS, UNTRACED, Rows, Shadows, Unsupported

_MOVES = {
    "clone",
    "stack",
    "repeat",
    "flip",
    "roll",
    "slice_scatter",
    "select_scatter",
}
# In float16 some models ask whether a whole batch has overflowed. The graph takes it that none has,
# and a row that then turns to NaN fails with its own error.
_OVERFLOW_TESTS = {"isfinite", "isinf", "isnan"}
_SWAPPED = {"gt": "lt", "ge": "le"}
# Python gets numbers of a tensor from these, or a shape that depends on them.
_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_EXPORTS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}


@dataclass(frozen=True)
class Unknown:
    """Stands for what could not be recorded, which does no harm unless the output needs it."""

    cause: str

    def run(self, *_: object) -> NoReturn:
        raise Unsupported(self.cause)


def tensors_in(*items: object) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from tensors_in(*item)


def _map_tensors(function: Callable[[Tensor], object], item: object) -> Any:
    if isinstance(item, list | tuple):
        return [_map_tensors(function, each) for each in item]
    return function(item) if isinstance(item, Tensor) else item


class Exports(TorchFunctionMode):
    """Tells a tracer of numbers that leave torch without an operator."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if function in _EXPORTS and not self._tracer.pauses:
            self._tracer.read_on_host(args[0])
        return function(*args, **kwargs or {})


class Tracer(DispatchMode):
    """A method `_on_x` records aten's operator x, and is given its result and then its
    arguments."""

    def __init__(self, tokens: int, *, whole: bool) -> None:
        """With `whole`, each span of a step will be a whole sequence."""
        assert tokens <= MOST_TOKENS
        super().__init__()
        self.shadows, self.tokens, self.whole = Shadows(), tokens, whole
        self.positions: ops.Value | None = None
        self.counts = whole  # the model is not given them
        self.pauses = 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if self.pauses or name.startswith("new_") or name.endswith("_like"):
            return operator(*args, **kwargs)
        if name in _OVERFLOW_TESTS and args[0].dtype == torch.float16:
            return operator(*args, **kwargs)
        if not any(map(self.shadows.is_traced, tensors_in(*args, *kwargs.values()))):
            return self._with_positions(operator(*args, **kwargs))
        with self:
            if (result := self._decompose(operator, name, args, kwargs)) is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        made = [each for each in tensors_in(result) if each.numel()]
        if operator is torch.ops.aten.max.default:  # as long RoPE chooses its frequencies
            self.read_on_host(args[0])
            return result
        if name == "index":  # only a mask decides the shape
            self.read_on_host(*(x for x in tensors_in(args[1]) if x.dtype == torch.bool))
        elif not _HOST_READS.isdisjoint(operator.tags):
            self.read_on_host(*tensors_in(*args))
        if name == "copy_" or "out" in kwargs or not all(map(self.shadows.is_traced, made)):
            try:
                self._record(operator, name, result, args, kwargs)
            except Unsupported as error:
                self.give_up(f"{name}: {error}", made, (*args, *kwargs.values()))
        return result

    def give_up(self, cause: str, made: Sequence[Tensor], given: Sequence[object]) -> None:
        shadows = self.shadows
        traced = filter(shadows.is_traced, tensors_in(*given))
        sources = [source for each in traced for source in shadows.sources(each)]
        for tensor in made:
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            shadows.define(real, Rows(np.zeros(real.shape, np.int8)), Unknown(cause), *sources)

    def _decompose(self, operator: Any, name: str, args: tuple, kwargs: dict) -> object:
        if (
            name[-1] == "_" != name[0]
            and name != "copy_"
            and torch.Tag.inplace_view not in operator.tags
        ):
            return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
        # A composite may share the name of the operator that it ends in, with other arguments.
        if (
            name != "one_hot"
            and (result := operator.decompose(*args, **kwargs)) is not NotImplemented
        ):
            return result
        return DECOMPOSITIONS[name](*args, **kwargs) if name in DECOMPOSITIONS else NotImplemented

    def _record(self, operator: Any, name: str, result: Any, args: tuple, kwargs: dict) -> None:
        if name in _SWAPPED:
            return self.pointwise(result, _SWAPPED[name], args[1], args[0])
        if handler := getattr(self, f"_on_{name.strip('_')}", None):
            return handler(result, *args, **kwargs)
        if name in ops.FUNCTIONS and not any(kwargs.values()):
            return self.pointwise(result, name, *args)
        if name in _MOVES:
            return self._move(result, operator, args, kwargs)
        return self._call_in_torch(result, operator, args, kwargs)

    def _with_positions(self, result: object) -> object:
        """A model that is given no positions counts its tokens by itself."""
        if not (self.positions and self.counts and isinstance(result, Tensor)):
            return result
        if not result.numel() == self.tokens == max(result.shape, default=0):
            return result
        if not ((flat := result.flatten().float()).diff() == 1).all():
            return result
        with torch.inference_mode(result.is_inference()):  # it may stand for a view
            shadows, own = self.shadows, result.clone()
        rows = Rows(np.arange(self.tokens, dtype=np.int8).reshape(result.shape))
        shadows.define(
            own, rows, ops.Pointwise("add"), self.positions, shadows.read(flat[0].item(), rows)
        )
        return own

    def inputs_behind(self, *tensors: Tensor) -> set[ops.Value]:
        """The graph's inputs on which they depend."""
        shadows = self.shadows
        needed = {value for x in tensors if shadows.is_traced(x) for value in shadows.sources(x)}
        for node in reversed(shadows.nodes if needed else ()):
            if not needed.isdisjoint(node.outputs):
                needed = needed.difference(node.outputs).union(node.inputs)
        return needed

    def read_on_host(self, *tensors: Tensor) -> None:
        """Python may branch on them. A decoder may look at its positions, since the check at load
        tries the furthest. That would take too long for whole sequences."""
        if self.inputs_behind(*tensors) - {None if self.whole else self.positions}:
            raise Unsupported("what it computes next depends on its input")

    def pointwise(self, result: Tensor, function: str, *operands: Tensor | float) -> None:
        shadows = self.shadows
        if result.is_complex():
            raise Unsupported("it is complex")
        first = next(each for each in tensors_in(*operands) if shadows.is_traced(each))
        rows = Rows(np.broadcast_to(shadows.tokens(first), result.shape))
        inputs = [shadows.read(each, rows, broadcasts=True) for each in operands]
        if max(each.width for each in inputs) < rows.width:
            inputs[[each is first for each in operands].index(True)] = shadows.read(first, rows)
        shadows.define(result, rows, ops.Pointwise(function), *inputs)

    def _move(
        self, result: Tensor, operator: Callable[..., Tensor], args: tuple, kwargs: dict
    ) -> None:
        """An operator that only moves numbers is run on their shadows."""
        shadows = self.shadows

        def shadow(tensor: Tensor) -> Tensor:
            return torch.from_numpy(shadows.ids(tensor).copy())

        def other(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point():
                return shadow(tensor)
            if shadows.is_traced(tensor):
                raise Unsupported("its indices are computed")
            return tensor.cpu()

        moved = operator(_map_tensors(shadow, args[0]), *_map_tensors(other, args[1:]), **kwargs)
        shadows.ids(result)[...] = moved.numpy()

    def _on_clone(self, result: Tensor, x: Tensor, **_: object) -> None:
        self.shadows.ids(result)[...] = self.shadows.ids(x)

    def _on_to_copy(self, result: Tensor, x: Tensor, **_: object) -> None:
        """An operator casts its own inputs, so a cast is a node only if it changes numbers."""
        if result.dtype == torch.bool != x.dtype:
            self.pointwise(result, "ne", x, 0)
        elif x.is_floating_point() and not result.is_floating_point():
            self.pointwise(result, "trunc", x)
        else:
            self._on_clone(result, x)

    def _on_copy(self, result: Tensor, target: Tensor, x: Tensor, *_: object) -> None:
        if self.shadows.is_traced(x):
            self.shadows.ids(target)[...] = self.shadows.ids(x)
        else:
            self._trace_constant(target, x, self.shadows.tokens(target))

    def _trace_constant(self, target: Tensor, x: Tensor, tokens: np.ndarray) -> None:
        rows = Rows(np.broadcast_to(tokens, target.shape))
        self.shadows.write(target, rows, self.shadows.read(x, rows))

    def _on_cat(self, result: Tensor, parts: list[Tensor], dim: int = 0) -> None:
        shadows, parts = self.shadows, [part for part in parts if part.numel()]
        traced = [
            shadows.ids(p) if shadows.is_traced(p) else np.full(p.shape, UNTRACED) for p in parts
        ]
        shadows.ids(result)[...] = np.concatenate(traced, dim)
        tokens = next(shadows.tokens(part) for part in parts if shadows.is_traced(part))
        for part, own in zip(parts, result.split([p.shape[dim] for p in parts], dim), strict=True):
            if not shadows.is_traced(part):
                if np.diff(tokens, axis=dim).any():
                    raise Unsupported("it adds tokens")
                self._trace_constant(own, part, tokens.take([0], dim))

    def _on_gelu(self, result: Tensor, x: Tensor, approximate: str = "none") -> None:
        self.pointwise(result, "gelu" if approximate == "none" else "gelu_tanh", x)

    def _on_embedding(self, result: Tensor, table: Tensor, ids: Tensor, *_: object) -> None:
        if self.shadows.is_traced(table):
            raise Unsupported("its table is computed")
        table = table.reshape(len(table), -1)
        self.look_up(ops.Embedding(table), table.shape[1], result, ids)

    def look_up(self, op: ops.Op, width: int, result: Tensor, ids: Tensor) -> None:
        rows = Rows.of_groups(self.shadows.tokens(ids)[..., None], width)
        self.shadows.define(result, rows, op, self.shadows.read_rows(ids)[0])

    def _on_index(self, result: Tensor, x: Tensor, indices: list[Tensor | None]) -> None:
        if self.shadows.is_traced(x):
            return self._move(result, torch.ops.aten.index, (x, indices), {})
        if len(indices) > 1 or indices[0] is None or indices[0].dtype == torch.bool:
            raise Unsupported("its indices are computed")
        return self._on_embedding(result, x, indices[0])

    def _on_index_select(self, result: Tensor, x: Tensor, dim: int, indices: Tensor) -> None:
        self._on_index(result, x, [*[None] * (dim % x.dim()), indices])

    def normalize(self, result: Tensor, x: Tensor, norm: Norm) -> None:
        self.shadows.define(
            result, *self._by_group(x, -1, x.shape[-1], lambda _: ops.Normalize(norm))
        )

    def _on_native_layer_norm(
        self,
        result: tuple,
        x: Tensor,
        shape: list[int],
        gain: Tensor | None,
        bias: Tensor | None,
        epsilon: float,
    ) -> None:
        if len(shape) > 1 or any(map(self.shadows.is_traced, (gain, bias))):
            raise Unsupported("it is of an unusual kind")
        gain = x.new_ones(shape) if gain is None else gain
        self.normalize(result[0], x, Norm(gain, epsilon, bias, centred=True))
        self.give_up("the statistics of a norm", result[1:], [x])

    def _by_group(
        self, x: Tensor, dim: int, size: int, op: Callable[[int], ops.Op]
    ) -> tuple[Rows, ops.Op, ops.Value]:
        """For an operator that gives `size` numbers for each group on that axis."""
        value, rows = self.shadows.read_rows(x.movedim(dim, -1))
        return Rows.of_groups(rows.tokens, size), op(rows.width // x.shape[dim]), value

    def _on_amax(self, result: Tensor, x: Tensor, dims: Sequence[int] = (), *_: object) -> None:
        if len(dims) != 1:
            raise Unsupported("it is over several axes")
        self.shadows.define(result, *self._by_group(x, dims[0], 1, ops.Maximum))

    def _on_topk(
        self, result: tuple, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: object
    ) -> None:
        if not largest:
            raise Unsupported("it takes the smallest")
        shadows, (values, indices) = self.shadows, (each.movedim(dim, -1) for each in result)
        rows, op, source = self._by_group(x, dim, k, lambda groups: ops.TopK(groups, k))
        shadows.write(indices, rows, chosen := shadows.add(op, (source,), rows.width, indices))
        shadows.define(values, rows, ops.Take(rows.width // k), source, chosen)

    def _on_sort(
        self, result: tuple, x: Tensor, dim: int = -1, descending: bool = False, **_: object
    ) -> None:
        self._on_topk(result, x, x.shape[dim], dim, descending)

    def _read_indices(
        self, x: Tensor, dim: int, indices: Tensor
    ) -> tuple[Rows, Rows, list[ops.Value]]:
        """The rows of `x` and of its indices, and their values."""
        shadows, (x, indices) = self.shadows, (each.movedim(dim, -1) for each in (x, indices))
        if x.shape[:-1] != indices.shape[:-1]:
            raise Unsupported("its indices cover only a part")
        tokens = shadows.tokens(indices if shadows.is_traced(indices) else x)
        whole, own = (Rows.of_groups(tokens, each.shape[-1]) for each in (x, indices))
        return whole, own, [shadows.read(x, whole), shadows.read(indices, own)]

    def _on_gather(self, result: Tensor, x: Tensor, dim: int, indices: Tensor, **_: object) -> None:
        if not self.shadows.is_traced(indices):
            return self._move(result, torch.gather, (x, dim, indices), {})
        _whole, own, inputs = self._read_indices(x, dim, indices)
        op = ops.Take(own.width // indices.shape[dim])
        return self.shadows.define(result.movedim(dim, -1), own, op, *inputs)

    def _on_scatter(
        self,
        result: Tensor,
        x: Tensor,
        dim: int,
        indices: Tensor,
        new: Tensor | float,
        **more: object,
    ) -> None:
        new = new if isinstance(new, Tensor) else x.new_full(indices.shape, new)
        if more or new.shape != indices.shape:
            raise Unsupported("it is of an unusual kind")
        whole, own, inputs = self._read_indices(x, dim, indices)
        inputs.append(self.shadows.read(new.movedim(dim, -1), own))
        self.shadows.define(
            result.movedim(dim, -1), whole, ops.Scatter(own.width // indices.shape[dim]), *inputs
        )

    def _on_sum(
        self,
        result: Tensor,
        x: Tensor,
        dims: Sequence[int] | None = None,
        *_: object,
        mean: bool = False,
        **__: object,
    ) -> None:
        shadows, axes = self.shadows, sorted(dim % x.dim() for dim in dims or range(x.dim()))
        tokens = shadows.tokens(x)
        if any(np.diff(tokens, axis=axis).any() for axis in axes):
            if len(axes) > 1:
                raise Unsupported("it mixes tokens")
            return self._sum_tokens(result, x, axes[0], "mean" if mean else "total")
        size, after = prod(x.shape[axis] for axis in axes), prod(x.shape[axes[-1] + 1 :])
        in_place = tokens.reshape(prod(x.shape[: axes[0]]), -1)
        if in_place.shape[1] != size * after or np.diff(in_place).any():
            x, after = x.movedim(axes, [*range(-len(axes), 0)]), 1
        value, rows = shadows.read_rows(x)
        own = Rows.of_groups(rows.tokens.reshape(-1, size * after), after)
        sums = shadows.add(ops.Sum(own.width // after, size), (value,), own.width, result)
        if mean:
            return shadows.define(result, own, ops.Pointwise("div"), sums, shadows.read(size, own))
        return shadows.write(result, own, sums)

    def _on_mean(self, *arguments: Any, **_: object) -> None:
        self._on_sum(*arguments, mean=True)

    def _on_cumsum(self, result: Tensor, x: Tensor, dim: int, **_: object) -> None:
        self._sum_tokens(result, x, dim, "running")

    def _sum_tokens(self, result: Tensor, x: Tensor, dim: int, kind: Any) -> None:
        value, rows = self.shadows.read_rows(x.movedim(dim, -1))
        skipped = self.tokens - x.shape[dim]
        if skipped < 0 or (rows.tokens != np.arange(skipped, self.tokens)).any():
            raise Unsupported("it mixes tokens")
        if not self.whole:
            if not (self.counts and self.positions and kind == "running") or x.is_floating_point():
                raise Unsupported("it mixes tokens")
            # It counts tokens. As it generates, it adds the length of its cache to the last one's.
            own = result.movedim(dim, -1)
            return self.shadows.define(own, rows, ops.Pointwise("add"), value, self.positions)
        if kind == "running":
            result = result.movedim(dim, -1)
        else:  # every token has it, so it is taken for the first's
            rows = Rows(np.zeros(result.shape, np.int8))
        self.shadows.define(result, rows, ops.SpanSum(kind, skipped), value)

    def _on_mm(self, result: Tensor, a: Tensor, b: Tensor) -> None:
        self._on_bmm(result[None], a[None], b[None])

    def _on_bmm(self, result: Tensor, a: Tensor, b: Tensor) -> None:
        shadows = self.shadows
        if a.shape[2] == 1:
            return self.pointwise(result, "mul", a, b)
        if not shadows.is_traced(a):
            return self._on_bmm(result.mT, b.mT, a.mT)
        if shadows.is_traced(b):  # small matrices of each token's own
            self.pointwise(
                products := a.unsqueeze(3) * b.unsqueeze(1), "mul", a.unsqueeze(3), b.unsqueeze(1)
            )
            return self._on_sum(result, products, [2])
        value, rows = shadows.read_rows(a)
        own, matrices = Rows.of_groups(rows.tokens, b.shape[2]), tuple(map(Weight, b.mT))
        if rows.width == a.shape[2]:
            return shadows.define(result, own, ops.Linear(matrices), value)
        choices = torch.arange(len(a), device=a.device)[:, None, None]
        chosen = shadows.read(choices, Rows.of_groups(rows.tokens, 1))
        return shadows.define(result, own, ops.RoutedLinear(GroupedLinear(matrices)), value, chosen)

    def _call_in_torch(
        self, result: object, operator: Callable[..., Tensor], args: tuple, kwargs: dict
    ) -> None:
        """An operator that we lack stays torch's, if two tokens alone get what they got here."""
        shadows, places = (
            self.shadows,
            [at for at, x in enumerate(args) if self.shadows.is_traced(x)],
        )
        traced = sum(map(shadows.is_traced, tensors_in(*args, *kwargs.values())))
        if not isinstance(result, Tensor) or result.is_complex() or traced != len(places):
            raise Unsupported("there is no such operator")
        fixed, shapes, inputs = list(args), {}, []
        for at in places:
            tokens = shadows.tokens(x := args[at])
            axis = next((axis for axis in range(x.dim()) if np.diff(tokens, axis=axis).any()), 0)
            if x.shape[axis : axis + 1] != (self.tokens,):
                raise Unsupported("there is no such operator")
            inputs.append(x.movedim(axis, 0))
            fixed[at], shapes[at] = None, (axis, inputs[-1].shape[1:], x.dtype)
        axis = result.shape.index(self.tokens) if self.tokens in result.shape else 0

        def function(*rows: Tensor) -> Tensor:
            given = fixed.copy()
            for (at, (own, shape, dtype)), x in zip(shapes.items(), rows, strict=True):
                given[at] = x.to(dtype).reshape(-1, *shape).movedim(0, own)
            return operator(*given, **kwargs).movedim(axis, 0).reshape(len(rows[0]), -1)

        try:
            expected = result.movedim(axis, 0).reshape(self.tokens, -1)
            torch.testing.assert_close(function(*(x[[2, 0]] for x in inputs)), expected[[2, 0]])
        except (AssertionError, RuntimeError, IndexError):
            raise Unsupported("there is no such operator, and it may mix tokens") from None
        rows = Rows(np.arange(self.tokens, dtype=np.int8).repeat(expected.shape[1]))
        values = [shadows.read_rows(x)[0] for x in inputs]
        shadows.define(result.movedim(axis, 0), rows, ops.Torch(str(operator), function), *values)
