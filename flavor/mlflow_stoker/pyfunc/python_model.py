"""The PythonModel behind `mlflow.pyfunc.load_model`."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlflow
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.protos import databricks_pb2 as codes

from ..errors import StokerError
from ..tasks.catalog import task_named
from .csv_body import take_over_csv
from .frames import error_body
from .model import Model
from .signatures import without_placeholder

ARTIFACT = "checkpoint"
_CODES = {
    400: codes.INVALID_PARAMETER_VALUE,
    401: codes.UNAUTHENTICATED,
    404: codes.ENDPOINT_NOT_FOUND,
    429: codes.RESOURCE_EXHAUSTED,
    503: codes.TEMPORARILY_UNAVAILABLE,
    504: codes.DEADLINE_EXCEEDED,
}


class ScoringError(MlflowException):
    """One of our errors as MLflow's server should send it: its own status, and neither a
    traceback nor the copy of the input that the server adds to `message`."""

    def __init__(self, error: StokerError) -> None:
        other = codes.BAD_REQUEST if error.status < 500 else codes.INTERNAL_ERROR
        super().__init__(str(error), error_code=_CODES.get(error.status, other))
        self._error = error

    def get_http_status_code(self) -> int:
        return self._error.status

    def serialize_as_json(self) -> str:
        body = {"error_code": self.error_code, "message": str(self._error)}
        return json.dumps(body | error_body(self._error))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._error,)


@contextmanager
def as_mlflow_errors() -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        raise ScoringError(error) from error


class StokerModel(mlflow.pyfunc.PythonModel):
    """It hides its type hints, which MLflow would try to put in place of the signature."""

    _skip_type_hint_validation = True

    def __init__(self, open_model: Callable[[Path, Mapping[str, Any]], Model]) -> None:
        self._open_model = open_model

    @property
    def predict_type_hints(self) -> SimpleNamespace:
        return SimpleNamespace(input=None, output=None)

    def load_context(self, context: Any) -> None:
        # MLflow keeps the last model that it was given in a global, which would keep ours alive.
        mlflow.models.set_model(StokerModel(self._open_model))
        self.model = self._open_model(Path(context.artifacts[ARTIFACT]), context.model_config or {})
        self._task = task_named(self.model.task)
        take_over_csv(self._task, as_mlflow_errors)

    def predict(self, context: Any, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        with as_mlflow_errors():
            return self.model.predict(self._restore(model_input), params)

    def predict_stream(
        self, context: Any, model_input: Any, params: dict[str, Any] | None = None
    ) -> Iterator[dict[str, Any]]:
        with as_mlflow_errors():
            yield from self.model.predict_stream(model_input, params)

    def close(self) -> None:
        self.model.close()

    def _restore(self, data: Any) -> Any:
        """Undo what enforcing the signature did."""
        if not isinstance(data, pd.DataFrame):
            return data
        if not self._task.tabular:
            return without_placeholder(data)
        # A dict of lists of strings is made into one row whose cells are the lists.
        cells = (data[name].iloc[0] for name in self._task.required if name in data)
        if len(data) == 1 and any(isinstance(cell, list) for cell in cells):
            return data.iloc[0].to_dict()
        return data
