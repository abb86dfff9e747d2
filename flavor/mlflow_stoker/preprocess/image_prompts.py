"""Prompts for a model of images and text."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from hashlib import blake2b
from typing import Any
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
from ..model_info.vision import has_tower
from ..validation import nearest
from .image import dummy_image, read_image, to_arrays
from .prompts import Content, Forms, ImagePart, Message, Prompt, Renderer
from .tokenizer import require_text
from .truncation import TOO_LONG

# What a processor returns for the prompt as a whole.
_OF_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


class ImageItem(dict[str, np.ndarray]):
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


class MultiModalProcessor:
    """Each image is prepared on its own, so that rows about one image share the work."""

    def __init__(self, engine_config: EngineConfig, vision: VisionSpec) -> None:
        self._processor, self._vision = whole_processor(engine_config.checkpoint), vision
        self._settings, self._options = (
            engine_config.settings,
            engine_config.settings.image_options or {},
        )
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
            self.sample = self._prepared(dummy_image(0), b"sample", self._untiled)
        except Exception as error:
            given = " with these `image_options`" if self._options else ""
            raise CheckpointError(
                f"Its processor cannot prepare an image on its own{given}: {describe(error)}"
            ) from error
        body = build_meta_model(engine_config.checkpoint, Head.GENERATE).base_model
        self._rope_index: Callable[..., Any] | None = getattr(body, "get_rope_index", None)

    def read(self, cell: Any, name: str) -> ImageItem:
        content = cell.encode(errors="replace") if isinstance(cell, str) else cell
        known = None
        if isinstance(content, bytes):
            known = _digest(content, b"text" if isinstance(cell, str) else b"file")

        def prepare(image: Any) -> ImageItem:
            digest = known or _digest(image.tobytes(), b"%d,%d" % image.size)
            if (picture := self._shared(digest)) is None:
                colour = image if image.mode == "RGB" else image.convert("RGB")
                picture = self._prepared(colour, digest, self._options)
                with self._lock:
                    self._in_use[digest] = picture
            return picture

        limit = self._settings.max_image_pixels
        return (known and self._shared(known)) or read_image(cell, name, limit, prepare)

    def _shared(self, digest: bytes) -> ImageItem | None:
        with self._lock:
            return self._in_use.get(digest)

    def expanded(self, text: str, pictures: Sequence[ImageItem]) -> str:
        first, *rest = text.split(self.marker)
        if len(rest) != len(pictures):
            raise InputError(
                f"There are {len(pictures)} image(s), and the prompt has {len(rest)} of the "
                f"model's marker {self.marker!r}. A raw prompt needs one for each image. A chat "
                "template adds them, in users' messages."
            )
        return first + "".join(p.text + after for p, after in zip(pictures, rest, strict=True))

    def placed(self, tokens: Sequence[int], pictures: Sequence[ImageItem]) -> Placed:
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
        return self._call(text, dummy_image(0), self._untiled)

    def _call(self, text: str, image: Any, options: Mapping[str, Any], **more: Any) -> Any:
        return self._processor(
            text=[text],
            images=[image],
            images_kwargs=dict(options),
            add_special_tokens=False,
            return_tensors="pt",
            **more,
        )

    def _prepared(self, image: Any, digest: bytes, options: Mapping[str, Any]) -> ImageItem:
        output = self._call(self.marker, image, options, return_text_replacement_offsets=True)
        ((replaced,),) = output.pop("text_replacement_offsets")
        picture = ImageItem(to_arrays({n: v for n, v in output.items() if n not in _OF_TOKENS}))
        picture.digest, picture.text = digest, replaced["replacement"]
        picture.features = int((output["input_ids"] == self._vision.token).sum())
        if not picture.features:
            raise ValueError("it is too small to get a token")
        return picture

    def _positions(
        self, tokens: Sequence[int], is_feature: np.ndarray, pictures: Sequence[ImageItem]
    ) -> np.ndarray | None:
        """With multimodal RoPE, a patch has a position in time, height and width."""
        if self._rope_index is None:
            return None
        arguments = {"input_ids": np.array([tokens]), "mm_token_type_ids": is_feature[None] * 1}
        for name in inspect.signature(self._rope_index).parameters.keys() & pictures[0].keys():
            arguments[name] = np.concatenate([picture[name] for picture in pictures])
        positions, _ = self._rope_index(**{n: torch.from_numpy(a) for n, a in arguments.items()})
        return positions[:, 0].numpy()


_IMAGE = "\udfff"  # keeps an image's place in a turn's text. No valid text holds a lone surrogate


def make_renderer(engine_config: EngineConfig) -> Renderer:
    checkpoint, truncation = engine_config.checkpoint, engine_config.settings.truncation or "error"
    if has_tower(checkpoint):
        return ImageRenderer(engine_config, truncation)
    seq2seq = checkpoint.config.is_encoder_decoder
    return Renderer(
        checkpoint.tokenizer, engine_config.plan.max_context, truncation, seq2seq=seq2seq
    )


class ImageRenderer(Renderer):
    """Truncation cuts text, and never an image."""

    def __init__(self, engine_config: EngineConfig, truncation: str) -> None:
        tokenizer, context = engine_config.checkpoint.tokenizer, engine_config.plan.max_context
        super().__init__(tokenizer, context, truncation, seq2seq=False)
        self._max_images = engine_config.settings.max_images
        self.pictures = cache(
            lambda: MultiModalProcessor(engine_config, engine_config.spec.require_vision())
        )

    def raw(self, text: Content, reserve: int | None) -> Prompt:
        if isinstance(text, str):
            return super().raw(text, reserve)

        def tokenize(turns: list[list[str]], expanded: Callable[[str], str]) -> list[int]:
            joined = "".join(turns[0]).replace(_IMAGE, "")
            return self._encode(expanded(require_text(joined, "messages")))

        return replace(self._illustrated([text], [True], tokenize, reserve), continued=True)

    def chat(
        self,
        messages: list[Message],
        reserve: int | None,
        forms: Forms = lambda turns: [turns],
        /,
        **options: Any,
    ) -> Prompt:
        contents = [turn.get("content") or "" for turn in messages]
        if all(isinstance(content, str) for content in contents):
            return super().chat(messages, reserve, forms, **options)

        def tokenize(parts: list[list[str]], expanded: Callable[[str], str]) -> list[int]:
            turns = [
                {**turn, "content": "".join(own)} if turn.get("content") else turn
                for turn, own in zip(messages, parts, strict=True)
            ]
            given = {text: text for own in parts for text in own}
            ways = ([_in_parts(turn, given) for turn in form] for form in forms(turns))
            rendered = self._render(ways, options)
            return self._encode_chat(replace(rendered, text=expanded(rendered.text)))

        cuttable = [turn["role"] != "system" for turn in messages]
        prompt = self._illustrated(contents, cuttable, tokenize, reserve)
        continued = bool(options.get("continue_final_message"))
        return replace(prompt, continued=continued, templated=True)

    def _illustrated(
        self,
        contents: Sequence[Content],
        cuttable: Sequence[bool],
        tokenize: Callable[[list[list[str]], Callable[[str], str]], list[int]],
        reserve: int | None,
    ) -> Prompt:
        """`tokenize` is given the parts of each content, with `_IMAGE` for each of its images, and
        a function that puts the images' tokens in place of their markers."""
        turns = [[content] if isinstance(content, str) else content for content in contents]
        pictures = list(
            self._read([p for parts in turns for p in parts if isinstance(p, ImagePart)])
        )
        owners = [(at, p) for at, parts in enumerate(turns) for p in parts if isinstance(p, str)]

        def render(kept: list[str]) -> list[int]:
            texts = iter(kept)
            parts = [[next(texts) if isinstance(p, str) else _IMAGE for p in ps] for ps in turns]
            return tokenize(parts, lambda text: self.pictures().expanded(text, pictures))

        cut = [index for index, (turn, _) in enumerate(owners) if cuttable[turn]]
        tokens, truncated = self._fit([text for _, text in owners], cut, render, reserve)
        placed = self.pictures().placed(tokens, pictures)
        return Prompt(tokens, False, truncated, placed.media, placed.positions)

    def _read(self, images: list[ImagePart]) -> Iterator[ImageItem]:
        pictures, tokens = self.pictures(), 0
        if len(images) > self._max_images:
            raise InputError(f"There are {len(images)} images, and max_images={self._max_images}.")
        for image in images:
            yield (picture := pictures.read(image.cell, image.name))
            if (tokens := tokens + picture.features) >= self._max_context:
                raise TooLongError(
                    f"{TOO_LONG} Its images take {tokens} tokens or more, and max_context is "
                    f"{self._max_context}. Send fewer, or make them smaller with `image_options`."
                )

    def _adds_bos(self, text: str, *, templated: bool) -> bool:
        """Unlike a tokenizer, a processor adds the BOS that a chat template leaves out."""
        bos = self.tokenizer.bos_token
        return not (bos and text.startswith(bos))


def _in_parts(turn: Message, given: Mapping[str, str]) -> Message:
    """`given` has the texts as they came, which may know their template's words from its cells."""
    if _IMAGE not in turn.get("content", ""):
        return turn
    parts: list[Message] = []
    for text in turn["content"].split(_IMAGE):
        parts += [{"type": "text", "text": given.get(text, text)}] * bool(text)
        parts.append({"type": "image"})
    return turn | {"content": parts[:-1]}
