"""Sends one request to a deployment."""

import json
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DeploymentError, InputError, describe
from ..server import defaults
from .launch import is_running
from .state import Folder

_LOAD_TIME = 600  # seconds that a request may wait for a restart, beyond the model's timeout


def predict(name: str, inputs: Any) -> dict[str, Any]:
    folder = Folder.named(name)
    record, key = folder.read(), folder.key()
    if not record.current or not is_running(folder):  # its port may be another program's by now
        raise DeploymentError(
            f"{name!r} is not running. Start it: mlflow deployments update -t stoker --name {name}"
        )
    body = json.dumps(_body(inputs, record.current.task), default=_plain).encode()
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}".encode().decode("latin-1")
    request = urllib.request.Request(f"{record.url}/invocations", body, headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    timeout = record.current.settings.get("timeout", defaults.TIMEOUT) + _LOAD_TIME
    try:
        with direct.open(request, timeout=timeout) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        refusal = DeploymentError(json.load(error)["message"])
        refusal.status = error.code
        raise refusal from None
    except OSError as error:
        raise DeploymentError(
            f"{name!r} did not answer ({describe(error)}). Its log is {folder.log}."
        ) from error


def _body(inputs: Any, task: str) -> dict[str, Any]:
    if isinstance(inputs, pd.DataFrame):
        inputs = inputs.astype(object).where(inputs.notna(), None).to_dict("records")
        if inputs and all(isinstance(row.get("messages"), Mapping) for row in inputs):
            # MLflow's command line reads a chat request as a table, with a row for each message.
            inputs = inputs[0] | {"messages": [row["messages"] for row in inputs]}
    if isinstance(inputs, Mapping):
        whole = task.startswith("llm/") or inputs.keys() & defaults.FORMS
        return dict(inputs) if whole else {"inputs": inputs}
    if isinstance(inputs, list) and all(isinstance(row, Mapping) for row in inputs):
        return {"dataframe_records": inputs}
    raise InputError(
        f"Cannot send a {type(inputs).__name__} without column names. Pass a DataFrame, a dict or "
        "a list of dicts."
    )


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise InputError(f"Cannot send a {type(value).__name__} as JSON. Convert it to text.")
