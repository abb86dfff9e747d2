"""Tokens for an encoder: one text or a pair, cut to the model's length."""

from dataclasses import dataclass
from typing import Any

from ..errors import InputError, TooLongError
from .cells import TRUNCATION_REMEDY, backend_of, clip


@dataclass(frozen=True, slots=True)
class Encoded:
    tokens: tuple[int, ...]
    segments: tuple[int, ...]
    truncated: bool


class EncoderInput:
    def __init__(self, tokenizer: Any, max_length: int, truncation: str, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._max_length = max_length
        self._truncation = truncation
        self._whole: Any = backend_of(tokenizer)
        self._cutting: Any = backend_of(tokenizer)
        self._cutting.enable_truncation(
            max_length, direction="left" if truncation == "left" else "right"
        )
        self._has_segments = "token_type_ids" in tokenizer.model_input_names
        self._special = frozenset(tokenizer.all_special_ids)

    def encode(self, text: str, pair: str | None = None) -> Encoded:
        given = [text] if pair is None else [text, pair]
        texts = [clip(part, self._max_length, self._truncation) for part in given]
        encoding = self._whole.encode(*texts)
        overlong = len(encoding) > self._max_length
        if overlong and self._truncation == "error":
            raise TooLongError(
                f"The input has {len(encoding)} tokens, and max_context={self._max_length}. "
                f"{TRUNCATION_REMEDY}"
            )
        if overlong:
            encoding = self._cutting.encode(*texts)
        if not len(encoding):
            raise InputError("The input has no tokens.")
        if (highest := max(encoding.ids)) >= self._vocabulary:
            raise InputError(
                f"The input has token {highest}, and the model has only {self._vocabulary}. Is "
                "this the model's own tokenizer?"
            )
        segments = tuple(encoding.type_ids) if self._has_segments else ()
        return Encoded(tuple(encoding.ids), segments, overlong or texts != given)

    def prefix_length(self, prefix: str) -> int:
        """How many leading tokens a prompt accounts for, the opening special ones included."""
        tokens = self._whole.encode(prefix).ids
        return len(tokens) - (bool(tokens) and tokens[-1] in self._special)
