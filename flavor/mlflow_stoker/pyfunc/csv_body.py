"""Reads the CSV body of a request to one of our models."""

import io
from typing import Any

import pandas as pd

from ..errors import InputError


def read_csv(text: str, max_rows: int | None = None) -> pd.DataFrame:
    """Every cell is text, and only an empty one is null. Rows past `max_rows` are not read."""
    options: dict[str, Any] = {"dtype": object, "keep_default_na": False, "na_values": [""]}
    options["nrows"] = max_rows and max_rows + 1
    data = text.removeprefix("\ufeff").strip("\r\n").encode()  # StringIO would take 4 times this
    try:
        # With one column a blank line is an empty cell, and dropping it would shift the answers.
        narrow = len(pd.read_csv(io.BytesIO(data), nrows=0).columns) == 1
        # Told of a header, pandas would make an index of the first field of rows that are too long.
        cells = pd.read_csv(io.BytesIO(data), header=None, skip_blank_lines=not narrow, **options)
    except ValueError as error:
        raise InputError(
            f"The CSV cannot be read: {str(error).strip()}. Separate columns by commas, and put "
            "quotes around text that has a comma, quote or line break."
        ) from None
    return cells[1:].set_axis(cells.iloc[0].fillna("").tolist(), axis=1).reset_index(drop=True)
