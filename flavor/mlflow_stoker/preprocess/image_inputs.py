"""The arguments of a model that classifies or embeds, for one image."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ..model_info.checkpoint import Checkpoint
from ..model_info.processors import image_processor
from .image import arrays_of, made_up

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageInputs:
    """A processor copies an image several times before it resizes it. So it is resized
    first, if that is seen to give the processor's own result."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._processor = processor = image_processor(checkpoint)
        self._mode, self._options = "RGB", dict[str, Any]()
        config = getattr(checkpoint.config, "vision_config", checkpoint.config)
        if getattr(config, "num_channels", 3) == 1:
            self._mode, self._options = "L", {"do_convert_rgb": False}
            for name in ("image_mean", "image_std"):  # which are often left at three equal values
                values = getattr(processor, name, None)
                if isinstance(values, list | tuple) and len(set(values)) == 1:
                    self._options[name] = values[0]
        self._resizes = False
        with suppress(Exception):  # it has a way of its own
            samples = made_up(0, (61, 97)), made_up(1, (83, 47))
            self._resizes = all(map(self._is_same_resized, samples))

    def __call__(self, image: "Image") -> dict[str, np.ndarray]:
        if self._mode == "L" and image.mode != "L":
            image = image.convert("L")
        return self._processed(self._resized(image) if self._resizes else image)

    def _processed(self, image: "Image") -> dict[str, np.ndarray]:
        image = image if image.mode == self._mode else image.convert(self._mode)
        return arrays_of(self._processor(images=[image], **self._options))

    def _resized(self, image: "Image") -> "Image":
        processor: Any = self._processor
        size: Any = processor.size.get("width"), processor.size.get("height")
        if edge := processor.size.get("shortest_edge"):
            edge = int(edge / (getattr(processor, "crop_pct", None) or 1))
            size = tuple(int(edge * side / min(image.size)) for side in image.size)
        return image.resize(size, processor.resample)

    def _is_same_resized(self, image: "Image") -> bool:
        image = image.convert(self._mode)
        own, ours = self._processed(image), self._processed(self._resized(image))
        return all(np.array_equal(own[name], ours[name]) for name in own)
