"""Output that is held to a JSON schema, by llguidance."""

import json
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from ..errors import InputError, describe
from ..scheduling.request import Constraint

# Left to choose its own white space, a model may pad JSON until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_of_text: list[int]) -> None:
        self._source = tokenizer
        self._vocabulary = max(vocabulary, tokenizer.get_vocab_size())
        self._end_of_text = end_of_text
        self._latest: tuple[str, LLMatcher] | None = None  # a frame's rows share one schema

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        if not self._end_of_text:
            raise InputError("`json_schema` needs a model that has an end-of-text token.")
        try:
            return LLTokenizer(
                self._source.to_str(), n_vocab=self._vocabulary, eos_token=self._end_of_text[0]
            )
        except ValueError as error:
            raise InputError(
                f"`json_schema` is not supported with this model's tokenizer ({describe(error)})."
            ) from None

    def constraint(self, schema: str) -> Constraint:
        """A fresh constraint for one row."""
        latest = self._latest
        if latest is None or latest[0] != schema:
            latest = self._latest = schema, self._compile(schema)
        return _Cursor(latest[1].deep_copy())

    def _compile(self, schema: str) -> LLMatcher:
        try:
            grammar = LLMatcher.grammar_from_json_schema(json.loads(schema), defaults=_LAYOUT)  # type: ignore[arg-type]
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"`json_schema` is not a JSON schema: {describe(error)}") from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise InputError(f"`json_schema` cannot be enforced: {matcher.get_error()[:300]}")
        return matcher


class _Cursor:
    """Catches up with the output on each call, so that a step can be retried."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._consumed = 0

    def __call__(self, generated: list[int]) -> Any:
        self._matcher.consume_tokens(generated[self._consumed :])
        self._consumed = len(generated)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0][:300]
            raise InputError(f"`json_schema` could not be enforced on this row: {reason}")
        return np.frombuffer(mask, dtype=np.uint8)
