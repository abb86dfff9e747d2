"""A task's input columns, and the kinds of value in its outputs. Each of pandas, MLflow, Arrow and
Spark gets its own types from these."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from ..errors import InputError

_HOTTEST = 2  # as in OpenAI's protocols


@dataclass(frozen=True)
class Inputs:
    """The columns that a task reads, given its params."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    media: tuple[str, ...] = ()  # those that hold images or audio
    quoted: tuple[str, ...] = ()  # those of `required` that a template puts in the text

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)

    def without(self, *optional: str) -> "Inputs":
        return replace(self, optional=tuple(n for n in self.optional if n not in optional))


def check_temperature(row: Mapping[str, Any]) -> None:
    """A higher one in a table is likelier to be in degrees. The params refuse what is no number."""
    value = 0.0
    with suppress(TypeError, ValueError, OverflowError):
        value = float(row.get("temperature", 0))
    if value > _HOTTEST:
        raise InputError(
            f"The row's `temperature` is {value:g}, and a column may give at most {_HOTTEST}. If "
            "that column is not meant for the model, rename it or leave it unread. A higher "
            "temperature can be a param."
        )


@dataclass(frozen=True)
class Sometimes:
    """A field that an object may lack, or a column that may be null."""

    kind: "Kind"


# A count is an integer that is never null.
Scalar = Literal["text", "count", "integer", "number", "float32", "boolean"]
# `[kind]` is a list of that kind, and a dict is an object with those fields.
Kind: TypeAlias = "Scalar | list[Kind] | Fields"
Fields: TypeAlias = "dict[str, Kind | Sometimes]"


def blank(kind: "Kind | Sometimes") -> Any:
    """What a row that failed holds. It is null wherever MLflow can hand Spark one, which is not
    for an integer, an object or a list of objects."""
    if isinstance(kind, dict):
        return {name: blank(field) for name, field in kind.items()}
    if isinstance(kind, list) and isinstance(kind[0], dict):
        return []
    return 0 if kind == "count" else None
