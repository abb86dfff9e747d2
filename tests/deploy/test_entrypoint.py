"""`entrypoint=True`, from logging to the command that Databricks' custom LLM serving starts."""

import json
import os
import shlex
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import mlflow
import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient
from mlflow.utils import env_pack

import mlflow_stoker as stoker
from mlflow_stoker.cli import entrypoint, main
from mlflow_stoker.resolve.manifest import CHECKPOINT, Manifest
from tests.support.adapters import write_adapter
from tests.support.databricks import running_workspace, signed_in
from tests.support.internals import make_app
from tests.support.processes import python_script, run_isolated
from tests.support.servers import Exited, server
from tests.support.sources import edit

SUPPORT = Path(__file__).parents[1] / "support"
CHAT = {"model": "endpoint", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
AWKWARD = 'it\'s a "$(touch x)" `model`; a=b *'


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout.strip()


def deploy(uri, *arguments, status=0):
    return run("deploy", uri, "--name", "web", "--target", "databricks", *arguments, status=status)


def streamed_text(body):
    *chunks, last = (line.removeprefix("data: ") for line in body.split("\n\n") if line)
    assert last == "[DONE]" and len(chunks) > 1
    return "".join(json.loads(each)["choices"][0]["delta"].get("content") or "" for each in chunks)


@pytest.fixture
def workspace(tmp_path):
    with running_workspace() as workspace, signed_in(tmp_path, DEFAULT=workspace):
        yield workspace


@pytest.fixture
def notebook(workspace, tmp_path, monkeypatch):
    """Serverless GPU compute, where MLflow packs an empty environment and pip does not run."""
    (prefix := tmp_path / "environment").mkdir()
    monkeypatch.setattr(env_pack, "sys", SimpleNamespace(prefix=prefix, executable="python"))
    monkeypatch.setattr(env_pack, "subprocess", Mock())
    monkeypatch.setenv("DATABRICKS_ENV_VERSION", "5")
    monkeypatch.setenv("DATABRICKS_ACCELERATOR", "A10G")


@pytest.fixture
def bare(tmp_path):
    """The `bin` of an environment that has the dependencies, and not this package."""
    venv.create(folder := tmp_path / "bare", symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    absent = "import importlib.util as u; assert not u.find_spec('mlflow_stoker')"
    subprocess.run([folder / "bin/python", "-I", "-c", absent], check=True)
    return folder / "bin"


def test_from_logging_to_streamed_chat(workspace, notebook, bare, tiny, saved, tmp_path, capfd):
    source = shutil.copytree(tiny(), tmp_path / AWKWARD)
    arguments = "--entrypoint --register main.nlp.chat --alias live --param max_tokens=6"
    assert run("log", source, *arguments.split()) == "models:/main.nlp.chat/1"
    assert workspace.staged == [("main.nlp.chat", "1")]
    assert "Memory plan" in workspace.models["main.nlp.chat"]["@live"]["description"]
    for arguments in ("--workload-type=CPU_LARGE", "--device-map=cpu"):
        assert "only on a GPU" in deploy("models:/main.nlp.chat@live", arguments, status=2)
    deploy("models:/main.nlp.chat@live")
    assert workspace.endpoints["web"]["served_entities"][0]["workload_type"] == "GPU_SMALL"

    workspace.unpack("web", model := tmp_path / "instance" / AWKWARD)
    bodies = [CHAT | {"stream": False}, CHAT | {"stream": True}, CHAT | {"stream": True, "n": 0}]
    (calls := tmp_path / "calls").write_text(json.dumps([("/invocations", b) for b in bodies]))
    run_isolated(
        *(sys.executable, SUPPORT / "entrypoint_job.py", model, bare, calls),
        PYTHONPATH=str(SUPPORT / "startup"),
        XDG_CACHE_HOME=str(tmp_path / "cache"),
        CC="no-compiler",
    )
    whole, streamed, refused, metrics = json.loads(calls.read_text())
    with stoker.load_model(saved(tiny(), entrypoint=True)) as ours:
        wanted = ours.predict(CHAT | {"max_tokens": 6})
    assert whole[:2] == [200, "application/json"] and streamed[:2] == [200, "text/event-stream"]
    reply = json.loads(whole[2])
    assert (reply["choices"], reply["model"]) == (wanted["choices"], AWKWARD)
    assert streamed_text(streamed[2]) == wanted["choices"][0]["message"]["content"] != ""
    assert refused[0] == 400 and "n=0" in json.loads(refused[2])["error"]["message"]
    assert 'route="/invocations",status="200"} 2.0' in metrics[2]
    log = capfd.readouterr().err
    assert "Serving on http://0.0.0.0:8080" in log and "reference backend" not in log


def test_packing_leaves_a_local_model_as_it_was(workspace, notebook, tiny, tmp_path):
    stoker.save_model(tiny(), folder := tmp_path / "model", entrypoint=True)
    before = sorted(folder.rglob("*"))
    stoker.register_model(folder, "main.nlp.chat")
    assert (sorted(folder.rglob("*")), workspace.staged) == (before, [("main.nlp.chat", "1")])

    described = folder / "MLmodel"
    described.write_text(described.read_text().replace("databricks_runtime: client.5-gpu\n", ""))
    with pytest.raises(stoker.SettingsError, match="Log it again here"):
        stoker.register_model(folder, "main.nlp.chat")


def test_unity_catalog_needs_a_gpu_notebook_before_anything_is_logged(workspace, tiny, saved):
    with pytest.raises(stoker.SettingsError, match="serverless GPU"):
        stoker.log_model(tiny(), entrypoint=True, registered_model_name="main.nlp.chat")
    with pytest.raises(stoker.SettingsError, match="serverless GPU"):
        stoker.register_model(saved(tiny(), entrypoint=True), "main.nlp.chat")
    assert not (workspace.logged or workspace.models)


def test_another_registry_takes_it_unpacked(tracking, tiny):
    info = stoker.log_model(tiny(), entrypoint=True, registered_model_name="chat")
    assert int(info.registered_model_version) == 1 and "entrypoint" in info.metadata


def test_it_adds_a_command_a_script_and_the_servers_requirements_and_nothing_else(saved, tiny):
    plain, ours = Path(saved(tiny(), task="llm/v1/chat")), Path(saved(tiny(), entrypoint=True))

    def added(read):
        assert set(read(plain)) <= set(read(ours))
        return set(read(ours)) - set(read(plain))

    assert added(os.listdir) == {"stoker_serve.py"}
    assert added(lambda model: Manifest.read(model / CHECKPOINT).carried) == {"stoker_serve.py"}
    pins = added(lambda model: (model / "requirements.txt").read_text().split())
    assert {"fastapi", "prometheus-client", "uvicorn"} <= {pin.split("==")[0] for pin in pins}
    ((key, command),) = added(lambda model: mlflow.models.Model.load(model).metadata.items())
    assert key == "entrypoint" and command.split() == shlex.split(command)


def test_an_embedder_gets_the_services_task(saved, tiny):
    uri = saved(tiny("bert"), entrypoint=True, metadata={"team": "search"})
    metadata = mlflow.models.Model.load(uri).metadata
    assert (metadata["task"], metadata["team"]) == ("llm/v1/embeddings", "search")
    body = {"model": "endpoint", "input": ["a", "stream"]}
    with stoker.load_model(uri) as model, TestClient(make_app(model)) as client:
        replies = [client.post(path, json=body) for path in ("/invocations", "/v1/embeddings")]
    assert replies[0].json()["data"] == replies[1].json()["data"]


def test_what_cannot_work_there_is_refused(tiny, saved, tmp_path, monkeypatch):
    def refusal(source, **arguments):
        with pytest.raises(stoker.StokerError) as raised:
            stoker.save_model(source, tmp_path / "model", **{"entrypoint": True} | arguments)
        assert not (tmp_path / "model").exists()
        return str(raised.value)

    assert "Pass task='llm/v1/chat'" in refusal(tiny(), task="llm/v1/completions")
    assert "is text-generation. Pass task='llm/v1/chat'" in refusal(saved(tiny()))
    classifier = tiny("bert", auto="AutoModelForSequenceClassification", num_labels=2)
    assert "is text-classification. Leave `entrypoint` out" in refusal(classifier)
    assert "chat template" in refusal(tiny(template=None))
    assert "lack its base" in refusal(write_adapter(tmp_path / "adapter", tiny()), merge=False)
    assert "metadata['entrypoint']" in refusal(tiny(), metadata={"entrypoint": "true"})
    assert "metadata['task']" in refusal(tiny(), metadata={"task": "other"})
    assert "True or False" in refusal(tiny(), entrypoint="python serve.py")
    monkeypatch.setattr(mlflow, "__version__", "3.11.1")
    assert "MLflow 3.12 or later" in refusal(tiny())


@pytest.mark.parametrize("damage", [lambda file: file.write_text("1 / 0"), Path.unlink])
def test_the_script_does_not_run_damaged_code(saved, tiny, tmp_path, damage):
    model = shutil.copytree(saved(tiny(), entrypoint=True), tmp_path / "model")
    damage(*model.glob("code/*.zip"))
    done = subprocess.run([sys.executable, model / "stoker_serve.py"], capture_output=True)
    assert done.returncode and b"damaged or altered" in done.stderr


def test_the_script_checks_itself_too(saved, tiny, tmp_path):
    model = shutil.copytree(saved(tiny(), entrypoint=True), tmp_path / "model")
    (model / "stoker_serve.py").write_bytes(b"other")
    with pytest.raises(SystemExit, match=r"stoker_serve\.py"):
        entrypoint.serve_carried(model)


def test_invocations_streams_from_the_base_or_the_adapter_that_is_named(tiny, tmp_path):
    adapters = {"terse": str(write_adapter(tmp_path / "adapter", tiny()))}
    stoker.save_model(tiny(), tmp_path / "model", entrypoint=True, adapters=adapters, max_tokens=8)
    with stoker.load_model(tmp_path / "model") as model, TestClient(make_app(model)) as client:
        texts = []
        for body in (CHAT, CHAT | {"model": "terse"}):
            whole = client.post("/invocations", json=body).json()
            streamed = client.post("/invocations", json=body | {"stream": True})
            texts.append(streamed_text(streamed.text))
            assert texts[-1] == whole["choices"][0]["message"]["content"]
    assert texts[0] != texts[1]


@pytest.mark.slow
def test_the_script_runs_a_models_own_code_unless_a_variable_forbids_it(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr("transformers.LlamaConfig._auto_class", None)  # or it stays marked as own
    source = shutil.copytree(tiny(), tmp_path / "source")
    (source / "net.py").write_text("from transformers import LlamaConfig as Config")
    edit(source / "config.json", auto_map={"AutoConfig": "net.Config"})
    stoker.save_model(source, model := tmp_path / "model", entrypoint=True, trust_remote_code=True)
    with server(python_script, model / "stoker_serve.py") as running:
        assert running.call("/invocations", CHAT | {"max_tokens": 1})[0] == 200
    forbidden = server(python_script, model / "stoker_serve.py", STOKER_TRUST_REMOTE_CODE="false")
    with pytest.raises(Exited, match="code of its own"), forbidden:
        pass
