"""MLflow signatures. MLflow drops what a signature does not declare, so each declares it all."""

from typing import Any

from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType, Array, Object, Property

from ..params import Params
from ..tasks.task import Task

_OUTPUT_TYPES = {
    "text": DataType.string,
    "count": DataType.long,
    "number": DataType.double,
    "vector": Array(DataType.float),
    "texts": Array(DataType.string),
    "numbers": Array(DataType.double),
}
_PARAM_TYPES = {
    name: kind
    for kind, names in (
        (DataType.long, "max_tokens top_k seed dimensions"),
        (DataType.double, "temperature top_p min_p"),
        (DataType.double, "repetition_penalty frequency_penalty presence_penalty"),
        (DataType.boolean, "ignore_eos raw"),
        (DataType.string, "system json_schema prompt_name stop"),
    )
    for name in names.split()
}
# Without an Array column, MLflow would spread one request's messages over several rows.
PLACEHOLDER = "_request"


def param_names(task: type[Task]) -> list[str]:
    """A param cannot be either a string or a list, as OpenAI's `stop` is. A column can."""
    return [name for name in task.Params.model_fields if task.tabular or name != "stop"]


def signature_of(task: type[Task], defaults: Params) -> ModelSignature:
    specs = [
        ParamSpec(name, _PARAM_TYPES[name], value or [], (-1,))
        if name == "stop"
        else ParamSpec(name, _PARAM_TYPES[name], value)
        for name, value in defaults
        if name in param_names(task)
    ]
    return ModelSignature(
        inputs=input_schema(task),
        outputs=output_schema(task, defaults),
        params=ParamSchema(specs) if specs else None,
    )


def input_schema(task: type[Task]) -> Schema:
    """We check each cell, and MLflow's types would refuse whole frames: `long` one with a gap,
    `double` one of int64, and `string` one that is empty or all null."""
    columns = [
        ColSpec(AnyType(), name, required=name in task.required)
        for name in (*task.required, *task.optional)
    ]
    if not task.tabular:
        columns.append(ColSpec(Array(AnyType()), PLACEHOLDER, required=False))
    return Schema(columns)


def without_placeholder(frame: Any) -> Any:
    return frame.drop(columns=PLACEHOLDER, errors="ignore")


def output_schema(task: type[Task], params: Params) -> Schema:
    return _table_outputs(task, params) if task.tabular else _response(task.name)


def _table_outputs(task: type[Task], defaults: Params) -> Schema:
    kinds = {**task.outputs(defaults), "error": "text"}
    return Schema([ColSpec(_OUTPUT_TYPES[kind], name) for name, kind in kinds.items()])


def _object(**fields: Any) -> Object:
    return Object([Property(name, kind) for name, kind in fields.items()])


def _response(task: str) -> Schema:
    text, count = DataType.string, DataType.long
    fields: dict[str, Any]
    if task == "llm/v1/embeddings":
        item = _object(object=text, index=count, embedding=Array(DataType.double))
        fields = {"data": Array(item), "usage": _object(prompt_tokens=count, total_tokens=count)}
    else:
        answer = {"message": _message()} if "chat" in task else {"text": text}
        fields = {
            "id": text,
            "created": count,
            "choices": Array(_object(index=count, finish_reason=text, **answer)),
            "usage": _object(prompt_tokens=count, completion_tokens=count, total_tokens=count),
        }
    columns = {"object": text, "model": text, **fields}
    # Spark takes its result type from here, and needs a place for the cause of a row's failure.
    error = ColSpec(text, "error", required=False)
    return Schema([*(ColSpec(kind, name) for name, kind in columns.items()), error])


def _message() -> Object:
    text = DataType.string
    call = _object(id=text, type=text, function=_object(name=text, arguments=text))
    calls = Property("tool_calls", Array(call), required=False)
    return Object([Property("role", text), Property("content", text), calls])
