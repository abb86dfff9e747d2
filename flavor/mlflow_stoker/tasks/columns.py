"""A task's input columns, and the kinds of value in its outputs. Each of pandas, MLflow, Arrow and
Spark gets its own types from these."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import pyarrow as pa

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


VECTOR = pa.list_(pa.float32())
_OPTIONAL = {b"optional": b""}
_ARROW_TYPES = {
    "text": pa.string(),
    "count": pa.int64(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "float32": pa.float32(),
    "boolean": pa.bool_(),
}


def schema_of(fields: Fields) -> pa.Schema:
    return pa.schema(
        pa.field(
            name, _arrow_type(kind), metadata=_OPTIONAL if isinstance(kind, Sometimes) else None
        )
        for name, kind in fields.items()
    )


def _arrow_type(kind: "Kind | Sometimes") -> pa.DataType:
    if isinstance(kind, Sometimes):
        return _arrow_type(kind.kind)
    if isinstance(kind, list):
        return pa.list_(_arrow_type(kind[0]))
    return pa.struct(schema_of(kind)) if isinstance(kind, dict) else _ARROW_TYPES[kind]


def is_optional(field: pa.Field) -> bool:
    return field.metadata == _OPTIONAL


def blank(field: pa.Field) -> object:
    """What a row that failed holds. It is null wherever MLflow can hand Spark one, which is not
    for an integer, an object or a list of objects."""
    if is_optional(field):
        return None
    if pa.types.is_struct(kind := field.type):
        return {inner.name: blank(inner) for inner in kind}
    if pa.types.is_list(kind) and pa.types.is_struct(kind.value_type):
        return []
    return 0 if kind == pa.int64() else None
