"""Truncation."""

from tokenizers import Tokenizer

from ..errors import TooLongError
from .tokenizer import encode_texts

# Prose has about 4 characters to a token. Text beyond this ratio is too long without our having
# to tokenize it, which for megabytes takes seconds and gigabytes.
CHARACTERS_PER_TOKEN = 32
MOST_COUNTED = 2**18  # tokens of a text that is only to be counted, and so need not fit
CHUNK = 2**16  # characters that are tokenized at once to measure a long text

TOO_LONG = "The prompt is too long."  # LangChain and LiteLLM know an overflow by these words
TRUNCATION_REMEDY = "Shorten it, or load with `truncation` set to 'left' or 'right'."


def clip(text: str, max_tokens: int, truncation: str) -> str:
    """Refuse or cut text that is far too long for `max_tokens`."""
    limit = max_tokens * CHARACTERS_PER_TOKEN
    if len(text) <= limit:
        return text
    if truncation == "error":
        raise too_many_characters(len(text), max_tokens)
    return text[-limit:] if truncation == "left" else text[:limit]


def too_many_characters(characters: int, max_tokens: int) -> TooLongError:
    return TooLongError(
        f"{TOO_LONG} It has {characters:,} characters, and the limit is "
        f"{max_tokens * CHARACTERS_PER_TOKEN:,} (max_context={max_tokens} tokens). "
        f"{TRUNCATION_REMEDY}"
    )


def measure(
    backend: Tokenizer, text: str, max_tokens: int, *, from_end: bool = False
) -> tuple[int, int]:
    """How many characters were read to find more than `max_tokens` tokens, or the text's end, and
    about how many tokens they hold. The rest of the text costs nothing."""
    read = tokens = 0
    while read < len(text) and tokens <= max_tokens:
        chunk = text[-read - CHUNK : len(text) - read] if from_end else text[read : read + CHUNK]
        read, tokens = read + len(chunk), tokens + len(encode_texts(backend, [chunk])[0])
    return read, tokens
