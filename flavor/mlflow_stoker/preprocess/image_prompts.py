"""Prompts for a model of images and text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from ..errors import InputError, TooLongError
from ..model_info.engine_config import EngineConfig
from ..model_info.vision_language import has_tower
from .image_placeholders import Picture, Pictures
from .prompts import Content, Forms, Image, Message, Prompt, Prompter
from .tokenizer import TOO_LONG, require_text

_IMAGE = "\udfff"  # keeps an image's place in a turn's text. No valid text holds a lone surrogate


def prompter_for(engine_config: EngineConfig) -> Prompter:
    checkpoint, truncation = engine_config.checkpoint, engine_config.settings.truncation or "error"
    if has_tower(checkpoint):
        return ImagePrompter(engine_config, truncation)
    seq2seq = checkpoint.config.is_encoder_decoder
    return Prompter(
        checkpoint.tokenizer, engine_config.plan.max_context, truncation, seq2seq=seq2seq
    )


class ImagePrompter(Prompter):
    """Truncation cuts text, and never an image."""

    def __init__(self, engine_config: EngineConfig, truncation: str) -> None:
        tokenizer, context = engine_config.checkpoint.tokenizer, engine_config.plan.max_context
        super().__init__(tokenizer, context, truncation, seq2seq=False)
        self._max_images = engine_config.settings.max_images
        self.pictures = cache(lambda: Pictures(engine_config, engine_config.spec.require_vision()))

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
        pictures = list(self._read([p for parts in turns for p in parts if isinstance(p, Image)]))
        owners = [(at, p) for at, parts in enumerate(turns) for p in parts if isinstance(p, str)]

        def render(kept: list[str]) -> list[int]:
            texts = iter(kept)
            parts = [[next(texts) if isinstance(p, str) else _IMAGE for p in ps] for ps in turns]
            return tokenize(parts, lambda text: self.pictures().expanded(text, pictures))

        cut = [index for index, (turn, _) in enumerate(owners) if cuttable[turn]]
        tokens, truncated = self._fit([text for _, text in owners], cut, render, reserve)
        placed = self.pictures().placed(tokens, pictures)
        return Prompt(tokens, False, truncated, placed.media, placed.positions)

    def _read(self, images: list[Image]) -> Iterator[Picture]:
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
