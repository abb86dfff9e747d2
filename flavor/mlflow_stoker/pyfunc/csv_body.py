"""Reads the CSV body of a request to one of our models."""

import io
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.pyfunc import scoring_server

from ..errors import InputError
from ..tasks.task import Task
from .signatures import input_schema

_covered: set[type[Task]] = set()


def read_csv(text: str) -> pd.DataFrame:
    """Every cell is text, and only an empty one is null."""
    options: dict[str, Any] = {"dtype": object, "keep_default_na": False, "na_values": [""]}
    text = text.removeprefix("\ufeff").strip("\r\n")
    try:
        # With one column a blank line is an empty cell, and dropping it would shift the answers.
        narrow = len(pd.read_csv(io.StringIO(text), nrows=0).columns) == 1
        # Told of a header, pandas would make an index of the first field of rows that are too long.
        cells = pd.read_csv(io.StringIO(text), header=None, skip_blank_lines=not narrow, **options)
    except ValueError as error:
        raise InputError(
            f"The CSV cannot be read: {str(error).strip()}. Separate columns by commas, and put "
            "quotes around text that has a comma, quote or line break."
        ) from None
    return cells[1:].set_axis(cells.iloc[0].fillna("").tolist(), axis=1).reset_index(drop=True)


def take_over_csv(task: type[Task], guard: Any) -> None:
    """Have MLflow's server use `read_csv` for this task's schema, and no other. Its own reader
    refuses AnyType columns, and turns text such as `NA` into nulls. `guard` makes the context
    manager that converts our errors."""
    if task in _covered:
        return
    _covered.add(task)
    stock, ours = scoring_server.parse_csv_input, input_schema(task)

    def parse_csv_input(csv_input: Any, schema: Any = None) -> pd.DataFrame:
        if schema != ours:
            return stock(csv_input, schema)
        if isinstance(csv_input, str):  # `mlflow models predict` gives a path
            csv_input = io.StringIO(Path(csv_input).read_text(encoding="utf-8"))
        with guard():
            return read_csv(csv_input.read())

    scoring_server.parse_csv_input = parse_csv_input
