"""Checks on a piece of users' text, made before it is tokenized."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tokenizers import Encoding, Tokenizer

from ..budget import run_within_budget
from ..errors import CheckpointError, InputError, TooLongError

# Prose has about 4 characters to a token. Text beyond this ratio is too long without our having
# to tokenize it, which for megabytes takes seconds and gigabytes.
CHARACTERS_PER_TOKEN = 32
MOST_COUNTED = 2**18  # tokens of a text that is only to be counted, and so need not fit
_HELD_PER_BYTE = 200  # bytes that a tokenizer holds while it works, for each of UTF-8
CHUNK = 2**16  # characters that are tokenized at once to measure a long text

TOO_LONG = "The prompt is too long."  # LangChain and LiteLLM know an overflow by these words
TRUNCATION_REMEDY = "Shorten it, or load with `truncation` set to 'left' or 'right'."


def require_text(value: Any, name: str, *, allow_blank: bool = False) -> str:
    if value is None:
        raise InputError(f"`{name}` is null.")
    if not isinstance(value, str):
        raise InputError(f"`{name}` should be text, not {type(value).__name__}.")
    if not allow_blank and (not value or value.isspace()):
        raise InputError(f"`{name}` is empty or blank.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"`{name}` is not valid Unicode: it has a lone surrogate at position {error.start}."
        ) from None
    return value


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


def encode_texts(
    backend: Tokenizer,
    texts: Sequence[str | tuple[str, ...]],
    *,
    special: bool = False,
    offsets: bool = False,
) -> list[Encoding]:
    """Texts or pairs, within the shared budget. Unlike `encode`, the batch forms leave other
    threads running."""
    encode = backend.encode_batch if offsets else backend.encode_batch_fast
    parts = (part for text in texts for part in ([text] if isinstance(text, str) else text))
    nbytes = _HELD_PER_BYTE * sum(len(part.encode(errors="replace")) for part in parts)
    return run_within_budget(nbytes, partial(encode, texts, add_special_tokens=special))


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


def backend_of(tokenizer: Any) -> Tokenizer:
    """A private copy of the Rust tokenizer, with no padding or truncation of its own.

    transformers' wrapper changes those two on each call, so threads cannot share it.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CheckpointError(
            f"{type(tokenizer).__name__} is not backed by the tokenizers library, which is "
            "required. Use a checkpoint that has a tokenizer.json."
        )
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return backend
