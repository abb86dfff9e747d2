"""MLflow's scoring protocol, from a body to its answer.

It answers as the stock server does. It reads bodies itself, because MLflow builds a table
before its size can be checked, and drops the params and fields that a signature does not declare.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlflow

from ..api.csv_table import read_body
from ..api.frames import read_csv_frame
from ..api.model import Model, predict_records
from ..api.scorer import Scorer
from ..cancellation import Deadline
from ..convert.pyfunc_model import CompatibleModel, CompatibleScorer
from ..errors import InputError
from ..flavor.signature import param_names
from ..llm_tasks import RouteTask
from ..mlflow_compat import patches
from ..protocols.route import Route
from ..services.output_processor import Result
from ..tasks.task import Task
from . import limits
from .bodies import CSV, JSON, PARQUET, read_json_object
from .limits import HttpError
from .options import FORMS
from .parquet import read_parquet
from .service import Served


def stream_route(target: Served, body: bytes, content_type: str) -> Route | None:
    """That of an `llm/v1` task, if the body is OpenAI's and asks for a stream."""
    task, compatible = target.scorer.task, isinstance(target.scorer, CompatibleScorer)
    if compatible or not isinstance(task, RouteTask) or _media_type(content_type) != JSON:
        return None
    fields = read_json_object(body)
    return task.route if task.streams and fields.get("stream") is True else None


def invoke(scorer: Scorer, body: bytes, content_type: str) -> bytes:
    """The JSON of the response."""
    data, params, bare = _parse(scorer, body, content_type)
    if compatible := CompatibleModel.of(scorer):
        # The body is within the limits, so MLflow may read it.
        return compatible.invoke(body, _media_type(content_type)).encode()
    deadline = Deadline(scorer.settings.timeout)
    result = predict_records(Model(scorer), data, params)
    return deadline.run(partial(patches.dump_predictions, result, bare=bare))


def predict_stream(target: Served, body: bytes, content_type: str) -> Iterator[Result]:
    if isinstance(target.scorer, CompatibleScorer):
        raise InputError("A model that was converted with compatible=True does not stream here.")
    data, params, _ = _parse(target.scorer, body, content_type)
    return map(target.stamp, Model(target.scorer).predict_stream(data, params))


def _parse(scorer: Scorer, body: bytes, content_type: str) -> tuple[Any, Any, bool]:
    """The data, the params, and whether the answer goes without `predictions` around it."""
    task, kind = type(scorer.task), _media_type(content_type)
    bare, params = False, None
    if kind == PARQUET:
        data = read_parquet(body)
    elif kind == CSV and isinstance(scorer, CompatibleScorer):
        data = read_body(body, limits)
    elif kind == CSV:
        data = read_csv_frame(body, task, task.inputs(scorer.defaults), limits)
    elif bare := patches.is_bare_request(fields := read_json_object(body)):
        params = {name: fields.pop(name) for name in param_names(task) if name in fields}
        data = _check_size(fields, task)
    else:
        data, params = _from_json(fields, task), fields.get("params")
    return data, params, bare


def _media_type(header: str) -> str:
    kind, *options = (part.strip().lower() for part in header.split(";"))
    if kind not in (JSON, CSV, PARQUET) or set(options) - {"charset=utf-8"}:
        raise HttpError(415, f"Send a Content-Type of {JSON} or {CSV}, in UTF-8, or {PARQUET}.")
    return kind


def _from_json(fields: dict[str, Any], task: type[Task]) -> Any:
    if len(forms := [form for form in FORMS if form in fields]) != 1:
        raise InputError(f"The body should have exactly one of the fields {', '.join(FORMS)}.")
    data = fields[forms[0]]
    if forms == ["dataframe_records"] and not isinstance(data, list):
        raise InputError("`dataframe_records` should be a list of objects.")
    if forms != ["dataframe_split"]:
        return _check_size(data, task)
    if not isinstance(data, dict) or not isinstance(data.get("data"), list | dict):
        raise InputError("`dataframe_split` should be an object with lists `columns` and `data`.")
    rows, columns = _measure_table(data["data"])
    cells = max(map(_length, data["data"]), default=0) if rows <= limits.MAX_ROWS else 0
    limits.check_table(
        max(rows, _length(data.get("index"))), max(columns, cells, _length(data.get("columns")))
    )
    try:
        return patches.parse_table(fields)
    except mlflow.MlflowException as error:
        raise InputError(error.message[:1000]) from None


def _check_size(data: Any, task: type[Task]) -> Any:
    whole_request = isinstance(data, dict) and not task.tabular
    limits.check_table(*((1, len(data)) if whole_request else _measure_table(data)))
    return data


def _measure_table(data: Any) -> tuple[int, int]:
    """The rows and columns of the table that a list of rows, or a dict of columns, would make."""
    if isinstance(data, dict):
        return max(map(_length, data.values()), default=0), len(data)
    if not isinstance(data, list) or len(data) > limits.MAX_ROWS:
        return _length(data), 1
    return len(data), len(set().union(*(row for row in data if isinstance(row, dict))))


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list | dict) else 1
