"""Makes a whole fused decoder one call of the backend, in place of the stock `forward`.

Reading the weights empties the processor's caches at every step, so each line of Python then runs
cold. For one row of a small model, the stock wrappers and their operators take a fifth of the time.
"""

import torch
from transformers import PreTrainedModel

from ..backends.operands import DecoderModel
from .linear import Linear
from .recognition import norm_of

_TABLE = 4096  # positions whose angles are computed once


def whole_model(model: PreTrainedModel, max_context: int, *, prefiltered: bool) -> DecoderModel:
    """Raises if the model lacks one of the usual parts. It may do more than call them, which only
    a comparison of its logits can show."""
    body, embed = model.get_decoder(), model.get_input_embeddings()
    (stack,), norm, head = body.layers, norm_of(body.norm), model.get_output_embeddings()
    if norm is None or not isinstance(head, Linear):
        raise TypeError("its last norm or its head is of another kind")
    positions = torch.arange(min(max_context, _TABLE))[None]
    angles = torch.stack(body.rotary_emb(embed(torch.tensor([[0]])), positions), 2)[0]
    table = embed.get_parameter("weight").data
    return DecoderModel(table, angles, stack.blocks, norm, head.matrix, prefiltered)
