"""Reads and writes Parquet. What pandas noted in a file is kept true, since it reads our output
by those notes."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...api.csv_table import check_columns
from ...api.parquet_footer import count_columns
from ...errors import InputError, describe
from .readers import TEXT_ALLOWANCE, Chunk, Reader, check_unpacked, most_unpacked, require_distinct
from .writers import Writer

_PANDAS = b"pandas"
# Spark and Avro would believe these, and see only the input's columns.
_STORED_SCHEMAS = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema")


class ParquetReader(Reader):
    def __init__(self, path: Path, limit: int | None) -> None:
        self.path = path
        with self._open() as file:
            self._schema, rows = file.schema_arrow, file.metadata.num_rows
            require_distinct(self._schema.names, path)
            self._largest = _bound_row_bytes(path, file.metadata)
            self._schema, self._ranges = _add_index_column(self._schema, rows)
        self.names, self.rows, self._all_rows = self._schema.names, min(rows, limit or rows), rows

    def schema(self) -> pa.Schema:
        return self._schema

    def chunks(self, size: int) -> Iterator[pa.Table]:
        chunks, start = rechunk(self._pieces(size), size), 0
        while start < self.rows:
            if (chunk := next(chunks, None)) is None:
                raise InputError(f"{self.path} is damaged: it has fewer rows than it says.")
            columns = (chunk := chunk.slice(0, self.rows - start)).columns
            for index in self._ranges:
                own = index[start : start + len(chunk)]
                columns.append(pa.array(own, pa.int64()))
            start += len(chunk)
            yield pa.Table.from_arrays(columns, schema=self._schema)

    def _pieces(self, size: int) -> Iterator[pa.Table]:
        """A dictionary's entry is copied for each row, so a chunk is measured as it comes in."""
        most = most_unpacked(self.path.stat().st_size, TEXT_ALLOWANCE)
        rows, held = 0, 0
        with self._open() as file:
            step = min(size, max(1, most // 4 // self._largest))
            for batch in file.iter_batches(step, use_threads=False):
                batch.validate(full=True)
                rows, held = rows + len(batch), held + batch.nbytes
                check_unpacked(self.path, held, TEXT_ALLOWANCE, "Lower `--checkpoint-rows`.")
                rows, held = (0, 0) if rows >= size else (rows, held)
                yield pa.Table.from_batches([batch])

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with self.path.open("rb") as raw:
                check_columns(count_columns(raw), self.path)
            # Unbuffered, or buffered ahead, it would hold a whole row group in memory.
            with pq.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"Cannot read {self.path} as Parquet: {describe(error)}") from None


def _bound_row_bytes(path: Path, facts: pq.FileMetaData) -> int:
    """The most bytes that one row can have, as far as the footer tells."""
    largest = 1
    for group in map(facts.row_group, range(facts.num_row_groups)):
        columns = list(map(group.column, range(group.num_columns)))
        # A list of equal numbers takes almost no room, even before it is compressed.
        listed = sum(8 * max(0, column.num_values - group.num_rows) for column in columns)
        size = sum(column.total_uncompressed_size for column in columns)
        check_unpacked(path, max(size, listed), TEXT_ALLOWANCE, "Write it with smaller row groups.")
        largest = max(largest, size, listed)
    return largest


class ParquetWriter(Writer):
    def __init__(self, path: Path, reader: Reader, results: pa.Schema) -> None:
        self._reader, self._inputs = reader, reader.schema()
        kept = {k: v for k, v in (self._inputs.metadata or {}).items() if k not in _STORED_SCHEMAS}
        self._schema = pa.schema([*self._inputs, *results], kept or None)
        # A dictionary of a vector's numbers would take ten times their memory, and save nothing.
        repeating = [field.name for field in self._schema if not pa.types.is_nested(field.type)]
        self._file = pq.ParquetWriter(path, self._schema, use_dictionary=repeating)

    def write(self, chunk: Chunk, results: pa.Table) -> None:
        columns = [*self._reader.table(chunk, self._inputs).columns, *results.columns]
        self._file.write_table(pa.Table.from_arrays(columns, schema=self._schema))

    def close(self) -> None:
        self._file.close()


def rechunk(pieces: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """From pieces of at most that size."""
    held = None
    for piece in pieces:
        held = piece if held is None else pa.concat_tables([held, piece])
        if len(held) >= size:
            yield held.slice(0, size)
            held = held.slice(size)
    if held:
        yield held


def _add_index_column(schema: pa.Schema, rows: int) -> tuple[pa.Schema, list[range]]:
    """pandas keeps an index such as id=1,2,3 only in its notes. Here it becomes a last column."""
    try:
        notes = json.loads((schema.metadata or {})[_PANDAS])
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
        return _write_notes(schema.append(pa.field(name, pa.int64())), notes), [values]
    except (KeyError, TypeError, ValueError, OverflowError):  # it has no such index
        return schema, []


def forget_pandas_types(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    """For columns whose types have changed since pandas noted them."""
    try:
        notes = json.loads((schema.metadata or {})[_PANDAS])
        for column in notes["columns"]:
            if column["field_name"] in names:
                column |= {"pandas_type": "object", "numpy_type": "object", "metadata": None}
    except (KeyError, TypeError, ValueError):  # pandas did not write it
        return schema
    return _write_notes(schema, notes)


def _write_notes(schema: pa.Schema, notes: Any) -> pa.Schema:
    return schema.with_metadata(schema.metadata | {_PANDAS: json.dumps(notes)})
