"""No input is cut without a sign of it in the result."""

from contextlib import closing, contextmanager
from functools import cache

import mlflow
import pandas as pd
import pytest
import torch
import transformers
from starlette.testclient import TestClient

from mlflow_stoker.packaging.load import open_any
from mlflow_stoker.scoring.model import Model, scorer_of
from mlflow_stoker.server.app import App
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


def loaded(source, task=None, **settings):
    return Model(open_any(str(source), settings, task=task))


@contextmanager
def served(source, task=None, **settings):
    app = App(api_key=None, stalled_after=300)
    with loaded(source, task, **settings) as model:
        app.attach(scorer_of(model))
        with TestClient(app, "http://127.0.0.1") as client:
            yield client


@pytest.mark.parametrize("task", [EMBED, "token-embedding", RANK])
def test_an_encoder_marks_the_rows_that_it_cuts(folder, task):
    with loaded(folder(RANK), task) as model:
        result = model.predict(TEXTS)
        assert list(result)[-2:] == ["truncated", "error"]
        assert result.truncated.tolist() == MARKS
        filled = model.predict({"body": TEXTS}, {"template": "me: {body}"})
        assert filled.truncated.tolist()[:2] == MARKS[:2]


def test_a_mask_that_is_read_in_one_window_is_marked(folder):
    with loaded(folder("fill-mask"), "fill-mask") as model:
        result = model.predict([f"{text} [MASK]" for text in TEXTS[:2]])
    assert result.truncated.tolist() == MARKS[:2]


def test_mlflow_declares_and_returns_the_mark(ranker, saved):
    model = mlflow.pyfunc.load_model(saved(ranker, pip_requirements=[]))
    with closing(model.unwrap_python_model()):
        assert model.metadata.signature.outputs.input_names() == ["score", "truncated", "error"]
        result = model.predict(pd.DataFrame({"query": "me", "text": TEXTS}))
    assert result.truncated.tolist() == MARKS


def test_a_logged_embeddings_task_marks_and_counts_its_inputs(folder, logs):
    with loaded(folder(EMBED), "llm/v1/embeddings") as model:
        reply = model.predict({"input": [TEXTS[1], TEXTS[0], TEXTS[1]]})
    assert [item.get("truncated") for item in reply["data"]] == [True, None, True]
    assert sum("2 row(s) were truncated" in message for message in logs) == 1


@pytest.mark.parametrize("task", [EMBED, "llm/v1/embeddings"])
def test_the_embeddings_route_refuses_a_long_input_unless_it_may_cut(folder, task):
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


def test_rerank_scores_from_0_to_1_and_marks_a_cut_document(ranker):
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
