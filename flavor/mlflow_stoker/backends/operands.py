"""What a backend's operators are given, besides tensors of activations."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Activation = Literal["identity", "relu", "silu", "gelu", "gelu_tanh"]

NF4_GROUP = 64  # neighbouring inputs that share a scale
MOST_OUTLIERS = 8  # columns of a matrix that have remainders
_SMALLEST_GROUP = 32  # into which a larger one is cut


class Matrix(Protocol):
    """A linear layer in the form that one backend multiplies by."""

    @property
    def inputs(self) -> int: ...

    @property
    def outputs(self) -> int: ...

    def unpacked(self) -> "Weight": ...


@dataclass(frozen=True, eq=False)
class Weight:
    """A linear layer as checkpoints store it. It is also the reference backend's Matrix."""

    # [outputs, inputs] of a float type, int8 or float8_e4m3fn. Or codes of 4 bits as uint8
    # [outputs, inputs / 2], the first of each two in the high bits.
    values: Tensor
    bias: Tensor | None = None
    # [outputs, groups] in float32 or 16 bits. Groups are equal runs of the columns of `values`.
    scales: Tensor | None = None
    levels: Tensor | None = None  # nf4: the 16 values that a code stands for
    # [outputs, groups] in the type of `values`: the code of zero, if not 8 in int4 or 0 in int8.
    zeros: Tensor | None = None
    order: Tensor | None = None  # int32 [inputs]: the input that each column multiplies
    # int8: a few columns, as int64, and in bfloat16 [outputs, those] what their codes lack.
    outliers: Tensor | None = None
    remainders: Tensor | None = None

    @property
    def format(self) -> str:
        """A float type's name, "int8", "fp8", "int4", or "nf4" for any table of levels."""
        if self.values.dtype == torch.uint8:
            return "int4" if self.levels is None else "nf4"
        name = str(self.values.dtype).removeprefix("torch.")
        return "fp8" if name == "float8_e4m3fn" else name

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * (2 if self.values.dtype == torch.uint8 else 1)

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def nbytes(self) -> int:
        parts = (self.values, self.scales, self.zeros, self.order, self.remainders)
        return sum(part.nbytes for part in parts if part is not None)

    def unpacked(self) -> "Weight":
        return self

    def copied(self, device: torch.device | str, dtype: torch.dtype) -> "Weight":
        """Contiguous. The type is that of its bias, and of values that are not quantized."""
        cast = {"bias": dtype, "values": dtype if self.scales is None else None}
        parts = {
            name: part.to(device, cast.get(name), copy=True, memory_format=torch.contiguous_format)
            for name, part in vars(self).items()
            if part is not None
        }
        return Weight(**parts)

    def rows(self, rows: list[int] | slice) -> "Weight":
        names = "values", "bias", "scales", "zeros", "remainders"
        parts = {name: getattr(self, name) for name in names}
        return replace(self, **{name: x[rows] for name, x in parts.items() if x is not None})

    def covering(self, inputs: range, step: int = 1) -> slice:
        """The fewest columns with these inputs among them, at which it can be cut."""
        step = max(step, self.inputs // self.values.shape[1])
        if self.scales is not None and (self.scales.shape[1] > 1 or self.levels is not None):
            step = self.inputs // self.scales.shape[1]
            if step % _SMALLEST_GROUP == 0 and self.levels is None:
                step = _SMALLEST_GROUP
        return slice(inputs.start // step * step, -(-inputs.stop // step) * step)

    def columns(self, columns: slice) -> "Weight":
        """As `covering` gave them. Each piece of a group that is cut has the group's scale.
        Remainders are left behind."""
        start, stop, _ = columns.indices(self.inputs)
        if stop - start == self.inputs:
            return self
        assert self.order is None
        paired = self.inputs // self.values.shape[1]
        parts = {"values": self.values[:, start // paired : stop // paired]}
        for name, grid in (("scales", self.scales), ("zeros", self.zeros)):
            if grid is not None and grid.shape[1] > 1:
                piece = gcd(group := self.inputs // grid.shape[1], start, stop)
                pieces = grid.repeat_interleave(group // piece, 1)
                parts[name] = pieces[:, start // piece : stop // piece]
        return replace(self, **parts, outliers=None, remainders=None)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs]. Scaled in float32, and rounded once."""
        values = self.values
        if self.scales is None:
            return values.to(dtype)
        if values.dtype == torch.uint8:
            values = torch.stack([values >> 4, values & 15], -1).flatten(1)
        if self.levels is not None:
            values = self.levels[values.int()]
        groups = values.to(torch.float32, copy=True).unflatten(1, (self.scales.shape[1], -1))
        if self.outliers is not None and self.remainders is not None:
            groups[:, 0].index_add_(1, self.outliers, self.remainders.float())
        if self.zeros is not None:
            groups -= self.zeros.unsqueeze(-1)
        elif self.format == "int4":
            groups -= 8
        values = groups.mul_(self.scales.unsqueeze(-1)).flatten(1).to(dtype)
        return values if self.order is None else values[:, self.order.argsort()]


@dataclass(frozen=True, eq=False)
class GroupedLinear:
    """Linear layers of one shape, such as one of each expert. Each token chooses some."""

    matrices: tuple[Matrix, ...]
    gates: tuple[Matrix, ...] | None = None
    activation: Activation = "identity"


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm, or with `centred` a layer norm."""

    gain: Tensor
    epsilon: float
    bias: Tensor | None = None
    centred: bool = False


class RelativeBias(NamedTuple):
    """A term of the attention scores, which depends on a key's distance."""

    values: Tensor  # [tokens, heads, width]
    # For each distance, the column of `values`. The middle is for a key at the query's position,
    # and those after it are for earlier keys.
    columns: Tensor
    by_key: bool  # the values are the key's, and not the query's. It needs whole sequences


@dataclass(frozen=True, eq=False)
class AttentionOptions:
    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value
    causal: bool = True  # if not, and there is no cache, a window reaches both ways
    biases: tuple[RelativeBias, ...] = ()


class Recurrence(NamedTuple):
    """Linear attention, which covers state-space layers and the delta rule. At each token a head's
    state S, of [key width, value width], changes as follows. All is float32.

        S *= exp(decay * rates)
        S += outer(key, value), or with a strength, S += outer(key, strength * (value - key @ S))
        output = query @ S
    """

    queries: Tensor  # [tokens, key heads, key width]; neighbouring heads share a key head
    keys: Tensor
    values: Tensor  # [tokens, heads, value width]
    decay: Tensor  # [tokens, heads, 1 or key width]
    strength: Tensor | None = None  # [tokens, heads, 1]
    rates: Tensor | None = None  # [heads, key width]
