"""A checkpoint's own processor, which prepares images or audio for its model."""

import inspect
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..errors import CheckpointError
from .checkpoint import Checkpoint

if TYPE_CHECKING:
    import transformers

CONFIGS = ("processor_config.json", "preprocessor_config.json")
_FOR_AUDIO = ("av", "soxr")


def declared_for_images(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """The image processor's settings as they are stored: on their own, or inside a processor's."""
    whole, own = map(checkpoint.json, CONFIGS)
    declared = (whole or {}).get("image_processor") or own
    return None if declared is None or "sampling_rate" in declared else declared


def why_no_images(checkpoint: Checkpoint) -> str | None:
    if not find_spec("PIL"):
        return "Images need Pillow. Install mlflow-stoker with the extra `images`."
    if declared_for_images(checkpoint) is None:
        return f"The checkpoint has no {CONFIGS[1]}. Save its image processor into the same folder."
    return None


def image_processor(checkpoint: Checkpoint) -> "transformers.BaseImageProcessor":
    """Pillow's form of it if there is one, so that answers do not depend on whether torchvision
    is installed."""
    if cause := why_no_images(checkpoint):
        raise CheckpointError(cause)
    # In transformers 5.17, the package's own name for it is withheld without torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with checkpoint.reading("image processor"):
        return AutoImageProcessor.from_pretrained(
            checkpoint.folder, backend="pil", **checkpoint.options
        )


def declared_for_audio(checkpoint: Checkpoint) -> dict[str, Any] | None:
    whole, own = (checkpoint.json(name) or {} for name in CONFIGS)
    declared = whole.get("feature_extractor") or whole.get("audio_processor") or own
    return declared if "sampling_rate" in declared else None


def audio_processor(checkpoint: Checkpoint) -> "transformers.SequenceFeatureExtractor":
    import transformers

    if not all(map(find_spec, _FOR_AUDIO)):
        raise CheckpointError(
            "Audio needs PyAV and soxr. Install mlflow-stoker with the extra `audio`."
        )
    if declared_for_audio(checkpoint) is None:
        raise CheckpointError(
            f"The checkpoint has no {CONFIGS[1]}. Save its feature extractor into the same folder."
        )
    with checkpoint.reading("feature extractor"):
        return transformers.AutoFeatureExtractor.from_pretrained(
            checkpoint.folder, **checkpoint.options
        )


def media_packages(checkpoint: Checkpoint) -> set[str]:
    """What its inputs need. A model that is logged for text may have no processor that loads."""
    if declared_for_audio(checkpoint) and not declared_for_images(checkpoint):
        return set(_FOR_AUDIO)
    try:
        needs_torchvision = getattr(image_processor(checkpoint), "backend", "") == "torchvision"
    except CheckpointError:
        return set()
    return {"pillow", "torchvision"} if needs_torchvision else {"pillow"}


def whole_processor(checkpoint: Checkpoint) -> "transformers.ProcessorMixin":
    """That of a model of images and text. Its parts for video and audio are left out, since they
    may need torchvision or torchaudio."""
    import transformers

    parts = {"image_processor": image_processor(checkpoint), "tokenizer": checkpoint.tokenizer}
    with checkpoint.reading("processor"):
        declared = checkpoint.json(CONFIGS[0]) or {}
        stock = getattr(transformers, declared.get("processor_class", ""), None)
        stock = stock or transformers.PROCESSOR_MAPPING[type(checkpoint.stock_config)]
        stock = _without_torchvision(stock, parts["image_processor"])

        def check_part(self: Any, name: str, part: Any) -> None:
            if part is not None:
                stock.check_argument_for_proper_class(self, name, part)

        kind = type(stock.__name__, (stock,), {"check_argument_for_proper_class": check_part})
        named = inspect.signature(stock).parameters
        options = {name: value for name, value in declared.items() if name in named}
        return kind(**options | dict.fromkeys(stock.get_attributes()) | parts)


def _without_torchvision(kind: type, images: object) -> "type[transformers.ProcessorMixin]":
    """A processor's class may be withheld only because its module imports a helper from the
    torchvision form of its image processor. The Pillow form has the same helpers."""
    if not getattr(kind, "is_dummy", False):
        return kind
    pillow = type(images).__module__
    sys.modules[twin := pillow.replace("_pil_", "_")] = sys.modules[pillow]
    try:
        module = import_module(pillow.replace("image_processing_pil_", "processing_"))
    finally:
        del sys.modules[twin]
    return getattr(module, kind.__name__)
