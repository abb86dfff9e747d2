"""The measures that scikit-learn lacks, on examples that can be worked out by hand."""

import pytest

from mlflow_stoker.catalog import all_tasks
from mlflow_stoker.evaluation import measures


def grade(measure, answers, gold):
    return measure.grade(answers, [measure.read_gold(cell) for cell in gold], None).metrics


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        ("The Eiffel Tower.", "eiffel tower", (1, 1, 0.8)),
        ("tower of Eiffel", '["Paris", "Eiffel tower"]', (0, 0.8, 0.4)),
        ("Paris", {"text": ["Lyon", "paris"], "answer_start": [0, 9]}, (1, 1, 1)),
        ("", [], (1, 1, 1)),
        (None, "", (0, 0, 0)),
        ("A", "", (0, 0, 0)),
        ("42", 42.0, (1, 1, 1)),
        ("1.5", "15", (0, 0, 0)),
        ("-3", "3", (0, 0, 0)),
        ("東京都", "東京", (0, 0.8, 0.8)),
    ],
)
def test_texts(answer, gold, expected):
    found = grade(measures.Texts("text"), [answer], [gold])
    assert [*found] == ["exact_match", "token_f1", "rouge_l"]
    assert [*found.values()] == pytest.approx(expected)


def test_json_is_compared_as_json():
    answers, gold = ['{"a": 1,"b":2}', '{"a":2,"b":1}'], [{"b": 2, "a": 1}] * 2
    assert grade(measures.Texts("text", is_json=True), answers, gold)["exact_match"] == 0.5


def test_the_word_error_rate_is_over_all_words():
    answers = ["Hello, world!", "one to three for five", None]
    gold = ["hello world", "one two three five", "all three lost"]
    assert grade(measures.Transcripts("text"), answers, gold) == {"word_error_rate": 5 / 9}


def test_an_entity_needs_its_label_and_both_ends():
    ann, bob = {"label": "PER", "start": 0, "end": 3}, {"label": "PER", "start": 8, "end": 11}
    answers = [[ann, bob | {"end": 10}], [ann | {"label": "ORG"}], None]
    gold = [[ann, bob], '[{"label": "PER", "start": 0, "end": 3}]', ""]
    found = grade(measures.Entities("entities"), answers, gold)
    assert found == {"precision": 1 / 4, "recall": 1 / 3, "f1": 2 / 7}


def test_an_entitys_label_may_be_in_another_case():
    ann = {"label": "PER", "start": 0, "end": 3}
    assert grade(measures.Entities("entities"), [[ann]], [[ann | {"label": "per"}]])["f1"] == 1


@pytest.mark.parametrize(
    ("levels", "cell"), [(["Low", "High"], "high"), (["Low", "High"], 1), (["1", "2", "3"], 2)]
)
def test_a_level_is_named_by_its_text_or_else_its_position(levels, cell):
    measure = measures.Decisions({"stars": {"type": "score", "criteria": levels}})
    assert measure.read_gold(cell) == {"stars": "1"}


def test_a_mask():
    found = grade(measures.Tokens("token"), [" Paris", "Rome", None], ["paris"] * 3)
    assert found == {"accuracy": 1 / 3}


def test_sparse_vectors():
    measure = measures.Vectors("indices")
    first, second, third = (
        measure.answer({"indices": ids, "values": [3, 4]}) for ids in ([1, 9], [9, 30000], [2, 3])
    )
    found = measure.compare([first, first, None], [second, third, third], None)
    assert found.columns["cosine"] == pytest.approx([12 / 25, 0, 0])
    assert grade(measure, [first, second, None], ["a", "A ", "a"]) == {"accuracy": 2 / 3}


@pytest.mark.parametrize("task", [*all_tasks()], ids=lambda task: task.name)
def test_every_task_has_a_measure(task):
    class Config:
        num_labels, problem_type, id2label = 2, None, ("a", "b")

    params = task.Params.of(task.Params.needed)
    assert type(measures.choose_measure(task, params, Config)) is not measures.Measure


@pytest.mark.parametrize("cell", ["Yes", True, "1", 1.0])
def test_gold_is_read_as_for_calibration(cell):
    assert measures.Classes(["Yes", "No"]).read_gold(cell) == "Yes"
    assert measures.Scores("score").read_gold(cell) == 1
