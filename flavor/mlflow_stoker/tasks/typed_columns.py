"""The columns that a `schema` adds, and their values in one reply."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

import pyarrow as pa

from ..errors import InputError, describe
from ..generation.tool_parsers.schemas import resolve_ref
from ..services.output_processor import Result
from .columns import optional

_SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
}
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_MOST_PARTS = 10_000  # a few references can stand for any number


@dataclass(frozen=True)
class Shape:
    """A part of a schema. One with no single type, such as a union, is kept as JSON text."""

    scalar: str | None = None  # one of `_SCALARS`
    items: "Shape | None" = None
    properties: dict[str, "Shape"] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def fields(self) -> list[pa.Field]:
        return [optional(name, shape.type) for name, shape in self.properties.items()]

    @property
    def type(self) -> pa.DataType:
        if self.items:
            return pa.list_(self.items.type)
        return pa.struct(self.fields) if self.properties else _SCALARS[self.scalar or "string"]

    def columns(self, text: str) -> Result | None:
        """None if the text is not whole."""
        try:
            return self._convert(json.loads(text))
        except json.JSONDecodeError:
            return None
        except (ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"The reply does not fit its columns: {describe(error)}") from None

    def _convert(self, value: Any) -> Any:
        if value is None:
            return None
        if self.items:
            return [self.items._convert(item) for item in value]
        if self.properties:
            given = self.defaults | value
            return {name: own._convert(given.get(name)) for name, own in self.properties.items()}
        if self.scalar == "integer" and not -(2**63) <= (value := int(value)) < 2**63:
            raise OverflowError("an integer needs more than 64 bits")
        if self.scalar == "number" and not math.isfinite(value := float(value)):
            raise OverflowError("a number is too large")
        value = value if self.scalar else json.dumps(value, ensure_ascii=False)
        if isinstance(value, str):
            value.encode()  # JSON can spell a lone surrogate, and no column can hold one
        return value

    def holds(self, value: Any) -> bool:
        """Nothing else checks that a default is of its property's type."""
        if isinstance(value, list) and self.items:
            return all(map(self.items.holds, value))
        if isinstance(value, dict) and self.properties:
            return all(shape.holds(value.get(name)) for name, shape in self.properties.items())
        own = _TYPE_OF.get(type(value), "")
        alike = own == self.scalar or (own, self.scalar) == ("integer", "number")
        return value is None or alike or self == Shape()


def check_property_names(schema: str, columns: list[str]) -> None:
    """`columns` are all those of the result. Case is ignored, as Spark and SQL do."""
    names = shape_of(schema).properties
    others = list(Counter(columns) - Counter(list(names)))
    taken = {"", *others}
    for name in names:
        if (folded := name.strip().casefold()) in taken:
            raise InputError(
                f"The `schema` has a property named {name!r}, which cannot be a column beside "
                f"{', '.join(others)} and its other properties. Rename it."
            )
        taken.add(folded)


@lru_cache(maxsize=16)
def shape_of(schema: str) -> Shape:
    try:
        root = json.loads(schema)
        shape = _Reader(root).shape(root, ())
    except (ValueError, RecursionError) as error:
        raise InputError(f"`schema` cannot be read: {describe(error)}") from None
    if not shape.properties or root.get("type", "object") != "object" or "anyOf" in root:
        raise InputError(
            '`schema` should be an object\'s: {"type": "object", "properties": {...}}. For any '
            "other, use `json_schema`, which gives only text."
        )
    return shape


class _Reader:
    def __init__(self, root: Any) -> None:
        self._root, self._parts = root, count()

    def shape(self, part: Any, within: tuple[str, ...]) -> Shape:
        """`within` is the references that led here. No column's type can hold itself."""
        shapes = list(self._alternatives(part, within))
        if all(shape.scalar in ("integer", "number") for shape in shapes):
            shapes = [shape for shape in shapes if shape.scalar == "number"] or shapes
        return shapes[0] if shapes and all(s == shapes[0] for s in shapes) else Shape()

    def _alternatives(self, part: Any, within: tuple[str, ...]) -> Iterator[Shape]:
        """What a value may be, other than null."""
        if next(self._parts) > _MOST_PARTS:
            raise ValueError(f"it has more than {_MOST_PARTS:,} parts")
        match part:
            case {"type": str(name)} if name != "object" or "properties" in part:
                yield from self._of_types([name], part, within)
            case {"type": list(names)}:
                yield from self._of_types(names, part, within)
            case {"$ref": str(reference)} if reference not in within:
                target = resolve_ref(reference, self._root)
                yield from self._alternatives(target, (*within, reference))
            case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": [_] as parts}:
                for each in parts:
                    yield from self._alternatives(each, within)
            case {"enum": list(values)}:
                yield from self._of_types([_TYPE_OF.get(type(v)) for v in values], {}, within)
            case {"const": value}:
                yield from self._of_types([_TYPE_OF.get(type(value))], {}, within)
            case _:
                yield Shape()

    def _of_types(self, names: list[Any], part: Any, within: tuple[str, ...]) -> Iterator[Shape]:
        for name in dict.fromkeys(map(str, names)):
            if name == "array" and "prefixItems" not in part:
                yield Shape(items=self.shape(part.get("items"), within))
            elif name == "object" and isinstance(listed := part.get("properties"), dict):
                "".join(listed).encode()  # no column's name can hold a lone surrogate
                shapes = {key: self.shape(each, within) for key, each in listed.items()}
                defaults = {
                    key: each["default"]
                    for key, each in listed.items()
                    if isinstance(each, dict) and "default" in each
                }
                for key in (key for key in defaults if not shapes[key].holds(defaults[key])):
                    raise ValueError(f"the default of {key!r} is not of its type")
                yield Shape(properties=shapes, defaults=defaults)
            elif name != "null":
                yield Shape(name if name in _SCALARS else None)
