"""MLflow's own scoring app, over a model that is already loaded."""

import json
import os
from typing import Any

import mlflow
from mlflow.pyfunc import scoring_server
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from ..pyfunc.csv_body import take_over_csv
from ..pyfunc.frames import as_frame
from ..pyfunc.model import Model
from ..pyfunc.python_model import as_mlflow_errors
from ..pyfunc.signatures import signature_of
from ..tasks.scorer import Scorer
from .limits import HttpError, check_rows
from .responses import error_response


class _Unenforced:
    """What MLflow's app needs of a PyFuncModel. A real one would drop unknown params and fields
    before we could refuse them."""

    def __init__(self, scorer: Scorer) -> None:
        self._task, self._model = type(scorer.task), Model(scorer)
        self.metadata = mlflow.models.Model(signature=signature_of(self._task, scorer.defaults))
        take_over_csv(self._task, as_mlflow_errors)

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        with as_mlflow_errors():
            frame = as_frame(data, self._task)
            check_rows(len(frame))
            return self._model.predict(frame, params)


class MlflowApp:
    """Answers as the stock server does, except that it drops nothing and sends no traceback."""

    def __init__(self, scorer: Scorer) -> None:
        # Its own timeout leaves the work running, so ours must come first.
        os.environ["MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT"] = str(10**6)
        self._app = scoring_server.init(_Unenforced(scorer))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "content-type" not in Headers(scope=scope):
            raise HttpError(415, "Send a Content-Type of application/json or text/csv.")
        status, body = 200, b""

        async def hold_errors(message: Message) -> None:
            nonlocal status, body
            status = message.get("status", status)
            if status < 400:
                await send(message)
            else:
                body += message.get("body", b"")

        await self._app(scope, receive, hold_errors)
        if status >= 400:
            await error_response(HttpError(status, _message(body)))(scope, receive, send)


def _message(body: bytes) -> str:
    """MLflow's messages quote the whole input, with the cause at one end or the other."""
    text = json.loads(body)["message"] if body.startswith(b"{") else body.decode()
    return text if len(text) < 2000 else f"{text[:800]} ... {text[-800:]}"
