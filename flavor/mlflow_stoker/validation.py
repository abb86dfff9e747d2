"""Checks named values against a pydantic model, and words the refusal."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from .errors import StokerError


class Strict(BaseModel):
    """Frozen, and with no room for unknown names or NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


NOT_BOOLEAN = BeforeValidator(_not_boolean)  # it goes last, or bounds are lost from JSON schemas
Integer = Annotated[int, NOT_BOOLEAN]
Count = Annotated[int, Field(ge=1), NOT_BOOLEAN]

_LONGEST = 200  # characters of a wrong name or value that are looked at
_A_PARAM = "It is a param: give it to `predict`, or log it as a default."
_INSTEAD = {  # names from transformers, and ours in the wrong place
    ("param", "do_sample"): "Give a `temperature` above 0.",
    ("param", "on_error"): "It is a setting: give it at load.",
    ("param", "truncation"): "It is a setting: give it at load.",
    ("setting", "load_in_8bit"): "Use quantization='int8'.",
    ("setting", "load_in_4bit"): "Use quantization='nf4'.",
    ("setting", "max_tokens"): _A_PARAM,
    ("setting", "temperature"): _A_PARAM,
}

Checked = TypeVar("Checked", bound=BaseModel)


def nearest(name: object, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice nearest to `name`, or lists them all."""
    choices = list(choices)
    if close := difflib.get_close_matches(str(name)[:_LONGEST].lower(), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


def validate(
    model: type[Checked], values: Mapping[str, Any], error: type[StokerError], noun: str
) -> Checked:
    """Build `model` from the values that are not None, or raise `error` naming each bad one."""
    try:
        return model.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as invalid:
        problems = (_word(model, problem, noun) for problem in invalid.errors()[:5])
        raise error(" ".join(dict.fromkeys(problems))) from None


def _word(model: type[BaseModel], problem: Mapping[str, Any], noun: str) -> str:
    name = ".".join(str(part) for part in problem["loc"])[:_LONGEST]
    if problem["type"] == "extra_forbidden":
        hint = nearest(name, model.model_fields) if len(problem["loc"]) == 1 else ""
        hint = _INSTEAD.get((noun, name), hint)
        return f"Unknown {noun} {name!r}. {hint}".strip()
    if problem["type"] == "missing":
        return f"The {noun} {name!r} is required."
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if not name:
        return f"{reason}."
    message = f"Invalid {name}={reprlib.repr(problem['input'])}: {reason}"
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        if close := difflib.get_close_matches(
            str(problem["input"])[:_LONGEST].lower(), choices, n=1
        ):
            return f"{message}. Did you mean {close[0]!r}?"
    return message if message.endswith("?") else f"{message}."
