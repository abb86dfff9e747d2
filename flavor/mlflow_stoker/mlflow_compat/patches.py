"""Every patch of MLflow, every use of a name that it does not document, and our errors as its
exceptions.

A patch is made once in a process, and passes on to MLflow's own code for any schema but ours.
tests/flavor/test_mlflow_compat.py lists each name, with what is relied on in its source.
"""

import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.models.model import ModelInfo
from mlflow.protos import databricks_pb2
from mlflow.types import Schema
from pydantic_core import to_json

from ..cancellation import raise_if_stopped
from ..errors import ClosedError, InputError, StokerError
from ..json_pieces import dump_large_json
from ..logs import logger
from .codes import name_code, scoring_error_body

_SERVER = "mlflow.pyfunc.scoring_server"


def find(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        raise StokerError(
            f"MLflow {mlflow.__version__} no longer has {name}. Upgrade mlflow-stoker, or install "
            "the MLflow of the model's requirements.txt."
        ) from None


@cache
def _patch(name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given MLflow's function, and then its arguments."""
    try:
        stock = find(name)
    except StokerError as error:  # most uses of a model do not need the patch
        logger.warning("%s", error)
        return
    owner, _, attribute = name.replace(":", ".").rpartition(".")
    patched = wraps(stock)(lambda *arguments, **options: wrapper(stock, *arguments, **options))
    setattr(resolve_name(owner), attribute, patched)


# Logging and loading


def log(flavor: str, save: Callable[[Path, Model], None], **arguments: Any) -> ModelInfo:
    """`Model.log`, for a flavor that is a function, and without loading the weights."""

    def save_model(path: str, mlflow_model: Model, **_: Any) -> None:
        save(Path(path), mlflow_model)

    module = SimpleNamespace(__name__=flavor, save_model=save_model)
    return Model.log(artifact_path=None, flavor=module, validate_serving_input=False, **arguments)


def register_with_environment(uri: str, name: str, folder: str, tags: dict[str, Any] | None) -> str:
    """The new version. Without `folder`, which holds the model's files, MLflow would delete what it
    takes for its download of them, and for a model on a local disk that is the model itself."""
    register = find("mlflow.tracking._model_registry.fluent:_register_model")
    packing = {"local_model_path": folder, "env_pack": "databricks_model_serving"}
    return register(uri, name, tags=tags, **packing).version


def artifact_location() -> str:
    """That of the experiment which `log` would log to. Empty if that cannot be told."""
    with suppress(MlflowException):  # `log` says what is wrong
        run = mlflow.active_run()
        id = run.info.experiment_id if run else find("mlflow.tracking.fluent:_get_experiment_id")()
        return mlflow.get_experiment(id or "0").artifact_location or ""
    return ""


def forget_temporary_paths(model: Model, script: str, artifacts: dict[str, str]) -> None:
    """MLflow records where the script and the artifacts came from. These take their places."""
    pyfunc = model.flavors[mlflow.pyfunc.FLAVOR_NAME]
    pyfunc[find("mlflow.models.model:MODEL_CODE_PATH")] = script
    for name, path in artifacts.items():
        pyfunc["artifacts"][name][find("mlflow.pyfunc.model:CONFIG_KEY_ARTIFACT_URI")] = path


class UnhintedModel(mlflow.pyfunc.PythonModel):
    """It hides its type hints, which MLflow would try to put in place of the signature."""

    _skip_type_hint_validation = True

    @property
    def predict_type_hints(self) -> SimpleNamespace:
        return SimpleNamespace(input=None, output=None)


# Tracing


def start_span(*arguments: Any, metadata: dict[str, str], **options: Any) -> Any:
    """`start_span_no_context`, which in an old MLflow takes no metadata for its trace."""
    if _spans_take_metadata():
        return mlflow.start_span_no_context(*arguments, metadata=metadata, **options)
    span = mlflow.start_span_no_context(*arguments, **options)
    traces = find("mlflow.tracing.trace_manager:InMemoryTraceManager").get_instance()
    with traces.get_trace(span.trace_id) as trace:
        if trace:  # there is none if tracing is disabled, or the span was not sampled
            trace.info.trace_metadata.update(metadata)
    return span


@cache
def _spans_take_metadata() -> bool:
    return "metadata" in inspect.signature(mlflow.start_span_no_context).parameters


# The scoring protocol


def error_code(error: StokerError, **options: str) -> int:
    return databricks_pb2.ErrorCode.Value(name_code(error, **options))


class ScoringError(MlflowException):
    """One of our errors as MLflow's server should send it: its own status, and neither a
    traceback nor the copy of the input that the server adds to `message`."""

    def __init__(self, error: StokerError) -> None:
        super().__init__(str(error), error_code=error_code(error))
        self._error = error

    def get_http_status_code(self) -> int:
        return self._error.status

    def serialize_as_json(self) -> str:
        return json.dumps(scoring_error_body(self._error))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._error,)


@contextmanager
def as_mlflow_errors() -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        raise ScoringError(error) from error


def is_bare_request(fields: dict[str, Any]) -> bool:
    """Whether a JSON body is the request itself, as OpenAI's are, and not a table in a field."""
    return find("mlflow.pyfunc.utils.serving_data_parser:is_unified_llm_input")(fields)


def parse_table(fields: dict[str, Any]) -> Any:
    return find(f"{_SERVER}:infer_and_parse_data")(fields)


def dump_predictions(result: Any, *, bare: bool) -> bytes:
    """The values that MLflow's server would write. Its writer takes each number through Python,
    and so spends half as long on vectors as a small model does."""
    encode = find("mlflow.utils.proto_json_utils:NumpyEncoder")().encode

    def dumps(value: Any) -> bytes:
        raise_if_stopped()
        items = value.tolist() if isinstance(value, np.ndarray) else value
        floats = isinstance(items, list) and set(map(type, items)) == {float}
        return to_json(items) if floats else encode(value).encode()

    if isinstance(result, pd.DataFrame):
        result = result.to_dict("records")
    return dump_large_json(result if bare else {"predictions": result}, dumps)


# The model that MLflow's server is answering with, if it has our schema.
_answering: ContextVar[Any] = ContextVar("answering", default=None)
_csv_readers: list[tuple[Schema, Callable[[bytes], pd.DataFrame]]] = []
_problems: list[Callable[[], str | None]] = []


def read_bodies_with(schema: Schema, read_csv: Callable[[bytes], pd.DataFrame]) -> None:
    """In MLflow's own server, for models that have this schema."""
    if _find_reader(schema) is None:
        _csv_readers.append((schema, read_csv))
    _patch(f"{_SERVER}:parse_csv_input", _parse_csv_input)
    _patch(f"{_SERVER}:invocations", _invocations)
    _patch(f"{_SERVER}:predictions_to_json", _write_wrapped)
    _patch(f"{_SERVER}:unwrapped_predictions_to_json", _write_bare)


def report_health(problem: Callable[[], str | None]) -> None:
    """In MLflow's own server, whose probes pass for as long as its process lives. Its module loads
    the model before it makes its app, which builds its middleware as it starts."""
    if f"{_SERVER}.app" in sys.modules:
        _problems.append(problem)
        _patch("fastapi:FastAPI.build_middleware_stack", _with_health)


def _with_health(stock: Any, app: Any) -> Any:
    from fastapi.responses import JSONResponse

    async def answer(scope: dict[str, Any], receive: Any, send: Any) -> None:
        problems = _problems if scope.get("path") in ("/ping", "/health") else ()
        cause = next(filter(None, (problem() for problem in problems)), None)
        respond = JSONResponse(scoring_error_body(ClosedError(cause)), 503) if cause else inner
        await respond(scope, receive, send)

    inner = stock(app)
    return answer if app is getattr(sys.modules[f"{_SERVER}.app"], "app", None) else inner


def _find_reader(schema: Any) -> Callable[[bytes], pd.DataFrame] | None:
    return next((read_csv for own, read_csv in _csv_readers if own == schema), None)


def _parse_csv_input(stock: Any, csv_input: Any, schema: Any = None) -> pd.DataFrame:
    if (read_csv := _find_reader(schema)) is None:
        return stock(csv_input, schema)
    is_path = isinstance(csv_input, str)
    with as_mlflow_errors():
        return read_csv(Path(csv_input).read_bytes() if is_path else csv_input.read().encode())


def _invocations(stock: Any, data: Any, content_type: str, model: Any, input_schema: Any) -> Any:
    if _find_reader(input_schema) is None:
        return stock(data, content_type, model, input_schema)
    token = _answering.set(model)
    try:
        return stock(data, content_type, model, input_schema)
    except RecursionError:
        raise ScoringError(InputError("The JSON is nested too deeply.")) from None
    finally:
        _answering.reset(token)


def is_served_directly() -> bool:
    """Whether a result goes straight to MLflow's server, and not to a model that wraps ours."""
    return _is_ours(_answering.get())


def _write(bare: bool, stock: Any, result: Any, output: Any, *more: Any, **options: Any) -> Any:
    if more or options or _answering.get() is None:
        return stock(result, output, *more, **options)
    return output.write(dump_predictions(result, bare=bare).decode())


_write_wrapped, _write_bare = partial(_write, False), partial(_write, True)


# `mlflow.models.evaluate`

_CLASSIFIER = "mlflow.models.evaluation.evaluators.classifier:ClassifierEvaluator"


def evaluate_tables_as_labels() -> None:
    """Its classifier takes a model's whole output for the labels. That module imports
    scikit-learn, so it is patched only once an evaluation has begun."""
    _patch("mlflow.models.evaluation.base:_evaluate", _evaluate)


def _is_ours(model: Any) -> bool:
    return "stoker" in getattr(getattr(model, "metadata", None), "flavors", ())


def _evaluate(stock: Any, **arguments: Any) -> Any:
    if arguments.get("model_type") == "classifier" and _is_ours(arguments.get("model")):
        _patch(f"{_CLASSIFIER}._generate_model_predictions", _classify)
        for each in arguments["evaluators"]:  # SHAP is for numbers, and fails on pandas' strings
            each.config = {"log_model_explainability": False} | each.config
    return stock(**arguments)


def _classify(stock: Any, evaluator: Any, model: Any, data: Any) -> Any:
    if not _is_ours(model):
        return stock(evaluator, model, data)
    with as_mlflow_errors():
        own = model.unwrap_python_model()
        found = own.classify(data, evaluator.y_true, evaluator.predictions)
    return found or stock(evaluator, model, data)


# `mlflow.transformers` and `mlflow.sentence_transformers`


class _RemovedPipeline(type):
    def __instancecheck__(cls, pipeline: Any) -> bool:
        answers = getattr(pipeline, "task", None) == "question-answering"
        return answers and cls.__name__ == "QuestionAnsweringPipeline"


def name_removed_pipelines() -> None:
    """On every call, an old MLflow's wrapper asks for classes that transformers 5 removed. These
    stand-ins have it tell pipelines apart as a later MLflow does."""
    if hasattr(find("mlflow.transformers"), "_is_question_answering_pipeline"):
        return
    find("transformers.pipelines")  # importing it puts another `transformers` in sys.modules
    for kind in ("QuestionAnswering", "Summarization", "Text2TextGeneration", "Translation"):
        name = f"{kind}Pipeline"
        vars(sys.modules["transformers"]).setdefault(name, _RemovedPipeline(name, (), {}))


def pipeline_wrapper(
    pipeline: Any, flavor: dict[str, Any], config: dict[str, Any], prompt_template: str | None
) -> Any:
    name_removed_pipelines()
    wrapper = find("mlflow.transformers:_TransformersWrapper")
    return wrapper(pipeline, flavor, config, prompt_template)


def sentence_wrapper(model: Any, task: str | None) -> Any:
    return find("mlflow.sentence_transformers:_SentenceTransformerModelWrapper")(model, task)


def invoke(
    predict: Callable[[Any, Any], Any], signature: ModelSignature | None, body: bytes, kind: str
) -> str:
    """What MLflow's server answers for a model with this signature. It raises MlflowException."""
    metadata = Model(signature=signature)
    inputs, known = metadata.get_input_schema(), metadata.get_params_schema()

    def enforcing(data: Any, params: object = None) -> Any:
        return predict(
            *find("mlflow.pyfunc:_validate_prediction_input")(data, params, inputs, known)
        )

    model = SimpleNamespace(metadata=metadata, predict=enforcing)
    return find(f"{_SERVER}:invocations")(body, kind, model, inputs).response


# Spark

_shortened: list[Schema] = []


def hide_last_column(schema: Schema) -> None:
    """Given plain columns, `spark_udf` fills all the other `input_names` with NaN. This leaves the
    last name of `schema` out of them."""
    if schema not in _shortened:
        _shortened.append(schema)
    _patch("mlflow.types:Schema.input_names", _input_names)


def _input_names(stock: Any, schema: Schema) -> list[Any]:
    names = stock(schema)  # short already, if another model's copy of this package patched it too
    return names[: len(schema.inputs) - 1] if schema in _shortened else names


class Nullable(pd.arrays.ArrowExtensionArray):
    """`spark_udf` casts a column to a type of numpy's, which would turn a null into a word or a
    False, or refuse it."""

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if isinstance(dtype, np.dtype) and dtype.kind in "Uib":
            return np.array(self.__arrow_array__().to_pylist(), object)
        return super().astype(dtype, copy=copy)


class Verbatim:
    """A list or an object that has Spark's types already. `spark_udf` would cast what is in it,
    and lose or refuse its nulls."""

    def __init__(self, value: Any) -> None:
        self.value = value


def pass_verbatim_cells() -> None:
    _patch("mlflow.pyfunc:_convert_array_values", _convert)
    _patch("mlflow.pyfunc:_convert_struct_values", _convert)


def _convert(stock: Any, value: Any, result_type: Any) -> Any:
    return value.value if isinstance(value, Verbatim) else stock(value, result_type)
