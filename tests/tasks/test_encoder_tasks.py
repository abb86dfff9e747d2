"""Entities, zero-shot labels, answers and masks, against transformers."""

from functools import cache

import mlflow
import numpy as np
import pytest
import torch
import transformers

import mlflow_stoker as stoker
from tests.support.engine import report_of
from tests.support.internals import open_model, scorer_of, smoke_test
from tests.support.tables import stored_results
from tests.support.tiny import tiny_model
from tests.support.words import HEADS, LENGTH, write_encoder

SHORT = ["Anna is in Rome.", "  Zoë 🙂 met the\u200b éminence, 北 there"]
LONG = " ".join(f"Then {name} went 🙂 to Rome," for name in ("Zoë", "Ann", "Peter", "Bo", "Li"))
CHOICES = ["art", "{war}", "rome"]
NER, NLI = "token-classification", "zero-shot-classification"
QA, MASK = "question-answering", "fill-mask"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda task, kind="bert": write_encoder(tmp_path_factory.mktemp(kind), task, kind))


@pytest.fixture(scope="module")
def ours(folder):
    """ours(task, **settings): a model that is loaded once."""
    models = []

    @cache
    def get(task, kind="bert", source=None, **settings):
        models.append(open_model(source or folder(task, kind), task, **settings))
        report = report_of(models[-1])
        assert (report.compiled, report.in_torch) == (True, ()), report.rejected
        return models[-1]

    yield get
    for model in models:
        model.close()


def close(value):
    return pytest.approx(value, abs=1e-4)


def assert_entities(model, pipeline, texts, **params):
    found = model.predict(texts, params).entities
    assert any(found)
    for text, entities in zip(texts, found, strict=True):
        expected = pipeline(text, **{"aggregation_strategy": "simple"} | params)
        assert entities == [
            {
                "label": entity.get("entity_group") or entity["entity"],
                "text": (word := text[entity["start"] : entity["end"]].lstrip()),
                "start": entity["end"] - len(word),
                "end": entity["end"],
                "score": close(entity["score"]),
            }
            for entity in expected
        ]


def assert_labels(model, pipeline, texts, choices, **params):
    rows = model.predict(texts, {"choices": choices, **params})
    for text, row in zip(texts, rows.itertuples(), strict=True):
        expected = pipeline(text, choices, **params)
        scores = dict(zip(expected["labels"], expected["scores"], strict=True))
        assert (row.label, row.score) == (expected["labels"][0], close(expected["scores"][0]))
        assert row.scores == close([scores[choice] for choice in choices])


def assert_answer(model, source, question, context, stride=None):
    """transformers has no pipeline for this, so every span of every window is tried."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    stock, spans = transformers.AutoModelForQuestionAnswering.from_pretrained(source), []
    options = {"truncation": "only_second", "return_overflowing_tokens": True}
    for window in tokenizer(question, context, stride=stride or 0, **options).encodings:
        typed = "token_type_ids" in tokenizer.model_input_names
        more = {"token_type_ids": torch.tensor([window.type_ids])} if typed else {}
        output = stock(torch.tensor([window.ids]), **more)
        places = [place for place, text in enumerate(window.sequence_ids) if text == 1]
        starts, ends = (output[end][0, [*places, 0]].softmax(0).tolist() for end in (0, 1))
        spans += [
            (starts[a] * ends[b], window.offsets[places[a]][0], window.offsets[places[b]][1])
            for a in range(len(places))
            for b in range(a, min(a + 15, len(places)))
        ]
    score, start, end = max(spans)
    params = {"stride": stride, "align_to_words": False}
    row = model.predict({"question": question, "context": context}, params).iloc[0]
    assert row.tolist() == [context[start:end], start, end, close(score), None]
    return row.answer


def assert_tokens(model, pipeline, texts):
    for text, row in zip(texts, model.predict(texts, {"top_k": 3}).itertuples(), strict=True):
        expected = pipeline(text, top_k=3)
        assert row.tokens == [each["token_str"] for each in expected]
        assert row.scores == close([each["score"] for each in expected])
        assert (row.token, row.score) == (row.tokens[0], row.scores[0])


@pytest.mark.parametrize("strategy", ["none", "simple", "first", "average", "max"])
def test_entities_are_the_pipelines(ours, folder, strategy):
    pipeline = transformers.pipeline(NER, folder(NER))
    assert_entities(ours(NER), pipeline, SHORT, aggregation_strategy=strategy)
    if strategy != "none":  # for which the pipeline has no windows
        assert_entities(ours(NER), pipeline, [LONG], aggregation_strategy=strategy, stride=7)


def test_words_of_a_tokenizer_that_marks_none(ours, tiny):
    source = str(tiny("roberta", auto="AutoModelForTokenClassification", num_labels=3))
    pipeline = transformers.pipeline(NER, source)
    with pytest.warns(UserWarning, match="heuristic"):
        assert_entities(ours(NER, source=source), pipeline, SHORT, aggregation_strategy="first")


def test_no_entity_or_answer_begins_with_the_space_in_its_token(ours, tmp_path):
    pieces = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "▁", "▁Rome", "▁Oslo"]
    tokenizer = transformers.DebertaV2Tokenizer(vocab=[(piece, -1.0) for piece in pieces])
    for task, config in {NER: {"id2label": {0: "B-LOC", 1: "B-ORG"}}, QA: {}}.items():
        for part in (tokenizer, tiny_model("deberta-v2", **HEADS[task] | config)):
            part.save_pretrained(tmp_path / task)
    text, source = "Rome Oslo Rome", str(tmp_path / NER)
    words = transformers.pipeline(NER, source, aggregation_strategy="simple")(text)
    entities = ours(NER, source=source).predict(text).entities[0]
    assert [e["text"] for e in entities] == [word["word"] for word in words] == text.split()
    assert [text[e["start"] : e["end"]] for e in entities] == text.split()
    rows = {"question": ["Rome", "Oslo"], "context": [f" {text}", f" {text}"]}
    for row in ours(QA, source=str(tmp_path / QA)).predict(rows).itertuples():
        assert row.answer == f" {text}"[row.start : row.end] and row.answer[0] in "RO"


def test_a_long_text_is_read_whole_unless_truncation_is_set(ours, folder, logs):
    every = {"aggregation_strategy": "none"}
    entities = ours(NER).predict(LONG, every).entities[0]
    starts = [entity["start"] for entity in entities]
    assert starts == sorted(set(starts)) and starts[0] < 20 and starts[-1] > len(LONG) - 20
    assert not any("truncated" in message for message in logs)
    assert_entities(ours(NER, truncation="right"), transformers.pipeline(NER, folder(NER)), [LONG])
    assert any("1 row(s) were truncated" in message for message in logs)
    assert ours(NER, truncation="left").predict(LONG, every).entities[0][0]["start"] > 60
    assert "too long" in ours(NER, truncation="error").predict(LONG).error[0]
    with pytest.raises(stoker.InputError, match="`stride` is for overlapping windows"):
        ours(NER, truncation="right").predict(LONG, {"stride": 4})


def test_bad_rows_fail_alone_and_are_stored(ours):
    scorer = scorer_of(ours(NER))
    rows = [{"text": text} for text in (SHORT[0], None, "\u200b", "a" * 5_000_000)]
    table = stored_results(scorer, rows, scorer.params(None)).to_pydict()
    assert [bool(entities) for entities in table["entities"]] == [True, False, False, False]
    assert table["error"][:3] == [None, "`text` is null.", None]
    assert "Split it" in table["error"][3]
    assert "stride=30" in ours(NER).predict(LONG, {"stride": LENGTH - 2}).error[0]


@pytest.mark.parametrize(
    ("choices", "params"),
    [
        (CHOICES, {}),
        (CHOICES, {"multi_label": True, "hypothesis_template": "in {}"}),
        (CHOICES[:1], {}),
    ],
)
def test_labels_are_the_pipelines(ours, folder, choices, params):
    pipeline = transformers.pipeline(NLI, folder(NLI))
    assert_labels(ours(NLI), pipeline, SHORT[:1], choices, **params)
    assert_labels(ours(NLI, truncation="right"), pipeline, [LONG], choices, **params)


def test_entailment_may_be_named_only_in_label2id(ours, tmp_path):
    names = {"entailment": 0, "neutral": 1, "contradiction": 2}
    unnamed = {id: f"LABEL_{id}" for id in range(3)}
    source = write_encoder(tmp_path, NLI, id2label=unnamed, label2id=names)
    for params in ({}, {"multi_label": True}):
        pipeline = transformers.pipeline(NLI, source)
        assert_labels(ours(NLI, source=source), pipeline, SHORT[:1], CHOICES, **params)


def test_a_model_with_no_entailment_needs_its_id(ours, tmp_path):
    labels = {"id2label": dict(enumerate("abc")), "label2id": {"a": 0, "b": 1, "c": 2}}
    source, choices = write_encoder(tmp_path / "source", NLI, **labels), {"choices": CHOICES}
    with pytest.raises(stoker.SettingsError, match="`entailment_id`"):
        stoker.save_model(source, tmp_path / "model", task=NLI)
    model = ours(NLI, source=source)
    with pytest.raises(stoker.InputError, match="entailment_id=3 is none of"):
        model.predict(SHORT, choices | {"entailment_id": 3})
    found = model.predict(SHORT, choices | {"entailment_id": 2})
    assert found.equals(ours(NLI).predict(SHORT, choices))


def test_a_choice_is_judged_by_its_best_window(ours):
    halves = [
        "a b c d " * 7,
        "z y x w " * 7,
    ]  # each fills a window beside a hypothesis of one token
    params = {"choices": ["a", "z"], "hypothesis_template": "{}", "multi_label": True, "stride": 0}
    *each, whole = ours(NLI).predict([*halves, "".join(halves)], params).scores
    assert whole == close(list(map(max, *each)))


@pytest.mark.parametrize(
    "template", ["nothing", "{label}", "{} {}", "{0.__class__}", "{:>9}", "{", "{0}" * 9]
)
def test_a_hypothesis_needs_a_place_for_the_choice(ours, template):
    with pytest.raises(stoker.InputError, match="hypothesis_template"):
        ours(NLI).predict("a", {"choices": CHOICES, "hypothesis_template": template})


def test_answers_are_the_models_best_spans(ours, folder):
    assert_answer(ours(QA), folder(QA), "Who?", SHORT[0])
    assert_answer(ours(QA), folder(QA), "Who?", LONG, stride=6)


def test_an_answer_is_whole_words_or_none(ours):
    rows = {"question": ["Who?", "Who?", LONG], "context": ["Wolfgang", "\u200b", "Anna"]}
    found = ours(QA).predict(rows, {"max_answer_len": 1})
    assert found.answer.tolist() == ["Wolfgang", None, None]
    assert "no tokens" in found.error[1] and "question" in found.error[2]
    rows = {"question": list("abcdefghijklmnopqrstuvwxyz"), "context": ["x"] * 26}
    found = ours(QA).predict(rows, {"handle_impossible_answer": True})
    forced = ours(QA).predict(rows)
    assert ((found.answer == "") == (found.score > forced.score)).all() and "" in set(found.answer)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "modernbert", "albert"])
def test_masks_are_filled_as_by_the_pipeline(ours, folder, kind):
    texts = ["[MASK] is in Rome.", "Anna [MASK]", "the example is an [MASK] of this, is it?"]
    assert_tokens(ours(MASK, kind), transformers.pipeline(MASK, folder(MASK, kind)), texts)


def test_a_mask_is_read_in_the_middle_of_its_window(ours):
    near = "a b c " * 5 + "[MASK] " + "x y " * 7
    found = ours(MASK).predict([near, f"{LONG} {near} {LONG}", "none", "[MASK] [MASK]"])
    assert found.score[1] == close(found.score[0])
    assert "has 0" in found.error[2] and "has 2" in found.error[3]
    assert "cuts off" in ours(MASK, truncation="right").predict(f"{LONG} [MASK]").error[0]


def test_a_head_decides_the_task_or_refuses_it(folder, tiny, tmp_path):
    for task, inferred in {NER: NER, QA: QA, MASK: "feature-extraction"}.items():
        with open_model(folder(task)) as model:
            assert model.task == inferred
    for task in (NER, QA, NLI, MASK):
        with pytest.raises(stoker.CheckpointError, match=r"no trained|not a masked"):
            stoker.save_model(tiny(), tmp_path / "model", task=task)


def test_choices_are_logged_or_given_with_each_call(ours, folder, saved):
    with pytest.raises(stoker.InputError, match="needs the param `choices`"):
        ours(NLI).predict(SHORT)
    logged = mlflow.pyfunc.load_model(saved(folder(NLI), task=NLI, choices=CHOICES))
    for choices, params in ((CHOICES, None), (["a", "b"], {"choices": ["a", "b"]})):
        expected = ours(NLI).predict(SHORT, {"choices": choices})
        assert logged.predict({"text": SHORT}, params).equals(expected)


def test_templates_make_the_text(ours):
    cells, text = {"who": "Anna", "where": "Rome"}, "Anna [MASK] in Rome"
    for task, params in {NER: {}, MASK: {}, NLI: {"choices": CHOICES}}.items():
        filled = ours(task).predict(cells, {"template": "{who} [MASK] in {where}", **params})
        assert filled.equals(ours(task).predict(text, params)) and filled.error[0] is None
    with pytest.raises(stoker.InputError, match="move the offsets"):
        ours(NER, truncation="right").predict(cells, {"template": "{who}"})


@pytest.mark.parametrize("task", [NER, NLI, QA, MASK])
def test_each_answers_a_deployments_first_row(ours, task):
    smoke_test(ours(task))  # which raises if the row fails


def test_token_embeddings_are_the_pipelines(ours, folder):
    source = folder("feature-extraction")
    model = ours("token-embedding", source=source)
    expected = transformers.pipeline("feature-extraction", source)(SHORT)
    for found, (states,) in zip(model.predict(SHORT).embeddings, expected, strict=True):
        np.testing.assert_allclose(found, states, atol=1e-4)
    stored = stored_results(scorer_of(model), [{"text": SHORT[0]}], scorer_of(model).params(None))
    np.testing.assert_allclose(stored["embeddings"][0].as_py(), expected[0][0], atol=1e-4)


NEWS = [
    "Angela Merkel met Wolfgang Schäuble at the Bundestag in Berlin.",
    "Zoë Saldaña 🙂 flew from São Paulo to work for Hugging Face.",
]
FILLER = "It rained all week, and the roads were slow. " * 60


@pytest.mark.slow
def test_bert_for_entities(saved):
    name = "dslim/bert-base-NER"
    with stoker.load_model(saved(name)) as model:
        pipeline = transformers.pipeline(NER, name)
        assert_entities(model, pipeline, NEWS)
        assert_entities(model, pipeline, NEWS, aggregation_strategy="first")
        assert_entities(model, pipeline, [FILLER.join(NEWS)], stride=128)


@pytest.mark.slow
def test_bart_for_zero_shot(saved):
    name = "facebook/bart-large-mnli"
    with stoker.load_model(saved(name, task=NLI)) as model:
        assert_labels(model, transformers.pipeline(NLI, name), NEWS, ["politics", "air travel"])


@pytest.mark.slow
def test_distilbert_for_answers(saved):
    name, question = "distilbert/distilbert-base-cased-distilled-squad", "Where did Zoë fly from?"
    with stoker.load_model(saved(name)) as model:
        assert assert_answer(model, name, question, NEWS[1]) == "São Paulo"
        assert assert_answer(model, name, question, FILLER + NEWS[1], stride=128) == "São Paulo"


@pytest.mark.slow
def test_bert_for_masks(saved):
    name, texts = "google-bert/bert-base-uncased", ["Paris is the [MASK] of France.", "[MASK]!"]
    with stoker.load_model(saved(name, task=MASK)) as model:
        assert_tokens(model, transformers.pipeline(MASK, name), texts)
