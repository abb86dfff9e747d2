"""Prompts for generation: chat templates, and fitting into the context."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from tokenizers import Tokenizer

from ..engine.request import Media
from ..errors import InputError, TooLongError, describe
from . import truncation
from .chat_template import ControlTokens, MaskedPrompt, Message
from .multimodal import ImagePart, MultiModalProcessor
from .tokenizer import copy_backend, encode_text, encode_texts, require_text
from .truncation import CHARACTERS_PER_TOKEN, CHUNK, MOST_COUNTED, TOO_LONG, TRUNCATION_REMEDY

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DEFAULT_MAX_TOKENS = 256
_IMAGE = "\udfff"  # keeps an image's place in a turn's text. No valid text holds a lone surrogate


Content = str | list[str | ImagePart]  # a list, if it has images
# Given turns, the ways to put them to the template. The first that it accepts is used.
Forms = Callable[[list[Message]], Iterable[list[Message]]]

Expand = Callable[[str], str]  # puts the images' tokens in place of their markers


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: tuple[int, ...]
    continued: bool  # the output carries on from this text, rather than opening a new turn
    truncated: bool = False
    media: tuple[Media, ...] = ()
    positions: np.ndarray | None = field(default=None, compare=False)  # as in a Request
    templated: bool = False  # the chat template made it, so the end of a turn ends the output


@dataclass(eq=False)
class Renderer:
    """Makes prompts that fit. Truncation cuts text, and never an image.

    `reserve` is the room that the output needs: the row's `max_tokens`, or None if it takes
    whatever is left.
    """

    tokenizer: PreTrainedTokenizerBase
    backend: Tokenizer
    control_tokens: ControlTokens
    max_context: int
    side: str
    seq2seq: bool  # input and output each have a context of their own
    images: Callable[[], MultiModalProcessor] | None = None
    most: int | None = None  # tokens of a prompt, if fewer than fit
    reserve_name: str = "max_tokens"  # as the caller knows it, for refusals

    @classmethod
    def of(
        cls, tokenizer: PreTrainedTokenizerBase, max_context: int, side: str, *, seq2seq: bool
    ) -> Self:
        backend = copy_backend(tokenizer)
        return cls(
            tokenizer, backend, ControlTokens(tokenizer, backend), max_context, side, seq2seq
        )

    def keep_last(self, count: int | None) -> Self:
        """A renderer that obeys `truncate_prompt_tokens`, where -1 is as many as fit."""
        if count is None:
            return self
        return replace(self, side="left", most=None if count == -1 else count)

    def without_limit(self) -> Self:
        """A renderer for counting, which neither cuts nor refuses a prompt that is too long."""
        return replace(self, side="error", max_context=max(MOST_COUNTED, self.max_context))

    def image_processor(self) -> MultiModalProcessor:
        """It is made on first use, and raises if the model cannot be given images."""
        if self.images is None:
            raise InputError("This model reads only text, and the `content` has an image.")
        return self.images()

    def check_reserve(self, reserve: int | None) -> None:
        if reserve is not None and reserve > self.max_context - (not self.seq2seq):
            name = self.reserve_name
            why = f"{name}={reserve} does not fit in max_context={self.max_context}"
            if self.seq2seq:
                raise InputError(f"{why}. Lower `{name}`.")
            raise TooLongError(f"{TOO_LONG} It has no room, because {why}. Lower `{name}`.")

    def room_after(self, prompt: Prompt) -> int:
        return self.max_context - (0 if self.seq2seq else len(prompt.tokens))

    def raw(self, content: Content, reserve: int | None) -> Prompt:
        def tokenize(parts: list[list[str]], expand: Expand | None) -> list[int]:
            text = "".join(parts[0])
            if expand:
                text = expand(require_text(text.replace(_IMAGE, ""), "messages"))
            return self._encode_raw(text)

        return self._build([content], [True], tokenize, reserve, continued=not self.seq2seq)

    def tokens(self, tokens: Sequence[int], reserve: int | None) -> Prompt:
        """A prompt that the caller has tokenized."""
        size = self.backend.get_vocab_size()
        if not tokens or not all(0 <= token < size for token in tokens):
            raise InputError(f"A tokenized prompt needs one or more ids from 0 to {size - 1}.")
        kept = truncation.keep(tokens, self._limit(len(tokens), reserve), self.side)
        return Prompt(tuple(kept), not self.seq2seq, len(kept) < len(tokens))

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

        def tokenize(parts: list[list[str]], expand: Expand | None) -> list[int]:
            # Joining one text would lose what a `Composed` knows of it.
            texts = ("".join(own) if len(own) > 1 else own[0] for own in parts)
            turns = [
                {**turn, "content": text} if turn.get("content") else turn
                for turn, text in zip(messages, texts, strict=True)
            ]
            if expand:
                given = {text: text for own in parts for text in own}
                ways = ([_split_at_images(turn, given) for turn in form] for form in forms(turns))
                rendered = self._render(ways, options)
                rendered = rendered._replace(text=expand(rendered.text))
            else:
                rendered = self._render(forms(turns), options)
            self._refuse_if_huge(text := require_text(rendered.text, "messages"))
            return self.control_tokens.encode(rendered, special=self._adds_bos(text, chat=True))

        contents = [turn.get("content") or "" for turn in messages]
        cuttable = [turn["role"] != "system" for turn in messages]
        continued = bool(options.get("continue_final_message"))
        return self._build(contents, cuttable, tokenize, reserve, continued, templated=True)

    def _build(
        self,
        contents: Sequence[Content],
        cuttable: Sequence[bool],
        tokenize: Callable[[list[list[str]], Expand | None], list[int]],
        reserve: int | None,
        continued: bool,
        templated: bool = False,
    ) -> Prompt:
        """`tokenize` is given the parts of each content, with `_IMAGE` for each of its images."""
        turns = [[content] if isinstance(content, str) else content for content in contents]
        owners = [(at, p) for at, parts in enumerate(turns) for p in parts if isinstance(p, str)]
        expand = None
        if images := [p for parts in turns for p in parts if isinstance(p, ImagePart)]:
            items = self.image_processor().read(images, self.max_context)
            expand = partial(self.image_processor().expand_markers, items=items)

        def render(kept: list[str]) -> list[int]:
            texts = iter(kept)
            parts = [[next(texts) if isinstance(p, str) else _IMAGE for p in ps] for ps in turns]
            return tokenize(parts, expand)

        cut = [index for index, (turn, _) in enumerate(owners) if cuttable[turn]]
        tokens, truncated = self.fit([text for _, text in owners], cut, render, reserve)
        located = self.image_processor().locate_images(tokens, items) if images else ((), None)
        return Prompt(tokens, continued, truncated, *located, templated)

    def _render(self, forms: Iterable[list[Message]], options: dict[str, Any]) -> MaskedPrompt:
        template = partial(self.tokenizer.apply_chat_template, tokenize=False)
        options = {"add_generation_prompt": True, **options}
        for turns in forms:
            try:
                return self.control_tokens.render(template, turns, options)
            except Exception as error:
                reason = describe(error)
        raise InputError(f"The model's chat template refused these messages: {reason}")

    def _adds_bos(self, text: str, *, chat: bool) -> bool:
        """Unlike a tokenizer, a processor adds the BOS that a chat template leaves out."""
        if not self.images:
            return not chat  # a template adds its own
        return not ((bos := self.tokenizer.bos_token) and text.startswith(bos))

    def _refuse_if_huge(self, text: str) -> None:
        """Before it is tokenized whole. Tools, earlier calls and system messages are never cut,
        so a prompt that may be truncated can be too long as well."""
        context, cuts = self.max_context, self.side != "error"
        if not cuts or len(text) > 4 * (context * CHARACTERS_PER_TOKEN + CHUNK):
            truncation.check_characters(len(text), context)
        most = 4 * (context + CHUNK) if cuts else context + CHUNK // 64  # chunks split words
        if len(text) > CHUNK and (tokens := truncation.measure(self.backend, text, most)[1]) > most:
            raise TooLongError(
                f"{TOO_LONG} It has about {tokens} tokens or more, and max_context={context}. "
                f"{'Only the text of its turns can be cut.' if cuts else TRUNCATION_REMEDY}"
            )

    def _encode_raw(self, text: str) -> list[int]:
        self._refuse_if_huge(text)
        special = self._adds_bos(text, chat=False)
        tokens = encode_text(self.backend, text, special=special).ids
        bos = self.tokenizer.bos_token_id
        if special and tokens[:2] == [bos, bos] and text.count(self.tokenizer.bos_token) == 1:
            plain = self.backend.encode("a").ids
            return tokens[1:] if plain[0] == bos else tokens  # the text brought its own BOS
        return tokens

    def fit(
        self,
        texts: list[str],
        cuttable: list[int],
        render: Callable[[list[str]], list[int]],
        reserve: int | None,
    ) -> tuple[tuple[int, ...], bool]:
        """The tokens that `render` makes of the texts, and whether any had to be cut."""
        characters, context, side = sum(map(len, texts)), self.max_context, self.side
        if side == "error":
            truncation.check_characters(characters, context)
        kept = [truncation.clip(text, context, side) for text in texts]
        order = cuttable if side == "left" else cuttable[::-1]
        if side != "error" and characters > CHUNK:  # what cannot be kept is never tokenized
            truncation.drop_surplus(self.backend, kept, order, 2 * context, side)
        tokens, stride = render(kept), 1
        if not tokens:
            raise InputError("The prompt has no tokens.")
        limit = self._limit(len(tokens), reserve, [kept[index] for index in cuttable])
        while (before := len(tokens)) > limit:
            truncation.drop_tokens(self.backend, kept, order, (before - limit) * stride, side)
            if not any(kept[index] for index in order):
                cause = f"Only {limit} tokens of max_context={context} are left"
                remedy = f"Lower `{self.reserve_name}`"
                if limit == self.most and limit < context:
                    cause = f"truncate_prompt_tokens={limit} leaves only {limit} tokens"
                    remedy = "Raise `truncate_prompt_tokens`"
                raise TooLongError(
                    f"{TOO_LONG} {cause} for the prompt, and the chat template and system "
                    f"message take them all. {remedy}, or shorten the system message."
                )
            tokens = render(kept)
            stride = 1 if len(tokens) < before else 2 * stride  # the template left that text out
        return tuple(tokens), kept != texts

    def _default_reserve(self, length: int, cuttable: list[str] | None) -> int:
        """The room to make for an output of no stated length. `cuttable` is None if all is."""
        context = self.max_context
        room = min(DEFAULT_MAX_TOKENS, context // 2)
        if self.side == "error" or context - length >= room / 4:
            return 1  # a prompt that leaves room for a short answer is worth more whole
        if cuttable is not None:
            fixed = length - sum(map(len, encode_texts(self.backend, cuttable)))
            room = min(room, (context - fixed) * 3 // 4)  # a long system message takes from both
        return max(room, 1)

    def _limit(self, length: int, reserve: int | None, cuttable: list[str] | None = None) -> int:
        """How many tokens the prompt may have. Refuses a longer one unless it may be cut."""
        context, name = self.max_context, self.reserve_name
        self.check_reserve(reserve)
        limit = context
        if not self.seq2seq:
            limit -= self._default_reserve(length, cuttable) if reserve is None else reserve
        if length <= limit or self.side != "error":
            return min(limit, self.most or limit)
        if length < context:
            raise TooLongError(
                f"{TOO_LONG} It has {length} tokens and {name} is {reserve}, which "
                f"together exceed max_context={context}. Lower `{name}` to {context - length}, "
                "or load with `truncation` set to 'left' or 'right'."
            )
        beside = f" beside {name}={reserve}" if reserve and not self.seq2seq else ""
        raise TooLongError(
            f"{TOO_LONG} It has {length} tokens, and max_context={context} allows "
            f"{limit}{beside}. {TRUNCATION_REMEDY}"
        )


def _split_at_images(turn: Message, given: Mapping[str, str]) -> Message:
    """`given` has the texts as they came, which may know their template's words from its cells."""
    if _IMAGE not in turn.get("content", ""):
        return turn
    parts: list[Message] = []
    for text in turn["content"].split(_IMAGE):
        parts += [{"type": "text", "text": given.get(text, text)}] if text else []
        parts.append({"type": "image"})
    return turn | {"content": parts[:-1]}
