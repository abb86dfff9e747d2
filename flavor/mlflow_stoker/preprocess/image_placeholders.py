"""The images in a language model's prompt: the text that stands for each, and their places."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from ..engine.media import Media
from ..errors import CheckpointError, InputError, SettingsError, describe
from ..model_info.engine_config import EngineConfig
from ..model_info.meta_model import build_meta_model
from ..model_info.processors import whole_processor
from ..model_info.spec import VisionSpec
from ..validation import nearest
from .image import arrays_of, made_up, read_image

# What a processor returns for the prompt as a whole.
_OF_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


class Picture(dict[str, np.ndarray]):
    """One image's arguments for the vision tower."""

    digest: bytes
    text: str  # which takes the place of the marker in a prompt
    features: int  # how many of that text's tokens the tower's features replace


@dataclass(frozen=True)
class Placed:
    media: tuple[Media, ...]
    positions: np.ndarray | None


def _digest(content: bytes, kind: bytes) -> bytes:
    return blake2b(content, digest_size=16, person=kind).digest()


class Pictures:
    """Each image is prepared on its own, so that rows about one image share the work."""

    def __init__(self, engine_config: EngineConfig, vision: VisionSpec) -> None:
        self._processor, self._vision = whole_processor(engine_config.checkpoint), vision
        self._settings, self._options = (
            engine_config.settings,
            engine_config.settings.image_options or {},
        )
        self._in_use: WeakValueDictionary[bytes, Picture] = WeakValueDictionary()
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
            self.sample = self._prepared(made_up(0), b"sample", self._untiled)
        except Exception as error:
            given = " with these `image_options`" if self._options else ""
            raise CheckpointError(
                f"Its processor cannot prepare an image on its own{given}: {describe(error)}"
            ) from error
        body = build_meta_model(engine_config.checkpoint, "generate").base_model
        self._rope_index: Callable[..., Any] | None = getattr(body, "get_rope_index", None)

    def read(self, cell: Any, name: str) -> Picture:
        content = cell.encode(errors="replace") if isinstance(cell, str) else cell
        known = None
        if isinstance(content, bytes):
            known = _digest(content, b"text" if isinstance(cell, str) else b"file")

        def prepare(image: Any) -> Picture:
            digest = known or _digest(image.tobytes(), b"%d,%d" % image.size)
            if (picture := self._shared(digest)) is None:
                colour = image if image.mode == "RGB" else image.convert("RGB")
                picture = self._prepared(colour, digest, self._options)
                with self._lock:
                    self._in_use[digest] = picture
            return picture

        limit = self._settings.max_image_pixels
        return (known and self._shared(known)) or read_image(cell, name, limit, prepare)

    def _shared(self, digest: bytes) -> Picture | None:
        with self._lock:
            return self._in_use.get(digest)

    def expanded(self, text: str, pictures: Sequence[Picture]) -> str:
        first, *rest = text.split(self.marker)
        if len(rest) != len(pictures):
            raise InputError(
                f"There are {len(pictures)} image(s), and the prompt has {len(rest)} of the "
                f"model's marker {self.marker!r}. A raw prompt needs one for each image. A chat "
                "template adds them, in users' messages."
            )
        return first + "".join(p.text + after for p, after in zip(pictures, rest, strict=True))

    def placed(self, tokens: Sequence[int], pictures: Sequence[Picture]) -> Placed:
        is_feature = np.array(tokens) == self._vision.token
        places, ends = np.flatnonzero(is_feature), np.cumsum([p.features for p in pictures])
        if len(places) != ends[-1]:
            token = self._processor.tokenizer.convert_ids_to_tokens(self._vision.token)
            raise InputError(f"Text beside an image may not hold {token!r}, which stands for one.")
        media = tuple(
            Media(picture.digest, picture, own, self._vision.bidirectional)
            for picture, own in zip(pictures, np.split(places, ends[:-1]), strict=True)
        )
        return Placed(media, self._positions(tokens, is_feature, pictures))

    def stock_inputs(self, text: str) -> Mapping[str, Any]:
        """The processor's own result for a text about the `sample`, for the check at load."""
        return self._call(text, made_up(0), self._untiled)

    def _call(self, text: str, image: Any, options: Mapping[str, Any], **more: Any) -> Any:
        return self._processor(
            text=[text],
            images=[image],
            images_kwargs=dict(options),
            add_special_tokens=False,
            return_tensors="pt",
            **more,
        )

    def _prepared(self, image: Any, digest: bytes, options: Mapping[str, Any]) -> Picture:
        output = self._call(self.marker, image, options, return_text_replacement_offsets=True)
        ((replaced,),) = output.pop("text_replacement_offsets")
        picture = Picture(arrays_of({n: v for n, v in output.items() if n not in _OF_TOKENS}))
        picture.digest, picture.text = digest, replaced["replacement"]
        picture.features = int((output["input_ids"] == self._vision.token).sum())
        if not picture.features:
            raise ValueError("it is too small to get a token")
        return picture

    def _positions(
        self, tokens: Sequence[int], is_feature: np.ndarray, pictures: Sequence[Picture]
    ) -> np.ndarray | None:
        """With multimodal RoPE, a patch has a position in time, height and width."""
        if self._rope_index is None:
            return None
        arguments = {"input_ids": np.array([tokens]), "mm_token_type_ids": is_feature[None] * 1}
        for name in inspect.signature(self._rope_index).parameters.keys() & pictures[0].keys():
            arguments[name] = np.concatenate([picture[name] for picture in pictures])
        positions, _ = self._rope_index(**{n: torch.from_numpy(a) for n, a in arguments.items()})
        return positions[:, 0].numpy()
