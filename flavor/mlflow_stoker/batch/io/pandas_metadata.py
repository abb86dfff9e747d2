"""Keeps true what pandas noted in a Parquet file, since it reads our output by those notes."""

import json
from collections.abc import Collection
from typing import Any

import pandas as pd
import pyarrow as pa

_KEY = b"pandas"


def with_named_ranges(schema: pa.Schema, rows: int) -> tuple[pa.Schema, list[range]]:
    """pandas keeps an index such as id=1,2,3 only in its notes. Here it becomes a last column."""
    try:
        notes = json.loads((schema.metadata or {})[_KEY])
        (index,) = notes["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        whole = len(values) == rows and pa.array([*values[:1], *values[-1:]], pa.int64())
        if not (whole and isinstance(name, str)) or name in schema.names:
            return schema, []
        column = {"name": name, "field_name": name, "pandas_type": "int64", "numpy_type": "int64"}
        notes |= {
            "index_columns": [name],
            "columns": [*notes["columns"], column | {"metadata": None}],
        }
        return _noted(schema.append(pa.field(name, pa.int64())), notes), [values]
    except (KeyError, TypeError, ValueError, OverflowError):  # it has no such index
        return schema, []


def without_types_of(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    """For columns whose types have changed since pandas noted them."""
    try:
        notes = json.loads((schema.metadata or {})[_KEY])
        for column in notes["columns"]:
            if column["field_name"] in names:
                column |= {"pandas_type": "object", "numpy_type": "object", "metadata": None}
    except (KeyError, TypeError, ValueError):  # pandas did not write it
        return schema
    return _noted(schema, notes)


def values_of(table: pa.Table, name: str) -> list[Any]:
    """A period is stored as a count, such as 648 for 2024-01, and is given as its text."""
    field, values = table.field(name), table[name].to_pylist()
    notes = field.metadata or {}
    freq = getattr(field.type, "freq", None)  # the type is pandas' own once pandas has used Arrow
    if notes.get(b"ARROW:extension:name") == b"pandas.period":
        freq = json.loads(notes[b"ARROW:extension:metadata"])["freq"]
    if not freq:
        return values
    return [None if n is None else str(pd.Period(ordinal=n, freq=freq)) for n in values]


def _noted(schema: pa.Schema, notes: Any) -> pa.Schema:
    return schema.with_metadata(schema.metadata | {_KEY: json.dumps(notes)})
