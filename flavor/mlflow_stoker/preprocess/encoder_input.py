"""Tokens for an encoder: one text or a pair, cut to the model's length."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TypeVar

from tokenizers import normalizers

from ..errors import InputError, TooLongError
from ..model_info.stored_tokenizer import BareTokenizer
from .chat_template import EncoderChat
from .prompts import Prompt
from .tokenizer import copy_backend, encode_text, encode_texts
from .truncation import (
    CHARACTERS_PER_TOKEN,
    TOO_LONG,
    TRUNCATION_REMEDY,
    clip,
    longest_first,
    shorten,
)

_SHORT = 1024  # characters of an input that is tokenized together with others
MOST_IN_REQUEST = 2**20  # tokens, over all of its inputs


@dataclass(frozen=True, slots=True)
class Encoded:
    tokens: tuple[int, ...]
    segments: tuple[int, ...]
    truncated: bool


Input = TypeVar("Input", Encoded, Prompt)


def require_readable(tokens: Sequence[int], vocabulary: int) -> None:
    if not tokens:
        raise InputError("The input has no tokens.")
    if (highest := max(tokens)) >= vocabulary:
        raise InputError(
            f"The input has token {highest}, and the model has only {vocabulary}. Is this the "
            "model's own tokenizer?"
        )


def collect_inputs(inputs: Iterable[Input], name: str, most: int | None = None) -> list[Input]:
    """The inputs of one request, of which none is made once there are too many tokens."""
    made, tokens, most = [], 0, most or MOST_IN_REQUEST
    for encoded in inputs:
        made.append(encoded)
        if (tokens := tokens + len(encoded.tokens)) > most:
            raise InputError(
                f"The first {len(made):,} of `{name}` come to more than {most:,} "
                "tokens, which is the limit for one request. Send fewer in each."
            )
    return made


class EncoderInput:
    def __init__(
        self,
        tokenizer: BareTokenizer,
        max_length: int,
        truncation: str,
        vocabulary: int,
        *,
        lower_case: bool = False,
        chat: EncoderChat | None = None,
        restore_suffix: bool = False,
    ) -> None:
        """With `restore_suffix`, a row that is cut still ends as the chat template does."""
        self._chat = chat
        self._restore_suffix = restore_suffix
        self._vocabulary = vocabulary
        self._max_length = max_length
        self._truncation = truncation
        self._backend = copy_backend(tokenizer)
        if lower_case:
            own = [] if self._backend.normalizer is None else [self._backend.normalizer]
            self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._has_segments = "token_type_ids" in tokenizer.model_input_names
        self._special = frozenset(tokenizer.all_special_ids)

    def encode(self, text: str, pair: str | None = None, *, prompt: str = "") -> Encoded:
        """`prompt` is a system message if there is a chat template, and otherwise a prefix."""
        given = [text if self._chat else prompt + text, *([] if pair is None else [pair])]
        backend, most, side = self._backend, self._max_length, self._truncation
        texts = [clip(part, most, side) for part in given]
        size = sum(len(part.encode()) for part in texts)  # the longer of a pair stays the longer
        texts = [shorten(backend, part, most + size - len(part.encode()), side) for part in texts]
        if self._chat:  # a template writes its own special tokens
            encoding = encode_text(backend, self._chat.render(texts, prompt))
        else:
            encoding = encode_text(
                backend, texts[0] if pair is None else tuple(texts), special=True
            )
        overlong = len(encoding) > self._max_length
        if overlong and self._truncation == "error":
            raise TooLongError(
                f"{TOO_LONG} It has {'at least ' * (texts != given)}{len(encoding)} tokens, and "
                f"max_context={self._max_length}. {TRUNCATION_REMEDY}"
            )
        tokens, segments = encoding.ids, encoding.type_ids if self._has_segments else []
        for excess in longest_first(encoding.sequence_ids, most, side) if overlong else ():
            del tokens[excess], segments[excess]
        if self._chat and self._restore_suffix and len(tokens) == self._max_length:
            suffix = self._suffix(self._chat, len(texts), prompt)[-len(tokens) :]
            tokens[len(tokens) - len(suffix) :] = suffix
        require_readable(tokens, self._vocabulary)
        return Encoded(tuple(tokens), tuple(segments), overlong or texts != given)

    def encode_short(
        self, inputs: Mapping[int, tuple[str, str | None]], prompt: str
    ) -> dict[int, Encoded]:
        """In one call of the tokenizer, the inputs that `encode` would neither truncate nor refuse.
        Long ones, and all under a chat template, are left out."""
        room = min(_SHORT, self._max_length * CHARACTERS_PER_TOKEN) - len(prompt)
        short = {
            key: prompt + text if pair is None else (prompt + text, pair)
            for key, (text, pair) in inputs.items()
            if len(text) + len(pair or "") <= room and not self._chat
        }
        encodings = encode_texts(self._backend, [*short.values()], special=True)
        return {
            key: Encoded(tuple(ids), tuple(encoding.type_ids) if self._has_segments else (), False)
            for key, encoding in zip(short, encodings, strict=True)
            if 0 < len(ids := encoding.ids) <= self._max_length and max(ids) < self._vocabulary
        }

    def head(self, text: str, count: int) -> str:
        """The text of the first `count` tokens."""
        most = min(count, self._max_length) + 1
        text = shorten(self._backend, clip(text, most, "right"), most, "right")
        offsets = encode_text(self._backend, text, offsets=True).offsets
        return text[: offsets[count][0]] if count < len(offsets) else text

    def room(self, sample: Encoded) -> int:
        """The tokens that a text may have, in an input like that of the text "a"."""
        return self._max_length - len(sample.tokens) + self._length("a")

    def reach(self, text: str, start: int, count: int, guess: int) -> int:
        """Where the first `count` tokens from `start` end. It reads `guess` characters, and more
        if it must."""
        most = count * CHARACTERS_PER_TOKEN
        size = min(guess or 6 * count, most)
        while True:
            encoding = encode_text(self._backend, part := text[start : start + size], offsets=True)
            if span := encoding.token_to_chars(count):
                return start + max(span[0], 1)
            if start + size >= len(text) or size == most:
                return start + len(part)
            size = min(2 * size, most)

    def truncate_texts(self, texts: list[str], count: int, prompt: str) -> list[str]:
        """One text or a pair, cut at the end so that the input has at most `count` tokens, or as
        many as fit if that is -1. The longer of a pair is cut first."""
        count = self._max_length if count < 0 else min(count, self._max_length)
        sample = self.encode(*["a"] * len(texts), prompt=prompt)
        room = count - len(sample.tokens) + len(texts) * self._length("a")
        if room < len(texts):
            raise InputError(f"truncate_prompt_tokens={count} leaves no room for the text.")
        if len(texts) == 1:
            return [self.head(texts[0], room)]
        second = self._length(self.head(texts[1], room))
        first = self.head(texts[0], max(room - second, room // 2))
        return [first, self.head(texts[1], room - self._length(first))]

    def text_of(self, tokens: list[int]) -> str | None:
        """The text that this model's tokenizer makes exactly these tokens of, if there is one."""
        if not all(0 <= token < self._vocabulary for token in tokens):
            return None
        if len(tokens) > self._max_length * CHARACTERS_PER_TOKEN:
            raise TooLongError(f"{TOO_LONG} It has {len(tokens):,} tokens. Shorten it.")
        added = self._backend.encode("a").special_tokens_mask
        inner = tokens[added.index(0) : len(tokens) - added[::-1].index(0)]
        text = self._backend.decode(inner, skip_special_tokens=False)
        return text if encode_text(self._backend, text, special=True).ids == tokens else None

    def _length(self, text: str) -> int:
        return len(encode_text(self._backend, text))

    def prefix_length(self, prompt: str) -> int:
        """How many leading tokens a prefix accounts for, the opening special ones included."""
        if self._chat or not prompt:
            return 0
        tokens = self._backend.encode(prompt).ids
        return len(tokens) - (bool(tokens) and tokens[-1] in self._special)

    def _suffix(self, chat: EncoderChat, count: int, prompt: str) -> list[int]:
        """The tokens that the template puts after the text, which are those that two different
        texts end with. Models that read the last token were trained to find them there."""
        first, second = (
            self._backend.encode(
                chat.render([filler] * count, prompt), add_special_tokens=False
            ).ids
            for filler in ("0", "1 2 3 4")
        )
        shared = len(commonprefix([first[::-1], second[::-1]]))  # noqa: RUF071
        return first[len(first) - shared :] if shared < min(len(first), len(second)) else []
