"""The images in a language model's prompt: the text that stands for each, and their places."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from ..engine.request import Media
from ..errors import CheckpointError, InputError, SettingsError, TooLongError, describe
from ..model_info.checkpoint import Head
from ..model_info.engine_config import EngineConfig
from ..model_info.meta_model import build_meta_model
from ..model_info.processors import whole_processor
from ..model_info.spec import VisionSpec
from ..validation import nearest
from .image import dummy_image, read_image, to_arrays
from .truncation import TOO_LONG

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BatchFeature

# What a processor returns for the prompt as a whole.
_OF_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


Options = Mapping[str, Any]


class ImagePart:
    """Not a dataclass, which pydantic would turn into a dict."""

    def __init__(self, cell: object, name: str) -> None:
        self.cell, self.name = cell, name  # the name is what a refusal calls it


class ImageItem(dict[str, np.ndarray]):
    """One image's arguments for the vision tower."""

    digest: bytes
    text: str  # which takes the place of the marker in a prompt
    features: int  # how many of that text's tokens the tower's features replace


def _digest(content: bytes, kind: bytes) -> bytes:
    return blake2b(content, digest_size=16, person=kind).digest()


class MultiModalProcessor:
    """Each image is prepared on its own, so that rows about one image share the work."""

    def __init__(self, config: EngineConfig, vision: VisionSpec) -> None:
        self._processor, self._vision = whole_processor(config.checkpoint), vision
        self._settings, self._options = config.settings, config.settings.image_options or {}
        self._in_use: WeakValueDictionary[bytes, ImageItem] = WeakValueDictionary()
        self._lock = threading.Lock()
        known = list(self._processor.image_processor.valid_kwargs.__annotations__)
        for name in self._options.keys() - known:
            raise SettingsError(
                f"The image processor has no option {name!r} (`image_options`). "
                f"{nearest(name, known)}"
            )
        # Not cut into tiles, of which some processors make a dozen however small the image.
        self._untiled = self._options | {name: False for name in _TILING if name in known}
        try:
            self.marker: str = self._processor.image_token
            self.sample = self._process(dummy_image(0), b"sample", self._untiled)
        except Exception as error:
            given = " with these `image_options`" if self._options else ""
            raise CheckpointError(
                f"Its processor cannot prepare an image on its own{given}: {describe(error)}"
            ) from error
        body = build_meta_model(config.checkpoint, Head.GENERATE).base_model
        self._rope_index: Callable[..., Any] | None = getattr(body, "get_rope_index", None)

    def read(self, images: Sequence[ImagePart], max_context: int) -> list[ImageItem]:
        """The images of one prompt, of which none is decoded once they fill the context."""
        if len(images) > (most := self._settings.max_images):
            raise InputError(f"There are {len(images)} images, and max_images={most}.")
        items: list[ImageItem] = []
        for image in images:
            items.append(self._read(image.cell, image.name))
            if (tokens := sum(item.features for item in items)) >= max_context:
                raise TooLongError(
                    f"{TOO_LONG} Its images take {tokens} tokens or more, and max_context is "
                    f"{max_context}. Send fewer, or make them smaller with `image_options`."
                )
        return items

    def _read(self, cell: object, name: str) -> ImageItem:
        content = cell.encode(errors="replace") if isinstance(cell, str) else cell
        known = None
        if isinstance(content, bytes):
            known = _digest(content, b"text" if isinstance(cell, str) else b"file")

        def prepare(image: Image) -> ImageItem:
            digest = known or _digest(image.tobytes(), b"%d,%d" % image.size)
            if (item := self._find_in_use(digest)) is None:
                colour = image if image.mode == "RGB" else image.convert("RGB")
                item = self._process(colour, digest, self._options)
                with self._lock:
                    self._in_use[digest] = item
            return item

        limit = self._settings.max_image_pixels
        return (known and self._find_in_use(known)) or read_image(cell, name, limit, prepare)

    def _find_in_use(self, digest: bytes) -> ImageItem | None:
        with self._lock:
            return self._in_use.get(digest)

    def expand_markers(self, text: str, items: Sequence[ImageItem]) -> str:
        first, *rest = text.split(self.marker)
        if len(rest) != len(items):
            raise InputError(
                f"There are {len(items)} image(s), and the prompt has {len(rest)} of the "
                f"model's marker {self.marker!r}. A raw prompt needs one for each image. A chat "
                "template adds them, in users' messages."
            )
        return first + "".join(item.text + after for item, after in zip(items, rest, strict=True))

    def locate_images(
        self, tokens: Sequence[int], items: Sequence[ImageItem]
    ) -> tuple[tuple[Media, ...], np.ndarray | None]:
        """A request's `media` and `positions`. With multimodal RoPE, a patch has a position in
        time, height and width."""
        is_feature = np.array(tokens) == self._vision.token
        places, ends = np.flatnonzero(is_feature), np.cumsum([item.features for item in items])
        if len(places) != ends[-1]:
            token = self._processor.tokenizer.convert_ids_to_tokens(self._vision.token)
            raise InputError(f"Text beside an image may not hold {token!r}, which stands for one.")
        media = tuple(
            Media(item.digest, item, own, self._vision.bidirectional)
            for item, own in zip(items, np.split(places, ends[:-1]), strict=True)
        )
        if self._rope_index is None:
            return media, None
        arguments = {"input_ids": np.array([tokens]), "mm_token_type_ids": is_feature[None] * 1}
        for name in inspect.signature(self._rope_index).parameters.keys() & items[0].keys():
            arguments[name] = np.concatenate([item[name] for item in items])
        positions, _ = self._rope_index(**{n: torch.from_numpy(a) for n, a in arguments.items()})
        return media, positions[:, 0].numpy()

    def stock_inputs(self, text: str) -> Mapping[str, Any]:
        """The processor's own result for a text about the `sample`, for the check at load."""
        return self._call(text, dummy_image(0), self._untiled)

    def _call(self, text: str, image: Image, options: Options, **more: bool) -> BatchFeature:
        return self._processor(
            text=[text],
            images=[image],
            images_kwargs=dict(options),
            add_special_tokens=False,
            return_tensors="pt",
            **more,
        )

    def _process(self, image: Image, digest: bytes, options: Options) -> ImageItem:
        output = self._call(self.marker, image, options, return_text_replacement_offsets=True)
        ((replaced,),) = output.pop("text_replacement_offsets")
        item = ImageItem(to_arrays({n: v for n, v in output.items() if n not in _OF_TOKENS}))
        item.digest, item.text = digest, replaced["replacement"]
        item.features = int((output["input_ids"] == self._vision.token).sum())
        if not item.features:
            raise ValueError("it is too small to get a token")
        return item
