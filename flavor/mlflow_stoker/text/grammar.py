"""Output that is held to a JSON schema, a regular expression or a list of texts, by llguidance."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from tokenizers import Tokenizer

from ..errors import InputError, describe
from .cells import require_text
from .tool_schemas import closed

# Left to choose its own white space, a model may pad JSON until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_MOST_OPTIONAL = 500
_ANY = "A `json_schema`, regex or forced call"


def embedded(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise InputError("`json_schema` should be a JSON object.")
    if schema and not _KEYWORDS & schema.keys():
        raise InputError(
            f"`json_schema` would constrain nothing: none of {list(schema)[:5]} is a keyword that "
            'gives a type. Write {"type": "object", "properties": {...}, "required": [...]}.'
        )
    text = json.dumps({"x-guidance": _LAYOUT, **schema})
    json.loads(text, object_hook=_refuse_if_too_wide)  # the hook sees every object in it
    return f"%json {text}"


def _refuse_if_too_wide(part: dict[str, Any]) -> dict[str, Any]:
    """llguidance would give up too, but for each row, and slowly, while the step waits."""
    names, listed = part.get("properties"), part.get("required")
    if isinstance(names, dict) and len(names) > _MOST_OPTIONAL:
        required = set(map(str, listed)) if isinstance(listed, list) else set()
        for needed, run in groupby(names, required.__contains__):
            if not needed and len(list(run)) > _MOST_OPTIONAL:
                raise InputError(
                    f"A schema cannot be enforced with more than {_MOST_OPTIONAL} optional "
                    "properties in a row. List some of them in `required`."
                )
    return part


def schema_grammar(schema: str) -> str:
    try:
        return f"start: {embedded(json.loads(schema))}"
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"`json_schema` is not JSON: {describe(error)}") from None


@lru_cache(maxsize=16)
def columns_grammar(schema: str) -> str:
    """A key that the schema does not list would have no column, so it cannot be written."""
    return f"start: {embedded(closed(json.loads(schema)))}"


@lru_cache(maxsize=16)
def regex_grammar(pattern: str) -> str:
    """The whole output matches. `\\d` is a digit from 0 to 9, and not one of any script."""
    require_text(pattern, "regex", allow_blank=True)
    if pattern.replace("\\\\", "").endswith("\\"):  # llguidance would pass over it
        raise InputError("This `regex` ends in a backslash that escapes nothing.")
    grammar = f"start: /{regex_to_lark(pattern, 'd')}/"
    if problem := LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(grammar)):
        lines = problem.splitlines()
        reason = next((line for line in lines if line.startswith("error: ")), lines[0])
        raise InputError(f"This `regex` cannot be enforced: {reason.removeprefix('error: ')[:300]}")
    return grammar


def choice_grammar(choices: Sequence[str]) -> str:
    """The output is one of these texts."""
    if not choices or not all(choices):
        raise InputError("There must be at least one choice, and none may be empty.")
    texts = (require_text(choice, "choice", allow_blank=True) for choice in choices)
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, texts))}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_of_text: list[int]) -> None:
        self._source = tokenizer
        self._vocabulary = max(vocabulary, tokenizer.get_vocab_size())
        self._end_of_text = end_of_text
        self._latest: tuple[str, LLMatcher] | None = None  # a frame's rows share one grammar

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        if not self._end_of_text:
            raise InputError(f"{_ANY} needs a model that has an end-of-text token.")
        try:
            return LLTokenizer(
                self._source.to_str(), n_vocab=self._vocabulary, eos_token=self._end_of_text[0]
            )
        except ValueError:
            raise InputError(
                f"{_ANY} needs a tokenizer that can spell any byte, and this model's cannot."
            ) from None

    def constraint(self, grammar: str) -> "Cursor":
        """A fresh constraint for one row."""
        return Cursor(self._matcher(grammar))

    def is_control(self, token: int) -> bool:
        """Whether a grammar must name this token by its id, since no text matches it."""
        return self._tokenizer.is_special_token(token)

    def accepts(self, grammar: str, text: str) -> bool:
        matcher = self._matcher(grammar)
        return matcher.consume_tokens(self._tokenizer.tokenize_str(text)) and matcher.is_accepting()

    def _matcher(self, grammar: str) -> LLMatcher:
        latest = self._latest
        if latest is None or latest[0] != grammar:
            matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
            if matcher.is_error():
                raise _unenforceable(matcher)
            latest = self._latest = grammar, matcher
        return latest[1].deep_copy()


def _unenforceable(matcher: LLMatcher) -> InputError:
    reason = matcher.get_error().splitlines()[0][:300]
    return InputError(
        f"This `json_schema`, `schema`, regex or tool's `parameters` cannot be enforced: {reason}"
    )


class Cursor:
    """Catches up with the output on each call, so that a step can be retried."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._consumed = 0

    def after(self, tokens: list[int]) -> "Cursor | None":
        """A new cursor for what follows these tokens, if the grammar allows them."""
        matcher = self._matcher.deep_copy()
        return Cursor(matcher) if matcher.consume_tokens(tokens) else None

    def __call__(self, generated: list[int]) -> Any:
        self._matcher.consume_tokens(generated[self._consumed :])
        self._consumed = len(generated)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _unenforceable(self._matcher)
        return np.frombuffer(mask, dtype=np.uint8)
