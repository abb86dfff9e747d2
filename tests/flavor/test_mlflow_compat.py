"""What we take from MLflow beyond its documentation, and what we change in it."""

import ast
import inspect
import io
from pathlib import Path
from unittest.mock import Mock

import pytest
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema

import mlflow_stoker as stoker
from mlflow_stoker.catalog import TASKS, task_named
from mlflow_stoker.flavor.pyfunc import mend_stock_server
from mlflow_stoker.flavor.signature import PLACEHOLDER, input_schema
from mlflow_stoker.mlflow_compat import patches
from mlflow_stoker.params import GenerationParams, Params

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


@pytest.mark.parametrize("name", patches.NAMES)
def test_mlflow_still_has(name):
    found = patches.find(name)
    for words in patches.NAMES[name]:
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

    assert len({patch(task) for task in 2 * list(TASKS)}) == 1
    assert PLACEHOLDER not in chat.input_names()
    theirs = Schema([ColSpec("string", "prompt"), ColSpec("string", PLACEHOLDER)])
    assert theirs.input_names() == ["prompt", PLACEHOLDER]

    def cell(schema):
        return scoring_server.parse_csv_input(io.StringIO("prompt\nNA\n"), schema).prompt[0]

    assert cell(input_schema(task_named("text-generation"), GenerationParams())) == "NA"
    assert cell(theirs) != "NA"
    with pytest.raises(RecursionError):
        scoring_server.invocations(b"[" * 10**5, "application/json", Mock(), theirs)
