"""Deployments of several models, that follow aliases, and the commands that operate them."""

import errno
import json
import os
import socket
from unittest.mock import Mock

import mlflow
import pytest

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.deploy.local import alias_watcher, lifecycle
from mlflow_stoker.deploy.local.state import Copy, Folder, Record, Release
from tests.support.deployments import BODY, answer, command, poisoned, processes_in, under_load
from tests.support.servers import Server, free_port, wait_until

CHAT = {"model": "chat", "prompt": "Hello", "max_tokens": 2}
EMBED = {"model": "embed", "input": "Hello"}


def test_an_alias_is_followed_under_load(tracking, deployer, tiny, saved, tmp_path):
    def chat():
        return deployer.get_deployment("rag")["models"][0]

    def publish(source):
        command(main, "log", source, "--register", "m", "--alias", "live")

    publish(tiny())
    port, models = free_port(), ("chat=models:/m@live", f"embed={saved(tiny('bert'))}")
    command(main, "deploy", *models, "--name", "rag", "--port", port, "--follow-alias")
    requests = [("/v1/completions", CHAT), ("/v1/embeddings", EMBED), ("/v1/completions", CHAT)]
    with under_load(port, requests) as (kept, embedded, closed):
        publish(tiny(seed=1))
        wait_until(
            lambda: chat()["version"] == "2" and not Folder.named("rag").request.exists(), 600
        )
        publish(poisoned(tiny(), tmp_path / "broken"))
        wait_until(lambda: chat()["alias_error"], 600)
    for replies in (kept, closed):
        versions = [reply["served"]["version"] for reply in replies]
        assert (versions[0], versions[-1], set(versions)) == ("1", "2", {"1", "2"})
    assert len({tuple(reply["data"][0]["embedding"]) for reply in embedded}) == 1
    said = command(main, "status", "rag")
    assert f"rag: serving, http://127.0.0.1:{port}" in said
    assert f"models:/m/2 {chat()['model_id']} @live (followed)" in " ".join(said.split())
    assert "models:/m/3" in said and "failed its smoke test" in said

    chunks = deployer.predict_stream("rag/chat", BODY)
    assert "".join(chunk["text"] for chunk in chunks) == answer("models:/m/2")
    with pytest.raises(mlflow.MlflowException, match="rag/chat, rag/embed"):
        deployer.predict("rag", BODY)
    with pytest.raises(mlflow.MlflowException, match="does not stream"):
        deployer.predict_stream("rag/embed", {"text": "Hello"})

    worker, probe = deployer.get_deployment("rag")["pid"], Server(f"http://127.0.0.1:{port}", 0, 0)
    for keys in (["a", "b"], ["b"]):
        command(main, "deploy", "--name", "rag", *(f"--api-key={key}" for key in keys))
        statuses = {k: probe.call("/v1/models", headers={"x-api-key": k})[0] for k in "abc"}
        assert [key for key, status in statuses.items() if status == 200] == keys
    assert deployer.get_deployment("rag")["pid"] == worker

    command(main, "stop", "rag")
    assert processes_in(tmp_path / "home") == []
    (stopped,) = json.loads(command(main, "status", "--json"))
    assert (stopped["status"], stopped["models"][0]["version"]) == ("stopped", "2")
    assert "model=chat registered_name=m version=2" in command(main, "logs", "rag")


@pytest.mark.slow
def test_one_model_of_several_changes_while_the_others_answer(deployer, tiny, saved):
    first, second, embedder = saved(tiny()), saved(tiny(seed=1)), saved(tiny("bert"))
    config = {"port": (port := free_port()), "chat.max_context": 64}
    deployer.create_deployment("rag", f"chat={first},embed={embedder}", config=config)
    requests = [("/models/chat/invocations", BODY), ("/v1/embeddings", EMBED)]
    with under_load(port, requests) as (written, _):
        command(main, "deploy", f"chat={second}", "--name", "rag")
    texts = [reply["predictions"][0]["text"] for reply in written]
    assert (texts[0], texts[-1]) == (answer(first), answer(second))
    assert len(list(Folder.named("rag").releases.glob("*/stoker.json"))) == 3

    with under_load(port, requests[1:]):
        left = deployer.update_deployment("rag", "chat=")
    assert (left["model_uri"], left["settings"]) == (embedder, {})
    command(main, "stop", "rag")
    command(main, "rollback", "--name", "rag")
    assert deployer.predict("rag/chat", BODY)["predictions"][0]["text"] == answer(second)


@pytest.fixture
def followed(tracking, deployer, saved, tiny, monkeypatch):
    """An alias watcher of `m@live`, at version 1 of 2, whose rollouts are only recorded."""
    for _ in range(2):
        mlflow.register_model(f"file://{saved(tiny())}", "m")
    mlflow.MlflowClient().set_registered_model_alias("m", "live", "1")
    (folder := Folder.named("web")).path.mkdir(parents=True)
    uuid = mlflow.models.Model.load(saved(tiny())).model_uuid
    copy = Copy("a", "models:/m@live", "models:/m/1", uuid, "text-generation")
    folder.write(Record("web", "127.0.0.1", free_port(), Release((copy,), {})))
    folder.follow.write_text("{}")
    monkeypatch.setattr(lifecycle, "follow", Mock())
    return lambda: alias_watcher.AliasWatcher(folder).check()


def test_a_registry_that_is_down_changes_nothing(followed, tracking, monkeypatch):
    mlflow.MlflowClient().set_registered_model_alias("m", "live", "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        mlflow.set_tracking_uri(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        followed()
    assert not lifecycle.follow.called
    assert "The registry did not resolve models:/m@live" in command(main, "status")
    mlflow.set_tracking_uri(tracking)
    followed()
    assert lifecycle.follow.call_count == 1
    assert "!" not in command(main, "status")


def test_a_registered_model_that_is_made_again_is_rolled_out(followed, saved, tiny):
    def remake(seed):
        mlflow.MlflowClient().delete_registered_model("m")
        mlflow.register_model(f"file://{saved(tiny(seed=seed))}", "m")
        mlflow.MlflowClient().set_registered_model_alias("m", "live", "1")

    assert not followed()
    remake(1)
    lifecycle.follow.side_effect = stoker.DeploymentError("Its clients would break.")
    assert [followed(), followed()] == [True, False]
    assert "would break" in command(main, "status")
    remake(2)
    assert followed()


def test_an_alias_watcher_on_a_full_disk_tries_each_minute(followed, monkeypatch):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr(alias_watcher, "time", Mock(time=lambda: now))
    monkeypatch.setattr(alias_watcher, "write_json", Mock(side_effect=full))
    mlflow.MlflowClient().set_registered_model_alias("m", "live", "2")
    lifecycle.follow.side_effect, one = full, alias_watcher.AliasWatcher(Folder.named("web"))
    tried = {}
    for now in (0, 59, 60, 120):
        assert not one.check()
        tried[now] = lifecycle.follow.call_count
    assert tried == {0: 1, 59: 1, 60: 2, 120: 3}


def test_a_version_that_failed_waits_longer_before_each_retry(followed, monkeypatch):
    registry, clock = mlflow.MlflowClient(), Mock(time=lambda: now)
    monkeypatch.setattr(alias_watcher, "time", clock)
    registry.set_registered_model_alias("m", "live", "2")
    lifecycle.follow.side_effect = stoker.CheckpointError("It is damaged.")
    tried = []
    for now in (0, 59, 60, 179, 180):
        tried += [now] * followed()
    assert tried == [0, 60, 180]
    assert "models:/m/2 was not deployed. It is damaged." in command(main, "status")
    registry.set_registered_model_alias("m", "live", "1")
    assert not followed()
    assert "!" not in command(main, "status")
