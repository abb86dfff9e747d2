"""What we take from MLflow beyond its documentation, and what we change in it."""

import ast
import inspect
import io
import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema

import mlflow_stoker as stoker
from mlflow_stoker.api.frames import to_frame, to_records
from mlflow_stoker.catalog import all_tasks, task_named
from mlflow_stoker.flavor.pyfunc import mend_stock_server
from mlflow_stoker.flavor.signature import PLACEHOLDER, input_schema
from mlflow_stoker.mlflow_compat import patches
from mlflow_stoker.params import GenerationParams, Params
from mlflow_stoker.tasks.columns import VECTOR, optional

SERVER = "mlflow.pyfunc.scoring_server"
PIPELINE_WRAPPER = "mlflow.transformers:_TransformersWrapper"
CLASSIFIER = "mlflow.models.evaluation.evaluators.classifier:ClassifierEvaluator"
SENTENCE_WRAPPER = "mlflow.sentence_transformers:_SentenceTransformerModelWrapper"
# What `patches` takes from MLflow, each with the words that it relies on in its source.
NAMES = {
    f"{SERVER}:infer_and_parse_data": (),
    f"{SERVER}:init": ("FastAPI(", '"/ping"', '"/health"'),
    f"{SERVER}:get_cmd": (f"{SERVER}.app:app",),
    f"{SERVER}:invocations": ("(data, content_type, model, input_schema)", "parse_csv_input("),
    f"{SERVER}:parse_csv_input": ("(csv_input, schema",),
    f"{SERVER}:predictions_to_json": ("(raw_predictions, output", '"predictions"', '"records"'),
    f"{SERVER}:unwrapped_predictions_to_json": ("(raw_predictions, output)",),
    "mlflow.utils.proto_json_utils:NumpyEncoder": (),
    f"{SERVER}:_async_catch_mlflow_exception": ("serialize_as_json", "get_http_status_code"),
    "mlflow.pyfunc.utils.serving_data_parser:is_unified_llm_input": (),
    "mlflow.pyfunc:PythonModel": ("_skip_type_hint_validation", "predict_type_hints"),
    "mlflow.pyfunc:spark_udf": ("input_schema.input_names()",),
    "mlflow.pyfunc:_convert_struct_values": (".astype(", "_convert_array_values(field_value,"),
    "mlflow.pyfunc:_convert_array_values": ("(values, result_type)",),
    "mlflow.pyfunc.model:CONFIG_KEY_ARTIFACT_URI": (),
    "mlflow.models.model:MODEL_CODE_PATH": (),
    "mlflow.models:Model.log": ("validate_serving_input", "flavor.save_model("),
    "mlflow.tracing.trace_manager:InMemoryTraceManager": ("def get_instance(", "def get_trace("),
    "mlflow.tracking.fluent:_get_experiment_id": (),
    "mlflow.tracking._model_registry.fluent:_register_model": ("local_model_path", "env_pack"),
    "mlflow.models.evaluation.base:evaluate": ("= _evaluate(", "model_type=model_type,"),
    "mlflow.models.evaluation.base:_evaluate": ("eval_ in evaluators", "eval_.config"),
    CLASSIFIER: ("self.y_pred, self.y_probs = self._generate_model_predictions(model,", "y_true"),
    "mlflow.types:Schema.input_names": (),
    "mlflow.pyfunc:_validate_prediction_input": ("params, input_schema, params_schema",),
    PIPELINE_WRAPPER: ("pipeline, flavor_config=None, model_config=None, prompt_template=None",),
    SENTENCE_WRAPPER: ("(self, model, task=None)", "self.model.encode("),
}
DOCUMENTED = {
    "mlflow",
    "mlflow.deployments",
    "mlflow.entities.model_registry",
    "mlflow.exceptions",
    "mlflow.models",
    "mlflow.models.model",
    "mlflow.types",
    "mlflow.types.schema",
}


@pytest.mark.parametrize("name", NAMES)
def test_mlflow_still_has(name):
    found = patches.find(name)
    for words in NAMES[name]:
        assert words in inspect.getsource(found), f"{name} no longer has {words!r}"


def test_a_name_that_has_gone_is_named_and_a_patch_of_it_is_skipped(monkeypatch, logs):
    monkeypatch.delattr(scoring_server, "infer_and_parse_data")
    with pytest.raises(stoker.StokerError, match=r"no longer has .*:infer_and_parse_data"):
        patches.parse_table({})
    patches._patch("mlflow.pyfunc:gone", print)
    assert "no longer has mlflow.pyfunc:gone" in logs[-1]


def test_no_other_module_reaches_into_mlflow():
    package, found = Path(stoker.__file__).parent, []
    for path in set(package.rglob("*.py")) - {Path(patches.__file__)}:
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.ImportFrom(module=str(module), level=0, names=names):
                    used = [(module, each.name) for each in names]
                case ast.Import(names=names):
                    used = [(each.name, "") for each in names]
                case ast.Attribute(value=ast.Name() | ast.Attribute() as value, attr=name):
                    patched = isinstance(node.ctx, ast.Store)
                    used = [(ast.unparse(value).split(".")[0], f"_{name}" if patched else name)]
                case _:
                    continue
            found += [
                (path.name, module, name)
                for module, name in used
                if module.split(".")[0] == "mlflow"
                and (module not in DOCUMENTED or (name[:1] == "_" and name != "__version__"))
            ]
    assert found == []


def test_patches_are_made_once_and_leave_other_models_alone(monkeypatch):
    chat = input_schema(task_named("llm/v1/chat"), Params())
    monkeypatch.setattr(
        patches, "_shortened", []
    )  # it is for Spark's workers, not for this process

    def patch(task):
        mend_stock_server(task, task.Params(), input_schema(task, task.Params()))
        patches.hide_last_column(chat)
        return scoring_server.parse_csv_input, scoring_server.invocations, Schema.input_names

    assert len({patch(task) for task in 2 * list(all_tasks())}) == 1
    assert PLACEHOLDER not in chat.input_names()
    theirs = Schema([ColSpec("string", "prompt"), ColSpec("string", PLACEHOLDER)])
    assert theirs.input_names() == ["prompt", PLACEHOLDER]

    def cell(schema):
        return scoring_server.parse_csv_input(io.StringIO("prompt\nNA\n"), schema).prompt[0]

    assert cell(input_schema(task_named("text-generation"), GenerationParams())) == "NA"
    assert cell(theirs) != "NA"
    with pytest.raises(RecursionError):
        scoring_server.invocations(b"[" * 10**5, "application/json", Mock(), theirs)


_VECTOR = np.array([0.1, 1e-9, -3e20, np.inf], np.float32)
_TABLE = {
    "embedding": pd.Series([_VECTOR, None]),
    "text": ["caf\xe9", "a"],
    "score": pd.array([0.1, None], "Float64"),
    "chunks": [[{"start": 0, "embedding": _VECTOR}], []],
}


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    "result",
    [
        pd.DataFrame(_TABLE),
        pd.DataFrame(_TABLE)[:0],
        {"data": [{"embedding": [n / 7 for n in range(2500)]}], "mixed": [0.5, 1, True, "\ud800"]},
        [{"error": {"message": "\ud800"}}, {}],
    ],
)
def test_predictions_are_written_with_the_values_that_mlflow_writes(result, bare):
    name, stock = "unwrapped_" * bare + "predictions_to_json", io.StringIO()
    getattr(scoring_server, name)(result, stock)
    ours = json.loads(patches.dump_predictions(result, bare=bare))
    assert json.dumps(ours) == stock.getvalue()


def test_records_are_written_as_their_frame_would_be():
    chunk = pa.list_(pa.struct([("start", pa.int64()), ("score", pa.float64())]))
    columns = {
        "embedding": pa.array([_VECTOR, None, _VECTOR[:0]], VECTOR),
        "vectors": pa.array([[_VECTOR], None, []], pa.list_(VECTOR)),
        "score": pa.array([0.1, None, np.nan]),
        "tokens": pa.array([2**60 + 1, None, 0]),
        "truncated": pa.array([True, None, False]),
        "chunks": pa.array([[{"start": 0, "score": None}], None, []], chunk),
        "error": pa.array([None] * 3, pa.string()),
    }
    schema = pa.schema(optional(name, column.type) for name, column in columns.items())
    for results in (pa.table(columns, schema), schema.empty_table()):
        forms = to_records(results), to_frame(results, range(len(results)))
        assert len({patches.dump_predictions(form, bare=False) for form in forms}) == 1


def test_a_model_that_wraps_ours_and_has_its_signature_is_given_a_frame(saved, tiny):
    inner = mlflow.pyfunc.load_model(saved(tiny(), max_tokens=2))
    signature, body = inner.metadata.signature, '{"inputs": {"prompt": ["a"]}}'
    outer = SimpleNamespace(
        metadata=mlflow.models.Model(signature=signature),
        predict=lambda data, params: inner.predict(data)[["text"]],
    )
    own, wrapped = (
        json.loads(scoring_server.invocations(body, "application/json", each, signature.inputs)[0])
        for each in (inner, outer)
    )
    assert wrapped["predictions"] == [{"text": own["predictions"][0]["text"]}]
    inner.unwrap_python_model().close()
