"""Our errors, as MLflow's callers and its server expect them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.protos import databricks_pb2 as codes

from ..errors import StokerError, error_body

_CODES = {
    400: codes.INVALID_PARAMETER_VALUE,
    401: codes.UNAUTHENTICATED,
    404: codes.ENDPOINT_NOT_FOUND,
    429: codes.RESOURCE_EXHAUSTED,
    503: codes.TEMPORARILY_UNAVAILABLE,
    504: codes.DEADLINE_EXCEEDED,
}


def mlflow_code(error: StokerError) -> int:
    return _CODES.get(
        error.status, codes.BAD_REQUEST if error.status < 500 else codes.INTERNAL_ERROR
    )


class ScoringError(MlflowException):
    """One of our errors as MLflow's server should send it: its own status, and neither a
    traceback nor the copy of the input that the server adds to `message`."""

    def __init__(self, error: StokerError) -> None:
        super().__init__(str(error), error_code=mlflow_code(error))
        self._error = error

    def get_http_status_code(self) -> int:
        return self._error.status

    @property
    def body(self) -> dict[str, Any]:
        return {"error_code": self.error_code, "message": str(self._error)} | error_body(
            self._error
        )

    def serialize_as_json(self) -> str:
        return json.dumps(self.body)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._error,)


@contextmanager
def as_mlflow_errors() -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        raise ScoringError(error) from error
