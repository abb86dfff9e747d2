"""Both sides of a `BatchStream`: from what callers pass, and to what `predict` returns."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, pairwise
from math import isnan
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import InputError
from ..logs import logger
from ..preprocess.media_cells import is_media_item
from ..tasks.columns import VECTOR, Inputs, is_optional
from ..tasks.task import Task
from ..validation import nearest
from .columns import Names, columns_that_set
from .csv_table import Limits, read_body
from .table import Batch, Binding

_BATCH_ROWS = 8192  # the most in one batch of a stream


def as_frame(
    data: Any,
    task: type[Task],
    inputs: Inputs,
    params: Mapping[str, object] | None = None,
    *,
    csv: bool = False,
) -> pd.DataFrame:
    """Takes a DataFrame, a Series, a string, a dict, or a list of strings or of dicts.

    A table's columns get the names of `inputs`. Only one spelt exactly beats one of `params`.
    A frame's `Temperature` or `System` is ordinary data, and is an option only in a `csv`.
    """
    frame = make_frame(data, task, inputs)
    any_spelling = task.tabular or isinstance(data, pd.DataFrame)
    names = list(map(str, frame.columns))
    columns = match_columns(names, task, inputs, params, any_spelling=any_spelling, csv=csv)
    renamed = {column: name for name, column in columns.items() if column != name}
    return frame.rename(columns=renamed) if renamed else frame


def make_frame(data: Any, task: type[Task], inputs: Inputs) -> pd.DataFrame:
    main = inputs.required[0]
    media = main if main in inputs.media else inputs.instead  # where an image or a clip goes

    def is_column(value: Any) -> bool:
        return _is_list(value) and not (media and is_media_item(value))

    def place(item: Any) -> dict[str, Any]:
        return {media if media and is_media_item(item) else main: item}

    label = getattr(data, "column_name", getattr(data, "name", None))
    if isinstance(label, str) and inputs.instead and Names([label]).find(inputs.instead):
        data = {inputs.instead: data}  # its strings are paths, and not texts
    data = _from_arrow(data)
    if isinstance(data, str) or (media and is_media_item(data)):
        data = [data]
    elif isinstance(data, Mapping):
        data = {name: _from_arrow(value) for name, value in data.items()}
        required = map(Names(map(str, data)).find, {*inputs.required, media or main})
        columnar = task.tabular and any(name and is_column(data.get(name)) for name in required)
        data = join_columns(data) if columnar else [data]
    if isinstance(data, pd.Series):
        data = data.to_frame(media if media and any(map(is_media_item, data)) else main)
    elif _is_list(data):
        if len(data) and task.is_one_cell(data):
            data = [{main: list(data)}]
        if len(inputs.quoted) > 1 and not all(isinstance(item, Mapping) for item in data):
            raise InputError(
                f"The `template` reads the columns {list(inputs.quoted)}, so each row must be a "
                "dict of those, or a row of a DataFrame."
            )
        records = [item if isinstance(item, Mapping) else place(item) for item in data]
        data = pd.DataFrame(records, dtype=object, columns=None if records else inputs.required)
    if not isinstance(data, pd.DataFrame):
        raise InputError(
            f"Cannot score a {type(data).__name__}. Pass a DataFrame, a table of Arrow's, polars', "
            "DuckDB's or datasets', a dict, a string or a list."
        )
    return pd.DataFrame(columns=inputs.required) if data.shape == (0, 0) else data


def read_csv_frame(
    body: bytes, task: type[Task], inputs: Inputs, limits: Limits | None = None
) -> pd.DataFrame:
    """As in a file, an empty cell that a template quotes is empty text."""
    frame = as_frame(read_body(body, limits, inputs.required), task, inputs, csv=True)
    return frame.fillna(dict.fromkeys(inputs.quoted, ""))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray | pd.Series)


def _from_arrow(value: Any) -> Any:
    """A column of another library's as a list. Pillow offers its pixels in the same way, and an
    image is no column."""
    if isinstance(value, pd.DataFrame | pd.Series) or is_media_item(value):
        return value
    if hasattr(value, "__arrow_c_stream__"):
        return pa.chunked_array(value).to_pylist()
    if hasattr(value, "__arrow_c_array__"):
        return pa.array(value).to_pylist()
    columns = pd.Index | pd.api.extensions.ExtensionArray | ValuesView | Sequence
    return list(value) if isinstance(value, columns) and not isinstance(value, str) else value


def join_columns(data: Mapping[str, Any]) -> pd.DataFrame:
    try:
        return pd.DataFrame(dict(data), dtype=object)
    except ValueError as error:
        raise InputError(f"The columns {list(data)} do not make a table: {error}") from None


def match_columns(
    names: Sequence[str],
    task: type[Task],
    inputs: Inputs,
    params: Mapping[str, object] | None,
    *,
    any_spelling: bool = True,
    csv: bool = False,
    kept: Collection[str] = (),
) -> dict[str, str]:
    """A table's columns, by the names of `inputs`. It tells of the rest, unless they are `kept`."""
    given = columns_that_set(name for name, value in (params or {}).items() if value is not None)
    spellings, columns = Names(names), {}
    for name in inputs.names:
        plain_word = not csv and name in inputs.optional and "_" not in name
        found = spellings.find(name) if any_spelling and not (plain_word or name in given) else None
        if found is not None and found not in inputs.names:
            columns[name] = found
            if name in inputs.optional:
                logger.warning("The column %.200r is read as each row's `%s`.", found, name)
        elif names.count(name) > 1:
            raise InputError(f"The input has more than one column named {name!r}.")
        elif name in names:
            columns[name] = name
        elif name in inputs.needed(names):
            reader = "The `template`" if name in inputs.quoted else task.name
            raise InputError(
                f"{reader} needs a column named {name!r}, and the input has {list(names)!s:.1000}."
            )
    used = {*columns.values(), *kept}
    extra = [name for name in names if name not in used]
    if extra and not task.tabular:
        raise InputError(f"Unknown field {extra[0][:200]!r}. {nearest(extra[0], inputs.names)}")
    if extra:
        logger.warning("These columns are not read by %s: %.1000r", task.name, extra)
    return columns


def bind_frame(frame: pd.DataFrame, inputs: Inputs, folder: Path | None = None) -> Batch:
    """For a frame from `as_frame`."""
    columns = {name: name for name in inputs.names if name in frame.columns}
    return Batch(frame, Binding(columns, inputs.media, folder), frame.index)


@dataclass(frozen=True)
class TableReader:
    """Reads what a caller passes, for one call. Arrow's tables stay in Arrow."""

    task: type[Task]
    inputs: Inputs
    params: Mapping[str, object] | None  # as they were given
    folder: Path | None

    def read(self, data: object) -> Batch:
        if (tables := _open_arrow(data)) is None:
            frame = as_frame(data, self.task, self.inputs, self.params)
            return bind_frame(frame, self.inputs, self.folder)
        if isinstance((parts := list(tables))[0], pd.DataFrame):
            return self.read(pd.concat(parts, ignore_index=True))
        table = pa.concat_tables(parts)
        return Batch(table, self._bind(table.column_names), range(len(table)))

    def read_batches(self, data: object, keep: Sequence[str]) -> Iterator[Batch]:
        """Each has the columns to `keep`. Rows are numbered through all of them."""
        bind, rows = cache(self._bind), 0
        for table in self._read_tables(data):
            is_frame = isinstance(table, pd.DataFrame)
            names = tuple(map(str, table.columns if is_frame else table.column_names))
            for name in keep:
                if names.count(name) != 1:
                    raise InputError(
                        f"`keep` needs one column named {name!r}, and the input has "
                        f"{list(names)!s:.1000}."
                    )
            binding = bind(names, tuple(keep))
            for start in range(0, max(len(table), 1), _BATCH_ROWS):
                part = (table.iloc if is_frame else table)[start : start + _BATCH_ROWS]
                yield Batch(part, binding, range(rows, rows := rows + len(part)))

    def _read_tables(self, data: Any) -> Iterator[pa.Table | pd.DataFrame]:
        listed = isinstance(data, list | tuple) and data and _is_table(data[0])
        several = listed or (isinstance(data, Iterator) and not _is_table(data))
        for part in data if several else [data]:
            yield from _open_arrow(part) or [make_frame(part, self.task, self.inputs)]

    def _bind(self, names: Sequence[str], kept: Collection[str] = ()) -> Binding:
        columns = match_columns(names, self.task, self.inputs, self.params, kept=kept)
        return Binding(columns, self.inputs.media, self.folder)


def _is_table(data: object) -> bool:
    return hasattr(data, "__arrow_c_stream__") or isinstance(data, pd.DataFrame)


def _open_arrow(data: Any) -> Iterator[pa.Table | pd.DataFrame] | None:
    """The parts of a table that is Arrow's or can become so, of which there is at least one."""
    datasets: Any = sys.modules.get("datasets")
    kinds: Any = tuple(getattr(datasets, name, ()) for name in ("Dataset", "IterableDataset"))
    if hasattr(type(data), "collect_batches"):  # a LazyFrame
        data = data.collect_batches()
    elif hasattr(type(data), "scanner"):  # pyarrow's dataset, which would read ahead without limit
        data = data.scanner(batch_readahead=0, fragment_readahead=0, use_threads=False).to_reader()
    if isinstance(data, kinds):
        # Asking for Arrow would drop a transform.
        if getattr(data, "format", {}).get("type") == "custom":
            raise InputError("The dataset has a transform. Apply it with `map`, and pass that.")
        parts = data.with_format("arrow").iter(_BATCH_ROWS)
        schema = data.features.arrow_schema if data.features else pa.schema([])
        if not data.features:  # each row would get types of its own. Images come decoded
            parts = (pd.DataFrame(part, dtype=object) for part in data.with_format(None).iter(256))
        elif "arrow.json" in str(schema):  # in Arrow such a cell is still text
            parts = (datasets.Dataset(part, fingerprint="part").to_pandas() for part in parts)
    elif _is_table(data) and not isinstance(data, pd.DataFrame | pd.Series):
        try:
            own = isinstance(data, pa.RecordBatchReader)  # whose errors then keep their types
            reader = data if own else pa.RecordBatchReader.from_stream(data)
        except pa.ArrowInvalid as error:
            if "non-struct type" in str(error):  # it is one column
                return None
            raise InputError(
                f"pyarrow cannot read a column of this table ({error}). Cast it, or leave it out."
            ) from None
        parts, schema = (pa.Table.from_batches([part]) for part in reader), reader.schema
    else:
        return None
    first = next(parts, schema.empty_table())
    return chain([first], parts)


def select_columns(table: Any, names: Sequence[str], schema: pa.Schema | None) -> pa.Table:
    """Those of one batch from `read_batches`, in the types that an earlier one had."""
    columns = {}
    for name in names:
        try:
            own = pa.table({name: table[name]})
            columns[name] = (_cast_exactly(own, schema.field(name)) if schema else own)[name]
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(
                f"Each column in `keep` must have one Arrow type in every batch, and {name!r} "
                f"does not: {error}. Cast it in the input."
            ) from None
    return pa.table(columns)


def _cast_exactly(own: pa.Table, field: pa.Field) -> pa.Table:
    """Even a safe cast drops a struct's fields and a date's time."""
    if own.schema == (schema := pa.schema([field])):
        return own
    cast, widen = own.cast(schema), partial(pa.unify_schemas, promote_options="permissive")
    if cast.to_pylist() != own.to_pylist() and widen([schema, own.schema]) != schema:
        raise pa.ArrowInvalid(f"{own.field(0).type} came after {field.type}")
    return cast


def to_frame(results: pa.Table, index: Sequence[object]) -> pd.DataFrame:
    columns = {field.name: _to_series(field, results[field.name]) for field in results.schema}
    return pd.DataFrame(columns).set_axis(index)


def to_records(results: pa.Table) -> list[dict[str, object]]:
    """The rows of `to_frame`, in which NaN is a null."""
    rows = zip(*map(to_objects, results.columns), strict=True)
    cells = ([None if isinstance(x, float) and isnan(x) else x for x in row] for row in rows)
    return [dict(zip(results.column_names, row, strict=True)) for row in cells]


def _to_series(field: pa.Field, column: pa.ChunkedArray) -> pd.Series:
    """What may be null has a nullable dtype, so that JSON gets null and not NaN."""
    if field.type == pa.float64():
        return pd.Series(column.to_numpy(), dtype="Float64")
    if field.type == pa.bool_():
        return column.to_pandas(types_mapper=lambda _: pd.BooleanDtype())
    if field.type == pa.int64():
        dtype = pd.Int64Dtype() if is_optional(field) else None
        return column.to_pandas(types_mapper=lambda _: dtype)
    # Arrow guesses the type of a column of objects from its values. Where they would mislead it,
    # as when no row has an `error`, the column states its type.
    cells = to_objects(column)
    has_vector = field.type == VECTOR and column.null_count < len(column)
    if has_vector or pa.infer_type(cells) == field.type:
        return pd.Series(cells, dtype=object)
    return pd.Series(_TypedObjects(column))


def to_objects(column: pa.ChunkedArray) -> list[object]:
    """A vector is an array of numpy's, which shares the column's memory."""
    if column.type not in (VECTOR, pa.list_(VECTOR)):
        return column.to_pylist()
    return [cell for chunk in column.chunks for cell in _split_lists(chunk)]


def _split_lists(lists: pa.ListArray) -> list[object]:
    values = lists.values
    # `to_numpy` would be read-only.
    items = (
        np.frombuffer(values.buffers()[1], np.float32)
        if lists.type == VECTOR
        else _split_lists(values)
    )
    spans = zip(pairwise(lists.offsets.to_pylist()), lists.is_valid().to_pylist(), strict=True)
    return [items[start:end] if valid else None for (start, end), valid in spans]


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
