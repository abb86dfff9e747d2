"""`stoker serve` under bad input, load and signals."""

import http.client
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import mlflow
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import mlflow_stoker as stoker
from tests.support.engine import runner_of
from tests.support.engine import running as running_scorer
from tests.support.internals import make_app
from tests.support.processes import Forked, stoker_command, stoker_with_few_files
from tests.support.servers import free_port, server, stock_worker, stoker_serve, wait_until

KEY = {"Authorization": "Bearer sesame-key"}
ENDLESS = {
    "/v1/completions": {"prompt": ["a"] * 500, "max_tokens": 500},
    "/invocations": {
        "inputs": {"prompt": list(map(str, range(500)))},
        "params": {"max_tokens": 480},
    },
}


@pytest.fixture(scope="module")
def uri(saved, tiny):
    return saved(tiny(), max_tokens=5, ignore_eos=True)


@pytest.fixture(scope="module")
def small(uri):
    flags = ("--max-sequences", 2, "--max-queue", 4)
    with stoker_serve(uri, *flags, STOKER_API_KEY="sesame-key") as running:
        yield running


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
    for table in ("prompt\n007\nb\n", "A title\nprompt,id\n007,1\nb,2\n"):
        assert small.call("/invocations", table, "text/csv", KEY) == (200, expected)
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


def test_invocations_drops_and_alters_nothing(small):
    def call(body, kind="application/json"):
        return small.call("/invocations", body, kind, KEY)

    rows = call({"inputs": ["NA", None, "null"]})
    assert [row["error"] is None for row in rows[1]["predictions"]] == [True, False, True]
    assert call("prompt\nNA\n\nnull\n\n", "text/csv") == rows
    assert call({"dataframe_records": []}) == (200, {"predictions": []})
    assert "Line 2" in call("id,prompt\n1,Hello, world\n", "text/csv")[1]["message"]
    assert "'temperature'?" in call({"inputs": "a", "params": {"temprature": 1}})[1]["message"]
    assert small.metrics()["stoker_failed_rows_total",] >= 2


def test_invocations_takes_each_form_that_the_stock_server_does(small):
    rows = [{"prompt": "007", "max_tokens": 2}, {"prompt": "b, c", "max_tokens": 3}]
    frame = pd.DataFrame(rows, index=[5, 4])
    wanted = small.call("/invocations", {"inputs": rows}, headers=KEY)
    assert [row["completion_tokens"] for row in wanted[1]["predictions"]] == [2, 3]
    for body, kind in (
        ({"instances": rows}, "application/json"),
        ({"dataframe_records": rows}, "application/json; charset=UTF-8"),
        ({"dataframe_split": frame.to_dict("split")}, "application/json"),
        ({"inputs": frame.to_dict("list")}, "application/json"),
        ("\ufeff" + frame.to_csv(index=False), "text/csv"),
        (frame.to_csv(index=False, sep="\t", header=["Prompt", "Max Tokens"]), "text/csv"),
        ({"inputs": {"Prompt": ["007", "b, c"], "Max Tokens": [2, 3]}}, "application/json"),
        (frame.to_parquet(), "application/vnd.apache.parquet"),
    ):
        assert small.call("/invocations", body, kind, KEY) == wanted
    assert small.call("/invocations", rows[0], headers=KEY) == (200, wanted[1]["predictions"][:1])
    assert small.call("/invocations", "a", "text/plain", KEY)[0] == 415
    assert small.call("/invocations", {"inputs": rows, "instances": rows}, headers=KEY)[0] == 400


def test_other_refusals(small):
    deep = small.call("/invocations", "[" * 100 + "]" * 100, "Application/JSON", KEY)
    assert "nested more than" in deep[1]["message"]
    assert small.call("/v1/completions", {"prompt": '\\"[{' * 100}, headers=KEY)[0] == 200
    assert (
        "50,000"
        in small.call("/invocations", "prompt\n" + "a\n" * 50_001, "text/csv", KEY)[1]["message"]
    )
    status, reply = small.call("/invocations", 'prompt\n"a', "text/csv", KEY)
    assert (status, "stack_trace" in reply) == (400, False)
    absent = small.call("/completions", headers=KEY)[1]["error"]["message"]
    assert absent.startswith("Not Found: GET /completions. The routes that score are /v1/chat")
    for prompt, code in (("a" * 600, "context_length_exceeded"), (" ", None)):
        reply = small.call("/v1/completions", {"prompt": prompt}, headers=KEY)[1]
        assert reply["error"]["code"] == code
    assert not any(words in small.log for words in ("private words", "sesame", "Traceback"))


def test_a_clients_text_is_escaped_and_cut_in_the_log(small):
    frame = {"columns": ["prompt"], "index": ["a\nA LINE OF ITS OWN"], "data": [[None]]}
    small.call("/invocations", {"dataframe_split": frame}, headers=KEY)
    small.call("/invocations", {"inputs": {"prompt": ["a"], "W" * 10**6: [1]}}, headers=KEY)
    small.call("/" + "W" * 50_000, headers=KEY)
    assert "a\\nA LINE OF ITS OWN" in small.log
    assert "W" * 1000 not in small.log


def test_an_offer_of_http2_is_declined_and_the_body_is_read(small):
    """Java's client makes one by default."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    with closing(http.client.HTTPConnection(small.url.removeprefix("http://"), timeout=20)) as own:
        own.request("POST", "/v1/completions", '{"prompt": "a", "max_tokens": 2}', offer | KEY)
        assert json.load(own.getresponse())["usage"]["completion_tokens"] == 2


def test_headers_without_an_end_are_not_held(small):
    address = "127.0.0.1", int(small.url.rpartition(":")[2])
    with socket.create_connection(address, timeout=20) as client, pytest.raises(ConnectionError):
        client.sendall(b"GET /ping HTTP/1.1\r\n")
        for _ in range(64):
            client.sendall(b"Name: value\r\n" * 2**16)


def test_stalled_uploads_use_up_neither_places_nor_the_usual_limit_on_files(uri):
    limited = (stoker_with_few_files, "serve", uri, "--max-sequences", 2, "--max-queue", 4)
    with server(*limited) as running, ExitStack() as stalled:
        address = ("127.0.0.1", int(running.url.rpartition(":")[2]))
        for _ in range(200):
            stalled.enter_context(socket.create_connection(address)).sendall(
                b"POST /invocations HTTP/1.1\r\nhost: a\r\ncontent-length: 100\r\n\r\n{"
            )
        assert running.call("/v1/completions", {"prompt": "a"})[0] == 200
        assert "Too many open files" not in running.log


@pytest.mark.parametrize(
    ("path", "more"),
    [("/v1/completions", {}), ("/v1/completions", {"stream": True}), ("/invocations", {})],
)
def test_a_disconnect_frees_the_work(small, path, more):
    connection = send(small, path, ENDLESS[path] | more)
    wait_until(lambda: small.metrics()["stoker_rows_waiting",] > 400)
    connection.close()
    wait_until(
        lambda: (
            small.metrics()["stoker_rows_waiting",] + small.metrics()["stoker_kv_used_tokens",] == 0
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
    seen = small.metrics()
    assert seen["stoker_requests_total", "/v1/completions", "429"] > 0
    for name in (
        "completion_tokens_total",
        "time_to_first_token_seconds_count",
        "batch_rows_sum",
        "prefix_hit_tokens_total",
    ):
        assert seen[f"stoker_{name}",] > 0


def test_a_deadline_stops_the_work_and_sigterm_drains(uri):
    with stoker_serve(uri, "--timeout", 3, "--max-sequences", 2) as running:
        for path, body in ENDLESS.items():
            assert running.call(path, body)[0] == 504
            wait_until(lambda: running.metrics()["stoker_rows_waiting",] == 0, 5)
        body = ENDLESS["/v1/completions"] | {"stream": True}
        response = send(running, "/v1/completions", body).getresponse()
        running.process.send_signal(signal.SIGTERM)
        last = response.read().decode().strip().splitlines()[-1]  # it runs on to its own deadline
        assert "timeout of 3 s" in json.loads(last.removeprefix("data: "))["error"]["message"]
        assert running.process.wait(30) == 0


def test_a_client_that_stops_reading_holds_up_neither_others_nor_a_drain(uri):
    body = {"prompt": ["a"] * 500, "max_tokens": 500, "logprobs": 20, "stream": True}
    with stoker_serve(uri, "--timeout", 3) as running, socket.socket() as deaf:
        wanted = running.call("/v1/completions", {"prompt": "a"})[1]["choices"]
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        deaf.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)  # the server's buffer is small
        connection = http.client.HTTPConnection(running.url.removeprefix("http://"))
        deaf.connect((connection.host, connection.port))
        connection.sock = deaf
        connection.request("POST", "/v1/completions", json.dumps(body))
        wait_until(lambda: running.metrics()["stoker_batch_rows_sum",] > 500)
        assert running.call("/v1/completions", {"prompt": "a"})[1]["choices"] == wanted
        running.process.send_signal(signal.SIGTERM)
        assert running.process.wait(60) == 0
        assert "graceful shutdown exceeded" in running.log  # so the client did block its stream


def test_a_load_that_fails_ends_the_server_with_the_reason(uri, tmp_path):
    command = ("serve", uri, "--port", free_port(), "--max-memory", "1MiB")
    assert Forked(stoker_command, *command, log=tmp_path / "log").wait(200) == 2
    assert "Does not fit" in (tmp_path / "log").read_text()


def test_health_reports_a_stalled_and_then_a_dead_engine(tiny):
    app, release = make_app(stalled_after=0.1), threading.Event()

    def hang_then_die(*_):
        release.wait(60)
        raise SystemExit

    with running_scorer(tiny()) as scorer, ThreadPoolExecutor(1) as pool:
        app.attach(scorer)
        client = TestClient(app)
        assert client.get("/livez").status_code == 200
        runner_of(scorer).execute = hang_then_die
        call = pool.submit(client.post, "/v1/completions", json={"prompt": "a"})
        wait_until(lambda: "no step" in client.get("/livez").text)
        release.set()
        assert call.result().status_code == 503
        assert all("has died" in client.get(path).text for path in ("/livez", "/health"))


def test_one_line_widens_the_stock_servers_pool(uri):
    """The stock pool has 32 threads at most, too few to overflow a queue of 40."""
    env = {"STOKER_MAX_SEQUENCES": "1", "STOKER_MAX_QUEUE": "40"}
    body = {"inputs": {"prompt": ["a"]}, "params": {"max_tokens": 25}}
    with server(stock_worker, uri, UVICORN_LOOP="mlflow_stoker.server.loop:wide", **env) as running:
        connections = [send(running, "/invocations", body) for _ in range(100)]
        assert {connection.getresponse().status for connection in connections} == {200, 429}
