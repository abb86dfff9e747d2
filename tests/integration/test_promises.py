"""What later releases must keep: the public names, and models that users have stored."""

import inspect
import json
import re
import tarfile
from pathlib import Path

import mlflow
import pytest

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.params import GenerationParams
from mlflow_stoker.settings import Settings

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
    "on_error tracing trust_remote_code"
)
FLAGS = {
    "doctor": "",
    "deploy": "name host port allow_gap target dry_run",
    "register": "name alias gpus",
    "rollback": "name",
    "score": f"column template param encoding checkpoint_rows overwrite {SETTINGS}",
    "log": f"task revision name register alias param {SETTINGS}",
    "plan": f"task revision gpus json {SETTINGS}",
    "serve": f"task revision host port api_key stalled_after {SETTINGS}",
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_functions_keep_their_arguments(name):
    assert set(ARGUMENTS[name].split()) <= set(inspect.signature(getattr(stoker, name)).parameters)


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command):
    flags = {flag for option in main.commands[command].params for flag in option.opts}
    assert {f"--{name.replace('_', '-')}" for name in FLAGS[command].split()} <= flags


def test_a_model_stored_in_format_1_gives_its_answers(tmp_path):
    """The archive stands for users' models. Never regenerate it: add another for a new format."""
    with tarfile.open(ROOT / "tests/stored/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_bytes())
    for load in (stoker.load_model, mlflow.pyfunc.load_model):
        result = load(str(tmp_path / "model")).predict(expected["input"])
        assert result.to_dict("records") == expected["output"]


def test_the_readmes_example_runs(tracking, capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(("page", "model"), [("settings", Settings), ("tasks", GenerationParams)])
def test_the_manual_names_every_setting_and_param(page, model):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in model.model_fields if f"`{name}`" not in text] == []
