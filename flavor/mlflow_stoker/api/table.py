"""`score_table`, which every table goes through. pandas, files, Spark and Ray adapt to it.

Its results are always Arrow, and so is its input wherever the caller has Arrow. A caller that has
Python's objects gives those: Arrow has no type for an image of Pillow's, for messages of uneven
shape or for a column of mixed types, and converting one would fail a table for one bad cell.
"""

import json
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import InputError, StokerError, describe
from ..logs import logger, progress
from ..params import Params
from ..preprocess.media_cells import is_media_item, resolve_paths
from ..services.output_processor import Row
from ..tasks.columns import blank, check_temperature, is_repeatable
from ..tasks.task import Task
from .scorer import Outcome, Scorer, catch_refusal

Cells: TypeAlias = Mapping[str, object]  # one row of a table, under the table's own names
Batch: TypeAlias = pa.RecordBatch | pa.Table | Iterable[Cells]


@dataclass(frozen=True)
class Binding:
    """How a table's cells become a task's row."""

    columns: Mapping[str, str]  # the table's, by the task's names
    media: Collection[str] = ()  # the inputs that hold images or audio
    folder: Path | None = None  # from which paths in those inputs start, if any may be read

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(self.columns.values()))

    def read_rows(self, batch: Batch) -> Iterator[Row | InputError]:
        return (catch_refusal(self.read_row, cells) for cells in read_cells(batch, self.sources))

    def read_row(self, cells: Cells) -> Row:
        """A null cell is left out, so that the row takes the param of that name."""
        row = {}
        for name, column in self.columns.items():
            if (value := self._read_cell(cells.get(column), name in self.media)) is not None:
                row[name] = value
        return resolve_paths(row, self.media, self.folder) if self.media and self.folder else row

    def _read_cell(self, cell: object, media: bool) -> object:
        return _to_python(cell, media)


def score_table(
    scorer: Scorer,
    batch: Batch,
    binding: Binding,
    params: Params,
    schema: pa.Schema,
    *,
    index: Sequence[object],
    report: bool = False,
    on_truncation: Callable[[int], None] | None = None,
) -> pa.Table:
    """A result for each row, in their order, from one call of the engine. A row that fails is
    blank, with its cause in `error`. `schema` is the task's `result_schema` or `stored_schema`.

    The results are a Table, since a frame's vectors may pass the 32-bit offsets of a RecordBatch.
    """
    task, rows = scorer.task, binding.read_rows(batch)
    if not task.tabular:  # a table task checks its own, since a template may quote `temperature`
        rows = (catch_refusal(partial(_require_storable, task), row) for row in rows)
    nothing = {field.name: blank(field) for field in task.outputs(params)}
    records: list[Cells] = [nothing] * len(index)
    with closing(score_rows(scorer, rows, params, index, report, on_truncation)) as outcomes:
        for position, outcome in outcomes:
            if isinstance(outcome, StokerError):  # it may quote a lone surrogate, which is no UTF-8
                cause = str(outcome).encode(errors="backslashreplace").decode()
                records[position] = nothing | {"error": cause}
            else:
                records[position] = task.make_repeatable(outcome)
    return pa.Table.from_pylist(records, schema)


def score_rows(
    scorer: Scorer,
    rows: Iterable[Row | InputError],
    params: Params,
    index: Sequence[object],
    report: bool = False,
    on_truncation: Callable[[int], None] | None = None,
) -> Generator[Outcome, None, None]:
    """`Scorer.score`, obeying `on_error`. `index` has what each row is called in a message.
    With `report`, it shows its progress and warns of the rows that failed."""
    failures, first = 0, (len(index), "")
    with (
        closing(scorer.score(rows, params, on_truncation)) as outcomes,
        progress(len(index), "Scoring", "row", quiet=not report or len(index) < 2) as bar,
    ):
        for position, outcome in outcomes:
            if isinstance(outcome, StokerError):
                message = f"Row {index[position]}: {outcome}"
                if scorer.settings.on_error == "raise":
                    raise type(outcome)(message)
                failures, first = failures + 1, min(first, (position, message))
            yield position, outcome
            bar.update()
    if failures and report:
        logger.warning("%d of %d rows failed; see `error`. %s", failures, len(index), first[1])


def _require_storable(task: Task, row: Row) -> Row:
    task.check_storable(row)
    check_temperature(row)
    return row


def stored_schema(task: type[Task], params: Params, truncation: str | None) -> pa.Schema:
    """For files, Spark and Ray. It has only what is the same each time that a row is scored, and
    an object's fields are sorted, as in MLflow's signature."""
    declared = task.result_schema(params, truncation)
    kept = (field for field in declared if is_repeatable(field))
    return pa.schema([(field.name, _sort_fields(field.type)) for field in kept])


def _sort_fields(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct(sorted((field.name, _sort_fields(field.type)) for field in kind))
    return pa.list_(_sort_fields(kind.value_type)) if pa.types.is_list(kind) else kind


def read_cells(batch: Batch, names: Sequence[str]) -> Iterable[Cells]:
    """The rows, with at least these columns."""
    if not isinstance(batch, pa.RecordBatch | pa.Table):
        return batch
    columns = {name: _read_column(batch, name) for name in names}
    return ({name: cells[row] for name, cells in columns.items()} for row in range(len(batch)))


def _read_column(batch: pa.RecordBatch | pa.Table, name: str) -> list[object]:
    """A period of pandas' is stored as a count, such as 648 for 2024-01, and is read as text."""
    field = batch.field(name)
    notes = field.metadata or {}
    freq = getattr(field.type, "freq", None)  # the type is pandas' own once pandas has used Arrow
    try:
        cells = batch[name].to_pylist()
        if notes.get(b"ARROW:extension:name") == b"pandas.period":
            freq = json.loads(notes[b"ARROW:extension:metadata"])["freq"]
        if not freq:
            return cells
        return [None if n is None else str(pd.Period(ordinal=n, freq=freq)) for n in cells]
    except (OverflowError, ValueError, LookupError, TypeError) as error:  # as a year past 9999
        raise InputError(
            f"The column {name!r} has a value that Python cannot hold ({describe(error)}). "
            "Correct it, or leave the column unread and write the output as .parquet."
        ) from None


def _to_python(value: object, media: bool) -> object:
    """Every library's null becomes None. With `media`, an array of numbers stays one."""
    if type(value) is str or (media and is_media_item(value)):
        return value
    if media and isinstance(value, np.ndarray):
        value = list(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, list | tuple):
        return [_to_python(item, media) for item in value]
    if isinstance(value, Mapping):
        return {key: _to_python(item, media) for key, item in value.items()}
    return None if pd.isna(value) is True else value
