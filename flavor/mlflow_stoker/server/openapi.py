"""The OpenAPI description of one server, made from the models that validate its requests."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ..llm_tasks import RouteTask
from ..protocols.route import PLAIN_TEXT, RequestBody
from ..tasks.columns import Inputs
from ..tasks.task import Task
from ..version import __version__
from .bodies import CSV, FORM, JSON, PARQUET
from .limits import MAX_ROWS
from .service import Service

Schema = dict[str, Any]

_READY = "An empty line, once the model can score."
_OTHER_TYPE = "The Content-Type is not one of those listed."
_ALWAYS_UP = ("/version", "/metrics")
_OPEN_ROUTES = {
    "/ping": (_READY, JSON),
    "/health": (_READY, JSON),
    "/readyz": (_READY, JSON),
    "/livez": ("An empty line, unless the engine has died or stalled.", JSON),
    "/version": ("MLflow's version, as plain text.", JSON),
    "/metrics": ("Prometheus metrics.", "text/plain"),
}
_REFUSALS = {
    401: "The API key is absent or wrong.",
    403: "The server has no key, and the Host or Origin is a foreign one.",
    429: "The queue is full. Retry soon.",
    503: "The model is loading, or its engine has died or stalled.",
}
_FAILURES = {
    400: "The request cannot be scored as it stands. The message says why.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    500: "The model failed on this request.",
    504: "The request ran past `timeout`, and its work was stopped.",
    507: "The request does not fit in memory even on its own.",
}
_TEXT, _OBJECT = {"type": "string"}, {"type": "object"}
_CELL = {"type": ["string", "null"]}
_EVENT = {
    "type": "object",
    "description": "Each event is a chunk as JSON. The last may be `[DONE]`, or an error.",
    "required": ["data"],
    "properties": {"data": _TEXT},
}
_ERROR = {
    "type": "object",
    "required": ["error", "error_code", "message"],
    "properties": {
        "error": {**_OBJECT, "required": ["message", "type", "param", "code"]},
        "error_code": _TEXT,
        "message": _TEXT,
    },
}


def describe_api(service: Service, *, keyed: bool) -> Schema:
    """It lists only the routes that these models can serve."""
    scorers = {name: target.scorer for name, target in service.targets.items()}
    served = dict.fromkeys(route for path, route in service.routes.items() if service.serves(path))
    requests = [route.request for route in served]
    params = dict.fromkeys(each.task.Params for each in scorers.values())
    schemas = _build_schemas([*params, *requests])
    unknown = _errors({404: "No model has that name."}) if len(scorers) > 1 else {}
    starts = {"": service.models[0].scorer} if len(service.models) == 1 else {}
    if unknown:
        starts |= {f"/models/{name}": scorer for name, scorer in scorers.items()}
        for request in requests:
            schemas[request.__name__]["properties"]["model"] = {"enum": list(scorers)}
    paths: Schema = {}
    for start, scorer in starts.items():
        task = type(scorer.task)
        whole = _describe_invocations(task, task.inputs(scorer.defaults), schemas)
        paths[f"{start}/invocations"] = {"post": whole}
        if task.streams:
            paths[f"{start}/invocations/stream"] = {"post": _describe_stream(whole)}
    for route in served:
        answers = {JSON: _require(*route.keys)}
        answers |= {"text/event-stream": _EVENT} if route.streams else {}
        answers |= {PLAIN_TEXT: _TEXT} if route.form else {}
        operation = _describe_post(
            {FORM if route.form else JSON: _ref(route.request.__name__)}, answers
        )
        operation["responses"] |= unknown | _errors({415: _OTHER_TYPE} if route.form else {})
        paths |= {path: {"post": operation} for path in (route.path, *route.aliases)}
    any_name = {"name": "model", "in": "path", "required": True, "schema": _TEXT}
    paths["/v1/models"] = {"get": _describe_get("The models.", _require("object", "data"))}
    named = _describe_get(
        "One model. The only one has any name.", _require("id", "object", "max_context")
    )
    named["responses"] |= unknown or _errors({404: "The name holds a line break."})
    paths["/v1/models/{model}"] = {"get": {"parameters": [any_name], **named}}
    itself = _describe_get("This description.", _require("openapi", "paths"))
    paths["/openapi.json"] = {"get": itself}
    for path, (meaning, kind) in _OPEN_ROUTES.items():
        answer = {"200": {"description": meaning, "content": {kind: {}}}}
        unready = _errors({503: _REFUSALS[503]}) if path not in _ALWAYS_UP else {}
        paths[path] = {"get": {"security": [], "responses": answer | unready}}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"stoker: {', '.join(scorers)}", "version": __version__},
        "security": [{"key": []}, {"header": []}] if keyed else [],
        "paths": paths,
        "components": {
            "schemas": {**schemas, "Error": _ERROR},
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _build_schemas(models: list[type[BaseModel]]) -> Schema:
    _, found = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    schemas = found["$defs"]
    for model in models:
        if issubclass(model, RequestBody):
            schemas[model.__name__]["properties"] = _as_parsed(model, schemas[model.__name__])
    return schemas


def _as_parsed(model: type[RequestBody], schema: Schema) -> Schema:
    """The fields as `RequestBody.parse` takes them, which is more than the model does."""
    null = {"type": "null"}
    fields = {
        name: field
        if name in schema.get("required", ()) or null in field.get("anyOf", ())
        else {"anyOf": [field, null]}
        for name, field in schema["properties"].items()
    }
    fields |= {name: {"description": "It has no effect."} for name in model.inert}
    for name, neutral in model.refused.items():
        allowed = [None] if neutral is None else [None, neutral]
        fields[name] = {"description": "It is not supported.", "enum": allowed}
    return fields


def _describe_invocations(task: type[Task], inputs: Inputs, schemas: Schema) -> Schema:
    requests = [_ref(task.route.request.__name__)] if issubclass(task, RouteTask) else []
    as_params = schemas[task.Params.__name__]["properties"]
    columns = {name: as_params.get(name, _CELL) for name in inputs.names}
    columns |= {name: {} for name in inputs.quoted}
    table_row = {**_require(*inputs.needed(inputs.optional)), "properties": columns}
    row = requests[0] if requests else table_row
    by_column = {"properties": {name: _rows(_CELL) for name in inputs.required}}
    data = {"anyOf": [row, _rows(row), _rows(_CELL), _TEXT, _require(*inputs.required) | by_column]}
    split = {
        "columns": {"type": "array", "items": {"enum": list(columns)}},
        "data": _rows({"type": "array"}),
        "index": _rows({}),
    }
    forms = {
        "dataframe_split": {**_require("columns", "data"), "properties": split},
        "dataframe_records": _rows(row),
        "inputs": data,
        "instances": data,
    }
    params = _ref(task.Params.__name__)
    wrapped = [
        {**_require(name), "properties": {name: form, "params": params}}
        for name, form in forms.items()
    ]
    bodies = {JSON: {"anyOf": wrapped + requests}, CSV: _TEXT, PARQUET: {}}
    operation = _describe_post(bodies, {JSON: {"type": ["object", "array"]}})
    operation["responses"] |= _errors({415: _OTHER_TYPE})
    note = "A row that cannot be scored, such as a null, gets its own `error` in `predictions`."
    return {"summary": f"MLflow's protocol, for {task.name}", "description": note, **operation}


def _describe_stream(whole: Schema) -> Schema:
    answer = {"description": "The answer.", "content": _content({"text/event-stream": _EVENT})}
    note = "It takes one row, and sends the chunks of `predict_stream`."
    return whole | {"description": note, "responses": whole["responses"] | {"200": answer}}


def _describe_post(bodies: Schema, answers: Schema) -> Schema:
    answer = {"description": "The answer.", "content": _content(answers)}
    return {
        "requestBody": {"required": True, "content": _content(bodies)},
        "responses": {"200": answer} | _errors(_REFUSALS | _FAILURES),
    }


def _describe_get(meaning: str, answer: Schema) -> Schema:
    found = {"description": meaning, "content": _content({JSON: answer})}
    return {"responses": {"200": found} | _errors(_REFUSALS)}


def _errors(meanings: dict[int, str]) -> Schema:
    body = _content({JSON: _ref("Error")})
    return {
        str(status): {"description": text, "content": body} for status, text in meanings.items()
    }


def _content(schemas: Schema) -> Schema:
    return {kind: {"schema": schema} for kind, schema in schemas.items()}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _require(*keys: str) -> Schema:
    return {**_OBJECT, "required": list(keys)}


def _rows(item: Schema) -> Schema:
    return {"type": "array", "items": item, "maxItems": MAX_ROWS}
