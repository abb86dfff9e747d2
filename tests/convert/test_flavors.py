"""Models of `mlflow.transformers` and `mlflow.sentence_transformers`, converted."""

import shutil
from dataclasses import dataclass, field
from functools import cache

import mlflow
import numpy as np
import pandas as pd
import pytest
import transformers
from fastapi.testclient import TestClient
from mlflow.models import ModelSignature
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from sentence_transformers import SentenceTransformer

import mlflow_stoker as stoker
from mlflow_stoker.deploy.local.staging import stage_model
from mlflow_stoker.deploy.local.state import Folder
from mlflow_stoker.server import limits
from tests.support.internals import make_app, open_model
from tests.support.sources import write_embedder
from tests.support.words import HEADS, write_encoder

TEXTS = ["Anna is in Rome.", "the example, is it this?"]
LONG = "Anna went to Rome, " * 9
TABLES = [TEXTS[0], TEXTS[:1], TEXTS, pd.DataFrame({"any name": TEXTS})]
TURNS = [{"role": "user", "content": "Hi"}]
GREEDY = {"do_sample": False, "max_new_tokens": 6}
SENTENCES = "sentence-transformers"
_TYPES = {int: "long", bool: "boolean", float: "double", str: "string"}


def with_params(**defaults):
    """Not inferred: that imports pyspark, which exits in a test worker, whose main has no file."""
    text = Schema([ColSpec("string")])
    specs = [ParamSpec(name, _TYPES[type(value)], value) for name, value in defaults.items()]
    return ModelSignature(text, text, ParamSchema(specs))


@dataclass
class Case:
    pipeline: str
    calls: list  # each is the data, or a tuple of that and the params
    logged: dict = field(default_factory=dict)


CASES = {
    "generation": Case(
        "text-generation",
        [*TABLES, (TEXTS, {"max_new_tokens": 3, "return_full_text": False}), "<s>Hi", " "],
        {
            "prompt_template": "Be {{brief}}: {prompt}",
            "model_config": {"do_sample": False, "repetition_penalty": 1.3, "batch_size": 1},
            "signature": with_params(max_new_tokens=6, return_full_text=True),
        },
    ),
    "beams": Case(
        "text-generation",
        [TEXTS],
        {"model_config": {"do_sample": False, "max_length": 30, "num_beams": 2}},
    ),
    "rules": Case(
        "text-generation",
        [TEXTS],
        {
            "model_config": GREEDY
            | {"suppress_tokens": [*range(99, 259)], "collapse_whitespace": True}
        },
    ),
    "chat": Case(
        "text-generation",
        [{"messages": TURNS}, {"messages": TURNS, "max_tokens": 3}],
        {"task": "llm/v1/chat", "model_config": GREEDY},
    ),
    "completions": Case(
        "text-generation",
        [{"prompt": "Hi"}, pd.DataFrame({"prompt": TEXTS, "max_tokens": 2})],
        {"task": "llm/v1/completions", "model_config": GREEDY, "prompt_template": "Q: {prompt}"},
    ),
    "classification": Case(
        "text-classification",
        [*TABLES[:3], pd.DataFrame({"text": TEXTS}), ["", LONG]],
        {"model_config": {"truncation": True, "max_length": 16}},
    ),
    "pairs": Case(
        "text-classification",
        [{"text": "a", "text_pair": "b"}, pd.DataFrame({"text": TEXTS, "text_pair": TEXTS[::-1]})],
        {
            "signature": ModelSignature(
                Schema([ColSpec("string", n) for n in ("text", "text_pair")])
            )
        },
    ),
    "all labels": Case("text-classification", [TEXTS], {"model_config": {"top_k": None}}),
    "entities": Case("token-classification", [*TABLES, LONG]),
    "grouped entities": Case(
        "token-classification",
        [[LONG, *TEXTS]],
        {"model_config": {"aggregation_strategy": "first", "stride": 4}},
    ),
    "zero-shot": Case(
        "zero-shot-classification",
        [
            {"sequences": text, "candidate_labels": labels, "hypothesis_template": "in {}"}
            for text, labels in [(LONG, '["art", "war"]'), (TEXTS[0], "art, war, rome")]
        ],
    ),
    "masks": Case("fill-mask", TABLES, {"prompt_template": "{prompt} [MASK]"}),
    "features": Case("feature-extraction", TABLES),
    "embeddings": Case(
        "feature-extraction", [{"input": "a"}, {"input": TEXTS}], {"task": "llm/v1/embeddings"}
    ),
    "sentences": Case(
        SENTENCES,
        [*TABLES, (["", "a"], {"truncate_dim": 4})],
        {"signature": with_params(normalize_embeddings=True, truncate_dim=8, batch_size=2)},
    ),
    "sentence embeddings": Case(
        SENTENCES, [{"input": "a"}, {"input": TEXTS}], {"task": "llm/v1/embeddings"}
    ),
}


@pytest.fixture(scope="module")
def old(tiny, tmp_path_factory):
    """old(name): the folder of that case's model, or of a variation on it."""

    @cache
    def source(task):
        folder = tmp_path_factory.mktemp("source") / "checkpoint"
        if task == SENTENCES:
            return SentenceTransformer(str(write_embedder(tiny("bert"), folder)))
        return transformers.pipeline(
            task, write_encoder(folder, task) if task in HEADS else str(tiny())
        )

    def save(name, **changes):
        case, path = CASES[name], tmp_path_factory.mktemp("old") / "model"
        flavor = mlflow.sentence_transformers if case.pipeline == SENTENCES else mlflow.transformers
        flavor.save_model(source(case.pipeline), path, pip_requirements=[], **case.logged | changes)
        return str(path)

    return save


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, pd.DataFrame):
        assert found.dtypes.equals(expected.dtypes)
        assert_same(found.to_dict("list"), expected.to_dict("list"))
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected.keys() - {"id", "created"}:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    else:
        assert found == (pytest.approx(expected, abs=1e-4) if type(found) is float else expected)


def request(data, params):
    if isinstance(data, pd.DataFrame) and not params and data.shape[1] == 1:
        return {"content": data.to_csv(index=False), "headers": {"Content-Type": "text/csv"}}
    if isinstance(data, pd.DataFrame):
        return {"json": {"dataframe_split": data.to_dict("split"), "params": params}}
    bare = isinstance(data, dict) and data.keys() & {"messages", "prompt", "input"}
    return {"json": data if bare else {"inputs": data, "params": params}}


def own_server(model):
    return TestClient(make_app(model))


@pytest.mark.parametrize("name", CASES)
def test_a_compatible_model_gives_the_same_replies(old, tmp_path, name):
    stoker.save_model(before := old(name), tmp_path, compatible=True)
    theirs, ours = (mlflow.pyfunc.load_model(str(path)) for path in (before, tmp_path))
    assert ours.metadata.signature == theirs.metadata.signature
    stock, *servers = (TestClient(scoring_server.init(model)) for model in (theirs, ours))
    with own_server(ours) as own:
        for call in CASES[name].calls:
            data, params = call if isinstance(call, tuple) else (call, None)
            assert_same(ours.predict(data, params), theirs.predict(data, params))
            expected = stock.post("/invocations", **request(data, params))
            assert expected.status_code == 200, expected.text
            for server in (*servers, own):
                assert_same(
                    server.post("/invocations", **request(data, params)).json(), expected.json()
                )


def test_a_compatible_model_fails_by_name_and_keeps_its_config(old, tmp_path, monkeypatch):
    stoker.save_model(before := old("generation"), tmp_path / "new", compatible=True)
    stoker.save_model(tmp_path / "new", again := tmp_path / "again")
    config = {"repetition_penalty": 9.0}
    theirs = mlflow.pyfunc.load_model(before, model_config=config)
    ours = mlflow.pyfunc.load_model(str(again), model_config=config | {"max_context": 64})
    assert ours.predict(TEXTS) == theirs.predict(TEXTS)
    with pytest.raises(mlflow.MlflowException, match="Row 1: The prompt is too long"):
        ours.predict(["a", LONG])
    with own_server(ours) as server:
        for inputs, words in (([LONG], "too long"), ({"a": [[1]]}, "signature")):
            refusal = server.post("/invocations", json={"inputs": inputs})
            assert refusal.status_code == 400 and words in refusal.json()["message"]
        assert "does not stream" in server.post("/invocations/stream", json={"inputs": "a"}).text
        monkeypatch.setattr(limits, "MAX_ROWS", 1)
        assert "limit of 1 rows" in server.post("/invocations", json={"inputs": TEXTS}).text
    with pytest.raises(stoker.CheckpointError, match=r"mlflow\.pyfunc\.spark_udf"):
        stoker.spark_udf(None, again)


def test_a_table_model_is_made_of_it_and_cannot_replace_it(old, tmp_path):
    stoker.save_model(before := old("masks"), kept := tmp_path / "kept", compatible=True)
    stoker.save_model(kept, table := tmp_path / "table", compatible=False)
    found = mlflow.pyfunc.load_model(str(table)).predict({"text": TEXTS}).token.tolist()
    assert found == mlflow.pyfunc.load_model(before).predict(TEXTS)
    current = stage_model(folder := Folder(tmp_path), None, str(kept), None)
    assert stage_model(folder, None, str(kept), current) == current
    with pytest.raises(stoker.DeploymentError, match="clients would break"):
        stage_model(folder, None, str(table), current)


def test_a_compatible_chat_stops_and_samples_as_it_did(old, tmp_path):
    stoker.save_model(old("chat", model_config={"max_new_tokens": 24}), tmp_path, compatible=True)
    model = mlflow.pyfunc.load_model(str(tmp_path))

    def reply(**more):
        return model.predict({"messages": TURNS, **more})[0]["choices"][0]["message"]["content"]

    assert reply() != reply()  # as a pipeline does, unless it is told not to
    whole = reply(temperature=0.0)
    stop = next(letter for letter in whole if letter.isalnum() and letter.isascii())
    assert reply(temperature=0.0, stop=[stop]) == whole[: whole.index(stop) + 1]
    with pytest.raises(mlflow.MlflowException, match="cannot obey n=2"):
        reply(n=2)


@pytest.mark.parametrize(
    ("config", "arguments", "words"),
    [
        ({"typical_p": 0.5}, {}, "typical_p=0.5"),
        ({"num_beams": 2}, {}, "num_beams=2"),
        ({}, {"max_tokens": 3}, "max_tokens"),
        ({}, {"adapters": {"a": "b"}}, "cannot take `adapters`"),
        ({}, {"task": "llm/v1/chat"}, "Leave out `task`"),
    ],
)
def test_what_cannot_be_kept_is_refused(old, tmp_path, config, arguments, words):
    with pytest.raises(stoker.SettingsError, match=words):
        stoker.save_model(old("beams", model_config=config), tmp_path, compatible=True, **arguments)


def test_only_an_old_model_can_be_compatible(tiny, saved, tmp_path):
    for source in (tiny(), saved(tiny())):
        with pytest.raises(stoker.SettingsError, match="compatible=True is for"):
            stoker.save_model(source, tmp_path, compatible=True)


def converted(before, path):
    stoker.save_model(before, path)
    return mlflow.pyfunc.load_model(before), mlflow.pyfunc.load_model(str(path))


def test_a_template_and_defaults_are_carried_over(old, tmp_path):
    theirs, ours = converted(old("generation"), tmp_path)
    expected = theirs.predict(TEXTS, {"return_full_text": False})
    assert ours.predict({"prompt": TEXTS}).text.str.strip().tolist() == expected


def test_an_old_model_is_planned_and_served_with_them(old):
    assert stoker.plan(old("classification")).max_context == 16
    assert stoker.plan(old("sentences")).fits
    with open_model(before := old("masks")) as model:
        found = model.predict(TEXTS).token.tolist()
    assert found == mlflow.pyfunc.load_model(before).predict(TEXTS)


def test_an_encoders_are_too(old, tmp_path):
    theirs, ours = converted(old("masks"), tmp_path / "masks")
    assert ours.predict({"text": TEXTS}).token.tolist() == theirs.predict(TEXTS)
    theirs, ours = converted(old("classification"), tmp_path / "labels")
    expected = theirs.predict([LONG]).score.tolist()
    assert ours.predict({"text": [LONG]}).score.tolist() == pytest.approx(expected, abs=1e-4)
    theirs, ours = converted(old("sentences", signature=None), tmp_path / "vectors")
    found = np.stack(ours.predict({"text": TEXTS}).embedding)
    np.testing.assert_allclose(found, theirs.predict(TEXTS), atol=1e-4)


def as_written_by_transformers_4(old, source, task, tmp_path, **config):
    """transformers 5 has no such pipeline, so another model's folder is given these weights."""
    folder = tmp_path / "old"
    shutil.copytree(old("masks", prompt_template=None), folder)
    for part in ("model", "components/tokenizer"):
        shutil.rmtree(folder / part)
        shutil.copytree(source, folder / part)
    model = mlflow.models.Model.load(folder)
    model.flavors["transformers"] |= {"task": task, "source_model_name": str(source)}
    model.flavors["python_function"]["config"] = config
    if task == "question-answering":
        model.signature.inputs = Schema(
            [ColSpec("string", "question"), ColSpec("string", "context")]
        )
    model.save(folder / "MLmodel")
    stoker.save_model(folder, tmp_path / "kept", compatible=True)
    stoker.save_model(folder, tmp_path / "table")
    return [mlflow.pyfunc.load_model(str(tmp_path / name)) for name in ("kept", "table")]


def test_a_model_that_answers_questions_runs_again(old, tmp_path):
    source = write_encoder(tmp_path / "source", "question-answering")
    kept, table = as_written_by_transformers_4(
        old, source, "question-answering", tmp_path, doc_stride=4
    )
    rows = pd.DataFrame({"question": "Who?", "context": [LONG, *TEXTS]})
    assert kept.predict(rows) == table.predict(rows).answer.tolist()


def test_a_summarizer_keeps_its_prefix_and_beams(old, tiny, tmp_path):
    own = {"prefix": "{sum}: ", "num_beams": 2, "max_length": 9, "no_repeat_ngram_size": 2}
    source = tiny("t5", template=None, task_specific_params={"summarization": own})
    kept, table = as_written_by_transformers_4(old, source, "summarization", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    inputs = tokenizer(own.pop("prefix") + TEXTS[0], return_tensors="pt")
    tokens = transformers.AutoModelForSeq2SeqLM.from_pretrained(source).generate(**inputs, **own)
    expected = tokenizer.decode(tokens[0], skip_special_tokens=True).strip()
    assert kept.predict(TEXTS[0]) == [expected] and expected
    assert table.predict({"prompt": TEXTS[:1]}).text[0].strip() == expected
