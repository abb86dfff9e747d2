"""The kinds of block that can be fused, each known by its parts and never by its class.

A match only makes a block a candidate: the check at load decides.
"""

from typing import NamedTuple

from torch import nn


class DecoderParts(NamedTuple):
    """Where a pre-norm block with rotary positions and a gated MLP keeps each of its parts."""

    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str = ""
    key_norm: str = ""
    output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    activation: str = "mlp.act_fn"
    down: str = "mlp.down_proj"


class EncoderParts(NamedTuple):
    """Where a post-norm block keeps each of its parts."""

    query: str
    key: str
    value: str
    output: str
    attention_norm: str
    up: str
    activation: str
    down: str
    mlp_norm: str


_SPELLINGS = (
    DecoderParts(),
    DecoderParts(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"),
    EncoderParts(
        *("attention.self.query", "attention.self.key", "attention.self.value"),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "intermediate.intermediate_act_fn"),
        *("output.dense", "output.LayerNorm"),
    ),
    EncoderParts(
        *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm"),
        *("ffn.lin1", "ffn.activation"),
        *("ffn.lin2", "output_layer_norm"),
    ),
)


def parts_of(block: nn.Module) -> DecoderParts | EncoderParts | None:
    """None if it lacks a part, or has weights beyond them."""
    modules = {name for name, _ in block.named_modules()}
    tensors = [name for name, _ in (*block.named_parameters(), *block.named_buffers())]
    for parts in _SPELLINGS:
        within = tuple(f"{part}." for part in parts)
        if modules >= set(parts) and all(name.startswith(within) for name in tensors):
            return parts
    return None
