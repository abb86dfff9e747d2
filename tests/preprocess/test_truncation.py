"""No input is cut without a sign of it in the result."""

from contextlib import closing, contextmanager
from functools import cache

import mlflow
import pandas as pd
import pytest
import torch
import transformers
from click.testing import CliRunner
from starlette.testclient import TestClient

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from tests.support.internals import make_app, open_model
from tests.support.words import write_encoder

TEXTS = ["the example", "this is in rome " * 20, None]
MARKS = [False, True, pd.NA]
EMBED, RANK = "feature-extraction", "text-classification"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda task: write_encoder(tmp_path_factory.mktemp("encoder"), task))


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    """Its scores are raw logits, as those of the MS MARCO cross-encoders are."""
    own = {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    own |= {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    return write_encoder(tmp_path_factory.mktemp("ranker"), RANK, **own)


@contextmanager
def served(source, task=None, **settings):
    with open_model(source, task, **settings) as model:
        app = make_app(model)
        with TestClient(app, "http://127.0.0.1") as client:
            yield client


@pytest.mark.parametrize("task", [EMBED, "token-embedding", RANK])
def test_an_encoder_marks_the_rows_that_it_truncates(folder, task):
    with open_model(folder(RANK), task) as model:
        result = model.predict(TEXTS)
        assert list(result)[-2:] == ["truncated", "error"]
        assert result.truncated.tolist() == MARKS
        filled = model.predict({"body": TEXTS}, {"template": "me: {body}"})
        assert filled.truncated.tolist()[:2] == MARKS[:2]


def test_a_mask_that_is_read_in_one_window_is_marked(folder):
    with open_model(folder("fill-mask"), "fill-mask") as model:
        result = model.predict([f"{text} [MASK]" for text in TEXTS[:2]])
    assert result.truncated.tolist() == MARKS[:2]


@pytest.mark.parametrize(
    ("task", "row", "params"),
    [
        ("token-classification", {}, {}),
        ("zero-shot-classification", {}, {"choices": ["a", "b"]}),
        ("question-answering", {"question": "me"}, {}),
    ],
)
def test_a_task_that_reads_windows_has_the_mark_if_it_may_truncate(folder, logs, task, row, params):
    rows = [row | {"context" if row else "text": text} for text in TEXTS]
    with open_model(folder(task), task) as model:
        assert "truncated" not in model.predict(rows, params)
    with open_model(folder(task), task, truncation="left") as model:
        assert model.predict(rows, params).truncated.tolist() == MARKS
    assert sum("1 row(s) were truncated" in message for message in logs) == 1


def test_a_generator_has_the_mark_if_it_may_truncate(tiny, saved, tmp_path):
    uri = saved(tiny(), truncation="left", max_context=64, max_tokens=2, pip_requirements=[])
    with stoker.load_model(uri) as model:
        assert model.predict(TEXTS).truncated.tolist() == MARKS
        *_, last = model.predict_stream(TEXTS[1])
        assert last["truncated"] and last["finish_reason"]
        schema = {"type": "object", "properties": {"truncated": {"type": "boolean"}}}
        with pytest.raises(stoker.InputError, match="property named 'truncated'"):
            model.predict(TEXTS, {"schema": schema})
    pd.DataFrame({"prompt": TEXTS[:2]}).to_csv(source := tmp_path / "in.csv", index=False)
    done = CliRunner().invoke(main, ["score", uri, str(source), str(tmp_path / "out.parquet")])
    assert done.exit_code == 0, done.stderr
    assert pd.read_parquet(tmp_path / "out.parquet").truncated.tolist() == MARKS[:2]


def test_mlflow_declares_and_returns_the_mark(ranker, saved):
    model = mlflow.pyfunc.load_model(saved(ranker, pip_requirements=[]))
    with closing(model.unwrap_python_model()):
        assert model.metadata.signature.outputs.input_names() == ["score", "truncated", "error"]
        result = model.predict(pd.DataFrame({"query": "me", "text": TEXTS}))
    assert result.truncated.tolist() == MARKS


def test_a_logged_embeddings_task_marks_and_counts_its_inputs(folder, logs):
    with open_model(folder(EMBED), "llm/v1/embeddings") as model:
        reply = model.predict({"input": [TEXTS[1], TEXTS[0], TEXTS[1]]})
    assert [item.get("truncated") for item in reply["data"]] == [True, None, True]
    assert sum("2 row(s) were truncated" in message for message in logs) == 1


@pytest.mark.parametrize("task", [EMBED, "llm/v1/embeddings"])
def test_the_embeddings_route_refuses_a_long_input_unless_it_may_truncate(folder, task):
    request = {"input": TEXTS[:2]}
    with served(folder(EMBED), task) as client:
        refused = client.post("/v1/embeddings", json=request)
        asked = client.post("/v1/embeddings", json=request | {"truncate_prompt_tokens": -1})
    assert refused.status_code == 400
    assert "`input[1]` has more than max_context=32" in refused.json()["error"]["message"]
    with served(folder(EMBED), task, truncation="right") as client:
        first, second = client.post("/v1/embeddings", json=request).json()["data"]
    assert "truncated" not in first and second.pop("truncated")
    assert asked.json()["data"][1]["embedding"] == pytest.approx(second["embedding"], abs=1e-5)


def test_a_request_has_a_limit_on_all_of_its_inputs(folder, ranker, monkeypatch):
    monkeypatch.setattr("mlflow_stoker.preprocess.encoder_input.MOST_IN_REQUEST", 100)
    many = ["a b c d e f g h"] * 2048
    with served(folder(EMBED)) as client:
        assert client.post("/v1/embeddings", json={"input": many[:10]}).status_code == 200
        refused = client.post("/v1/embeddings", json={"input": many})
        assert "first 11 of `input` come to more than 100" in refused.text
    with served(ranker) as client:
        for query, cause in {"a": "`documents` come to more", "a" * 4096: "4,194,304"}.items():
            refused = client.post("/v1/rerank", json={"query": query, "documents": many})
            assert refused.status_code == 400 and cause in refused.text


def test_rerank_scores_from_0_to_1_and_marks_a_truncated_document(ranker):
    documents = [*TEXTS[:2], "a b c", "in"]
    with served(ranker) as client:
        reply = client.post("/v1/rerank", json={"query": "me", "documents": documents}).json()
        rows = [{"query": "me", "text": text} for text in documents]
        table = client.post("/invocations", json={"dataframe_records": rows}).json()["predictions"]
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(ranker)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ranker)
    pairs = tokenizer(["me"] * 4, documents, truncation=True, padding=True, return_tensors="pt")
    logits = stock(**pairs).logits[:, 0].detach()
    assert [row["score"] for row in table] == pytest.approx(logits.tolist(), abs=1e-4)
    assert [row["truncated"] for row in table] == [False, True, False, False]
    assert reply["results"] == [
        {"index": index, "relevance_score": pytest.approx(float(logits[index].sigmoid()), abs=1e-4)}
        | ({"truncated": True} if index == 1 else {})
        for index in torch.argsort(-logits).tolist()
    ]
