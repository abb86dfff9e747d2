"""Checks named values against a pydantic model, and words the refusal."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from .errors import StokerError


class Strict(BaseModel):
    """Frozen, and with no room for unknown names or NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Nested(Strict):
    """An object inside a request. As at the top, a null field is one that was not given."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        given = {name: field for name, field in value.items() if field is not None}
        return _refuse_many_keys(given, len(cls.model_fields))


def _refuse_many_keys(value: object, known: int = 1) -> object:
    """pydantic would make an error of each, and no other thread runs meanwhile."""
    if isinstance(value, dict) and len(value) > known + _MOST_UNKNOWN:
        raise ValueError(f"has {len(value):,} keys, and can have at most {known}")
    return value


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


NOT_BOOLEAN = BeforeValidator(_refuse_boolean)  # it goes last, or JSON schemas lose their bounds
ONE_KEY = BeforeValidator(_refuse_many_keys)
Integer = Annotated[int, NOT_BOOLEAN]
NonNegative = Annotated[int, Field(ge=0), NOT_BOOLEAN]
Count = Annotated[int, Field(ge=1), NOT_BOOLEAN]

_LONGEST = 200  # characters of a wrong name or value that are looked at
_MOST_PROBLEMS = 10_000  # pydantic lists all or none, and no other thread runs meanwhile
_MOST_UNKNOWN = 8  # keys of an object inside a request, that are refused by name
_WORD = re.compile(r"[^\W_]+")
_A_PARAM = "It is a param: give it to `predict`, or log it as a default."
_SAMPLE = "Give a `temperature` above 0."
_OF_TABLES = "It is a param of the task `text-generation`."
_INSTEAD = {  # names from transformers, and ours in the wrong place
    ("param", "do_sample"): _SAMPLE,
    ("param", "template"): "It is for tasks that read a table's text, as `text-generation` does.",
    ("param", "on_error"): "It is a setting: give it at load.",
    ("param", "truncation"): "It is a setting: give it at load.",
    ("param", "num_beams"): _OF_TABLES,
    ("setting", "alias"): "Give it to `log_model` or `register_model`.",
    ("setting", "tokenizer"): "Give a (model, tokenizer) pair as the source.",
    ("setting", "num_beams"): _A_PARAM,
    ("setting", "do_sample"): _SAMPLE,
    ("setting", "load_in_8bit"): "Use quantization='int8'.",
    ("setting", "load_in_4bit"): "Use quantization='nf4'.",
    ("setting", "max_tokens"): _A_PARAM,
    ("setting", "temperature"): _A_PARAM,
}
_MEANT = {("quantization", name): "nf4" for name in ("int4", "4bit", "4-bit", "fp4", "4")}

Checked = TypeVar("Checked", bound=BaseModel)


def nearest(name: object, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice that `name` nearly is, or lists them all."""
    choices = list(choices)
    if close := _near_miss(name, choices):
        return f"Did you mean {close!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


def unknown(noun: str, name: str, choices: Iterable[str]) -> str:
    """The refusal of a name, with what to give instead."""
    return f"Unknown {noun} {name!r}. {_INSTEAD.get((noun, name)) or nearest(name, choices)}"


def _near_miss(name: object, choices: list[str]) -> str | None:
    """A choice that differs by a slip in spelling, or by words left out or added. One with another
    word in it means something else, however alike they look: `min_tokens` is not `max_tokens`."""
    text = str(name)[:_LONGEST].lower()
    words = _WORD.findall(text)

    def near(choice: str) -> bool:
        theirs = _WORD.findall(choice.lower())
        if len(words) == len(theirs):
            return all(map(_is_misspelt, words, theirs))
        fewer, more = sorted((set(words), set(theirs)), key=len)
        return bool(fewer and fewer < more) or _likeness("".join(words), "".join(theirs)) >= 0.9

    return max(filter(near, choices), key=lambda choice: _likeness(text, choice), default=None)


def _is_misspelt(word: str, right: str) -> bool:
    return _likeness(word, right) >= 0.75 or sorted(word) == sorted(right)


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()


def validate(
    model: type[Checked], values: Mapping[str, object], error: type[StokerError], noun: str
) -> Checked:
    """Build `model` from the values that are not None, or raise `error` naming each bad one."""
    if len(values) > _MOST_PROBLEMS:
        raise error(f"{len(values):,} {noun}s were given, and most are unknown.")
    try:
        return model.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as invalid:
        if (count := invalid.error_count()) > _MOST_PROBLEMS:
            raise error(f"{count:,} {noun}s, or items in them, are unknown or invalid.") from None
        problems = (_word(model, problem, noun) for problem in invalid.errors()[:5])
        raise error(" ".join(dict.fromkeys(problems))) from None


def _word(model: type[BaseModel], problem: Mapping[str, Any], noun: str) -> str:
    name = ".".join(str(part) for part in problem["loc"])[:_LONGEST]
    if problem["type"] == "extra_forbidden":
        if len(problem["loc"]) > 1:
            return f"Unknown {noun} {name!r}."
        return unknown(noun, name, model.model_fields)
    if problem["type"] == "missing":
        return f"The {noun} {name!r} is required."
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if problem["type"].startswith(("greater_than", "less_than")):
        (bound,) = problem["ctx"].values()
        if isinstance(bound, float):  # pydantic writes out every zero of 1e-30
            reason = f"{reason.rpartition(' ')[0]} {bound:g}"
    if not name:
        return f"{reason}."
    message = f"Invalid {name}={reprlib.repr(problem['input'])}: {reason}"
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        meant = _MEANT.get((name, str(problem["input"]).lower()))
        if close := meant or _near_miss(problem["input"], choices):
            return f"{message}. Did you mean {close!r}?"
    return message if message.endswith("?") else f"{message}."
