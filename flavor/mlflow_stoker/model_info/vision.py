"""The size of a model that reads images, for the planner, which counts in tokens."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from ..planning.footprint import Footprint
from . import compat
from .checkpoint import Checkpoint
from .processors import declared_for_images
from .quantization.bitsandbytes import stored_quantization
from .units import is_linear, outputs_of, units_of

# A model in stages is counted as if it were as wide throughout as at its last, on patches of this
# size. That is more than any of its stages holds.
_STAGED_PATCH = 16
_USUAL_SIDE = 224


def image_footprint(checkpoint: Checkpoint, model: PreTrainedModel) -> Footprint:
    """Its context is the patches of one image."""
    config = getattr(model.config, "vision_config", model.config)
    patches = _patches(declared_for_images(checkpoint) or {}, config)
    return encoder_footprint(checkpoint, model, config, patches)


def encoder_footprint(
    checkpoint: Checkpoint,
    model: PreTrainedModel,
    config: PreTrainedConfig,
    positions: int,
    held_by_row: int = 0,
) -> Footprint:
    matrices = [module for module in model.modules() if is_linear(module)]
    widths = [getattr(config, name, None) for name in ("hidden_size", "hidden_sizes", "hidden_dim")]
    hidden = max(map(largest, filter(None, widths)), default=1024)
    return Footprint(
        units=tuple(units_of(model, checkpoint, generates=False)),
        path="encode",
        dtype=checkpoint.dtype,
        hidden=hidden,
        intermediate=max([hidden, *map(outputs_of, matrices)]),
        heads=largest(getattr(config, "num_attention_heads", 1)),
        largest_matrix=max((matrix.weight.numel() for matrix in matrices), default=0),
        context=positions,
        held_by_row=held_by_row,
        context_limit=None,
        explicit_scores=not compat.supports_sdpa(model),
        quantization=stored_quantization(checkpoint),
    )


def _patches(processor: Mapping[str, Any], config: PreTrainedConfig) -> int:
    cropped = processor.get("do_center_crop", True) and processor.get("crop_size")
    side = cropped or processor.get("size") or getattr(config, "image_size", _USUAL_SIDE)
    patch = None if hasattr(config, "depths") else getattr(config, "patch_size", None)
    return (largest(side) // largest(patch or _STAGED_PATCH)) ** 2 + 1


def largest(value: Any) -> int:
    """Of a size that a config gives as a number, a list or a dict."""
    if isinstance(value, Mapping):
        value = list(value.values())
    return max(filter(None, value)) if isinstance(value, list | tuple) else value
