"""JSON responses, and the one table from an error to its response."""

import json
from typing import Any

from fastapi import Response

from ..errors import StokerError
from ..mlflow_compat.errors import ScoringError
from ..protocols.route import Route

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def json_response(content: Any, status: int = 200) -> Response:
    # ASCII, because a message may quote a lone surrogate, which UTF-8 cannot hold.
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")


def error_response(error: StokerError, route: Route | None = None) -> Response:
    """The body has MLflow's `error_code` and `message`, and the `error` object of the route's
    protocol, which is OpenAI's unless it has its own."""
    own = route.error_body(error) if route else {}
    return json_response(ScoringError(error).body | own, error.status)
