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
    """Linear layers of one shape, such as one of each expert. Each takes a group of the rows."""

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


@dataclass(frozen=True, eq=False)
class AttentionOptions:
    scale: float
    window: int | None = None  # how many tokens a query sees, itself included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value
    causal: bool = True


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


@dataclass(frozen=True, eq=False)
class DecoderBlock:
    """RMS norm, attention with rotary positions, RMS norm, gated MLP: Llama's and its kin's.

    A backend that does not repack weights may find, for a Matrix, the model's own layer to call.
    """

    attention_norm: Norm
    query: Matrix
    key: Matrix
    value: Matrix
    query_norm: Norm | None  # of each head
    key_norm: Norm | None
    options: AttentionOptions
    output: Matrix
    mlp_norm: Norm
    gate: Matrix
    up: Matrix
    activation: Activation
    down: Matrix


@dataclass(frozen=True, eq=False)
class DecoderModel:
    """A whole model of such blocks, from token ids to logits."""

    table: Tensor  # [vocabulary, hidden]
    angles: Tensor  # [positions, 2, width]: cosines, then sines, in the type of the arithmetic
    blocks: tuple[DecoderBlock, ...]
    norm: Norm
    head: Matrix
    prefiltered: bool = False  # the plan has room for an int8 copy of the head


@dataclass(frozen=True, eq=False)
class EncoderBlock:
    """Attention, layer norm, MLP, layer norm: BERT's and its kin's."""

    query: Matrix
    key: Matrix
    value: Matrix
    heads: int
    output: Matrix
    attention_norm: Norm
    up: Matrix
    activation: Activation
    down: Matrix
    mlp_norm: Norm
