"""Models that read images, and their size for the planner, which counts in tokens: encoders of
images, and language models with a vision tower."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..errors import SettingsError
from ..planning.footprint import Footprint
from ..settings import Settings
from . import compat
from .checkpoint import Checkpoint
from .processors import declared_for_images
from .quantization.bitsandbytes import stored_quantization
from .spec import ModelSpec, VisionSpec
from .units import is_linear, outputs_of, units_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# A model in stages is counted as if it were as wide throughout as at its last, on patches of this
# size. That is more than any of its stages holds.
_STAGED_PATCH = 16
_USUAL_SIDE = 224
KEPT_FEATURES = 2**25  # numbers, of images that the tower has encoded
_LONGEST_SIDE = 2**14  # a larger `size` is an area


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


def has_tower(checkpoint: Checkpoint) -> bool:
    return checkpoint.is_image_text and not checkpoint.config.is_encoder_decoder


def with_vision(spec: ModelSpec, checkpoint: Checkpoint, settings: Settings) -> ModelSpec:
    """The check at load may still find that the model cannot be given images."""
    declared, config = declared_for_images(checkpoint), checkpoint.config
    token, tower = (getattr(config, name, None) for name in ("image_token_id", "vision_config"))
    if spec.footprint.path == "encode" or not has_tower(checkpoint):
        cause = "it is not a decoder with a vision tower"
    elif spec.unsupported_reason:
        cause = spec.unsupported_reason
    elif declared is None:
        cause = "its checkpoint has no preprocessor_config.json"
    elif not find_spec("PIL"):
        cause = "Pillow, of the extra `images`, is not installed"
    elif not settings.max_images:
        cause = "`max_images` is 0"
    elif "mm_encoder_outputs" not in spec.inputs.arguments or token is None or tower is None:
        cause = (
            f"in transformers {version('transformers')}, its class does not take the features of "
            "an image in the place of tokens"
        )
    else:
        # Token types are how such a class is told which tokens attend both ways.
        vision = VisionSpec(token, bidirectional="token_type_ids" in spec.inputs.arguments)
        work = _activations(declared | (settings.image_options or {}), tower)
        overrun = _image_tokens(config, tower) if vision.bidirectional else 0
        footprint = replace(spec.footprint, tower=work + KEPT_FEATURES, overrun=overrun)
        return replace(spec, footprint=footprint, vision=vision)
    if settings.image_options:
        raise SettingsError(f"`image_options` does not apply to this model: {cause}.")
    return spec.without_images(cause)


def _image_tokens(config: Any, tower: Any) -> int:
    """Of one tile. A model that does not pool its patches has one for each."""
    side = largest(getattr(tower, "image_size", 1024)) // largest(getattr(tower, "patch_size", 16))
    return getattr(config, "mm_tokens_per_image", side**2)


def _activations(processor: Mapping[str, Any], tower: Any) -> int:
    """The numbers that the tower holds for the largest image that the processor gives."""
    side = largest(processor.get("size") or getattr(tower, "image_size", 1024))
    pixels = processor.get("max_pixels") or (side if side > _LONGEST_SIDE else side**2)
    tile = largest(processor.get("max_image_size") or side) ** 2
    if "do_image_splitting" in processor:  # tiles, and then the whole image as one more
        pixels = pixels + tile if processor["do_image_splitting"] else tile
    elif grids := processor.get("image_grid_pinpoints"):
        pixels += max(height * width for height, width in grids)
    elif processor.get("crop_to_patches") or processor.get("do_pan_and_scan"):
        pixels *= 1 + (
            processor.get("max_patches") or processor.get("pan_and_scan_max_num_crops") or 4
        )
    patches = pixels // largest(getattr(tower, "patch_size", 16)) ** 2
    hidden = getattr(tower, "embed_dim", None) or getattr(tower, "hidden_size", 1024)
    return 3 * pixels + patches * (8 * hidden + 3 * getattr(tower, "intermediate_size", 4 * hidden))
