"""The pass that makes a norm, or whole blocks, one call of the backend.

With few rows, a step is bound by the number of calls rather than by arithmetic. Blocks are fused
with a way to undo it, in case the check at load finds the result wrong.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from ..backends.backend import Backend
from ..backends.metadata import AttentionMetadata
from ..backends.operands import DecoderBlock, EncoderBlock
from ..model_info import compat
from ..model_info.parts import DecoderParts, EncoderParts
from ..model_info.spec import ModelSpec
from .attention import AttentionLayer, ForwardContext
from .linear import Linear
from .recognition import activation_of, norm_of

Undo = Callable[[], None]


def fuse_norms(model: nn.Module, backend: Backend) -> None:
    """torch's own layer norm is one call already, and accelerate's hooks must stay."""
    for module in model.modules():
        if type(module) is nn.LayerNorm or compat.is_dispatched(module):
            continue
        if norm := norm_of(module):
            module.forward = partial(backend.norm, norm=norm)


def _operands(
    block: nn.Module, parts: DecoderParts | EncoderParts, calls_layers: bool
) -> dict[str, Any] | None:
    """Each part as the backend takes it, or None if there is one that it cannot."""
    found: dict[str, Any] = {}
    for role, name in zip(parts._fields, parts, strict=True):
        module = block.get_submodule(name)
        if role.endswith("norm"):
            found[role] = norm_of(module) if name else None
        elif role == "activation":
            found[role] = activation_of(module)
        elif isinstance(module, Linear):
            found[role] = module.matrix
        else:
            found[role] = module if calls_layers else None
        if name and found[role] is None:
            return None
    return found


def _stack(
    model: PreTrainedModel, spec: ModelSpec, kind: type, *, calls_layers: bool = False
) -> tuple[str, list[dict[str, Any]]]:
    """The name of the model's list of blocks, and their operands if all are of this kind."""
    name = next(iter(spec.blocks), "").rpartition(".")[0]
    found = []
    for index, block in model.get_submodule(name).named_children():
        parts = spec.blocks.get(f"{name}.{index}")
        if not (
            parts and isinstance(parts, kind) and (own := _operands(block, parts, calls_layers))
        ):
            return name, []
        found.append(own)
    return name, found


def fuse_decoder(
    model: PreTrainedModel, spec: ModelSpec, layers: Sequence[AttentionLayer], *, calls_layers: bool
) -> Undo | None:
    """The model's list of blocks becomes a list of one, which needs a ForwardContext. A backend
    that `calls_layers` can use a linear layer of any kind, such as one that is quantized or
    shared."""
    name, operands = _stack(model, spec, DecoderParts, calls_layers=calls_layers)
    # One call has one block table, and sliding layers may have their own.
    if len(operands) != len(layers) or len({layer.shape.sliding for layer in layers}) != 1:
        return None
    blocks = (
        DecoderBlock(**own, options=layer.options)
        for own, layer in zip(operands, layers, strict=True)
    )
    stock = model.get_submodule(name)
    model.set_submodule(name, nn.ModuleList([_DecoderStack(tuple(blocks), stock[0])]))
    return lambda: model.set_submodule(name, stock)


class _DecoderStack(nn.Module):
    def __init__(self, blocks: tuple[DecoderBlock, ...], first: nn.Module) -> None:
        super().__init__()
        self.blocks = blocks
        # Some models choose each layer's mask by this.
        self.attention_type = getattr(first, "attention_type", None)

    def forward(
        self,
        hidden_states: Tensor,  # [1, tokens, hidden]
        *_: object,
        stoker_step: ForwardContext,
        position_embeddings: tuple[Tensor, Tensor],
        **__: object,
    ) -> Tensor:
        step, angles = stoker_step, (table[0].contiguous() for table in position_embeddings)
        metadata = step.metadata.of_layer(self.blocks[0].options.window)
        return step.backend.decoder_blocks(
            hidden_states[0], self.blocks, step.cache.layers, metadata, *angles
        )[None]


def fuse_encoder(model: PreTrainedModel, spec: ModelSpec, backend: Backend) -> Undo | None:
    """The stock model still embeds a padded batch and pools it. Between the two, the real tokens
    run with no padding, for which the model needs the argument `stoker_metadata`."""
    name, operands = _stack(model, spec, EncoderParts)
    stack = model.get_submodule(name.rpartition(".")[0])
    if not operands or len(list(stack.children())) != 1:
        return None
    blocks = tuple(EncoderBlock(**own, heads=model.config.num_attention_heads) for own in operands)
    stack.forward = partial(_encoder_stack, backend, blocks)
    return lambda: delattr(stack, "forward")


def _encoder_stack(
    backend: Backend,
    blocks: tuple[EncoderBlock, ...],
    hidden_states: Tensor,  # [rows, width, hidden], padded on the right
    *_: object,
    stoker_metadata: AttentionMetadata,
    **__: object,
) -> BaseModelOutputWithPastAndCrossAttentions:
    real = np.arange(hidden_states.shape[1]) < stoker_metadata.sizes[:, None]
    places, padded = torch.from_numpy(np.flatnonzero(real)), hidden_states.flatten(0, 1)
    flat = backend.encoder_blocks(padded.index_select(0, places), blocks, stoker_metadata)
    padded = torch.zeros_like(padded).index_copy_(0, places, flat).view(hidden_states.shape)
    return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=padded)
