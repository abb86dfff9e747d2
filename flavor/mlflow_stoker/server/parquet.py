"""Reads a Parquet body, in which a few bytes can stand for any amount of data."""

from collections import Counter
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..cancellation import raise_if_stopped
from ..errors import InputError, StokerError, describe
from . import limits


def read_parquet(body: bytes) -> pd.DataFrame:
    try:
        return _table(body).to_pandas()
    except StokerError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"The body is not valid Parquet: {describe(error)}") from None


def _table(body: bytes) -> pa.Table:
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
    columns, size = [], 0
    for name in schema.names:
        # As many rows at once as would fit if each were as large as all of the column's data.
        most = sum(n for path, n in encoded.items() if f"{path}.".startswith(f"{name}."))
        parts = []
        for batch in file.iter_batches(
            limits.MAX_UNPACKED_BYTES // (most + 1) or 1, columns=[name]
        ):
            raise_if_stopped()
            parts.append(batch.column(name))
            limits.check_unpacked(size := size + parts[-1].nbytes)
        columns.append(pa.chunked_array(parts, schema.field(name).type).combine_chunks())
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
        parts = (part for group in groups for column in group.columns for part in column.chunks)
        limits.check_unpacked(sum(map(_spelt_out, parts)))


def _spelt_out(array: Any) -> int:
    """The bytes of the dictionaries' entries, each as often as it is named."""
    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(_spelt_out, array.flatten()))
    return _spelt_out(array.values) if pa.types.is_nested(array.type) else 0
