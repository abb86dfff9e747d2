"""A shorter way through the commonest kind of decoder block, for the CPU.

When few rows decode, a step is bound by the number of operators rather than by arithmetic. This
does a pre-norm block with RoPE and a gated MLP in about a third as many. Blocks are matched by
their parts, not their class, and the result is used only if it agrees with the stock block.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention.step import Options, Step
from .linears import LinearSlice

_BLOCK = {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm"}
_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
_HEAD_NORMS = {"q_norm", "k_norm"}
_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def _parts(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_children()}


def has_fusable_shape(block: Any) -> bool:
    return (
        _parts(block) == _BLOCK
        and _parts(block.self_attn) - _HEAD_NORMS == _ATTENTION
        and _parts(block.mlp) == _MLP
        and hasattr(block.input_layernorm, "variance_epsilon")
        and hasattr(block.self_attn, "head_dim")
    )


def fuse_blocks(model: Any, options: list[Options]) -> Callable[[], None] | None:
    """`options` is what each layer asked of attention in a stock pass. Returns the function that
    undoes the change, or None if the model has no such blocks."""
    blocks = [module for module in model.modules() if has_fusable_shape(module)]
    linears = [linear for b in blocks for linear in (b.self_attn.q_proj, b.mlp.up_proj)]
    if len(blocks) != len(options) or not all(isinstance(x, LinearSlice) for x in linears):
        return None
    for block, asked in zip(blocks, options, strict=True):
        block.forward = _Fused(block, asked, last=block is blocks[-1]).forward

    def undo() -> None:
        for block in blocks:
            del block.forward

    return undo


def _rms_norm(norm: Any) -> Callable[[Tensor], Tensor]:
    width = norm.weight.numel()
    gain = norm.weight * math.sqrt(width)
    floor = torch.tensor(math.sqrt(norm.variance_epsilon * width))
    return lambda x: (x * gain).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))


class _Fused:
    def __init__(self, block: Any, options: Options, *, last: bool) -> None:
        attention, mlp = block.self_attn, block.mlp
        self._stock = block.forward
        self._options = options
        self._last = last
        self._width = attention.head_dim
        self._heads = attention.q_proj.out_features // self._width
        self._key_heads = attention.k_proj.out_features // self._width
        self._norms = _rms_norm(block.input_layernorm), _rms_norm(block.post_attention_layernorm)
        self._head_norms = [
            getattr(attention, n) for n in ("q_norm", "k_norm") if hasattr(attention, n)
        ]
        self._qkv, self._out = attention.q_proj.whole.forward, attention.o_proj.forward
        self._gate_up, self._down = mlp.up_proj.whole.forward, mlp.down_proj.forward
        silu = "SiLU" in type(mlp.act_fn).__name__
        self._activate = (lambda x: F.silu(x, inplace=True)) if silu else mlp.act_fn

    def forward(self, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """`states` is [1, tokens, hidden]."""
        step: Step | None = kwargs.get("stoker_step")
        if step is None:
            return self._stock(states, *args, **kwargs)
        tokens, heads, key_heads = states.shape[1], self._heads, self._key_heads
        qkv = self._qkv(self._norms[0](states)).view(tokens, -1, self._width)
        turning, value = qkv.split_with_sizes([heads + key_heads, key_heads], 1)
        if self._head_norms:
            parts = turning.split_with_sizes([heads, key_heads], 1)
            turning = torch.cat(
                [norm(p) for norm, p in zip(self._head_norms, parts, strict=True)], 1
            )
        cos, sin = self._angles(step, *kwargs["position_embeddings"])
        turned = turning.roll(self._width // 2, -1).mul_(sin).addcmul_(turning, cos)
        query, key = turned.split_with_sizes([heads, key_heads], 1)
        attended = step(query, key, value, self._options).view(1, tokens, -1)
        if not self._last or step.read is None:
            return self._mix(states, attended)
        # Of the other tokens, nothing more is needed than the keys and values just stored.
        read = torch.from_numpy(step.read)
        return states.index_copy(1, read, self._mix(states[:, read], attended[:, read]))

    def _mix(self, states: Tensor, attended: Tensor) -> Tensor:
        states = self._out(attended).add_(states)
        gate, up = self._gate_up(self._norms[1](states)).chunk(2, -1)
        return self._down(self._activate(gate) * up).add_(states)

    def _angles(self, step: Step, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, 1, width], with the signs of RoPE's rotation folded into the sines."""
        if id(sin) not in step.shared:
            first, second = sin.transpose(0, 1).chunk(2, -1)
            step.shared[id(sin)] = cos.transpose(0, 1), torch.cat([-first, second], -1)
        return step.shared[id(sin)]
