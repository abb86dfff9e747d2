"""What users of earlier releases have on disk.

Each archive was written by the release that brought in its format. Never regenerate one: add
another for a new format. From format 2 on, models leave out their copy of the package.
"""

import io
import json
import os
import shutil
import signal

import mlflow
import pytest
from click.testing import CliRunner
from mlflow.pyfunc import scoring_server

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.deploy.local import control
from mlflow_stoker.deploy.local.state import Folder, lock
from mlflow_stoker.flavor.load import open_any
from mlflow_stoker.packaging import entry
from mlflow_stoker.resolve.manifest import CHECKPOINT, Manifest
from mlflow_stoker.resolve.source import Source
from mlflow_stoker.server.listener import listen
from tests.support.adapters import write_adapter
from tests.support.deployments import command, processes_in
from tests.support.engine import report_of
from tests.support.servers import free_port, wait_until
from tests.support.stored import read, unpack

# Stands in for the worker that an old supervisor started before the upgrade.
OLD_WORKER = """
import sys
from multiprocessing.connection import Connection

channel = Connection(int(sys.argv[1]))
channel.send_bytes(b'{"event": "ready", "memory": {}, "patience": 5}')
while channel.recv_bytes():
    pass
"""


def unmarked(records):
    """Without the column `truncated`, which these fixtures are older than. None was truncated."""
    assert not any(record.pop("truncated", False) for record in records)
    return records


@pytest.mark.parametrize("version", range(1, entry.FORMAT_VERSION + 1))
def test_a_model_stored_in_each_format_gives_its_answers(tmp_path, version):
    expected = read(unpack(f"format-{version}", tmp_path) / "expected.json")
    for load in (stoker.load_model, mlflow.pyfunc.load_model):
        result = load(str(tmp_path / "model")).predict(expected["input"])
        if "truncated" not in expected["output"][0]:  # a column from 0.3.0 on
            result = result.drop(columns="truncated", errors="ignore")
        assert result.to_dict("records") == expected["output"]


@pytest.mark.parametrize("name", ["encoder", "encoder-decoder", "int8", "tied"])
def test_the_graphs_stored_in_format_4_pass_their_probes(tmp_path, name):
    """A change to the probes, the operators or the spec needs a new `compiled.VERSION`."""
    expected = read(unpack("format-4", tmp_path) / "expected.json")[name]
    with stoker.load_model(tmp_path / name) as model:
        assert report_of(model).stored
        result = model.predict(["Hello", "Once upon"])
    assert [*result["score" if name == "encoder" else "text"]] == pytest.approx(expected)


def test_an_adapter_and_a_compatible_model_stored_in_format_3_give_their_answers(
    tracking, tmp_path
):
    expected = read(unpack("format-3", tmp_path) / "expected.json")
    mlflow.register_model((tmp_path / "base").as_uri(), "base")
    with stoker.load_model(tmp_path / "unmerged") as model:
        assert model.predict("Hello").to_dict("records") == expected["unmerged"]
    compatible = mlflow.pyfunc.load_model(tmp_path / "compatible")
    assert compatible.predict(["Hello"]) == expected["compatible"]


def test_a_signature_from_before_adapters_keeps_its_csv_reader_and_refuses_them(
    tmp_path, monkeypatch
):
    uri = unpack("format-2", tmp_path) / "model"
    schema = mlflow.pyfunc.load_model(uri).metadata.get_input_schema()
    assert scoring_server.parse_csv_input(io.StringIO("prompt\nNA\n"), schema).prompt[0] == "NA"
    checkpoint = shutil.copytree(
        uri / CHECKPOINT, tmp_path / Manifest.read(uri / CHECKPOINT).source.name
    )
    monkeypatch.setenv("STOKER_ADAPTERS", f"one={write_adapter(tmp_path / 'one', checkpoint)}")
    with pytest.raises(stoker.SettingsError, match="older than the column `adapter`"):
        mlflow.pyfunc.load_model(uri)


def test_a_release_that_reads_only_format_1_runs_the_code_that_a_new_model_carries(
    saved, tiny, monkeypatch
):
    uri = saved(tiny())
    monkeypatch.setattr(entry, "FORMAT_VERSION", 1)
    model = mlflow.pyfunc.load_model(uri)
    assert type(model.unwrap_python_model()).__module__.startswith("mlflow_stoker_")
    assert model.predict({"prompt": "Hello"}, {"max_tokens": 2}).error[0] is None


@pytest.mark.parametrize("kind", ["1", "1-blank-lines", "1-columns", "2", "3", "4"])
def test_a_job_that_was_stopped_resumes_under_the_rules_of_its_format(tmp_path, kind):
    model = unpack("format-1", tmp_path) / "model"
    job = unpack(f"scoring-checkpoint-{kind}", tmp_path)
    files = [str(path) for path in (model, job / "in.csv", job / "out.jsonl")]
    result = CliRunner().invoke(main, ["score", *files, *read(job / "options.json")])
    assert (result.exit_code, result.stdout) == (0, "10 rows scored, 0 failed.\n")
    assert "6 row(s) came from an earlier run" in result.stderr
    assert (job / "out.jsonl").read_bytes() == (job / "expected.jsonl").read_bytes()
    assert not (job / "out.jsonl.stoker").exists()


def test_a_deployment_stored_in_format_1_keeps_both_releases_and_its_key(deployer, tmp_path):
    expected, folder = read(unpack("deployment-1", tmp_path) / "expected.json"), Folder.named("web")
    (listed,) = deployer.list_deployments()
    assert listed == listed | expected["get"] | {"log": str(folder.log)}
    old_log = folder.log.read_text()
    current = folder.read().current
    with stoker.Model(
        open_any(Source.stored(folder.releases / current.models[0].id), current.settings)
    ) as model:
        records = model.predict(expected["request"]["inputs"]).to_dict("records")
        assert unmarked(records) == expected["current"]

    folder.record.write_text(json.dumps(read(folder.record) | {"port": free_port()}))
    restored = deployer.update_deployment("web", config={"rollback": True})
    assert (restored["model_uri"], restored["previous_uri"]) == ("models:/m/1", "models:/m/2")
    assert (restored["settings"], folder.keys()) == ({"max_context": 64}, ["example-key"])
    records = deployer.predict("web", expected["request"])["predictions"]
    assert unmarked(records) == expected["previous"]
    assert read(folder.record)["format_version"] == 2
    assert folder.kept_log.read_text().startswith(old_log)


def test_a_deployment_stored_in_format_2_keeps_its_models_adapters_and_keys(deployer, tmp_path):
    expected, folder = read(unpack("deployment-2", tmp_path) / "expected.json"), Folder.named("web")
    models = [model | {"check": None} for model in expected["get"]["models"]]
    now = {"log": str(folder.log), "models": models}
    assert deployer.get_deployment("web") == expected["get"] | now
    folder.record.write_text(json.dumps(read(folder.record) | {"port": free_port()}))
    deployer.update_deployment("web", config={"rollback": True})
    assert folder.keys() == ["first-key", "second-key"]
    for name, answer in expected["previous"].items():
        assert deployer.predict(f"web/{name}", expected["request"])["predictions"] == answer


def test_a_deployment_stored_in_format_3_keeps_its_check(deployer, tmp_path):
    expected, folder = read(unpack("deployment-3", tmp_path) / "expected.json"), Folder.named("web")
    assert read(folder.record)["format_version"] == 3
    assert deployer.get_deployment("web") == expected["get"] | {"log": str(folder.log)}
    folder.record.write_text(json.dumps(read(folder.record) | {"port": free_port()}))
    deployer.update_deployment("web", config={"rollback": True})
    assert deployer.predict("web", expected["request"])["predictions"] == expected["previous"]
    assert folder.keys() == ["example-key"]
    (model,) = deployer.get_deployment("web")["models"]
    assert model["check"]["bounds"] == ["failed_rows <= 0"]


@pytest.mark.parametrize(("recorded", "shown"), [("serving", "serving"), ("restarting", "failed")])
def test_a_running_deployment_of_format_2_says_what_its_old_supervisor_cannot_do(
    deployer, tmp_path, recorded, shown
):
    unpack("deployment-2", tmp_path)
    (folder := Folder.named("web")).follow.write_text('{"allow_gap": false}')
    folder.record.write_text(json.dumps(read(folder.record) | {"status": recorded}))
    with lock(folder.supervisor_lock):
        found = deployer.get_deployment("web")
        assert (found["status"], found["follow_alias"]) == (shown, False)
        assert found["error"] in command(main, "rollback", "--name", "web", status=2)
    stopped = deployer.get_deployment("web")
    assert (stopped["status"], stopped["follow_alias"], stopped["error"]) == ("stopped", True, None)


@pytest.mark.slow
@pytest.mark.parametrize("worker_dies", [False, True])
def test_a_supervisor_from_before_an_upgrade_is_listed_stopped_and_restarted(
    deployer, tmp_path, monkeypatch, worker_dies
):
    """`supervisor-1` is the first release's. It starts a module that this release lacks."""
    expected, folder = read(unpack("deployment-1", tmp_path) / "expected.json"), Folder.named("web")
    record = read(folder.record) | {"port": (port := free_port()), "pid": None}
    # The registry of its alias is not stored, so a folder with the same checkpoint stands in.
    model, copy = unpack("format-1", tmp_path) / "model", folder.releases / record["current"]["id"]
    shutil.rmtree(model / CHECKPOINT)
    shutil.copytree(copy, model / CHECKPOINT)
    record["current"]["requested_uri"] = str(model)
    folder.record.write_text(json.dumps(record))
    (unpack("supervisor-1", tmp_path) / "earlier/deploy/worker.py").write_text(OLD_WORKER)
    with monkeypatch.context() as old, listen("127.0.0.1", port) as listener:
        old.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        old.setattr(control, "__package__", "earlier.deploy")
        old.setattr(folder, "protocol_lock", tmp_path / "unknown-to-it")
        control._launch(folder, listener)
    worker = wait_until(lambda: deployer.get_deployment("web")["pid"])
    unpack("supervisor-1", tmp_path)  # the upgrade

    remedy = "stoker stop web && stoker deploy --name web"
    assert f"web: serving, http://127.0.0.1:{port}" in (said := command(main, "status"))
    assert remedy in said
    before = read(folder.record), folder.keys(), set(folder.releases.iterdir())
    for change in (["deploy", model], ["deploy", "--api-key=new"], ["rollback"]):
        assert remedy in command(main, *change, "--name", "web", status=2)
    assert (read(folder.record), folder.keys(), set(folder.releases.iterdir())) == before
    if worker_dies:
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: "The restart failed" in (folder.read().error or ""))
        assert "web: failed" in (said := command(main, "status")) and remedy in said
        with pytest.raises(mlflow.MlflowException, match=remedy):
            deployer.predict("web", expected["request"])

    command(main, "stop", "web")
    assert processes_in(tmp_path / "home") == []
    command(main, "deploy", "--name", "web")
    found = deployer.get_deployment("web")
    assert (found["status"], found["error"], folder.keys()) == ("serving", None, ["example-key"])
    records = deployer.predict("web", expected["request"])["predictions"]
    assert unmarked(records) == expected["current"]
