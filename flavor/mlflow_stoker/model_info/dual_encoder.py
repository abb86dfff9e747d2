"""Models such as CLIP and SigLIP, which have one encoder of texts and one of images."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ..planning.footprint import Footprint
from .checkpoint import Checkpoint
from .spec import DualSpec, Inputs, ModelSpec
from .vision import image_footprint

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def read_dual_spec(checkpoint: Checkpoint, model: PreTrainedModel, text: Footprint) -> ModelSpec:
    """A step has texts or images, and is planned for the larger. One image may overrun it."""
    images, config = image_footprint(checkpoint, model), model.config.get_text_config()
    sizes = {name: max(getattr(text, name), getattr(images, name)) for name in ("hidden", "heads")}
    width = getattr(model.config, "projection_dim", None) or getattr(config, "projection_size", 0)
    sigmoid = hasattr(model, "logit_bias")
    dual = DualSpec(width or config.hidden_size, images.context, sigmoid, text.context * sigmoid)
    footprint = replace(text, **sizes, overrun=images.context)
    return ModelSpec((), Inputs(frozenset(), config.vocab_size, None), None, footprint, dual=dual)
