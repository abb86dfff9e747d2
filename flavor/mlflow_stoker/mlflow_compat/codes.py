"""Our errors in the terms of MLflow's REST protocol, without importing MLflow."""

from typing import Any

from ..errors import StokerError, error_body

_CODES = {
    400: "INVALID_PARAMETER_VALUE",
    401: "UNAUTHENTICATED",
    429: "RESOURCE_EXHAUSTED",
    503: "TEMPORARILY_UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def name_code(error: StokerError, not_found: str = "ENDPOINT_NOT_FOUND") -> str:
    other = "BAD_REQUEST" if error.status < 500 else "INTERNAL_ERROR"
    return (_CODES | {404: not_found}).get(error.status, other)


def scoring_error_body(error: StokerError) -> dict[str, Any]:
    return {"error_code": name_code(error), "message": str(error), **error_body(error)}
