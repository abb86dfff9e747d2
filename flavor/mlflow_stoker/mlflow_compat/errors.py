"""Our errors, as MLflow's callers and its server expect them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import StokerError, error_body
from . import patches

_CODES = {
    400: "INVALID_PARAMETER_VALUE",
    401: "UNAUTHENTICATED",
    404: "ENDPOINT_NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "TEMPORARILY_UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def mlflow_code(error: StokerError) -> int:
    other = "BAD_REQUEST" if error.status < 500 else "INTERNAL_ERROR"
    return patches.error_code(_CODES.get(error.status, other))


class ScoringError(patches.HttpException):
    """One of our errors as MLflow's server should send it: its own status, and neither a
    traceback nor the copy of the input that the server adds to `message`."""

    def __init__(self, error: StokerError) -> None:
        super().__init__(str(error), error_code=mlflow_code(error))
        self._error = error

    @property
    def body(self) -> dict[str, Any]:
        return {"error_code": self.error_code, "message": str(self._error)} | error_body(
            self._error
        )

    def response(self) -> tuple[int, str]:
        return self._error.status, json.dumps(self.body)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._error,)


@contextmanager
def as_mlflow_errors() -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        raise ScoringError(error) from error
