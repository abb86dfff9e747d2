"""Sends one request to a deployment."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from ...errors import DeploymentError, InputError, describe
from ...server.options import FORMS, TIMEOUT, select_settings
from .control import describe_outdated
from .state import Copy, Folder, Release

_LOAD_TIME = 600  # seconds that a request may wait for a restart, beyond the model's timeout


def predict(name: str, inputs: Any) -> dict[str, Any]:
    with _post(name, inputs, "/invocations") as response:
        return json.load(response)


def predict_stream(name: str, inputs: Any) -> Iterator[dict[str, Any]]:
    def chunks() -> Iterator[dict[str, Any]]:
        with _post(name, inputs, "/invocations/stream") as response:
            yield {}
            for line in filter(bytes.strip, response):
                if (data := line.removeprefix(b"data:").strip()) == b"[DONE]":
                    return
                if isinstance((chunk := json.loads(data)).get("error"), dict):
                    raise DeploymentError(chunk["error"]["message"])
                yield chunk
        raise DeploymentError(f"The stream from {name!r} broke off before its end.")

    started = chunks()
    next(started)  # a refusal comes now, and a stream that is never read still closes
    return started


@contextmanager
def _post(address: str, inputs: Any, route: str) -> Iterator[HTTPResponse]:
    """`address` is a deployment's name, or `DEPLOYMENT/MODEL`."""
    name, _, model = str(address).partition("/")
    folder = Folder.named(name)
    record, keys = folder.read(), folder.keys()
    if (status := folder.status(record)) == "failed":
        raise DeploymentError(describe_outdated(name))
    if not record.current or status == "stopped":  # its port may be another program's by now
        raise DeploymentError(f"{name!r} is not running. Start it: stoker deploy --name {name}")
    copy = _choose_model(record.current, name, model, inputs)
    model = model or copy.name or ""
    body = json.dumps(_build_body(inputs, copy.task), default=_to_json).encode()
    headers = {"Content-Type": "application/json"}
    if keys:
        headers["Authorization"] = f"Bearer {keys[0]}".encode().decode("latin-1")
    path = f"/models/{quote(model)}{route}" if model else route
    request = urllib.request.Request(record.url + path, body, headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    settings = select_settings(copy.base or copy.name, record.current.settings)
    timeout = settings.get("timeout", TIMEOUT) + _LOAD_TIME
    try:
        with direct.open(request, timeout=timeout) as response:
            yield response
    except urllib.error.HTTPError as error:
        refusal = DeploymentError(json.load(error)["message"])
        refusal.status = error.code
        raise refusal from None
    except (OSError, HTTPException) as error:
        raise DeploymentError(
            f"{name!r} did not answer ({describe(error)}). Its log is {folder.log}."
        ) from error


def _choose_model(release: Release, name: str, model: str, inputs: Any) -> Copy:
    """An `llm/v1` request may name its model itself. A name in the address is the server's to
    judge, since it may be that of an adapter that was logged with the model."""
    named = {copy.name or copy.identity.registered_name: copy for copy in release.copies}
    own = inputs.get("model") if isinstance(inputs, Mapping) else None
    if (wanted := model or (own if isinstance(own, str) else "")) in named:
        return named[wanted]
    if len(release.models) == 1 and (len(named) == 1 or model or not wanted):
        return release.models[0]
    raise InputError(f"Name one of its models: {', '.join(f'{name}/{each}' for each in named)}.")


def _build_body(inputs: Any, task: str) -> dict[str, Any]:
    if isinstance(inputs, pd.DataFrame):
        inputs = inputs.astype(object).where(inputs.notna(), None).to_dict("records")
        if inputs and all(isinstance(row.get("messages"), Mapping) for row in inputs):
            # MLflow's command line reads a chat request as a table, with a row for each message.
            inputs = inputs[0] | {"messages": [row["messages"] for row in inputs]}
    if isinstance(inputs, Mapping):
        whole = task.startswith("llm/") or inputs.keys() & FORMS
        return dict(inputs) if whole else {"inputs": inputs}
    if isinstance(inputs, list) and all(isinstance(row, Mapping) for row in inputs):
        return {"dataframe_records": inputs}
    raise InputError(
        f"Cannot send a {type(inputs).__name__} without column names. Pass a DataFrame, a dict or "
        "a list of dicts."
    )


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise InputError(f"Cannot send a {type(value).__name__} as JSON. Convert it to text.")
