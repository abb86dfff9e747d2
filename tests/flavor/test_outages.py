"""A full disk, a tracking server that is down, and a Hub that refuses or falls silent."""

import errno
import shutil
import socket
import tempfile
from pathlib import Path

import mlflow
import pytest
from click.testing import CliRunner
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.resolve import hub
from tests.support.faults import small_disk
from tests.support.hub import mock_hub
from tests.support.processes import Forked
from tests.support.tiny import byte_tokenizer, tiny_model


def refusal(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 2, result.output
    return result.stderr


def save_on_small_disks(source, folder):
    """The code fails to fit on the first, and the weights on the second."""
    tempfile.tempdir = str(folder)
    for size in (2_000, 200_000):
        for each in (source, (tiny_model(), byte_tokenizer())):
            with pytest.raises(stoker.CheckpointError, match="File too large"), small_disk(size):
                stoker.save_model(each, folder / "model")
            assert [path for path in folder.iterdir() if "torch" not in path.name] == []
    stoker.save_model(source, folder / "model")


def test_a_full_disk_at_any_stage_of_saving_leaves_nothing(tiny, tmp_path):
    """In a new process, since the limit would also hold for pytest's own files."""
    (folder := tmp_path / "disk").mkdir()
    status = Forked(save_on_small_disks, tiny(), folder, log=tmp_path / "log").wait()
    assert status == 0, (tmp_path / "log").read_text()
    assert stoker.load_model(folder / "model").predict("a", {"max_tokens": 1}).error[0] is None


def test_a_store_that_fills_up_holds_no_model_that_looks_whole(tracking, tiny, monkeypatch):
    def upload_in_part(self, local_dir, artifact_path=None):
        shutil.copytree(local_dir, self.artifact_dir, dirs_exist_ok=True)
        (weights,) = Path(self.artifact_dir).rglob("model.safetensors")
        weights.write_bytes(weights.read_bytes()[:1000])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(LocalArtifactRepository, "log_artifacts", upload_in_part)
        assert "No space left" in refusal("log", tiny(), "--register", "m")
    (half,) = mlflow.search_logged_models(output_format="list")
    assert (half.status, mlflow.search_registered_models()) == ("FAILED", [])
    with pytest.raises(stoker.CheckpointError, match="truncated"):
        stoker.load_model(half.model_uri)
    assert stoker.log_model(tiny(), registered_model_name="m").registered_model_version == 1


@pytest.fixture
def no_tracking_server(monkeypatch):
    with socket.socket() as reserved:  # bound and not listening, so connections are refused
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setenv("MLFLOW_ASYNC_TRACE_LOGGING_RETRY_TIMEOUT", "0")
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", url := "http://{}:{}".format(*reserved.getsockname())
        )
        mlflow.set_tracking_uri(url)
        yield url
        mlflow.flush_trace_async_logging()
        mlflow.set_tracking_uri(None)


def test_each_command_names_a_tracking_server_that_is_down(
    no_tracking_server, tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path))
    (tmp_path / "in.csv").write_text("prompt\na\n")
    for command in (
        ("log", tiny()),
        ("register", "models:/m/1", "--name", "n"),
        ("plan", "models:/m@live"),
        ("score", "models:/m/1", tmp_path / "in.csv", tmp_path / "out.csv"),
        ("deploy", "models:/m/1", "--name", "web", "--port", 0),
    ):
        assert no_tracking_server in refusal(*command)
    with pytest.raises(stoker.CheckpointError, match=no_tracking_server):
        stoker.load_model("models:/m/1")


def test_a_traced_model_answers_without_its_tracking_server(no_tracking_server, saved, tiny):
    with stoker.load_model(saved(tiny()), tracing=True) as model:
        assert model.predict("a", {"max_tokens": 1}).error[0] is None


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "cache") as mirror:
        yield mirror


@pytest.mark.parametrize(
    ("name", "revision", "words"),
    [
        ("org/gated", None, "is gated. Accept its terms"),
        ("org/unknown", None, "Check the name"),
        ("org/gated", "v9", "has no revision 'v9'"),
        ("org/empty", None, "has no config.json"),
        ("org/silent", None, "Timeout"),
        ("not/a/name", None, "is not a folder here"),
    ],
)
def test_a_hub_id_that_cannot_be_had_is_named(
    mirror, tiny, tmp_path, monkeypatch, name, revision, words
):
    mirror.repositories = {"gated": tiny(), "empty": tmp_path}
    if "gated" in name:  # the Hub describes a gated model to anyone, and refuses its files
        mirror.refuses = {"*": (401, "GatedRepo")}
    if "silent" in name:
        mirror.silent = True
        monkeypatch.setattr(hub, "_PATIENCE", 0.1)
    with pytest.raises(stoker.CheckpointError, match=words):
        stoker.save_model(name, tmp_path / "model", revision=revision)
    assert not (tmp_path / "model").exists()
    assert words in refusal("plan", name, *(["--revision", revision] if revision else []))


def test_a_model_that_is_not_found_names_the_local_store(tracking):
    with pytest.raises(stoker.CheckpointError, match="MLFLOW_TRACKING_URI") as refusal:
        stoker.load_model("models:/absent/1")
    assert tracking in str(refusal.value)
