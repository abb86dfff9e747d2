"""Every operator in plain torch, on any device and in any type. This is their specification.

Other backends inherit from it, so an operator that they do not replace runs as it is written here.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from . import recurrences
from .backend import OptionalPass
from .kv_cache import LayerCache
from .metadata import AttentionMetadata
from .operands import (
    Activation,
    AttentionOptions,
    DecoderBlock,
    DecoderModel,
    EncoderBlock,
    GroupedLinear,
    Matrix,
    Norm,
    Recurrence,
    Weight,
)
from .tiles import tiles_of

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class ReferenceBackend:
    description = "plain torch"
    passes: tuple[OptionalPass, ...] = ()

    def pack(self, weight: Weight) -> Matrix:
        return weight

    def linear(
        self,
        x: Tensor,  # [..., inputs]
        matrix: Matrix,
        *,
        gate: Matrix | None = None,
        activation: Activation = "identity",
        residual: Tensor | None = None,
    ) -> Tensor:
        activate, y = ACTIVATIONS[activation], _product(x, matrix.unpacked())
        y = activate(y) if gate is None else activate(_product(x, gate.unpacked())) * y
        return y if residual is None else residual + y

    def grouped_linear(self, x: Tensor, grouped: GroupedLinear, sizes: Tensor) -> Tensor:
        """`x` is [rows, inputs]: `sizes[0]` rows for the first matrix, then the second's."""
        gates = grouped.gates or [None] * len(grouped.matrices)
        outputs = [
            self.linear(rows, matrix, gate=gate, activation=grouped.activation)
            for rows, matrix, gate in zip(
                x.split(sizes.tolist()), grouped.matrices, gates, strict=True
            )
            if len(rows)
        ]
        return torch.cat([x.new_empty(0, grouped.matrices[0].outputs), *outputs])

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.centred:
            x = x - x.mean(-1, keepdim=True)
        y = x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.gain
        return y if norm.bias is None else y + norm.bias

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is [tokens, heads, width], and `cos` and `sin` are [tokens, width]."""
        low, high = x.chunk(2, -1)
        return x * cos.unsqueeze(1) + torch.cat([-high, low], -1) * sin.unsqueeze(1)

    def attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        metadata: AttentionMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        """`queries` and the result are [tokens, heads, width]. The cache already holds the keys
        and values of these tokens. Neighbouring heads share a key head."""
        outputs = []
        for tile in tiles_of(metadata, options.window, options.causal, cache.keys):
            query = tile.queries(queries)
            key, value = (tile.gather(part, like=query) for part in (cache.keys, cache.values))
            if options.softcap or options.sinks is not None:
                sinks = None if options.sinks is None else tile.by_head(options.sinks, like=query)
                output = _weights(query, key, tile.visible, options, sinks).to(value.dtype) @ value
            else:  # the same, without the matrix of scores
                output = F.scaled_dot_product_attention(
                    query, key, value, tile.visible, scale=options.scale
                )
            outputs.append(tile.by_token(output))
        return torch.cat(outputs)

    def convolution(
        self, x: Tensor, taps: Tensor, states: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Of each channel over time, in float32. `x` and the result are [tokens, channels], `taps`
        is [n, channels], and `states` has each slot's last n - 1 inputs. The step's segments run
        in order, so that one may start from what an earlier one left."""
        return recurrences.convolution(x, taps, states, metadata)

    def scan(self, recurrence: Recurrence, states: Tensor, metadata: AttentionMetadata) -> Tensor:
        """[tokens, heads, value width]. `states` is [slots, heads, key width, value width], and
        is carried as in `convolution`."""
        return recurrences.scan(recurrence, states, metadata)

    def decoder_blocks(
        self,
        hidden_states: Tensor,  # [tokens, hidden]
        blocks: tuple[DecoderBlock, ...],
        caches: tuple[LayerCache, ...],
        metadata: AttentionMetadata,
        cos: Tensor,
        sin: Tensor,
    ) -> Tensor:
        for block, cache in zip(blocks, caches, strict=True):
            x = self.norm(hidden_states, block.attention_norm)
            queries, keys, values = (
                self.linear(x, matrix).unflatten(1, (-1, cos.shape[1]))
                for matrix in (block.query, block.key, block.value)
            )
            if block.query_norm and block.key_norm:
                queries, keys = (
                    self.norm(queries, block.query_norm),
                    self.norm(keys, block.key_norm),
                )
            cache.store(metadata, self.rotary(keys, cos, sin), values)
            attended = self.attention(
                self.rotary(queries, cos, sin), cache, metadata, block.options
            )
            hidden_states = self.linear(attended.flatten(1), block.output, residual=hidden_states)

            x = self.norm(hidden_states, block.mlp_norm)
            inner = self.linear(x, block.up, gate=block.gate, activation=block.activation)
            hidden_states = self.linear(inner, block.down, residual=hidden_states)
        return hidden_states

    def decoder_model(
        self,
        tokens: list[int],
        sampled: list[int],
        model: DecoderModel,
        caches: tuple[LayerCache, ...],
        metadata: AttentionMetadata,
        *,
        greedy: bool = False,
    ) -> Tensor:
        """The logits after the last token of each span in `sampled`, widened to float32."""
        cos, sin = model.angles[metadata.positions].unbind(1)
        hidden_states = model.table[tokens].to(cos.dtype)
        hidden_states = self.decoder_blocks(hidden_states, model.blocks, caches, metadata, cos, sin)
        last = hidden_states[metadata.query_start_loc[1:][sampled] - 1]
        return self.linear(self.norm(last, model.norm), model.head).float()

    def encoder_blocks(
        self, hidden_states: Tensor, blocks: tuple[EncoderBlock, ...], metadata: AttentionMetadata
    ) -> Tensor:
        for block in blocks:
            queries, keys, values = (
                self.linear(hidden_states, matrix).unflatten(1, (block.heads, -1))
                for matrix in (block.query, block.key, block.value)
            )
            options = AttentionOptions(queries.shape[2] ** -0.5, causal=False)
            attended = self.attention(queries, LayerCache(keys, values), metadata, options)
            hidden_states = self.linear(attended.flatten(1), block.output, residual=hidden_states)
            hidden_states = self.norm(hidden_states, block.attention_norm)

            inner = self.linear(hidden_states, block.up, activation=block.activation)
            hidden_states = self.norm(
                self.linear(inner, block.down, residual=hidden_states), block.mlp_norm
            )
        return hidden_states


def _product(x: Tensor, weight: Weight) -> Tensor:
    bias = None if weight.bias is None else weight.bias.to(x.dtype)
    return F.linear(x, weight.dequantized(x.dtype), bias)


def _weights(
    query: Tensor, key: Tensor, visible: Tensor, options: AttentionOptions, sinks: Tensor | None
) -> Tensor:
    scores = (query @ key.mT).float() * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = torch.where(visible, scores, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores).expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1).narrow(-1, 0, key.shape[-2])
