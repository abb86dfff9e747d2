"""Writes each input row with its results after it."""

import base64
import codecs
import csv
import json
import math
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .readers import Chunk, Delimited, Reader, cells_of

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\d+([.,]\d+)*\.?|[.,]\d+)([eE][+-]?\d+)?%?\s*")


class Writer(ABC):
    escaped = 0  # cells that a spreadsheet would have run as formulas

    @abstractmethod
    def write(self, chunk: Chunk, results: pa.Table) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


def open_writer(path: Path, kind: str, reader: Reader, results: pa.Schema) -> Writer:
    if kind == "parquet":
        return _Parquet(path, reader, results)
    if kind == "jsonl":
        return _JsonLines(path, reader)
    return _Delimited(path, kind, reader, results)


class _Parquet(Writer):
    def __init__(self, path: Path, reader: Reader, results: pa.Schema) -> None:
        self._inputs = reader.schema()
        self._schema = pa.schema([*self._inputs, *results], self._inputs.metadata)
        # A dictionary of a vector's numbers would take ten times their memory, and save nothing.
        repeating = [field.name for field in self._schema if not pa.types.is_nested(field.type)]
        self._file = pq.ParquetWriter(path, self._schema, use_dictionary=repeating)

    def write(self, chunk: Chunk, results: pa.Table) -> None:
        table = pa.Table.from_pylist(chunk, self._inputs) if isinstance(chunk, list) else chunk
        columns = [*table.columns, *results.columns]
        self._file.write_table(pa.Table.from_arrays(columns, schema=self._schema))

    def close(self) -> None:
        self._file.close()


class _JsonLines(Writer):
    def __init__(self, path: Path, reader: Reader) -> None:
        self._names = reader.names
        # JSON can spell a lone surrogate, and this spells it the same way again.
        self._file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")

    def write(self, chunk: Chunk, results: pa.Table) -> None:
        for cells, result in zip(cells_of(chunk, self._names), results.to_pylist(), strict=True):
            self._file.write(_json(cells | result) + "\n")

    def close(self) -> None:
        self._file.close()


class _Delimited(Writer):
    def __init__(self, path: Path, kind: str, reader: Reader, results: pa.Schema) -> None:
        self._names, delimiter, encoding = reader.names, ",", "utf-8"
        if isinstance(reader, Delimited):  # so that it opens in the spreadsheet that it came from
            delimiter = ";" if reader.delimiter == ";" else ","
            with reader.path.open("rb") as source:
                encoding = "utf-8-sig" if source.read(3) == codecs.BOM_UTF8 else encoding
        self._file = path.open("w", encoding=encoding, errors="backslashreplace", newline="")
        self._rows = csv.writer(self._file, delimiter="\t" if kind == "tsv" else delimiter)
        self._rows.writerow(map(self._cell, [*self._names, *results.names]))

    def write(self, chunk: Chunk, results: pa.Table) -> None:
        for cells, result in zip(cells_of(chunk, self._names), results.to_pylist(), strict=True):
            self._rows.writerow(map(self._cell, [*map(cells.get, self._names), *result.values()]))

    def _cell(self, value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, float):
            return repr(value)
        text = _json(value) if isinstance(value, list | dict | bool) else _text(value)
        if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
            self.escaped += 1
            return f"'{text}"
        return text

    def close(self) -> None:
        self._file.close()


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_text)
    except ValueError:
        return json.dumps(_finite(value), ensure_ascii=False, default=_text)


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
