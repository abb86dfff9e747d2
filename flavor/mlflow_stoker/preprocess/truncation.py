"""Cutting text to a number of tokens, without tokenizing much that will not be kept.

`side` is the `truncation` setting: "left" keeps the end, "right" the start, and "error" refuses.
"""

from collections.abc import Sequence
from typing import TypeVar, cast

from tokenizers import Tokenizer

from ..errors import TooLongError
from .tokenizer import encode_text

# Prose has about 4 characters to a token. Text beyond this ratio is too long without our having
# to tokenize it, which for megabytes takes seconds and gigabytes.
CHARACTERS_PER_TOKEN = 32
MOST_COUNTED = 2**18  # tokens of a text that is only to be counted, and so need not fit
CHUNK = 2**16  # characters that are tokenized at once to measure a long text
_SAMPLE = 1024  # characters by which a long text's tokens are estimated
_MARGIN = 128  # tokens beside a cut that may differ from those of the whole text

TOO_LONG = "The prompt is too long."  # LangChain and LiteLLM know an overflow by these words
TRUNCATION_REMEDY = "Shorten it, or load with `truncation` set to 'left' or 'right'."

S = TypeVar("S", bound=Sequence[object])


def keep(items: S, count: int, side: str) -> S:
    """The characters or tokens that are left when all but `count` are cut from this side."""
    return cast(S, items[max(0, len(items) - count) :] if side == "left" else items[:count])


def check_characters(count: int, max_tokens: int) -> None:
    if count > (limit := max_tokens * CHARACTERS_PER_TOKEN):
        raise TooLongError(
            f"{TOO_LONG} It has {count:,} characters, and the limit is {limit:,} "
            f"(max_context={max_tokens} tokens). {TRUNCATION_REMEDY}"
        )


def clip(text: str, max_tokens: int, side: str) -> str:
    """Refuse or cut text that is far too long for `max_tokens`."""
    if side == "error":
        check_characters(len(text), max_tokens)
    limit = max_tokens * CHARACTERS_PER_TOKEN
    return text if len(text) <= limit else keep(text, limit, side)


def shorten(backend: Tokenizer, text: str, tokens: int, side: str) -> str:
    """Of a far longer text, enough to have so many of its tokens as they are in the whole."""
    size, tokens = _SAMPLE, tokens + _MARGIN
    while 2 * size < len(text):
        if (count := len(encode_text(backend, part := keep(text, size, side)))) > tokens:
            return part
        size = max(2 * size, size * tokens * 9 // (8 * count + 1))
    return text


def measure(backend: Tokenizer, text: str, max_tokens: int, side: str = "right") -> tuple[int, int]:
    """How many characters were read to find more than `max_tokens` tokens, or the text's end, and
    about how many tokens they hold. The rest of the text costs nothing."""
    read = tokens = 0
    while read < len(text) and tokens <= max_tokens:
        chunk = (
            text[-read - CHUNK : len(text) - read] if side == "left" else text[read : read + CHUNK]
        )
        read, tokens = read + len(chunk), tokens + len(encode_text(backend, chunk))
    return read, tokens


def drop_surplus(
    backend: Tokenizer, texts: list[str], order: list[int], tokens: int, side: str
) -> None:
    """Leave about so many tokens in the texts at `order`, which are cut in that order."""
    characters = tokens * CHARACTERS_PER_TOKEN
    for index in reversed(order):
        read, count = measure(backend, texts[index], tokens, side)
        if (read := min(read, characters)) < len(texts[index]):
            texts[index] = keep(texts[index], read, side)
        tokens, characters = tokens - count if read < characters else -1, characters - read


def drop_tokens(
    backend: Tokenizer, texts: list[str], order: list[int], excess: int, side: str
) -> None:
    """Cut `excess` tokens from the texts at `order`. One is emptied before the next is cut."""
    for index in order:
        if excess > 0 and (text := texts[index]):
            offsets = encode_text(backend, text, offsets=True).offsets
            if excess >= len(offsets):
                texts[index] = ""
            elif side == "left":
                texts[index] = text[max(offsets[excess - 1][1], 1) :]
            else:
                texts[index] = text[: min(offsets[-excess][0], len(text) - 1)]
            excess -= len(offsets)


def longest_first(sequence_ids: list[int | None], max_length: int, side: str) -> list[slice]:
    """What the tokenizer's strategy of this name would cut, from back to front. Its own truncation
    also builds every pairing of what overflows from the two texts."""
    lengths = [sequence_ids.count(0), sequence_ids.count(1)]
    room = max(0, max_length - len(sequence_ids) + sum(lengths))
    shorter = min(*lengths, room // 2)
    kept = (shorter, room - shorter) if lengths[0] <= lengths[1] else (room - shorter, shorter)
    cuts = []
    for text in (0, 1):
        if (excess := lengths[text] - kept[text]) > 0:
            start = sequence_ids.index(text) + (0 if side == "left" else kept[text])
            cuts.append(slice(start, start + excess))
    return sorted(cuts, key=lambda cut: -cut.start)
