"""Reads a request's body as JSON, a form or Parquet, within the limits."""

import json
from collections import Counter
from collections.abc import Iterator
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..cancellation import raise_if_stopped
from ..errors import InputError, StokerError, describe
from . import limits

_AT_ONCE = 2**20  # bytes that the parser in C is given
FORM = "multipart/form-data"
_MAX_FIELDS = 64


class _Decoder(json.JSONDecoder):
    """For a large body. The parser in C holds the interpreter's lock to its end, which can be
    seconds in which no health check is answered."""

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=_build_object)
        self.scan_once = py_make_scanner(self)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    raise_if_stopped()
    limits.check_members(len(pairs))
    return dict(pairs)


def read_json_object(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body, cls=_Decoder if len(body) > _AT_ONCE else None)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError("The body should be a JSON object.")
    limits.check_count(len(fields), limits.MAX_COLUMNS, "fields")
    return fields


def read_form(content_type: str, body: bytes) -> dict[str, Any]:
    """A file is its bytes, and any other field its text. One named `name[]` is a list."""
    from python_multipart import create_form_parser

    if not content_type.lower().startswith(FORM):
        raise limits.HttpError(
            415, f"The Content-Type should be {FORM}, not {content_type!r:.200}."
        )
    parts: list[tuple[bytes, Any]] = []

    def add(name: bytes | None, value: str | bytes) -> None:
        parts.append((name or b"", value))
        if len(parts) > _MAX_FIELDS:
            raise InputError(f"The form has more than the limit of {_MAX_FIELDS} fields.")

    try:
        parser = create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: add(field.field_name, (field.value or b"").decode()),
            lambda file: add(file.field_name, file.file_object.getvalue()),  # type: ignore[union-attr]
            config={"MAX_MEMORY_FILE_SIZE": limits.MAX_BODY_BYTES},
        )
        parser.write(body)
        parser.finalize()
        named = [(name.decode(), value) for name, value in parts]
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"The body is not valid {FORM}: {error!s:.200}") from None
    fields: dict[str, Any] = {}
    for name, value in named:
        if (plain := name.removesuffix("[]")) in fields and not isinstance(fields[plain], list):
            raise InputError(f"The form has the field {plain!r:.200} twice.")
        fields[plain] = value if plain == name else [*fields.get(plain, ()), value]
    return fields


def read_parquet(body: bytes) -> pd.DataFrame:
    """In Parquet a few bytes can stand for any amount of data."""
    try:
        return _read_table(body).to_pandas()
    except StokerError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"The body is not valid Parquet: {describe(error)}") from None


def _read_table(body: bytes) -> pa.Table:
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
