"""What `predict` returns, filled in whatever order rows finish."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from ..errors import StokerError, error_body
from ..tasks.columns import Fields, Kind, Sometimes, blank

# Nullable, so that JSON gets null and not NaN.
_DTYPES = {"count": "int64", "integer": "Int64", "number": "Float64", "boolean": "boolean"}
_ARROW_TYPES = {
    "text": pa.string(),
    "count": pa.int64(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "float32": pa.float32(),
    "boolean": pa.bool_(),
}


def arrow_type(
    kind: "Kind | Sometimes", order: Callable[[Any], Iterable[str]] = list
) -> pa.DataType:
    """`order` arranges an object's fields."""
    if isinstance(kind, Sometimes):
        return arrow_type(kind.kind, order)
    if isinstance(kind, list):
        return pa.list_(arrow_type(kind[0], order))
    if isinstance(kind, dict):
        return pa.struct([(name, arrow_type(kind[name], order)) for name in order(kind)])
    return _ARROW_TYPES[kind]


class Table:
    """The output of a table task."""

    def __init__(self, outputs: Fields, index: pd.Index) -> None:
        self._kinds: Fields = {**outputs, "error": "text"}
        self._index = index
        self._cells: dict[str, list[Any]] = {
            name: [blank(kind) for _ in range(len(index))] for name, kind in self._kinds.items()
        }

    def put(self, position: int, outcome: Mapping[str, Any] | StokerError) -> None:
        values = {"error": str(outcome)} if isinstance(outcome, StokerError) else outcome
        for name, value in values.items():
            self._cells[name][position] = value

    def result(self) -> pd.DataFrame:
        columns = {name: _column(self._cells[name], kind) for name, kind in self._kinds.items()}
        return pd.DataFrame(columns).set_axis(self._index)


def _column(cells: Sequence[Any], kind: "Kind | Sometimes") -> pd.Series:
    """Arrow guesses the type of a column of objects from its values. Where they would mislead it,
    as when no row has an `error`, the column states its type."""
    kind = kind.kind if isinstance(kind, Sometimes) else kind
    if isinstance(kind, str) and kind in _DTYPES:
        return pd.Series(cells, dtype=_DTYPES[kind])
    if pa.infer_type(cells) == (wanted := arrow_type(kind)):
        return pd.Series(cells, dtype=object)
    return pd.Series(_TypedObjects(pa.array(cells, wanted)))


class _ObjectDtype(pd.ArrowDtype):
    """As in a column of objects, a null is None, and a Parquet file's notes call it `object`."""

    na_value = None

    def __str__(self) -> str:
        return "object"

    @classmethod
    def construct_array_type(cls) -> type:
        return _TypedObjects


class _TypedObjects(pd.arrays.ArrowExtensionArray):
    def __init__(self, values: pa.Array | pa.ChunkedArray) -> None:
        super().__init__(values)
        self._dtype = _ObjectDtype(values.type)

    def _objects(self) -> pd.Series:
        return pd.Series(list(self), dtype=object)

    def __eq__(self, other: object) -> Any:
        return (self._objects() == other).to_numpy()

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def _reduce(self, name: str, *, keepdims: bool = False, **options: Any) -> Any:
        """So that `result.error.any()` works."""
        reduced = getattr(self._objects(), name)(**options)
        return pd.Series([reduced]).to_numpy() if keepdims else reduced


class Responses:
    """The output of an `llm/v1` task: one object for one request, and a list for several."""

    def __init__(self, count: int) -> None:
        self._responses: list[Any] = [None] * count

    def put(self, position: int, outcome: Mapping[str, Any] | StokerError) -> None:
        self._responses[position] = (
            error_body(outcome) if isinstance(outcome, StokerError) else outcome
        )

    def result(self) -> Any:
        return self._responses[0] if len(self._responses) == 1 else self._responses
