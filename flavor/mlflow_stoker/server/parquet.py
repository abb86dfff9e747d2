"""Reads a request's body as Parquet, within the limits."""

from collections import Counter
from collections.abc import Iterator
from io import BytesIO
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..api.parquet_footer import count_columns
from ..cancellation import raise_if_stopped
from ..errors import InputError, StokerError, describe
from . import limits


def read_parquet(body: bytes) -> pd.DataFrame:
    """In Parquet a few bytes can stand for any amount of data."""
    try:
        return _read_table(body).to_pandas()
    except StokerError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"The body is not valid Parquet: {describe(error)}") from None


def _read_table(body: bytes) -> pa.Table:
    limits.check_table(0, count_columns(BytesIO(body)))
    file = pq.ParquetFile(pa.BufferReader(body))
    facts, schema = file.metadata, file.schema_arrow
    limits.check_table(facts.num_rows, facts.num_columns)
    groups = map(facts.row_group, range(facts.num_row_groups))
    chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
    limits.check_values(sum(chunk.num_values for chunk in chunks))
    encoded: Counter[str] = Counter()
    for chunk in chunks:
        encoded[chunk.path_in_schema] += chunk.total_uncompressed_size
    limits.check_unpacked(encoded.total())
    _check_lists(body, {c.path_in_schema for c in chunks if c.has_dictionary_page})
    columns, size, piece = [], 0, limits.MAX_UNPACKED_BYTES // 4
    for name in schema.names:
        # As many rows at once as would fit if each were as large as all of the column's data.
        most = sum(n for path, n in encoded.items() if f"{path}.".startswith(f"{name}."))
        parts = []
        for batch in file.iter_batches(piece // (most + 1) or 1, columns=[name]):
            raise_if_stopped()
            parts.append(batch.column(name))
            limits.check_unpacked(size := size + parts[-1].nbytes)
        columns.append(pa.chunked_array(parts, schema.field(name).type).combine_chunks())
    containers = sum(
        len(part) for column in columns for part in _walk_parts(column) if part.type.num_fields
    )
    limits.check_count(containers, limits.MAX_CONTAINERS, "lists and objects")
    return pa.Table.from_arrays(columns, schema=schema)


def _check_lists(body: bytes, with_dictionary: set[str]) -> None:
    """One row's list can name a large entry of a dictionary any number of times."""
    leaves = pq.ParquetFile(pa.BufferReader(body)).schema
    paths = [
        leaf.path for leaf in leaves if leaf.max_repetition_level and leaf.path in with_dictionary
    ]
    if paths:
        file = pq.ParquetFile(pa.BufferReader(body), read_dictionary=paths)
        groups = (file.read_row_group(n, paths) for n in range(file.num_row_groups))
        parts = (part for group in groups for each in group.columns for part in _walk_parts(each))
        coded = (part for part in parts if isinstance(part, pa.DictionaryArray))
        sizes = (pc.binary_length(part.dictionary).take(part.indices) for part in coded)
        limits.check_unpacked(sum(pc.sum(each).as_py() or 0 for each in sizes))


def _walk_parts(array: Any) -> Iterator[pa.Array]:
    """It, and all that is nested in it."""
    for chunk in getattr(array, "chunks", [array]):
        yield chunk
        if chunk.type.num_fields:
            for inner in chunk.flatten() if pa.types.is_struct(chunk.type) else [chunk.values]:
                yield from _walk_parts(inner)
