"""`stoker serve` under bad input, load and signals."""

import http.client
import json
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import mlflow
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import mlflow_stoker as stoker
from mlflow_stoker.server.app import App
from tests.support.engine import running as running_scorer
from tests.support.servers import BIN, free_port, server, stock_server, wait_until

KEY = {"Authorization": "Bearer sesame-key"}
ENDLESS = {
    "/v1/completions": {"prompt": ["a"] * 500, "max_tokens": 500},
    "/invocations": {"inputs": {"prompt": ["a"] * 500}, "params": {"max_tokens": 480}},
}


@pytest.fixture(scope="module")
def uri(saved, tiny):
    return saved(tiny(), max_tokens=5, ignore_eos=True)


@pytest.fixture(scope="module")
def small(uri):
    flags = ("--max-sequences", 2, "--max-queue", 4)
    with server("stoker", "serve", uri, *flags, STOKER_API_KEY="sesame-key") as running:
        yield running


def metrics(running):
    families = text_string_to_metric_families(running.call("/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def send(running, path, body):
    connection = http.client.HTTPConnection(running.url.removeprefix("http://"), timeout=120)
    connection.request("POST", path, json.dumps(body), KEY | {"Content-Type": "application/json"})
    return connection


def test_mlflows_routes_stay_as_they_are(small, uri):
    with stoker.load_model(uri) as model:
        expected = {"predictions": model.predict(["007", "b"]).to_dict("records")}
    assert small.call("/invocations", {"inputs": {"prompt": ["007", "b"]}}, headers=KEY) == (
        200,
        expected,
    )
    assert small.call("/invocations", "prompt\n007\nb\n", "text/csv", KEY) == (200, expected)
    assert small.call("/ping") == small.call("/health") == (200, "\n")
    assert small.call("/version") == (200, mlflow.__version__)


@pytest.mark.parametrize("path", ["/invocations", "/v1/completions", "/v1/models", "/v1/rerank"])
def test_the_key_guards_every_scoring_route(small, path):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer \xe9"}):
        assert small.call(path, {"prompt": "a"}, headers=headers)[0] == 401


@pytest.mark.parametrize("path", ["/invocations", "/v1/completions"])
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        pytest.param("[" * 100_000 + "]" * 100_000, 400, "nested", id="deep"),
        pytest.param(" " * (32 * 2**20 + 1), 413, "bytes", id="large"),
        pytest.param('{"inputs": [' + "{}," * 300_000 + "{}]}", 400, "rows", id="wide"),
        pytest.param('{"prompt": "private words', 400, "JSON", id="cut"),
        pytest.param(b'{"prompt": "\xff"}', 400, "JSON", id="not UTF-8"),
    ],
)
def test_bad_bodies_are_refused_cleanly(small, path, body, status, words):
    answered, reply = small.call(path, body, headers=KEY)
    assert answered == status
    assert words in reply["error"]["message"]
    assert "Traceback" not in str(reply)


def test_other_refusals(small):
    assert small.call("/v1/completions", {"prompt": '\\"[{' * 100}, headers=KEY)[0] == 200
    assert (
        "50,000"
        in small.call("/invocations", "prompt\n" + "a\n" * 50_001, "text/csv", KEY)[1]["message"]
    )
    status, reply = small.call("/invocations", 'prompt\n"a', "text/csv", KEY)
    assert (status, "stack_trace" in reply) == (400, False)
    assert (
        small.call("/v1/nothing", headers=KEY)[1]["error"]["message"]
        == "Not Found: GET /v1/nothing"
    )
    assert not any(words in small.log for words in ("private words", "sesame", "Traceback"))


@pytest.mark.parametrize(
    ("path", "more"),
    [("/v1/completions", {}), ("/v1/completions", {"stream": True}), ("/invocations", {})],
)
def test_a_disconnect_frees_the_work(small, path, more):
    connection = send(small, path, ENDLESS[path] | more)
    wait_until(lambda: metrics(small)["stoker_rows_waiting",] > 400)
    connection.close()
    wait_until(
        lambda: (
            metrics(small)["stoker_rows_waiting",] + metrics(small)["stoker_kv_used_tokens",] == 0
        ),
        20,
    )


def test_at_ten_times_capacity_each_gets_its_own_answer_or_a_429(small, uri):
    prompts = [f"number {n}" for n in range(60)]
    with stoker.load_model(uri) as model:
        expected = model.predict(prompts, {"raw": True, "max_tokens": 60}).text

    def ask(index):
        body = {"prompt": prompts[index], "max_tokens": 60}
        path = "/v1/completions" if index % 2 else "/invocations"
        response = send(
            small, path, body if index % 2 else {"inputs": [body], "params": {"raw": True}}
        ).getresponse()
        reply = json.load(response)
        if response.status == 429:
            assert response.headers["Retry-After"] == "1"
        else:
            assert reply.get("choices", reply.get("predictions"))[0]["text"] == expected[index]
        assert small.call("/health")[0] == 200
        return response.status

    with ThreadPoolExecutor(60) as pool:
        assert set(pool.map(ask, range(60))) == {200, 429}
    seen = metrics(small)
    assert seen["stoker_requests_total", "/v1/completions", "429"] > 0
    for name in (
        "completion_tokens_total",
        "time_to_first_token_seconds_count",
        "batch_rows_sum",
        "prefix_hit_tokens_total",
    ):
        assert seen[f"stoker_{name}",] > 0


def test_a_deadline_stops_the_work_and_sigterm_drains(uri):
    with server("stoker", "serve", uri, "--timeout", 3, "--max-sequences", 2) as running:
        for path, body in ENDLESS.items():
            assert running.call(path, body)[0] == 504
            wait_until(lambda: metrics(running)["stoker_rows_waiting",] == 0, 5)
        body = ENDLESS["/v1/completions"] | {"stream": True}
        response = send(running, "/v1/completions", body).getresponse()
        running.process.send_signal(signal.SIGTERM)
        last = response.read().decode().strip().splitlines()[-1]  # it runs on to its own deadline
        assert "timeout of 3 s" in json.loads(last.removeprefix("data: "))["error"]["message"]
        assert running.process.wait(30) == 0


def test_the_port_answers_while_the_model_loads(tiny, tmp_path):
    """Code that reads a named pipe holds the load for as long as the test likes."""
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "custom.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'gate')!r}).read()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'custom'\n"
        "class Net(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Net"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "custom", "auto_map": auto_map})
    )
    os.mkfifo(tmp_path / "gate")
    with server("stoker", "serve", folder, "--trust-remote-code", ready="/livez") as running:
        assert running.status("/readyz") == running.status("/ping") == 503
        assert (
            running.call("/v1/completions", {"prompt": "a"})[1]["message"]
            == "The model is still loading."
        )
        with open(tmp_path / "gate", "w"):
            (tmp_path / "plain").touch()
            (tmp_path / "plain").replace(tmp_path / "gate")
        wait_until(lambda: running.status("/readyz") == 200)
        assert running.log.count("Reading weights ...") == 1


def test_a_load_that_fails_ends_the_server_with_the_reason(uri):
    command = [BIN / "stoker", "serve", uri, "--port", str(free_port()), "--max-memory", "1MiB"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, "Does not fit" in done.stderr) == (2, True)


def test_health_reports_a_stalled_and_then_a_dead_engine(tiny, monkeypatch):
    for name in ("MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT", "_MLFLOW_IS_IN_SERVING_ENVIRONMENT"):
        monkeypatch.setenv(name, "0")  # so that what the app sets is undone
    app, release = App(api_key=None, stalled_after=0.1), threading.Event()

    def hang_then_die(*_):
        release.wait(60)
        raise SystemExit

    with running_scorer(tiny()) as scorer, ThreadPoolExecutor(1) as pool:
        app.attach(scorer)
        client = TestClient(app)
        assert client.get("/livez").status_code == 200
        scorer.replicas._engines[0]._runner.run = hang_then_die
        call = pool.submit(client.post, "/v1/completions", json={"prompt": "a"})
        wait_until(lambda: "no step" in client.get("/livez").text)
        release.set()
        assert call.result().status_code == 503
        assert all("has died" in client.get(path).text for path in ("/livez", "/health"))


def test_one_line_widens_the_stock_servers_pool(uri):
    """The stock pool has 32 threads at most, too few to overflow a queue of 40."""
    env = {"STOKER_MAX_SEQUENCES": "1", "STOKER_MAX_QUEUE": "40"}
    body = {"inputs": {"prompt": ["a"]}, "params": {"max_tokens": 25}}
    with stock_server(uri, UVICORN_LOOP="mlflow_stoker.server.loop:wide", **env) as running:
        connections = [send(running, "/invocations", body) for _ in range(100)]
        assert {connection.getresponse().status for connection in connections} == {200, 429}
