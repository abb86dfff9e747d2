"""Users' text into tokens, within the memory that all callers share."""

from collections.abc import Sequence
from functools import partial

from tokenizers import Encoding, Tokenizer

from ..budget import run_within_budget
from ..errors import CheckpointError, InputError
from ..model_info.stored_tokenizer import BareTokenizer

HELD_PER_BYTE = 200  # bytes that a tokenizer holds while it works, for each of UTF-8


def require_text(value: object, name: str, *, allow_blank: bool = False) -> str:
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
    nbytes = HELD_PER_BYTE * sum(len(part.encode(errors="replace")) for part in parts)
    return run_within_budget(nbytes, partial(encode, texts, add_special_tokens=special))


def encode_text(
    backend: Tokenizer, text: str | tuple[str, ...], *, special: bool = False, offsets: bool = False
) -> Encoding:
    return encode_texts(backend, [text], special=special, offsets=offsets)[0]


def encode_continuation(backend: Tokenizer, text: str) -> list[int]:
    """As it is spelt after other text, where SentencePiece adds no space of its own."""
    before, both = (encode_text(backend, each).ids for each in ("\n", f"\n{text}"))
    return both[len(before) :] if both[: len(before)] == before else encode_text(backend, text).ids


def copy_backend(tokenizer: BareTokenizer) -> Tokenizer:
    """A private copy of the Rust tokenizer, with no padding or truncation of its own.

    transformers' wrapper changes those two on each call, so threads cannot share it. Its parts
    are shared: a copy through JSON would be slow, and would round a unigram model's scores.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CheckpointError(
            f"{type(tokenizer).__name__} is not backed by the tokenizers library, which is "
            "required. Use a checkpoint that has a tokenizer.json."
        )
    own = tokenizer.backend_tokenizer
    backend = Tokenizer(own.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(backend, part, getattr(own, part))
    backend.add_tokens([token for _, token in sorted(own.get_added_tokens_decoder().items())])
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return backend
