"""Adapters that a server or a deployment offers by name."""

import shutil
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import mlflow
import pytest
from fastapi.testclient import TestClient

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.deploy.local.releases import build_release
from mlflow_stoker.deploy.local.staging import plan_release
from mlflow_stoker.deploy.local.state import Folder, Record
from mlflow_stoker.flavor.multi_model import Wanted, load_all, open_models
from tests.support.adapters import PROMPT, pefts_text, write_adapter
from tests.support.deployments import command, under_load
from tests.support.internals import make_app
from tests.support.servers import free_port, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROW = {"inputs": {"prompt": PROMPT}, "params": {"raw": True, "max_tokens": 12}}
REQUEST = {"prompt": PROMPT, "max_tokens": 12}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("adapter"), tiny(), r=r) for r in (2, 4, 8)]


@pytest.fixture(scope="module")
def texts(tiny, folders):
    """By adapter, and last the base's."""
    found = [pefts_text(tiny(), folder) for folder in (*folders, None)]
    assert len(set(found)) == 4
    return found


@pytest.fixture
def publish(tracking, tiny):
    stoker.log_model(tiny(), registered_model_name="base", pip_requirements=[])
    names = {"registered_model_name": "law", "alias": "live", "pip_requirements": []}
    return lambda folder: stoker.log_model(folder, base="models:/base/1", merge=False, **names)


@contextmanager
def serving(scorers):
    with ExitStack() as stack:
        for scorer in scorers:
            stack.callback(scorer.close)
        app = make_app(*scorers, several=len(scorers) > 1)
        yield stack.enter_context(TestClient(app))


def completion(client, model):
    return client.post("/v1/completions", json=REQUEST | {"model": model}).json()


def offered(client):
    names = [model["id"] for model in client.get("/v1/models").json()["data"]]
    return {name: completion(client, name)["choices"][0]["text"] for name in names}


@pytest.mark.parametrize("tracing", [False, True])
def test_a_request_chooses_an_adapter_by_its_name(publish, folders, texts, tracing):
    info = publish(folders[0])
    base = Wanted(None, "models:/base/1", {"tracing": tracing, "adapters": {"own": folders[1]}})
    with serving(open_models([base], {}, {}, {"legal": "models:/law@live"})) as client:
        assert offered(client) == {"base": texts[3], "own": texts[1], "legal": texts[0]}
        served = {"registered_name": "law", "version": "1", "model_id": info.model_id}
        reply = completion(client, "legal")
        assert (reply["model"], reply["served"]) == ("legal", served)
        listed = client.get("/v1/models/legal").json()
        assert listed == listed | served | {"parent": "base"}
        assert f'model="legal",model_id="{info.model_id}"' in client.get("/metrics").text
        for path, text in [("/models/legal", texts[0]), ("/models/base", texts[3]), ("", texts[3])]:
            (row,) = client.post(f"{path}/invocations", json=ROW).json()["predictions"]
            assert row["text"] == text
        assert completion(client, None)["choices"][0]["text"] == texts[3]
        assert "has: base, own, legal" in completion(client, "legl")["message"]
    if tracing:
        mlflow.flush_trace_async_logging()
        assert mlflow.search_traces(locations=["0"], model_id=info.model_id, return_type="list")


@pytest.mark.parametrize(
    ("kinds", "key", "words"),
    [
        ("bert", "x", "needs a model that generates"),
        ("llama llama", "x", "Name it a/x or b/x"),
        ("llama bert", "b/x", "Name it a/x"),
        ("llama bert", "b", "are called 'b'"),
    ],
)
def test_an_adapter_needs_one_model_and_its_own_name(tiny, folders, kinds, key, words):
    models = [Wanted(n, str(tiny(kind)), {}) for n, kind in zip("ab", kinds.split(), strict=False)]
    with pytest.raises(stoker.SettingsError, match=words):
        open_models(models, {}, {}, {key: folders[0]})


def test_a_release_needs_neither_the_registry_nor_the_folders(publish, folders, texts, tmp_path):
    def answers(release):
        with serving(load_all(plan_release(folder, release))) as client:
            return offered(client)

    (folder := Folder(tmp_path / "web")).path.mkdir()
    folder.write(Record("web", "127.0.0.1", 0))
    publish(folders[0])
    own = str(shutil.copytree(folders[1], tmp_path / "own"))
    first = build_release(
        folder, None, {None: "models:/base/1"}, {"a": "models:/law@live", "b": own}, {}
    )
    assert build_release(folder, first, {}, {"b": own}, {}) == first
    changed = build_release(folder, first, {}, {"b": folders[2]}, {})
    assert changed.copies[:2] == first.copies[:2]
    assert build_release(folder, first, {}, {"b": ""}, {}) == replace(
        first, adapters=first.adapters[:1]
    )
    named = build_release(folder, first, {"chat": "models:/base/1"}, {}, {})
    assert [adapter.base for adapter in named.adapters] == ["chat", "chat"]
    replaced = build_release(folder, first, {}, {}, {"adapters": {"c": own}})
    assert build_release(folder, replaced, {}, {}, {"adapters": ""}).adapters == ()
    alone = build_release(folder, None, {None: "models:/law@live"}, {"b": own}, {})

    shutil.rmtree(own)
    mlflow.MlflowClient().delete_registered_model("base")
    mlflow.MlflowClient().delete_registered_model("law")
    assert answers(changed) == {"base": texts[3], "a": texts[0], "b": texts[2]}
    assert answers(replaced) == {"base": texts[3], "c": texts[1]}
    assert answers(alone) == {"law": texts[0], "b": texts[1]}


@pytest.mark.slow
def test_one_adapter_changes_while_the_others_answer(publish, deployer, folders, texts):
    publish(folders[0])
    port, adapters = free_port(), ("--adapter=a=models:/law@live", f"--adapter=b={folders[1]}")
    command(
        main, "deploy", "models:/base/1", *adapters, "--name=web", "--port", port, "--follow-alias"
    )
    requests = [("/v1/completions", REQUEST | {"model": name}) for name in ("a", "b", "base")]
    with under_load(port, requests) as answers:
        publish(folders[2])
        wait_until(lambda: answers[0][-1]["served"]["version"] == "2", 600)
    found = [{reply["choices"][0]["text"] for reply in replies} for replies in answers]
    assert found == [{texts[0], texts[2]}, {texts[1]}, {texts[3]}]
    assert "a adapter of base models:/law/2" in " ".join(command(main, "status").split())
    assert deployer.predict("web/a", ROW)["predictions"][0]["text"] == texts[2]
    with pytest.raises(mlflow.MlflowException, match="has: base, a, b"):
        deployer.predict("web/c", ROW)
