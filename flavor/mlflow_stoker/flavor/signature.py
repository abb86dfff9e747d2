"""MLflow signatures. MLflow drops what a signature does not declare, so each declares it all."""

from pathlib import Path
from typing import Any

from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType, Array, Object, Property

from ..params import Params
from ..tasks.columns import Kind, Sometimes
from ..tasks.task import Task

_OUTPUT_TYPES = {
    "text": DataType.string,
    "count": DataType.long,
    "number": DataType.double,
    "float32": DataType.float,
    "integer": DataType.long,
    "boolean": DataType.boolean,
}
_JSON_TYPES = {
    "integer": DataType.long,
    "number": DataType.double,
    "boolean": DataType.boolean,
    "string": DataType.string,
}
# Without an Array column, MLflow would spread one request's messages over several rows.
PLACEHOLDER = "_request"


def param_names(task: type[Task]) -> list[str]:
    return [name for name in task.Params.model_fields if name not in task.columns_only]


def signature_of(task: type[Task], defaults: Params) -> ModelSignature:
    fields = task.Params.model_json_schema(mode="serialization")["properties"]
    specs = [_param(name, fields[name], getattr(defaults, name)) for name in param_names(task)]
    return ModelSignature(
        inputs=input_schema(task, defaults.with_adapters()),  # a load may add some
        outputs=output_schema(task, defaults),
        params=ParamSchema(specs) if specs else None,
    )


def _param(name: str, field: dict[str, Any], default: Any) -> ParamSpec:
    """`field` is the JSON schema of a param: a scalar or a list of them, or else null."""
    schema = field.get("anyOf", [field])[0]
    if schema["type"] == "array":
        return ParamSpec(name, _JSON_TYPES[schema["items"]["type"]], default or [], (-1,))
    return ParamSpec(name, _JSON_TYPES[schema["type"]], default)


def input_schema(task: type[Task], params: Params) -> Schema:
    """We check each cell, and MLflow's types would refuse whole frames: `long` one with a gap,
    `double` one of int64, and `string` one that is empty or all null."""
    inputs = task.inputs(params)
    columns = [ColSpec(AnyType(), name, required=name in inputs.required) for name in inputs.names]
    if not task.tabular:
        columns.append(ColSpec(Array(AnyType()), PLACEHOLDER, required=False))
    return Schema(columns)


def declared_inputs(checkpoint: Path) -> Schema:
    """As the logged model has them, which an earlier release may have written."""
    return Model.load(checkpoint.parents[1] / "MLmodel").signature.inputs


def without_placeholder(frame: Any) -> Any:
    return frame.drop(columns=PLACEHOLDER, errors="ignore")


def output_schema(task: type[Task], params: Params) -> Schema:
    columns = [
        ColSpec(_type(kind), name, required=_always(kind))
        for name, kind in task.outputs(params).items()
    ]
    # OpenAI's responses have no `error`. Spark takes its result type from here, and needs one.
    return Schema([*columns, ColSpec(DataType.string, "error", required=task.tabular)])


def _type(kind: "Kind | Sometimes") -> Any:
    if isinstance(kind, Sometimes):
        return _type(kind.kind)
    if isinstance(kind, list):
        return Array(_type(kind[0]))
    if isinstance(kind, dict):
        return Object([Property(name, _type(each), _always(each)) for name, each in kind.items()])
    return _OUTPUT_TYPES[kind]


def _always(kind: "Kind | Sometimes") -> bool:
    return not isinstance(kind, Sometimes)
