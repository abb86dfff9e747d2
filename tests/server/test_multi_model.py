"""Several models behind one `stoker serve`, and what it says about the versions that it serves."""

import http.client
import json
import re
import shutil
from contextlib import ExitStack, closing

import mlflow
import openai
import pytest
from click.testing import CliRunner

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.flavor import load
from mlflow_stoker.flavor.multi_model import Wanted, open_models
from mlflow_stoker.server.options import parse_model_uri, parse_sources
from tests.support.servers import stoker_serve, wait_until

KEY = {"Authorization": "Bearer first"}
CHAT = {"messages": [{"role": "user", "content": "private words"}], "max_tokens": 4}
RANKER = {"auto": "AutoModelForSequenceClassification", "num_labels": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("several")


@pytest.fixture(scope="module")
def assistant(empty_store, folder, tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{shutil.copy(empty_store, folder)}")
        mlflow.set_tracking_uri(uri)
        info = stoker.log_model(tiny(), registered_model_name="my assistant", ignore_eos=True)
        yield {"registered_name": "my assistant", "version": "1", "model_id": info.model_id}
        mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def running(assistant, folder, tiny, saved):
    (folder / "keys").write_text("\ufefffirst\r\n\r\nsecond\r\n")
    models = "chat=models:/my assistant/1", f"embed={saved(tiny('bert'))}"
    own = ("chat.max_sequences=1", "chat.max-queue=1", "chat.tracing=true")
    flags = ("--api-key-file", folder / "keys", *(f"--set={each}" for each in own))
    with stoker_serve(*models, f"rerank={tiny('bert', **RANKER)}", *flags) as running:
        yield running


@pytest.fixture
def client(running):
    with openai.OpenAI(base_url=f"{running.url}/v1", api_key="second", max_retries=0) as client:
        yield client


def test_one_client_embeds_reranks_and_chats(client, running, tiny, saved):
    with stoker.load_model(saved(tiny("bert"))) as embedder:
        vector = embedder.predict("a").embedding[0].tolist()
    embedded = client.embeddings.create(model="embed", input="a")
    assert (embedded.model, embedded.data[0].embedding) == ("embed", pytest.approx(vector))
    ranking = {"model": "rerank", "query": "a", "documents": ["b", "c"]}
    assert len(client.post("/rerank", body=ranking, cast_to=object)["results"]) == 2
    chat = client.chat.completions.create(model="chat", **CHAT)
    row = {"inputs": {"prompt": "private words"}, "params": {"max_tokens": 4}}
    (scored,) = running.call("/models/chat/invocations", row, headers=KEY)[1]["predictions"]
    assert (chat.model, chat.choices[0].message.content) == ("chat", scored["text"])
    events = running.call("/models/chat/invocations/stream", row, headers=KEY)[1]
    chunks = map(json.loads, re.findall(r"^data: (\{.*)", events, re.MULTILINE))
    assert "".join(chunk["text"] for chunk in chunks) == scored["text"]
    paths = running.call("/openapi.json", headers=KEY)[1]["paths"]
    assert {"/v1/rerank", "/v1/messages", "/models/embed/invocations"} <= set(paths)


def test_a_wrong_name_is_told_the_right_ones(client, running):
    with pytest.raises(openai.NotFoundError, match="has: chat, embed, rerank") as refusal:
        client.chat.completions.create(model="gpt", **CHAT)
    assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="one that can: embed"):
        client.embeddings.create(model="chat", input="a")
    for path, body in [
        ("/v1/models/gpt", None),
        ("/invocations", {"inputs": "a"}),
        ("/models/gpt/invocations", {"inputs": "a"}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/embeddings", {"input": "a", "model": ["embed"]}),
    ]:
        status, reply = running.call(path, body, headers=KEY)
        assert (status, "chat, embed, rerank" in reply["message"]) == (404, True)


def test_the_version_and_the_request_id_are_everywhere(client, running, assistant):
    chat, embed, _ = (model.to_dict() for model in client.models.list())
    assert chat == chat | assistant | {"id": "chat", "task": "text-generation"}
    assert embed["version"] is None
    assert running.metrics()[
        "stoker_model_info", "chat", assistant["model_id"], "my assistant", "text-generation", "1"
    ]

    raw = client.chat.completions.with_raw_response.create(
        model="chat", **CHAT, extra_query={"q": "private"}
    )
    reply, id = raw.parse(), raw.headers["x-request-id"]
    assert (reply.served, raw.headers["x-stoker-version"]) == (assistant, "1")
    chunks = client.chat.completions.create(model="chat", **CHAT, stream=True)
    assert {chunk.served["version"] for chunk in chunks} == {"1"}
    *_, last = client.responses.create(model="chat", input="a", max_output_tokens=2, stream=True)
    assert last.response.served == assistant

    (line,) = (line for line in running.log.splitlines() if id in line)
    tokens = f"prompt_tokens={reply.usage.prompt_tokens} completion_tokens=4"
    assert re.match(
        rf'[\d/]+ [\d:]+ .*"POST /v1/chat/completions HTTP/1.1" 200 request_id={id} '
        rf"seconds=[\d.]+ {tokens} model=chat registered_name=my%20assistant version=1",
        line,
    )
    assert "private" not in running.log

    own = KEY | {"X-Request-Id": "mine-1"}
    running.call(
        "/models/chat/invocations", {"inputs": "a", "params": {"max_tokens": 3}}, headers=own
    )
    wait_until(lambda: re.search("request_id=mine-1 .* completion_tokens=3", running.log))
    (trace,) = wait_until(
        lambda: mlflow.search_traces(
            locations=["0"],
            filter_string="tags.`stoker.request_id` = 'mine-1'",
            return_type="list",
        )
    )
    assert {key: trace.info.tags[f"stoker.{key}"] for key in assistant} == assistant
    assert trace.info.trace_metadata["mlflow.modelId"] == assistant["model_id"]


def test_a_generator_that_is_full_keeps_nobody_from_the_embedder(client, running):
    endless = json.dumps({"model": "chat", "prompt": ["a"] * 2000, "max_tokens": 500})
    with ExitStack() as stack:
        for waiting in (0, 2000):
            connection = http.client.HTTPConnection(running.url.removeprefix("http://"))
            stack.enter_context(closing(connection)).request(
                "POST", "/v1/completions", endless, KEY
            )
            wait_until(lambda n=waiting: running.metrics()["stoker_rows_waiting", "chat"] > n)
        with pytest.raises(openai.RateLimitError):
            client.chat.completions.create(model="chat", **CHAT)
        assert client.embeddings.create(model="embed", input="a").data
        assert running.metrics()["stoker_rows_waiting", "chat"] > 2000
    wait_until(lambda: running.metrics()["stoker_rows_waiting", "chat"] == 0)
    assert client.chat.completions.create(model="chat", **CHAT).choices


def test_keys_change_with_no_restart_and_a_lost_file_lets_nobody_in(running, folder):
    def admitted():
        keys = ("first", "second", "third", "")
        return [k for k in keys if running.call("/v1/models", headers={"x-api-key": k})[0] == 200]

    assert admitted() == ["first", "second"]
    (folder / "keys").write_text("second\nthird")
    assert admitted() == ["second", "third"]
    (folder / "keys").write_text("\n")
    assert admitted() == []
    (folder / "keys").unlink()
    assert admitted() == []
    (folder / "keys").write_text("first\nsecond")


def test_models_that_fit_only_alone_are_refused_before_any_loads(tiny, monkeypatch):
    monkeypatch.delattr(load, "Scorer")
    cap = {"max_memory": int(1.5 * stoker.plan(tiny(), device_map="cpu").devices[0].total)}
    models = [Wanted(name, str(tiny()), cap | {"device_map": "cpu"}) for name in ("a", "b")]
    with pytest.raises(stoker.DoesNotFitError, match=r"(?s)not fit together.*\(a .*, b .*weights"):
        open_models(models, cap, {})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a b", "Write NAME=a"),
        ("a=x a=y", "given twice"),
        ("a=", "no source"),
        ("a=x b=y --set c.timeout=1", "The models are: a, b"),
        ("a=x b=y --set a.timeot=1", "Did you mean 'timeout'"),
        ("a=x --set timeout=1", "chat.max_context=4096"),
        ("a --api-key-file absent", "Cannot read API keys"),
    ],
)
def test_mistakes_are_refused_by_name(arguments, words):
    result = CliRunner().invoke(main, ["serve", *arguments.split()])
    assert (result.exit_code, words in result.output) == (2, True), result.output


def test_a_source_with_an_equals_sign_is_still_a_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").mkdir()
    for source in ("lr=0.1", "runs/lr=0.2,wd=1", "s3://a/lr=0.2"):
        assert parse_sources([source]) == parse_model_uri(source) == {None: source}
    assert parse_model_uri("a=models:/my a@b,c=x/lr=1") == {"a": "models:/my a@b", "c": "x/lr=1"}
