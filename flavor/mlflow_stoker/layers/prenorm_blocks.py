"""The pass that runs the blocks of an encoder of images or audio on the backend's operators, with
each activation and residual inside a linear's own call. The check at load decides if it stays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from ..backends.backend import Backend
from ..backends.kv_cache import LayerCache
from ..backends.metadata import AttentionMetadata
from ..backends.operands import Activation, AttentionOptions, Matrix, Norm
from .linear import Linear
from .recognition import activation_of, norm_of


class _Parts(NamedTuple):
    """The names that a pre-norm block may have for each of its parts."""

    attention: tuple[str, ...] = ("attention", "self_attn")
    attention_norm: tuple[str, ...] = (
        "layernorm_before",
        "norm1",
        "layer_norm1",
        "self_attn_layer_norm",
    )
    mlp_norm: tuple[str, ...] = ("layernorm_after", "norm2", "layer_norm2", "final_layer_norm")
    query: tuple[str, ...] = ("attention.q_proj", "self_attn.q_proj")
    key: tuple[str, ...] = ("attention.k_proj", "self_attn.k_proj")
    value: tuple[str, ...] = ("attention.v_proj", "self_attn.v_proj")
    output: tuple[str, ...] = ("attention.o_proj", "self_attn.out_proj")
    up: tuple[str, ...] = ("mlp.fc1", "fc1")
    activation: tuple[str, ...] = ("mlp.activation_fn", "mlp.activation", "activation_fn")
    down: tuple[str, ...] = ("mlp.fc2", "fc2")


@dataclass(frozen=True)
class _Block:
    """It stands in for a stock block's `forward`, unless there is a mask."""

    stock: Callable[..., Tensor]
    backend: Backend
    head_width: int
    attention_norm: Norm
    query: Matrix
    key: Matrix
    value: Matrix
    output: Matrix
    attention_scale: Tensor | None
    mlp_norm: Norm
    up: Matrix
    activation: Activation
    down: Matrix
    mlp_scale: Tensor | None
    first_only: bool = False  # only each image's first token is carried through

    def __call__(self, hidden_states: Tensor, *others: object, **named: object) -> Tensor:
        """`hidden_states` is [images, tokens, hidden]."""
        if any(isinstance(other, Tensor | tuple) for other in (*others, *named.values())):
            return self.stock(hidden_states, *others, **named)
        backend, (images, tokens, _) = self.backend, hidden_states.shape
        x = backend.norm(hidden_states, self.attention_norm)
        queries, keys, values = (
            backend.linear(x, matrix).view(images * tokens, -1, self.head_width)
            for matrix in (self.query, self.key, self.value)
        )
        metadata = AttentionMetadata(np.arange(images + 1) * tokens, np.full(images, tokens))
        options = AttentionOptions(self.head_width**-0.5, causal=False)
        x = backend.attention(queries, LayerCache(keys, values), metadata, options)
        x = x.view(images, tokens, -1)
        if self.first_only:
            x, hidden_states = x[:, :1], hidden_states[:, :1]
        hidden_states = self._added(
            x, self.output, self.attention_scale, hidden_states.contiguous()
        )
        x = backend.linear(
            backend.norm(hidden_states, self.mlp_norm), self.up, activation=self.activation
        )
        return self._added(x, self.down, self.mlp_scale, hidden_states)

    def _added(
        self, x: Tensor, matrix: Matrix, scale: Tensor | None, hidden_states: Tensor
    ) -> Tensor:
        if scale is None:
            return self.backend.linear(x, matrix, residual=hidden_states)
        return hidden_states.addcmul(self.backend.linear(x, matrix), scale)


def _fused(block: nn.Module, backend: Backend) -> _Block | None:
    if not (hasattr(block, "mlp") or hasattr(block, "fc1")):
        return None
    modules = dict(block.named_modules())
    found = {
        role: next((modules[name] for name in names if name in modules), None)
        for role, names in _Parts()._asdict().items()
    }
    operands: dict = {"head_width": getattr(found.pop("attention"), "head_dim", None)}
    for role, module in found.items():
        if module is not None and role.endswith("norm"):
            operands[role] = norm_of(module)
        elif module is not None and role == "activation":
            operands[role] = activation_of(module)
        else:
            operands[role] = module.matrix if isinstance(module, Linear) else None
    if any(operand is None for operand in operands.values()):
        return None
    operands |= {
        "attention_scale": getattr(modules.get("layer_scale1"), "lambda1", None),
        "mlp_scale": getattr(modules.get("layer_scale2"), "lambda1", None),
    }
    return _Block(block.forward, backend, **operands)


def fuse_prenorm_blocks(
    model: nn.Module, backend: Backend, *, first_only: bool = False
) -> Callable[[], None] | None:
    """Returns how to undo it, or None if the model has no such blocks."""
    blocks = {module: fused for module in model.modules() if (fused := _fused(module, backend))}
    for index, (module, fused) in enumerate(blocks.items(), 1):
        module.forward = replace(fused, first_only=first_only and index == len(blocks))

    def undo() -> None:
        for module in blocks:
            del module.forward

    return undo if blocks else None
