"""Prompts for generation: chat templates, and fitting into the context."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from ..engine.request import Media
from ..errors import InputError, TooLongError, describe
from .chat_template import ControlTokens, Rendered
from .tokenizer import copy_backend, encode_texts, require_text
from .truncation import (
    CHARACTERS_PER_TOKEN,
    CHUNK,
    MOST_COUNTED,
    TOO_LONG,
    TRUNCATION_REMEDY,
    clip,
    measure,
    too_many_characters,
)

DEFAULT_MAX_TOKENS = 256


class ImagePart:
    """Not a dataclass, which pydantic would turn into a dict."""

    def __init__(self, cell: Any, name: str) -> None:
        self.cell, self.name = cell, name  # the name is what a refusal calls it


Content = str | list[str | ImagePart]  # a list, if it has images
Message = dict[str, Any]
# Given turns, the ways to put them to the template. The first that it accepts is used.
Forms = Callable[[list[Message]], Iterable[list[Message]]]


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: tuple[int, ...]
    continued: bool  # the output carries on from this text, rather than opening a new turn
    truncated: bool = False
    media: tuple[Media, ...] = ()
    positions: np.ndarray | None = field(default=None, compare=False)  # as in a Request
    templated: bool = False  # the chat template made it, so the end of a turn ends the output


class Renderer:
    """`reserve` is the room that the output needs: the row's `max_tokens`, or None if it takes
    whatever is left."""

    def __init__(self, tokenizer: Any, max_context: int, truncation: str, *, seq2seq: bool) -> None:
        self.tokenizer = tokenizer
        self._max_context = max_context
        self._truncation = truncation
        self._seq2seq = seq2seq  # input and output each have a context of their own
        self.backend = copy_backend(tokenizer)
        self.has_template = bool(tokenizer.chat_template)
        self._control_tokens = ControlTokens(tokenizer, self.backend)
        self._most = max_context  # tokens of a prompt
        self._reserve_name = "max_tokens"

    def with_reserve_name(self, reserve_name: str) -> Self:
        """A renderer whose refusals call `max_tokens` what the caller does."""
        other = copy.copy(self)
        other._reserve_name = reserve_name
        return other

    def with_left_truncation(self, count: int | None) -> Self:
        """A renderer that keeps the end of a prompt: `count` tokens, or else as many as fit."""
        other = copy.copy(self)
        other._truncation, other._most = "left", count or self._max_context
        return other

    def without_limit(self) -> Self:
        """A renderer for counting, which neither cuts nor refuses a prompt that is too long."""
        other = copy.copy(self)
        other._truncation, other._most = "error", max(MOST_COUNTED, self._max_context)
        other._max_context = other._most
        return other

    def check_reserve(self, reserve: int | None) -> None:
        if reserve is not None and reserve > self._max_context - (not self._seq2seq):
            name = self._reserve_name
            why = f"{name}={reserve} does not fit in max_context={self._max_context}"
            if self._seq2seq:
                raise InputError(f"{why}. Lower `{name}`.")
            raise TooLongError(f"{TOO_LONG} It has no room, because {why}. Lower `{name}`.")

    def room_after(self, prompt: Prompt) -> int:
        return self._max_context - (0 if self._seq2seq else len(prompt.tokens))

    def raw(self, text: Content, reserve: int | None) -> Prompt:
        assert isinstance(text, str), "only a model with a vision tower has a task with images"
        tokens, truncated = self._fit([text], [0], lambda texts: self._encode(texts[0]), reserve)
        return Prompt(tokens, not self._seq2seq, truncated)

    def tokens(self, tokens: Sequence[int], reserve: int | None) -> Prompt:
        """A prompt that the caller has tokenized."""
        size = self.backend.get_vocab_size()
        if not tokens or not all(0 <= token < size for token in tokens):
            raise InputError(f"A tokenized prompt needs one or more ids from 0 to {size - 1}.")
        limit = self._limit(len(tokens), reserve)
        kept = tokens[-limit:] if self._truncation == "left" else tokens[:limit]
        return Prompt(tuple(kept), not self._seq2seq, len(kept) < len(tokens))

    def chat(
        self,
        messages: list[Message],
        reserve: int | None,
        forms: Forms = lambda turns: [turns],
        /,
        **options: Any,
    ) -> Prompt:
        """Truncation cuts the text of the turns, never the template, the system message or what
        `forms` adds."""
        if any(isinstance(turn.get("content"), list) for turn in messages):
            raise InputError("This model reads only text, and the `content` has an image.")

        def render(texts: list[str]) -> list[int]:
            turns = [
                {**turn, "content": text} if turn.get("content") else turn
                for turn, text in zip(messages, texts, strict=True)
            ]
            return self._encode_chat(self._render(forms(turns), options))

        cuttable = [index for index, turn in enumerate(messages) if turn["role"] != "system"]
        texts = [turn.get("content") or "" for turn in messages]
        tokens, truncated = self._fit(texts, cuttable, render, reserve)
        continued = bool(options.get("continue_final_message"))
        return Prompt(tokens, continued, truncated, templated=True)

    def _render(self, forms: Iterable[list[Message]], options: dict[str, Any]) -> Rendered:
        template = partial(self.tokenizer.apply_chat_template, tokenize=False)
        options = {"add_generation_prompt": True, **options}
        for turns in forms:
            try:
                return self._control_tokens.render(template, turns, options)
            except Exception as error:
                reason = describe(error)
        raise InputError(f"The model's chat template refused these messages: {reason}")

    def _adds_bos(self, text: str, *, templated: bool) -> bool:
        return not templated  # a template adds its own

    def _encode_chat(self, rendered: Rendered) -> list[int]:
        self._refuse_if_huge(text := require_text(rendered.text, "messages"))
        return self._control_tokens.encode(rendered, special=self._adds_bos(text, templated=True))

    def _refuse_if_huge(self, text: str) -> None:
        """Before it is tokenized whole. Tools, earlier calls and system messages are never cut,
        so a prompt that may be truncated can be too long as well."""
        context, cuts = self._max_context, self._truncation != "error"
        characters = context * CHARACTERS_PER_TOKEN
        if len(text) > (4 * (characters + CHUNK) if cuts else characters):
            raise too_many_characters(len(text), context)
        most = 4 * (context + CHUNK) if cuts else context + CHUNK // 64  # chunks split words
        if len(text) > CHUNK and (tokens := measure(self.backend, text, most)[1]) > most:
            raise TooLongError(
                f"{TOO_LONG} It has about {tokens} tokens or more, and max_context={context}. "
                f"{'Only the text of its turns can be cut.' if cuts else TRUNCATION_REMEDY}"
            )

    def _encode(self, text: str) -> list[int]:
        self._refuse_if_huge(text)
        special = self._adds_bos(text, templated=False)
        tokens = encode_texts(self.backend, [text], special=special)[0].ids
        bos = self.tokenizer.bos_token_id
        if special and tokens[:2] == [bos, bos] and text.count(self.tokenizer.bos_token) == 1:
            plain = self.backend.encode("a").ids
            return tokens[1:] if plain[0] == bos else tokens  # the text brought its own BOS
        return tokens

    def _fit(
        self,
        texts: list[str],
        cuttable: list[int],
        render: Callable[[list[str]], list[int]],
        reserve: int | None,
    ) -> tuple[tuple[int, ...], bool]:
        characters = sum(map(len, texts))
        if self._truncation == "error" and characters > self._max_context * CHARACTERS_PER_TOKEN:
            raise too_many_characters(characters, self._max_context)
        kept = [clip(text, self._max_context, self._truncation) for text in texts]
        order = cuttable if self._truncation == "left" else cuttable[::-1]
        if self._truncation != "error" and characters > CHUNK:
            self._drop_the_surplus(kept, order[::-1])
        tokens, stride = render(kept), 1
        if not tokens:
            raise InputError("The prompt has no tokens.")
        limit = self._limit(len(tokens), reserve, [kept[index] for index in cuttable])
        while (before := len(tokens)) > limit:
            excess = (before - limit) * stride
            for index in order:
                kept[index], excess = self._cut(kept[index], excess)
            if not any(kept[index] for index in order):
                cause = f"Only {limit} tokens of max_context={self._max_context} are left"
                remedy = f"Lower `{self._reserve_name}`"
                if limit == self._most < self._max_context:
                    cause = f"truncate_prompt_tokens={limit} leaves only {limit} tokens"
                    remedy = "Raise `truncate_prompt_tokens`"
                raise TooLongError(
                    f"{TOO_LONG} {cause} for the prompt, and the chat template and system "
                    "message take them all. "
                    f"{remedy}, or shorten the system message."
                )
            tokens = render(kept)
            stride = 1 if len(tokens) < before else 2 * stride  # the template left that text out
        return tuple(tokens), kept != texts

    def _drop_the_surplus(self, texts: list[str], keep_first: list[int]) -> None:
        """Leave about two contexts of text, so that what cannot be kept is never tokenized."""
        tokens, left = 2 * self._max_context, self._truncation == "left"
        characters = tokens * CHARACTERS_PER_TOKEN
        for index in keep_first:
            text = texts[index]
            read, count = measure(self.backend, text, tokens, from_end=left)
            if (read := min(read, characters)) < len(text):
                texts[index] = text[len(text) - read :] if left else text[:read]
            tokens, characters = tokens - count if read < characters else -1, characters - read

    def _cut(self, text: str, excess: int) -> tuple[str, int]:
        """The text less `excess` tokens, and how many more are still to be cut."""
        if excess <= 0 or not text:
            return text, max(excess, 0)
        offsets = encode_texts(self.backend, [text], offsets=True)[0].offsets
        if excess >= len(offsets):
            return "", excess - len(offsets)
        if self._truncation == "left":
            return text[max(offsets[excess - 1][1], 1) :], 0
        return text[: min(offsets[-excess][0], len(text) - 1)], 0

    def _default_reserve(self, length: int, cuttable: list[str] | None) -> int:
        """The room to make for an output of no stated length. `cuttable` is None if all is."""
        context = self._max_context
        room = min(DEFAULT_MAX_TOKENS, context // 2)
        if self._truncation == "error" or context - length >= room / 4:
            return 1  # a prompt that leaves room for a short answer is worth more whole
        if cuttable is not None:
            fixed = length - sum(map(len, encode_texts(self.backend, cuttable)))
            room = min(room, (context - fixed) * 3 // 4)  # a long system message takes from both
        return max(room, 1)

    def _limit(self, length: int, reserve: int | None, cuttable: list[str] | None = None) -> int:
        """How many tokens the prompt may have. Refuses a longer one unless it may be cut."""
        context, name = self._max_context, self._reserve_name
        self.check_reserve(reserve)
        limit = context
        if not self._seq2seq:
            limit -= self._default_reserve(length, cuttable) if reserve is None else reserve
        if length <= limit or self._truncation != "error":
            return min(limit, self._most)
        if length < context:
            raise TooLongError(
                f"{TOO_LONG} It has {length} tokens and {name} is {reserve}, which "
                f"together exceed max_context={context}. Lower `{name}` to {context - length}, "
                "or load with `truncation` set to 'left' or 'right'."
            )
        beside = f" beside {name}={reserve}" if reserve and not self._seq2seq else ""
        raise TooLongError(
            f"{TOO_LONG} It has {length} tokens, and max_context={context} allows "
            f"{limit}{beside}. {TRUNCATION_REMEDY}"
        )
