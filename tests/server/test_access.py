"""Who may call a server, and what one caller can learn of another."""

import json
import uuid
from unittest.mock import Mock

import mlflow
import openai
import pytest
from anthropic.pagination import SyncPage
from anthropic.types import ModelInfo
from fastapi.testclient import TestClient

from mlflow_stoker.cli import main
from mlflow_stoker.deploy import plugin
from mlflow_stoker.deploy.local import lifecycle
from mlflow_stoker.deploy.local.state import Access, Copy, Folder, Record, Release
from mlflow_stoker.deploy.local.worker import live_policy
from mlflow_stoker.server import run
from tests.support.deployments import command, seeming_to_run
from tests.support.engine import running, usage_of
from tests.support.internals import make_app

ASKED = {"prompt": "Hi", "max_tokens": 1}
SECRET = "Draft the offer for Ada. Her salary is 91,000 a year, starting in March."
CHAT = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1}


@pytest.fixture(scope="module")
def scorer(tiny):
    with running(tiny()) as scorer:
        yield scorer


def client(scorer, policy):
    return TestClient(make_app(scorer, policy=policy), "http://127.0.0.1:5000")


def status(http, **headers):
    """A page can send text without asking first."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return http.post("/v1/completions", content=json.dumps(ASKED), headers=headers).status_code


@pytest.fixture
def serve(scorer, monkeypatch):
    """A client of the server that these flags would start. Nothing listens."""
    monkeypatch.setattr(lifecycle, "listen", Mock())
    monkeypatch.setattr(run, "serve", Mock())

    def serve(*flags):
        command(main, "serve", "model", *flags)
        policy = run.serve.call_args.kwargs["policy"]
        return client(scorer, lambda: policy)

    return serve


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
def test_an_address_beyond_loopback_needs_a_key(host, serve, deployer, monkeypatch):
    for arguments in (["serve", "model"], ["deploy", "model", "--name", "web"]):
        assert "--no-api-key" in command(main, *arguments, "--host", host, status=2)
    for start in (deployer.create_deployment, plugin.run_local):
        with pytest.raises(mlflow.MlflowException, match="no_api_key=true"):
            start("web", "model", config={"host": host})
    assert not lifecycle.listen.called and not run.serve.called
    assert status(serve("--host", host, "--no-api-key"), host="web.svc") == 200
    monkeypatch.setenv("STOKER_API_KEY", "sesame\n")
    assert [status(serve("--host", host), x_api_key=key) for key in ("sesame", "")] == [200, 401]
    assert "together" in command(main, "serve", "model", "--no-api-key", status=2)


@pytest.mark.parametrize(
    ("flags", "headers", "wanted"),
    [
        ("", {"host": "LocalHost:8000"}, 200),
        ("", {"host": "[::1]:5000", "origin": "http://localhost:3000"}, 200),
        ("", {"host": "192.168.1.4"}, 200),
        ("", {"host": "page.example:5000"}, 403),
        ("", {"host": "127.0.0.1.page.example"}, 403),
        ("", {"host": "page.example@localhost"}, 403),
        ("", {"origin": "http://page.example"}, 403),
        ("", {"origin": "http://localhost.page.example"}, 403),
        ("", {"origin": "http://192.168.1.4"}, 403),
        ("", {"origin": "null"}, 403),
        ("--no-api-key", {"host": "page.example"}, 403),
        ("--no-api-key --host 0.0.0.0", {"host": "a.example", "origin": "http://a.example"}, 403),
        ("--no-api-key --host 0.0.0.0 --allow-host a.example", {"host": "b.example"}, 403),
        ("--allow-host Proxy.example:443", {"host": "proxy.example:8443"}, 200),
        ("--allow-host *", {"host": "page.example"}, 200),
        ("--allow-origin https://app.example/", {"origin": "https://app.example"}, 200),
        ("--allow-origin https://app.example:443", {"origin": "https://app.example"}, 200),
        ("--allow-origin https://app.example", {"origin": "http://app.example"}, 403),
        ("--api-key k", {"host": "a.example", "origin": "http://b.example", "x-api-key": "k"}, 200),
    ],
)
def test_a_server_with_no_key_refuses_foreign_pages(serve, flags, headers, wanted):
    http = serve(*flags.split())
    assert status(http, **headers) == wanted
    paths = ("/v1/models", "/metrics", "/health")
    assert [http.get(path, headers=headers).status_code for path in paths] == [wanted, wanted, 200]


def test_the_list_of_models_suits_both_official_clients(serve):
    listed = serve().get("/v1/models").json()
    page = SyncPage[ModelInfo].model_validate(listed)
    assert (page.has_more, page.first_id, page.last_id) == (False, *[page.data[0].id] * 2)
    assert openai.types.Model.model_validate(listed["data"][0]).id == page.data[0].display_name


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", ASKED | {"prompt": SECRET}),
        ("/v1/chat/completions", CHAT),
        ("/v1/messages", CHAT | {"model": "m"}),
        ("/v1/responses", {"input": SECRET, "max_output_tokens": 1}),
        ("/invocations", {"inputs": {"prompt": SECRET}, "params": {"max_tokens": 1}}),
        ("/invocations", {"inputs": {"prompt": SECRET}, "params": {"choices": ["a", "b"]}}),
        ("/invocations/stream", {"inputs": {"prompt": SECRET}, "params": {"max_tokens": 1}}),
    ],
)
def test_each_key_has_its_own_prefix_cache(serve, scorer, path, body):
    def hits(headers, **fields):
        before = usage_of(scorer)["prefix_hit_tokens"]
        reply = http.post(path, json=body | fields, headers=headers)
        assert reply.status_code == 200, reply.text
        return usage_of(scorer)["prefix_hit_tokens"] - before

    first, second = (uuid.uuid4().hex for _ in range(2))
    http = serve("--api-key", first, "--api-key", second)
    cold = hits({"x-api-key": first})
    assert hits({"authorization": f"Bearer {first}"}) > cold
    assert hits({"x-api-key": second, "authorization": "Bearer unused"}) == cold
    if path.startswith("/v1"):
        assert [hits({"x-api-key": first}, cache_salt="a") > 0 for _ in range(2)] == [False, True]
        assert hits({"x-api-key": second}, cache_salt="a") == 0


@pytest.fixture
def folder(deployer):
    """A deployment that seems to run, and has no `access.json` yet."""
    (folder := Folder.named("web")).path.mkdir(parents=True)
    copy = Copy("a", "models:/m/1", "models:/m/1", None, "text-generation")
    folder.write(Record("web", "127.0.0.1", 1, Release((copy,), {})))
    with seeming_to_run(folder):
        yield folder


def deploy(*flags, status=0):
    return command(main, "deploy", "--name", "web", *flags, status=status)


@pytest.mark.parametrize("lose", [lambda file: file.unlink(), lambda file: file.write_text("\n")])
def test_a_deployment_that_loses_its_keys_stays_shut(scorer, folder, lose):
    first = client(scorer, live_policy(folder))
    assert status(first) == 200
    deploy("--api-key", "old")
    assert (status(first), status(first, x_api_key="old")) == (401, 200)
    lose(folder.api_key)
    restarted = client(scorer, live_policy(folder))
    assert [status(each, x_api_key="old") for each in (first, restarted)] == [401, 401]
    assert "lets nobody in" in deploy(status=2)
    assert "lets nobody in" in command(main, "status")
    deploy("--api-key", "new")
    assert (status(restarted), status(restarted, x_api_key="new")) == (401, 200)
    deploy("--no-api-key")
    assert (status(restarted), folder.api_key.exists()) == (200, False)


def test_only_a_deployment_that_says_so_is_open_beyond_loopback(scorer, folder):
    folder.write(Record(**vars(folder.read()) | {"host": "0.0.0.0"}))
    http = client(scorer, live_policy(folder))
    assert status(http) == 401
    deploy("--no-api-key")
    assert status(http, host="web.example") == 200
    folder.access.write_text("{")
    assert status(http) == 401


def test_a_deployment_keeps_the_hosts_and_origins_that_it_allows(scorer, folder, deployer):
    http, page = client(scorer, live_policy(folder)), "https://app.example"
    assert status(http, host="b.example") == 403
    deployer.update_deployment("web", config={"allow_host": "a.example,b.example"})
    deploy("--allow-origin", page)
    reply = http.get("/v1/models", headers={"host": "b.example", "origin": page})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, page)
    deploy("--allow-host", "")
    assert Access.read(folder) == Access(False, [], [page])
    assert "not a host's name" in deploy("--allow-host", page, status=2)
