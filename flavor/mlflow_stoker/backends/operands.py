"""What a backend's operators are given, besides tensors of activations."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Activation = Literal["identity", "relu", "silu", "gelu", "gelu_tanh"]

NF4_GROUP = 64  # neighbouring inputs that share a scale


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

    values: Tensor  # [outputs, inputs]; in nf4 [outputs, inputs / 2], the first in the high bits
    bias: Tensor | None = None
    scales: Tensor | None = None  # int8: [outputs, 1]; nf4: [outputs, inputs / NF4_GROUP]
    levels: Tensor | None = None  # nf4: the 16 values that a code stands for

    @property
    def format(self) -> str:
        return str(self.values.dtype).removeprefix("torch.") if self.levels is None else "nf4"

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * (1 if self.levels is None else 2)

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    def unpacked(self) -> "Weight":
        return self

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """[outputs, inputs]."""
        values = self.values
        if self.levels is not None:
            values = self.levels[torch.stack([values >> 4, values & 15], -1).flatten(1).int()]
        if self.scales is not None:
            groups = values.unflatten(1, (self.scales.shape[1], -1))
            values = (groups * self.scales.unsqueeze(-1)).flatten(1)
        return values.to(dtype)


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
    """A term of the attention scores of whole sequences, which depends on a key's distance."""

    values: Tensor  # [tokens, heads, width]
    # For each distance, the column of `values`. The middle is for a key at the query's position,
    # and those after it are for earlier keys.
    columns: Tensor
    by_key: bool  # the values are the key's, and not the query's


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
