"""A `template` makes each row's text from its columns, in every task that reads text."""

import json

import mlflow
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient
from mlflow.pyfunc import scoring_server

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from tests.support.batch import LABELLING, assert_same, comparable
from tests.support.internals import invoke, smoke_test

TEMPLATE = "{{{subject}}} at {temperature}: {body}. Reply."
FRAME = pd.DataFrame(
    {
        "subject": ["{body}", "", "Gap"],
        "temperature": [30, 21.5, None],
        "body": ["{0} {{x}}", "NA", "c"],
    }
)
PROMPTS = ["{{body}} at 30: {0} {{x}}. Reply.", "{} at 21.5: NA. Reply."]


@pytest.fixture(scope="module")
def uri(tiny, saved):
    return saved(tiny(), template=TEMPLATE, max_tokens=4)


@pytest.fixture(scope="module")
def model(uri):
    with stoker.load_model(uri) as model:
        yield model


@pytest.fixture(scope="module")
def wanted(model):
    rows = comparable(model.predict(PROMPTS, {"template": "{prompt}"}))
    assert [row["prompt_tokens"] for row in rows] == [len(prompt) + 19 for prompt in PROMPTS]
    error = "`temperature` is null, and the template needs it."
    counts = {"prompt_tokens": 0, "completion_tokens": 0}
    return [*rows, dict.fromkeys(rows[0]) | counts | {"error": error}]


def test_its_columns_are_the_signature_and_their_text_stays_text(uri, model, wanted):
    loaded = mlflow.pyfunc.load_model(uri)
    assert loaded.metadata.signature.inputs.required_input_names() == list(FRAME)
    assert comparable(loaded.predict(FRAME)) == comparable(model.predict(FRAME)) == wanted
    row = FRAME.iloc[0].to_dict()
    assert "".join(chunk["text"] for chunk in model.predict_stream(row)) == wanted[0]["text"]
    smoke_test(model)


def test_files_ray_and_the_server_give_the_same_rows(uri, model, wanted, tmp_path):
    source, output = tmp_path / "in.parquet", tmp_path / "out.jsonl"
    FRAME.rename(columns={"body": "Mail", "subject": "Subject"}).to_parquet(source)
    command = ["score", uri, str(source), str(output), "--column-map", "body=Mail"]
    assert CliRunner().invoke(main, command).exit_code == 1
    scored = map(json.loads, output.read_text().splitlines())
    assert [{name: row[name] for name in wanted[0]} for row in scored] == wanted
    assert stoker.RayPredictor(uri)(pa.table(FRAME)).select(list(wanted[0])).to_pylist() == wanted
    body = FRAME[:2].to_csv(index=False, float_format="%g").encode()
    assert json.loads(invoke(model, body, "text/csv"))["predictions"] == wanted[:2]


def test_logged_choices_give_the_same_labels_everywhere(saved, tiny, tmp_path):
    uri, frame = saved(tiny(), **LABELLING), FRAME[["subject", "body"]]
    loaded = mlflow.pyfunc.load_model(uri)
    assert loaded.metadata.signature.inputs.required_input_names() == list(frame)
    wanted = comparable(loaded.predict(frame))
    assert all(row["label"] in LABELLING["choices"] for row in wanted)

    def check(rows):
        assert_same([{name: row[name] for name in wanted[0]} for row in rows], wanted)

    frame.to_excel(source := tmp_path / "in.xlsx", index=False)
    CliRunner().invoke(main, ["score", uri, str(source), str(output := tmp_path / "out.jsonl")])
    check(map(json.loads, output.read_text().splitlines()))
    check(stoker.RayPredictor(uri)(pa.table(frame)).to_pylist())
    with TestClient(scoring_server.init(loaded)) as client:
        reply = client.post("/invocations", json={"dataframe_records": frame.to_dict("records")})
    check(reply.json()["predictions"])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_truncation_cuts_the_longest_cell_and_keeps_the_instruction(tiny, saved, kind, side):
    body, template = "".join(map(str, range(99))), {"template": "Sort {subject}/{body} now."}
    params, room = ({"max_tokens": 4}, 64 - 4 - 19) if kind == "llama" else ({}, 64 - 1)
    count = room - len("Sort Hi/ now.")
    kept = body[-count:] if side == "left" else body[:count]
    with stoker.load_model(saved(tiny(kind)), max_context=64, truncation=side) as model:
        cut = model.predict({"subject": "Hi", "body": body}, params | template)
        whole = model.predict(f"Sort Hi/{kept} now.", params)
        assert_same(comparable(cut), comparable(whole.assign(truncated=True)))
        wordy = model.predict("Hi", params | {"template": "x" * 70 + "{body}"})
        assert "Shorten the `template`" in wordy.error[0]


def test_a_ranker_keeps_its_query(tiny, saved):
    ranker = tiny("bert", auto="AutoModelForSequenceClassification", num_labels=1)
    with stoker.load_model(saved(ranker)) as model:
        made = model.predict({"query": "q", "a": "x", "b": "y"}, {"template": "{a}, {b}"})
        assert made.score[0] == model.predict({"query": "q", "text": "x, y"}).score[0]


def test_mistakes_are_named(model, tiny, tmp_path):
    for template, words in {
        "Hello": "names no column",
        '{"a": 1} {body}': "literal brace",
        "{bdy}": "The `template` needs a column named 'bdy'",
        "{body}" * 17: "more than 16 times",
    }.items():
        with pytest.raises(stoker.InputError, match=words):
            model.predict(FRAME, {"template": template})
    assert "is blank" in model.predict(FRAME, {"template": "Sort: {subject}"}).error[1]
    with pytest.raises(stoker.SettingsError, match="as `text-generation` does"):
        stoker.save_model(tiny(), tmp_path / "chat", task="llm/v1/chat", template="{a}")


def test_a_registered_prompt_is_read_once_and_never_for_a_client(model, tiny, tracking):
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": '{"a": {{ body }}} {x}'},
    ]
    mlflow.genai.register_prompt("sort", turns)
    mlflow.genai.set_prompt_alias("sort", "live", 1)
    params = {"template": "prompts:/sort@live"}
    plain = {"template": "{prompt}", "system": "Be brief."}
    wanted = comparable(model.predict('{"a": b} {x}', plain))
    assert comparable(model.predict({"body": "b"}, params)) == wanted
    stoker.save_model(tiny(), "saved", max_tokens=4, **params)
    mlflow.genai.register_prompt("sort", "{% if a %}{{ a }}{% endif %}")
    mlflow.genai.set_prompt_alias("sort", "live", 2)
    with stoker.load_model("saved") as logged:
        assert comparable(logged.predict("b")) == wanted
    for uri, words in (("prompts:/sort@live", "Jinja"), ("prompts:/none/1", "Cannot read")):
        with pytest.raises(stoker.InputError, match=words):
            model.predict("b", {"template": uri})
    body = json.dumps({"inputs": ["b"], "params": params}).encode()
    with pytest.raises(stoker.InputError, match="does not fetch"):
        invoke(model, body, "application/json")


def test_bare_strings_cannot_fill_two_columns(saved, tiny):
    with (
        stoker.load_model(saved(tiny())) as model,
        pytest.raises(stoker.InputError, match="each row must be a dict"),
    ):
        model.predict(["Hello"], {"template": "{subject}: {body}"})
