"""Output that is held to a JSON schema, a regular expression or a list of texts, by llguidance."""

import json
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import groupby
from multiprocessing.connection import wait
from subprocess import PIPE
from typing import Any, TypeVar

import numpy as np
import psutil
from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from tokenizers import Tokenizer

from ..budget import run_within_budget
from ..cancellation import raise_if_stopped
from ..errors import EngineError, InputError, describe
from ..preprocess.tokenizer import require_text
from .tool_parsers.schemas import as_list, close_schema

T = TypeVar("T")

# Left to choose its own white space, a model may pad JSON until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_MOST_OPTIONAL = 500
_MOST_CHARACTERS = 2**21  # of a whole grammar
# Masks are computed on the engine's thread. Most take well under a millisecond.
_MASK_SECONDS = 0.02
_COPY_SECONDS = 0.005  # each running row has a copy, so this bounds their memory too
_SPARE_SECONDS = 0.5
_ANY = "A `json_schema`, regex or forced call"


def embed_schema(schema: object) -> str:
    """The schema as a term of a Lark grammar."""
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
    names = part.get("properties")
    if isinstance(names, dict) and len(names) > _MOST_OPTIONAL:
        required = set(map(str, as_list(part.get("required"))))
        for needed, run in groupby(names, required.__contains__):
            if not needed and len(list(run)) > _MOST_OPTIONAL:
                raise InputError(
                    f"A schema cannot be enforced with more than {_MOST_OPTIONAL} optional "
                    "properties in a row. List some of them in `required`."
                )
    return part


def schema_grammar(schema: str) -> str:
    try:
        return f"start: {embed_schema(json.loads(schema))}"
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"`json_schema` is not JSON: {describe(error)}") from None


@lru_cache(maxsize=16)
def columns_grammar(schema: str) -> str:
    """A key that the schema does not list would have no column, so it cannot be written."""
    return f"start: {embed_schema(close_schema(json.loads(schema)))}"


@lru_cache(maxsize=16)
def regex_grammar(pattern: str) -> str:
    """The whole output matches. `\\d` is a digit from 0 to 9, and not one of any script."""
    require_text(pattern, "regex", allow_blank=True)
    if pattern.replace("\\\\", "").endswith("\\"):  # llguidance would pass over it
        raise InputError("This `regex` ends in a backslash that escapes nothing.")
    grammar = f"start: /{regex_to_lark(pattern, 'd')}/"
    if problem := problem_with(grammar):
        raise InputError(f"This `regex` cannot be enforced: {problem}")
    return grammar


def choice_grammar(choices: Sequence[str]) -> str:
    """The output is one of these texts."""
    if not choices or not all(choices):
        raise InputError("There must be at least one choice, and none may be empty.")
    _require_small(sum(map(len, choices)))
    texts = (require_text(choice, "choice", allow_blank=True) for choice in choices)
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, texts))}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _require_small(characters: int) -> None:
    if characters > _MOST_CHARACTERS:
        raise _unenforceable(f"it has more than the limit of {_MOST_CHARACTERS:,} characters.")


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_of_text: list[int]) -> None:
        self._source = tokenizer
        self._vocabulary = max(vocabulary, tokenizer.get_vocab_size())
        self._end_of_text = end_of_text
        self._recent: dict[str, _Compiled] = {}  # a frame's rows share one grammar

    @cached_property
    def table(self) -> LLTokenizer | None:
        """Each token's bytes, unless tokens are whole characters. Making it holds the
        interpreter's lock, for seconds with a large vocabulary."""
        try:
            return LLTokenizer(self._source.to_str(), self._vocabulary, self._end_of_text or None)
        except ValueError:
            return None

    @property
    def _tokenizer(self) -> LLTokenizer:
        if not self._end_of_text:
            raise InputError(f"{_ANY} needs a model that has an end-of-text token.")
        if self.table is None:
            raise InputError(
                f"{_ANY} needs a tokenizer that can spell any byte, and this model's cannot."
            )
        return self.table

    def constraint(self, grammar: str) -> "Cursor":
        """A fresh constraint for one row."""
        compiled = self._compile(grammar)
        return Cursor(compiled, compiled.matcher)

    @cached_property
    def anything(self) -> np.ndarray:
        """The mask that allows every token."""
        return np.full_like(self.constraint('start: "a"')([]), 255)

    def tokens_of(self, text: str) -> list[int]:
        return self._tokenizer.tokenize_str(text)

    def is_control(self, token: int) -> bool:
        """Whether a grammar must name this token by its id, since no text matches it."""
        return self._tokenizer.is_special_token(token)

    def accepts(self, grammar: str, text: str) -> bool:
        matcher = self._compile(grammar).matcher.deep_copy()
        return matcher.consume_tokens(self._tokenizer.tokenize_str(text)) and matcher.is_accepting()

    def _compile(self, grammar: str) -> "_Compiled":
        compiled = self._recent.get(grammar)
        if compiled is None or compiled.too_slow:
            _require_small(len(grammar))
            if problem := problem_with(require_text(grammar, "json_schema")):
                raise _unenforceable(problem)
            compiled = run_within_budget(MAX_BYTES, partial(_Compiled, self._tokenizer, grammar))
            self._recent = dict([*self._recent.items()][-3:]) | {grammar: compiled}
        return compiled


def _unenforceable(reason: str) -> InputError:
    return InputError(
        "This `json_schema`, `schema`, regex or tool's `parameters` cannot be enforced: "
        + reason.splitlines()[0][:300]
    )


class _Compiled:
    """A grammar at its start, and the account of what its rows have cost the engine."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self.matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        _compute_mask(self.matcher)  # the first is the dearest, and its work is kept
        self._overdrawn = 0.0

    @property
    def too_slow(self) -> bool:
        return self._overdrawn > _SPARE_SECONDS

    def meter(self, work: Callable[[], T], allowed: float) -> T:
        if self.too_slow:
            raise _unenforceable(f"it passed the limit of {_MASK_SECONDS * 1000:g} ms for a token.")
        began = time.thread_time()
        try:
            return work()
        finally:
            self._overdrawn = max(0.0, self._overdrawn + time.thread_time() - began - allowed)


def _compute_mask(matcher: LLMatcher, tokens: Sequence[int] = ()) -> np.ndarray:
    matcher.consume_tokens(list(tokens))
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise _unenforceable(matcher.get_error())
    return np.frombuffer(mask, dtype=np.uint8)


class Cursor:
    """Catches up with the output on each call, so that a step can be retried."""

    def __init__(self, compiled: _Compiled, start: LLMatcher) -> None:
        self._compiled, self._start = compiled, start
        self._consumed = 0

    @cached_property
    def _matcher(self) -> LLMatcher:
        """A row that is still waiting holds none."""
        return self._compiled.meter(self._start.deep_copy, _COPY_SECONDS)

    def after(self, tokens: list[int]) -> "Cursor | None":
        """A new cursor for what follows these tokens, if the grammar allows them."""
        matcher = self._compiled.meter(self._matcher.deep_copy, _COPY_SECONDS)
        return Cursor(self._compiled, matcher) if matcher.consume_tokens(tokens) else None

    def __call__(self, generated: list[int]) -> np.ndarray:
        new, self._consumed = generated[self._consumed :], len(generated)
        return self._compiled.meter(partial(_compute_mask, self._matcher, new), _MASK_SECONDS)


MAX_SECONDS = 0.5  # of processor time, so a busy host refuses nothing more
MAX_BYTES = 128 * 2**20
_POLL = 0.01
# The stack is smaller than that of any thread of ours. A tokenizer of bytes lacks the tokens that
# a grammar may name by their ids, and such a grammar is compiled without one.
_TRIAL = """
import sys, threading
from importlib.util import module_from_spec, spec_from_file_location
lib = module_from_spec(spec_from_file_location(*sys.argv[1:]))
lib.__spec__.loader.exec_module(lib)
def attempt(grammar):
    matcher = lib.LLMatcher(lib.LLTokenizer("byte"), grammar, log_level=0)
    problem = lib.LLMatcher.validate_grammar(grammar) if matcher.is_error() else ""
    matcher.compute_bitmask()
    sys.stdout.buffer.write(b"." + problem[:2000].encode() + b"\\n" + problem[-2000:].encode())
threading.stack_size(3 * 2**19)
threading.Thread(target=attempt, args=[sys.stdin.buffer.read().decode()]).start()
"""


@lru_cache(maxsize=16)
def problem_with(lark: str) -> str:
    """Why this grammar cannot be enforced, or nothing. It is compiled in a process of its own.

    A few kilobytes of schema or regex can overflow llguidance's native stack, or take it gigabytes,
    and nothing can stop a thread. The process takes about 10 ms to start.
    """
    return run_within_budget(MAX_BYTES, partial(_run_trial, LLMatcher.grammar_from_lark(lark)))


def _run_trial(grammar: str) -> str:
    native = sys.modules[regex_to_lark.__module__]  # the package takes five times as long to import
    command = [sys.executable, "-I", "-S", "-c", _TRIAL, native.__name__, str(native.__file__)]
    with psutil.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as trial:
        try:
            with suppress(BrokenPipeError), trial.stdin:  # it reads all before it does anything
                trial.stdin.write(grammar.encode())
            while True:
                if wait([trial.stdout], _POLL):
                    return _read_verdict(trial.stdout.read(), trial.stderr.read(), trial.wait())
                raise_if_stopped()
                if sum(trial.cpu_times()[:2]) > MAX_SECONDS or trial.memory_info().rss > MAX_BYTES:
                    return (
                        f"compiling it passed the limit of {MAX_SECONDS} s or "
                        f"{MAX_BYTES >> 20} MiB. Use smaller counts, and fewer optional parts."
                    )
        finally:
            with suppress(psutil.NoSuchProcess):
                trial.kill()


def _read_verdict(output: bytes, errors: bytes, status: int) -> str:
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "its parts or `$ref`s are nested past the limit of about 150 in one chain."
    if not output:
        raise EngineError(f"A grammar could not be tried (status {status}): {errors[-300:]!r}")
    lines = output[1:].decode(errors="replace").splitlines()
    reason = next((line for line in lines if line.startswith("error: ")), lines[0])
    return reason.removeprefix("error: ")[:300]
