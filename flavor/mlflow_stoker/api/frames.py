"""From what users pass to plain rows."""

from collections.abc import Iterable, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ..errors import InputError
from ..logs import logger
from ..preprocess.media_cells import is_media_item
from ..services.output_processor import Row
from ..tasks.columns import Inputs
from ..tasks.task import Task
from ..validation import nearest
from .names import Names

_OPENAI_NAMES = {"max_tokens": "max_completion_tokens", "json_schema": "response_format"}


def as_frame(
    data: Any,
    task: type[Task],
    inputs: Inputs,
    params: Mapping[str, Any] | None = None,
    *,
    csv: bool = False,
) -> pd.DataFrame:
    """Takes a DataFrame, a Series, a string, a dict, or a list of strings or of dicts.

    A table's columns get the names of `inputs`. Only one spelt exactly beats one of `params`.
    A frame's `Temperature` or `System` is ordinary data, and is an option only in a `csv`.
    """
    main, is_table = inputs.required[0], task.tabular or isinstance(data, pd.DataFrame)

    def is_column(value: Any) -> bool:
        return _is_list(value) and not (main in inputs.media and is_media_item(value))

    data = _from_arrow(data)
    if isinstance(data, str) or (main in inputs.media and is_media_item(data)):
        data = [data]
    elif isinstance(data, Mapping):
        data = {name: _from_arrow(value) for name, value in data.items()}
        required = map(Names(map(str, data)).find, inputs.required)
        columnar = task.tabular and any(name and is_column(data.get(name)) for name in required)
        data = _columns(data) if columnar else [data]
    if isinstance(data, pd.Series):
        data = data.to_frame(main)
    elif _is_list(data):
        if len(data) and task.is_one_cell(data):
            data = [{main: list(data)}]
        if len(inputs.quoted) > 1 and not all(isinstance(item, Mapping) for item in data):
            raise InputError(
                f"The `template` reads the columns {list(inputs.quoted)}, so each row must be a "
                "dict of those, or a row of a DataFrame."
            )
        records = [item if isinstance(item, Mapping) else {main: item} for item in data]
        data = pd.DataFrame(records, dtype=object, columns=None if records else inputs.required)
    if not isinstance(data, pd.DataFrame):
        raise InputError(
            f"Cannot score a {type(data).__name__}. Pass a DataFrame, a dict, a string or a list."
        )
    if data.shape == (0, 0):
        data = pd.DataFrame(columns=inputs.required)
    if is_table:
        plain_words = () if csv else (name for name in inputs.optional if "_" not in name)
        given = (name for name, value in (params or {}).items() if value is not None)
        data = _respelt(data, inputs, {*columns_that_set(given), *plain_words})
    _check_columns(data, task, inputs)
    # As in a file, an empty cell that a template quotes is empty text.
    return data.fillna(dict.fromkeys(inputs.quoted, "")) if csv else data


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray | pd.Series)


def _from_arrow(value: Any) -> Any:
    """A column of another library's as a list. A table of Arrow's becomes a list of dicts."""
    if isinstance(value, pd.DataFrame | pd.Series) or is_media_item(
        value
    ):  # Pillow offers its pixels
        return value
    if hasattr(value, "__arrow_c_stream__"):
        return pa.chunked_array(value).to_pylist()
    if hasattr(value, "__arrow_c_array__"):
        return pa.array(value).to_pylist()
    columns = pd.Index | pd.api.extensions.ExtensionArray | ValuesView | range
    return list(value) if isinstance(value, columns) else value


def _columns(data: Mapping[str, Any]) -> pd.DataFrame:
    try:
        return pd.DataFrame(dict(data), dtype=object)
    except ValueError as error:
        raise InputError(f"The columns {list(data)} do not make a table: {error}") from None


def _respelt(frame: pd.DataFrame, inputs: Inputs, exact_only: set[str]) -> pd.DataFrame:
    names, renamed = Names(map(str, frame.columns)), {}
    for name in inputs.names:
        if name not in exact_only and (found := names.find(name)) not in (None, *inputs.names):
            renamed[found] = name
            if name in inputs.optional:
                logger.warning("The column %.200r is read as each row's `%s`.", found, name)
    return frame.rename(columns=renamed) if renamed else frame


def columns_that_set(params: Iterable[str]) -> dict[str, str]:
    """The columns through which a row would override these params, each with its param."""
    return {column: name for name in params for column in (name, _OPENAI_NAMES.get(name, name))}


def _check_columns(frame: pd.DataFrame, task: type[Task], inputs: Inputs) -> None:
    names = [str(name) for name in frame.columns]
    for name in inputs.required:
        if name not in names:
            reader = "The `template`" if name in inputs.quoted else task.name
            raise InputError(
                f"{reader} needs a column named {name!r}, and the input has {names!s:.1000}."
            )
    known = inputs.names
    if repeated := [name for name in known if names.count(name) > 1]:
        raise InputError(f"The input has more than one column named {repeated[0]!r}.")
    extra = [name for name in names if name not in known]
    if extra and not task.tabular:
        raise InputError(f"Unknown field {extra[0][:200]!r}. {nearest(extra[0], known)}")
    if extra:
        logger.warning("These columns are not read by %s: %.1000r", task.name, extra)


def rows_of(frame: pd.DataFrame, inputs: Inputs) -> Iterator[Row]:
    """Each row's cells as plain Python values, without those that are null."""
    names = [name for name in inputs.names if name in frame.columns]
    media = [name in inputs.media for name in names]
    for cells in zip(*(frame[name] for name in names), strict=True):
        plain = zip(names, map(plain_value, cells, media), strict=True)
        yield {name: value for name, value in plain if value is not None}


def plain_value(value: Any, media: bool = False) -> Any:
    """With `media`, an array of numbers stays one."""
    if type(value) is str or (media and is_media_item(value)):
        return value
    if media and isinstance(value, np.ndarray):
        value = list(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, list | tuple):
        return [plain_value(item, media) for item in value]
    if isinstance(value, Mapping):
        return {key: plain_value(item, media) for key, item in value.items()}
    return None if pd.isna(value) is True else value
