"""Tokens for an encoder: one text or a pair, cut to the model's length."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenizers import Encoding, normalizers

from ..errors import InputError, TooLongError
from .chat_template import EncoderChat
from .prompts import Prompt
from .tokenizer import copy_backend, encode_texts
from .truncation import CHARACTERS_PER_TOKEN, TOO_LONG, TRUNCATION_REMEDY, clip

MOST_IN_REQUEST = 2**20  # tokens, over all of its inputs
_SAMPLE = 1024  # characters by which a long text's tokens are estimated
_MARGIN = 128  # tokens beside a cut that may differ from those of the whole text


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
        tokenizer: Any,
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
        self._whole: Any = copy_backend(tokenizer)
        if lower_case:
            own = [] if self._whole.normalizer is None else [self._whole.normalizer]
            self._whole.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self._has_segments = "token_type_ids" in tokenizer.model_input_names
        self._special = frozenset(tokenizer.all_special_ids)

    def encode(self, text: str, pair: str | None = None, *, prompt: str = "") -> Encoded:
        """`prompt` is a system message if there is a chat template, and otherwise a prefix."""
        given = [text if self._chat else prompt + text, *([] if pair is None else [pair])]
        texts = [clip(part, self._max_length, self._truncation) for part in given]
        size = sum(len(part.encode()) for part in texts)  # the longer of a pair stays the longer
        texts = [
            self._part(part, self._max_length + size - len(part.encode()), self._truncation)
            for part in texts
        ]
        if self._chat:  # a template writes its own special tokens
            encoding = self._encoding(self._chat.render(texts, prompt))
        else:
            encoding = self._encoding(texts[0] if pair is None else tuple(texts), special=True)
        overlong = len(encoding) > self._max_length
        if overlong and self._truncation == "error":
            raise TooLongError(
                f"{TOO_LONG} It has {'at least ' * (texts != given)}{len(encoding)} tokens, and "
                f"max_context={self._max_length}. {TRUNCATION_REMEDY}"
            )
        tokens, segments = encoding.ids, encoding.type_ids if self._has_segments else []
        for excess in self._excess(encoding) if overlong else ():
            del tokens[excess], segments[excess]
        if self._chat and self._restore_suffix and len(tokens) == self._max_length:
            suffix = self._suffix(self._chat, len(texts), prompt)[-len(tokens) :]
            tokens[len(tokens) - len(suffix) :] = suffix
        require_readable(tokens, self._vocabulary)
        return Encoded(tuple(tokens), tuple(segments), overlong or texts != given)

    def _part(self, text: str, tokens: int, side: str) -> str:
        """Of a far longer text, enough for so many tokens, from the end that is kept."""
        size, tokens = _SAMPLE, tokens + _MARGIN
        while 2 * size < len(text):
            part = text[-size:] if side == "left" else text[:size]
            if (count := self._length(part)) > tokens:
                return part
            size = max(2 * size, size * tokens * 9 // (8 * count + 1))
        return text

    def _encoding(self, text: str | tuple[str, ...], **options: bool) -> Encoding:
        return encode_texts(self._whole, [text], **options)[0]

    def _excess(self, encoding: Encoding) -> list[slice]:
        """What the tokenizer's `longest_first` would cut, from back to front. Its own truncation
        also builds every pairing of what overflows from the two texts."""
        owners = encoding.sequence_ids
        lengths = [owners.count(0), owners.count(1)]
        room = max(0, self._max_length - len(owners) + sum(lengths))
        shorter = min(*lengths, room // 2)
        kept = [shorter, room - shorter][:: 1 if lengths[0] <= lengths[1] else -1]
        excess = []
        for text in (text for text in (0, 1) if lengths[text] > kept[text]):
            start = owners.index(text) + (0 if self._truncation == "left" else kept[text])
            excess.append(slice(start, start + lengths[text] - kept[text]))
        return sorted(excess, key=lambda part: -part.start)

    def head(self, text: str, count: int) -> str:
        """The text of the first `count` tokens."""
        most = min(count, self._max_length) + 1
        text = self._part(clip(text, most, "right"), most, "right")
        offsets = self._encoding(text, offsets=True).offsets
        return text[: offsets[count][0]] if count < len(offsets) else text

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
        added = self._whole.encode("a").special_tokens_mask
        inner = tokens[added.index(0) : len(tokens) - added[::-1].index(0)]
        text = self._whole.decode(inner, skip_special_tokens=False)
        return text if self._encoding(text, special=True).ids == tokens else None

    def _length(self, text: str) -> int:
        return len(self._encoding(text))

    def prefix_length(self, prompt: str) -> int:
        """How many leading tokens a prefix accounts for, the opening special ones included."""
        if self._chat or not prompt:
            return 0
        tokens = self._whole.encode(prompt).ids
        return len(tokens) - (bool(tokens) and tokens[-1] in self._special)

    def _suffix(self, chat: EncoderChat, count: int, prompt: str) -> list[int]:
        """The tokens that the template puts after the text, which are those that two different
        texts end with. Models that read the last token were trained to find them there."""
        first, second = (
            self._whole.encode(chat.render([filler] * count, prompt), add_special_tokens=False).ids
            for filler in ("0", "1 2 3 4")
        )
        for shared, pair in enumerate(zip(reversed(first), reversed(second), strict=False)):
            if pair[0] != pair[1]:
                return first[len(first) - shared :]
        return []
