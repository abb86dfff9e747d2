"""What later releases must keep: the public names, commands and routes."""

import inspect
import re
from pathlib import Path

import click
import pytest
from fastapi.testclient import TestClient

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.params import GenerationParams
from mlflow_stoker.server.app import App
from mlflow_stoker.settings import Settings
from tests.support.engine import running

ROOT = Path(__file__).parents[2]
FLAVOR = "task revision metadata input_example pip_requirements extra_pip_requirements conda_env"
ARGUMENTS = {
    "save_model": f"source path {FLAVOR}",
    "log_model": f"source name registered_model_name tags {FLAVOR}",
    "load_model": "model_uri",
    "plan": "source gpus task revision",
    "register_model": "model_uri name alias gpus",
    "spark_udf": "spark model_uri params",
    "RayPredictor": "model_uri column template params",
}
SETTINGS = (
    "device_map max_memory dtype quantization int8_threshold offload replicas max_context "
    "max_batch_tokens max_sequences kv_cache_memory prefix_cache max_queue timeout truncation "
    "on_error tracing trust_remote_code max_draft_tokens"
)
FLAGS = {
    "doctor": "",
    "deploy": "name host port allow_gap target dry_run workload_type workload_size gpus "
    f"scale_to_zero {SETTINGS}",
    "register": "name alias gpus",
    "rollback": "name allow_gap",
    "score": f"column template param encoding checkpoint_rows overwrite {SETTINGS}",
    "log": f"task revision name register alias param {SETTINGS}",
    "plan": f"task revision gpus json {SETTINGS}",
    "serve": f"task revision host port api_key stalled_after {SETTINGS}",
}
NEGATIONS = {"--no-prefix-cache", "--no-tracing", "--no-trust-remote-code"}
POSITIONALS = {
    "deploy": "model_uri",
    "log": "source",
    "plan": "source",
    "register": "model_uri",
    "score": "model_uri source output",
    "serve": "source",
}
_ERRORS = "Checkpoint Closed Deadline Deployment DoesNotFit Engine Input Overloaded Settings Stoker"
NAMES = ["Model", "Plan", *(f"{kind}Error" for kind in _ERRORS.split())]
MODEL = "predict predict_stream predict_fn close task plan __enter__"
READ_ROUTES = (
    "/ping /health /readyz /livez /version /metrics /openapi.json /v1/models /v1/models/{model}"
)
_BRIEF = {"max_tokens": 1}
SCORING_ROUTES = {
    "text-generation": {
        "/invocations": {"inputs": ["a"], "params": _BRIEF},
        "/v1/completions": {"prompt": "a", **_BRIEF},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], **_BRIEF},
    },
    "llm/v1/embeddings": {"/invocations": {"input": "a"}, "/v1/embeddings": {"input": "a"}},
    "text-ranking": {
        "/invocations": {"inputs": {"query": "a", "text": "b"}},
        "/v1/rerank": {"query": "a", "documents": ["b"]},
    },
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_functions_keep_their_arguments(name):
    assert set(ARGUMENTS[name].split()) <= set(inspect.signature(getattr(stoker, name)).parameters)


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command):
    flags = {flag for option in main.commands[command].params for flag in option.opts}
    assert {f"--{name.replace('_', '-')}" for name in FLAGS[command].split()} <= flags
    if SETTINGS in FLAGS[command]:
        assert {
            flag for p in main.commands[command].params for flag in p.secondary_opts
        } >= NEGATIONS


@pytest.mark.parametrize(("command", "names"), POSITIONALS.items())
def test_commands_keep_their_arguments(command, names):
    found = [p.name for p in main.commands[command].params if isinstance(p, click.Argument)]
    assert found == names.split()


def test_the_package_keeps_its_names():
    assert all(name in stoker.__all__ and getattr(stoker, name) for name in [*ARGUMENTS, *NAMES])
    assert [name for name in MODEL.split() if not hasattr(stoker.Model, name)] == []
    assert set(SETTINGS.split()) <= set(Settings.model_fields)


@pytest.mark.parametrize(("task", "routes"), SCORING_ROUTES.items())
def test_a_server_keeps_its_routes_and_describes_them(tiny, task, routes):
    ranker = {"auto": "AutoModelForSequenceClassification", "num_labels": 1}
    folder = tiny() if "gen" in task else tiny("bert", **ranker if "rank" in task else {})
    app = App(api_key=None, stalled_after=300)
    with running(folder, task) as scorer, TestClient(app) as client:
        app.attach(scorer)
        described = client.get("/openapi.json").json()["paths"]
        assert set(described) == {*READ_ROUTES.split(), *routes}
        for path in READ_ROUTES.split():
            assert (client.get(path).status_code, *described[path]) == (200, "get")
        for path, body in routes.items():
            assert (client.post(path, json=body).status_code, *described[path]) == (200, "post")


def test_the_readmes_example_runs(tracking, capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(("page", "model"), [("settings", Settings), ("tasks", GenerationParams)])
def test_the_manual_names_every_setting_and_param(page, model):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in model.model_fields if f"`{name}`" not in text] == []
