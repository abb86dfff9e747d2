"""What later releases must keep: the public names, commands and routes."""

import re
import tomllib
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from mlflow_stoker.params import GenerationParams
from mlflow_stoker.settings import Settings
from tests.support import surface
from tests.support.engine import running
from tests.support.internals import make_app

ROOT = Path(__file__).parents[2]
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


def test_all_that_was_released_is_still_there(tmp_path):
    """Each file was written by the release that it is named after. Never edit one: add another."""
    released = [path.read_text().splitlines() for path in ROOT.glob("tests/stored/surface-*.txt")]
    assert released
    current = surface.facts(tmp_path)
    broken = [problem for facts in released for problem in surface.broken(set(facts), current)]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        (lambda source, task=None, alias=None, *, gpus=1, more=None: 0, None),
        (lambda source=None, task=None, gpus=1: 0, None),
        (lambda source, task=None: 0, "takes gpus"),
        (lambda source, task=None, *, gpus=2: 0, "gpus defaults to 1"),
        (lambda source, *, task=None, gpus=1: 0, "task at position 1"),
        (lambda source, alias=None, task=None, *, gpus=1: 0, "task at position 1"),
        (lambda source, /, task=None, *, gpus=1: 0, "source by name"),
        (lambda source, task=None, *, gpus=1, alias: 0, "requires alias"),
    ],
)
def test_additions_pass_and_changes_are_named(changed, named):
    released = set(surface.arguments("plan", lambda source, task=None, *, gpus=1: 0))
    broken = surface.broken(released, set(surface.arguments("plan", changed)))
    assert named in " ".join(broken) if named else not broken


def test_the_entry_points_stay():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["stoker"] == "mlflow_stoker.cli:main"
    assert project["entry-points"]["mlflow.deployments"]["stoker"] == "mlflow_stoker.deploy.plugin"


@pytest.mark.parametrize(("task", "routes"), SCORING_ROUTES.items())
def test_a_server_keeps_its_routes_and_describes_them(tiny, task, routes):
    ranker = {"auto": "AutoModelForSequenceClassification", "num_labels": 1}
    folder = tiny() if "gen" in task else tiny("bert", **ranker if "rank" in task else {})
    with running(folder, task) as scorer, TestClient(make_app(scorer)) as client:
        described = client.get("/openapi.json").json()["paths"]
        assert set(described) >= {*READ_ROUTES.split(), *routes}
        for path in READ_ROUTES.split():
            assert (client.get(path).status_code, *described[path]) == (200, "get")
        for path, body in routes.items():
            assert (client.post(path, json=body).status_code, *described[path]) == (200, "post")


def test_the_readmes_example_answers(tracking, capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(("page", "model"), [("settings", Settings), ("tasks", GenerationParams)])
def test_the_manual_names_every_setting_and_param(page, model):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in model.model_fields if f"`{name}`" not in text] == []
