"""`stoker.evaluate` and `stoker evaluate`, against scikit-learn and transformers."""

import json
import shutil
from functools import partial
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import transformers
from scipy.stats import spearmanr
from sklearn import metrics
from sklearn.calibration import calibration_curve

import mlflow_stoker as stoker
from mlflow_stoker.api.scorer import Engines
from mlflow_stoker.cli import main
from mlflow_stoker.evaluation import divergence
from tests.support.decisions import BEFORE_5_27, QUESTIONS, write_decision_config
from tests.support.deployments import command

CLASSIFIER = {"kind": "bert", "auto": "AutoModelForSequenceClassification"}
MOODS = ["sad", "glad", "$mad$"]
TEXTS = [f"{word} {number}" * (1 + number % 3) for number in range(8) for word in "aZ?"]
GOLD = [MOODS[(number * number + number // 5) % 3] for number in range(len(TEXTS))]
DATA = pd.DataFrame({"text": TEXTS, "gold": GOLD}, index=range(100, 124))


@pytest.fixture(scope="module")
def classifier(tiny, saved):
    def get(seed=0, **config):
        config = {"id2label": dict(enumerate(MOODS)), "initializer_range": 0.6} | config
        return saved(tiny(**CLASSIFIER, seed=seed, **config), pip_requirements=[])

    return get


def predict(uri, data, **params):
    with stoker.load_model(uri) as model:
        return model.predict(data, params)


def scores_of(uri, names):
    found = predict(uri, TEXTS, top_k=len(names))
    rows = (dict(zip(*pair, strict=True)) for pair in zip(found.labels, found.scores, strict=True))
    return pd.DataFrame(rows)[names]


def test_a_classifier_gets_scikit_learns_values(classifier):
    report = stoker.evaluate(classifier(), DATA, targets="gold")
    scores = scores_of(classifier(), sorted(MOODS))
    labels, top = scores.idxmax(axis=1), scores.max(axis=1)
    right, mean = calibration_curve(labels == GOLD, top, n_bins=10)
    counts = np.histogram(top, np.linspace(0, 1, 11))[0]
    assert labels.nunique() > 1
    assert report.metrics.pop("rows_per_second") > 0
    assert report.metrics == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(GOLD, labels),
            "f1_macro": metrics.f1_score(GOLD, labels, average="macro"),
            "roc_auc": metrics.roc_auc_score(GOLD, scores, multi_class="ovr"),
            "calibration_error": np.average(abs(right - mean), weights=counts[counts > 0]),
            "failed_rows": 0,
        }
    )
    assert [*report.rows] == ["text", "gold", "label", "score", "truncated", "error", "correct"]
    assert report.rows.label.tolist() == labels.tolist()
    assert report.rows.index.equals(DATA.index) and report.changed.empty


def test_gold_labels_and_tables_come_in_many_forms(classifier, tmp_path):
    DATA.rename(columns=str.title).to_csv(tmp_path / "a.csv", sep=";", encoding="utf-8-sig")
    places = DATA.assign(gold=[MOODS.index(name) for name in GOLD])
    places.to_csv(tmp_path / "b.csv")
    places.astype({"gold": float}).to_parquet(tmp_path / "c.parquet")
    shouted = DATA.assign(gold=" " + DATA.gold.str.upper())
    forms = [places, shouted, pa.table(DATA), DATA.to_dict("list"), DATA.to_dict("records")]
    with stoker.load_model(classifier()) as model:
        found = [
            stoker.evaluate(model, data, targets="gold").metrics["roc_auc"]
            for data in [DATA, *forms, *tmp_path.iterdir()]
        ]
        clash = stoker.evaluate(model, DATA.rename(columns={"gold": "label"}), targets="label")
    assert found == [found[0]] * 9
    assert clash.rows.label.tolist() == GOLD and "stoker_label" in clash.rows


def test_failed_rows_count_against_a_model(classifier):
    data = DATA.assign(gold=predict(classifier(), TEXTS).label.tolist())
    whole = stoker.evaluate(classifier(), data, targets="gold").metrics
    data.iloc[:6, 0] = None
    report = stoker.evaluate(
        classifier(), data, targets="gold", baseline=classifier(), on_error="raise"
    )
    found = report.metrics
    assert (whole["accuracy"], found["accuracy"], found["agreement"]) == (1, 0.75, 0.75)
    assert found["failed_rows"] == 6 and report.changed.index.equals(data.index[:6])
    assert found["roc_auc"] < whole["roc_auc"] and found["f1_macro"] < 1
    assert found["calibration_error"] > whole["calibration_error"]
    nothing = stoker.evaluate(classifier(), data[:6], targets="gold", baseline=classifier())
    assert nothing.metrics["accuracy"] == nothing.metrics["rows_per_second"] == 0
    assert "reliability" in nothing.figures


def test_two_versions_are_compared_one_at_a_time(classifier, monkeypatch):
    started, start = [], Engines.__init__

    def record(engines, config):
        assert not any(each.close.alive for each in started)
        start(engines, config)
        started.append(engines)

    ours, theirs = (scores_of(classifier(seed), MOODS) for seed in (1, 0))
    monkeypatch.setattr(Engines, "__init__", record)
    report = stoker.evaluate(classifier(1), DATA, baseline=classifier(), max_context=100)
    same = (ours.idxmax(axis=1) == theirs.idxmax(axis=1)).to_numpy()
    assert [each.config.plan.max_context for each in started] == [512, 100]
    found = report.metrics
    assert 0 < found["agreement"] == same.mean() < 1
    assert found["kl_divergence"] == pytest.approx(
        (theirs * np.log(theirs / ours)).sum().sum() / 24
    )
    assert found["speedup"] == found["rows_per_second"] / found["baseline_rows_per_second"]
    assert report.changed.index.equals(DATA.index[~same])
    assert (report.changed.label != report.changed.baseline_label).all()


def test_several_labels_for_each_row(classifier, tmp_path):
    uri = classifier(problem_type="multi_label_classification")
    truth = np.random.default_rng(0).random((24, 3)) > 0.5
    lists = [np.array(MOODS)[row].tolist() for row in truth]
    cells = [(row, json.dumps(row), ", ".join(row))[at % 3] for at, row in enumerate(lists)]
    found = stoker.evaluate(uri, DATA.assign(gold=cells), targets="gold").metrics
    scores = scores_of(uri, MOODS)
    assert found["accuracy"] == metrics.accuracy_score(truth, scores > 0.5)
    DATA.assign(gold=[*map(",".join, lists)]).to_csv(file := tmp_path / "some_are_empty.csv")
    assert [] in lists
    assert stoker.evaluate(uri, file, targets="gold").metrics["f1_macro"] == found["f1_macro"]
    assert found["f1_macro"] == metrics.f1_score(truth, scores > 0.5, average="macro")
    assert found["roc_auc"] == pytest.approx(metrics.roc_auc_score(truth, scores))


def test_a_lone_zero_shot_label_applies_or_does_not(classifier, saved):
    uri = saved(classifier(), task="zero-shot-classification", choices=["a"], entailment_id=1)
    gold = np.arange(24) % 2
    report = stoker.evaluate(uri, DATA.assign(gold=gold), targets="gold")
    assert report.metrics["accuracy"] == metrics.accuracy_score(gold, report.rows.score > 0.5)
    assert report.metrics["roc_auc"] == metrics.roc_auc_score(gold, report.rows.score)


def test_a_calibrated_version_keeps_its_fit_in_8_bits(classifier, saved, logs):
    uri = saved(classifier(), calibration=DATA.to_dict("list"), targets="gold")
    report = stoker.evaluate(uri, DATA, baseline=uri, quantization="int8", limit=20)
    assert not [message for message in logs if "refused" in message]
    with stoker.load_model(uri, quantization="int8") as model:
        expected = model.predict(TEXTS[:20], {"calibrated": True}).score
    assert report.rows.score.tolist() == pytest.approx(expected.tolist())
    assert report.metrics["kl_divergence"] > 0


def test_a_regression_and_a_ranker(classifier):
    uri = classifier(id2label={0: "stars"}, problem_type="regression")
    gold = np.arange(24) % 4
    report = stoker.evaluate(uri, DATA.assign(gold=gold), targets="gold", baseline=uri)
    scores, found = report.rows.score.to_numpy(float), report.metrics
    assert found["rmse"] == metrics.root_mean_squared_error(gold, scores)
    assert found["r2"] == metrics.r2_score(gold, scores)
    assert found["spearman"] == pytest.approx(spearmanr(gold, scores).statistic)
    assert found["rank_correlation"] == pytest.approx(1)
    assert {*report.figures} == {"scores", "difference"}
    uri, data = classifier(id2label={0: "LABEL_0"}), DATA.assign(query=[*"a" * 12, *"b" * 12])
    report = stoker.evaluate(uri, data.assign(gold=gold), targets="gold", baseline=uri)
    scores = report.rows.score.to_numpy(float).reshape(2, 12)
    expected = metrics.ndcg_score(gold.reshape(2, 12), scores, k=10)
    assert (report.metrics["ndcg_at_10"], report.metrics["agreement"]) == (expected, 1)


@pytest.mark.parametrize("task", ["feature-extraction", "llm/v1/embeddings"])
def test_an_embedder(tiny, saved, task):
    new, old = (np.stack(predict(saved(tiny("bert", seed=n)), TEXTS).embedding) for n in (1, 0))
    model, baseline = (saved(tiny("bert", seed=n), task=task) for n in (1, 0))
    report = stoker.evaluate(model, DATA, targets="gold", baseline=baseline, column="text")
    cosines = metrics.pairwise.cosine_similarity(new, old).diagonal()
    among = metrics.pairwise.cosine_similarity(new)
    nearest = (among - 2 * np.eye(24)).argmax(1)
    assert report.metrics["cosine"] == pytest.approx(cosines.mean(), abs=1e-6)
    assert report.metrics["accuracy"] == np.mean(np.array(GOLD)[nearest] == GOLD)
    assert report.changed.index[0] == DATA.index[cosines.argmin()]
    assert "cosine" in report.describe_changes()
    pairs = DATA.assign(text_pair=np.roll(TEXTS, 1), gold=np.arange(24) % 5)
    found = stoker.evaluate(model, pairs, targets="gold", column="text").metrics
    expected = spearmanr(pairs.gold, among[np.arange(24), np.arange(24) - 1]).statistic
    assert found["spearman"] == pytest.approx(expected)
    pairs.loc[100, "text_pair"] = None
    assert stoker.evaluate(model, pairs, targets="gold", column="text").metrics["failed_rows"] == 1
    with pytest.raises(stoker.InputError, match="to the column `text_pair`"):
        stoker.evaluate(model, DATA.assign(gold=pairs.gold / 2), targets="gold", column="text")


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_generators_divergence_is_that_of_transformers(tiny, monkeypatch, kind):
    new, old = tiny(kind, seed=1), tiny(kind)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    ours, theirs = auto.from_pretrained(new), auto.from_pretrained(old)
    tokenizer, tokens = transformers.AutoTokenizer.from_pretrained(old), []
    for text in TEXTS[:3]:
        ids = tokenizer(text, return_tensors="pt").input_ids
        written = theirs.generate(ids, max_new_tokens=5, do_sample=False)
        inputs = {"input_ids": written[:, :-1]}
        if kind == "t5":
            inputs = {"input_ids": ids, "decoder_input_ids": written[:, :-1]}
        start = 0 if kind == "t5" else ids.shape[1] - 1
        with torch.no_grad():
            p, q = (m(**inputs).logits[0, start:].log_softmax(-1) for m in (theirs, ours))
        tokens += (p.exp() * (p - q)).sum(-1).tolist()
    arguments = {"baseline": old, "params": {"max_tokens": 5, "raw": True}}
    bound = stoker.evaluate(new, TEXTS[:3], **arguments).metrics["kl_divergence"]
    monkeypatch.setattr(divergence, "TOP_TOKENS", 1000)
    found = stoker.evaluate(new, TEXTS[:3], **arguments).metrics["kl_divergence"]
    assert 0.7 * found < bound <= found == pytest.approx(np.mean(tokens), rel=1e-3)


def test_a_chat_model_that_samples_agrees_with_itself(tiny, saved):
    uri = saved(tiny(), task="llm/v1/chat", temperature=1.0, max_tokens=6)
    data = {"messages": [[{"role": "user", "content": text}] for text in TEXTS[:4]]}
    found = stoker.evaluate(uri, data, baseline=uri).metrics
    assert found["agreement"] == 1 and found["kl_divergence"] < 1e-6


def test_choices_are_labels(tiny, saved):
    uri = saved(tiny(), template="{text}", choices=["no", "ok"])
    gold = np.arange(24) % 2
    report = stoker.evaluate(uri, DATA.assign(gold=gold), targets="gold")
    scores = [each[1] for each in report.rows.scores]
    assert report.metrics["roc_auc"] == metrics.roc_auc_score(gold, scores)
    assert "roc_auc" not in stoker.evaluate(uri, DATA.assign(gold=1), targets="gold").metrics


def test_decisions_are_graded_question_by_question(tiny, saved, tmp_path):
    source = write_decision_config(shutil.copytree(tiny(), tmp_path / "source"))
    if BEFORE_5_27:
        with pytest.raises(stoker.CheckpointError, match=r"transformers>=5\.27"):
            saved(source, task="decision", questions=QUESTIONS)
        return
    uri = saved(source, task="decision", questions=QUESTIONS, pip_requirements=[])
    found = predict(uri, TEXTS[:4])
    gold = [
        {"refund": refund["noul"] > 0.5, "tone": tone["choice"], "urgency": row % 3}
        for row, (refund, tone) in enumerate(zip(found.refund, found.tone, strict=True))
    ]
    levels = [np.argmax([*each["probabilities"].values()]) for each in found.urgency]
    right = np.array(levels) == [0, 1, 2, 0]
    data = {"state": TEXTS[:4], "gold": [json.dumps(gold[0]), *gold[1:]]}
    report = stoker.evaluate(uri, data, targets="gold", baseline=uri)
    assert report.metrics["accuracy"] == pytest.approx((2 + right.mean()) / 3)
    assert report.rows.correct.tolist() == right.tolist() and report.metrics["agreement"] == 1
    one = {"questions": {"refund": QUESTIONS["refund"]}}
    data["gold"] = ["yes" if each["refund"] else "no" for each in gold]
    assert stoker.evaluate(uri, data, targets="gold", params=one).metrics["accuracy"] == 1


@pytest.mark.parametrize(
    ("data", "arguments", "words"),
    [
        (DATA, {"targets": "truth"}, "`targets` needs the column 'truth'"),
        (DATA, {"targets": "text"}, "cannot be `targets`"),
        (DATA[["gold"]], {}, "The model needs the column 'text'"),
        (DATA[:0], {}, "no rows"),
        (DATA.assign(gold="bad"), {"targets": "gold"}, "Row 100, in 'gold': 'bad' is none of"),
        (DATA.assign(gold=None), {"targets": "gold"}, "no gold answer"),
        (DATA.assign(gold=""), {"targets": "gold"}, "no gold answer"),
        (DATA, {"baseline": {"kind": "bert"}}, "cannot be compared with the baseline's vectors"),
        (DATA, {"quantisation": "int8"}, "quantization"),
        (7, {}, "Cannot score a int"),
        (DATA, {"targets": GOLD}, "`targets` is the name of"),
    ],
)
def test_a_mistake_is_refused_before_a_load(classifier, tiny, monkeypatch, data, arguments, words):
    monkeypatch.delattr(Engines, "__init__")
    if "baseline" in arguments:
        arguments = {"baseline": tiny(**arguments["baseline"])}
    with pytest.raises(stoker.StokerError, match=words):
        stoker.evaluate(classifier(), data, **arguments)


def test_it_is_logged_to_the_logged_model(classifier, tracking):
    info = stoker.log_model(classifier(), pip_requirements=[])
    data = DATA.assign(note="=1+1")
    assert stoker.evaluate(info.model_uri, data, targets="gold", log=False).run_id is None
    report = stoker.evaluate(info.model_uri, data, targets="gold")
    with mlflow.start_run() as run:
        other = stoker.evaluate(info, data, targets="gold", baseline=classifier(1), max_context=4)
    assert other.run_id == run.info.run_id != report.run_id and not mlflow.active_run()
    model = mlflow.get_logged_model(info.model_id)
    found = {each.dataset_name[:23]: each.value for each in model.metrics if each.key == "roc_auc"}
    assert found == {
        "dataset": report.metrics["roc_auc"],
        "dataset (max_context=4,": other.metrics["roc_auc"],
    }
    folder = Path(model.artifact_location, "evaluations", report.run_id[:8])
    names = {"summary.txt", "rows.csv", "reliability.png", "confusion_matrix.png"}
    assert {path.name for path in folder.iterdir()} == names
    assert {*pd.read_csv(folder / "rows.csv").note} == {"'=1+1"}
    assert len([*folder.parent.glob("*/changed.csv")]) == 1
    assert predict(info.model_uri, "It still loads.").error.isna().all()


@pytest.fixture
def mlflow_evaluate(classifier, tracking, monkeypatch):
    stock = "mlflow.models.evaluation.evaluators.classifier.ClassifierEvaluator"
    for plots in ("_log_multiclass_classifier_artifacts", "_log_confusion_matrix"):  # they are slow
        monkeypatch.setattr(f"{stock}.{plots}", lambda _: None)
    return partial(mlflow.models.evaluate, classifier(), targets="gold", model_type="classifier")


@pytest.mark.parametrize("spell", [str, str.upper, MOODS.index], ids=["name", "upper", "position"])
def test_mlflows_own_evaluator_takes_a_classifier(classifier, mlflow_evaluate, spell):
    data = DATA.assign(gold=DATA.gold.map(spell))
    if spell is str.upper:
        data.iloc[0, 0] = " "
    found = mlflow_evaluate(data, **({"predictions": "label"} if spell is str else {})).metrics
    ours = stoker.evaluate(classifier(), data, targets="gold").metrics
    assert found["accuracy_score"] == ours["accuracy"] > 0
    assert ("log_loss" in found) == (ours["failed_rows"] == 0)


def test_mlflows_own_evaluator_takes_gold_that_lacks_a_label(classifier, mlflow_evaluate):
    labels = predict(classifier(), TEXTS).label
    gold = [name for name in MOODS if name != labels[0]] * 12
    found = mlflow_evaluate(DATA.assign(gold=gold)).metrics
    assert found["accuracy_score"] == metrics.accuracy_score(gold, labels)


def test_mlflows_own_evaluator_is_not_given_a_label_in_two_spellings(mlflow_evaluate):
    with pytest.raises(mlflow.MlflowException, match="in several ways"):
        mlflow_evaluate(DATA.assign(gold=["sad", "Sad", "glad"] * 8))


def test_a_version_names_its_parent(classifier, tracking):
    named = {"registered_model_name": "m", "pip_requirements": []}
    first = stoker.log_model(classifier(), alias="live", **named)
    second = stoker.log_model("models:/m@live", max_context=32, tags={"team": "a"}, **named)
    third = stoker.log_model(mlflow.get_logged_model(second.model_id).artifact_location)
    stoker.register_model(third.model_uri, "m")

    def parent(tags):
        return tags.get("stoker_parent"), tags.get("stoker_parent_model_id")

    expected = [(None, None), ("models:/m/1", first.model_id), (second.model_uri, second.model_id)]
    client = mlflow.MlflowClient()
    assert [parent(client.get_model_version("m", n).tags) for n in "123"] == expected
    logged = [client.get_logged_model(info.model_id).tags for info in (first, second, third)]
    assert [*map(parent, logged)] == expected and logged[1]["team"] == "a"


def test_the_command_exits_with_1_on_a_missed_bound(classifier, tmp_path):
    DATA.to_csv(file := tmp_path / "rows.csv", index=False)
    start = main, "evaluate", classifier(1), file
    shown = command(*start, "--baseline", classifier(), "--min", "agreement=0.99", status=1)
    assert "rows changed:" in shown and "baseline_label" in shown
    assert "Missed: agreement is 0." in shown
    bounds = "--min", "accuracy=0.01", "--max", "failed_rows=0"
    assert '"failed_rows": 0' in command(*start, "--targets", "gold", *bounds, "--json")
    for bound, words in [
        ("acuracy=1", "accuracy"),
        ("accuracy=nan", "should be like"),
        ("agreement=1", "--baseline"),
        ("rmse=1", "give no `rmse`"),
    ]:
        assert words in command(*start, "--targets", "gold", "--min", bound, status=2)
