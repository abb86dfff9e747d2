"""`schema` and `regex`: replies of a given form, and the columns that are made of them."""

import json
import re

import mlflow
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from pydantic import BaseModel

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.tasks.columns import is_optional
from mlflow_stoker.tasks.typed_columns import shape_of
from tests.support.extraction import COLUMNS, VALUES, Order
from tests.support.internals import invoke, scorer_of, smoke_test

FRAME = pd.DataFrame({"prompt": ["a", "b"], "max_tokens": [300, 2]})


@pytest.fixture(scope="module")
def uri(saved, tiny):
    return saved(tiny(), schema=Order)


@pytest.fixture(scope="module")
def model(tiny, saved):
    with stoker.load_model(saved(tiny())) as model:
        yield model


def check(whole, cut):
    assert {name: whole[name] for name in COLUMNS} == COLUMNS
    assert (json.loads(whole["text"]), whole["error"]) == (VALUES, None)
    assert [cut[name] for name in ("text", *COLUMNS)] == [None] * (len(COLUMNS) + 1)
    assert "cut short after 2 tokens" in cut["error"]


def test_columns_are_typed_and_a_row_that_is_cut_short_has_an_error_and_nulls(uri):
    loaded = mlflow.pyfunc.load_model(uri)
    result = loaded.predict(FRAME)
    assert list(result) == loaded.metadata.signature.outputs.input_names()
    dtypes = result[["total", "paid", "number"]].dtypes.astype(str).tolist()
    assert dtypes == ["Float64", "boolean", "Int64"]
    check(*result.to_dict("records"))
    scorer = scorer_of(loaded)
    body = json.dumps({"dataframe_records": FRAME.to_dict("records")}).encode()
    check(*json.loads(invoke(scorer, body, "application/json"))["predictions"])
    smoke_test(scorer)
    assert list(loaded.predict_stream({"prompt": "a"}))[-1]["lines"] == COLUMNS["lines"]


def test_parquet_has_the_types(uri, tmp_path):
    FRAME.assign(Total=1).to_parquet(source := tmp_path / "in.parquet")
    CliRunner().invoke(main, ["score", uri, str(source), str(output := tmp_path / "out.parquet")])
    table = pq.read_table(output).rename_columns({"stoker_total": "total"})
    check(*table.to_pylist())
    line = pa.struct({"count": pa.int64(), "item": pa.string(), "tags": pa.list_(pa.string())})
    types = {"lines": pa.list_(line), "gift": line, "paid": pa.bool_(), "total": pa.float64()}
    assert {name: table[name].type for name in types} == types


class Tree(BaseModel):
    size: int | float
    pair: tuple[int, str]
    counts: dict[str, int]
    children: list["Tree"]


def test_what_has_no_one_type_is_json_text():
    shape = shape_of(json.dumps(Tree.model_json_schema()))
    text = pa.string()
    kinds = {"size": pa.float64(), "pair": text, "counts": text, "children": pa.list_(text)}
    assert {field.name: field.type for field in shape.fields} == kinds
    assert all(map(is_optional, shape.fields))
    found = shape.columns('{"size": 1, "pair": [1, "a"], "counts": {}, "children": [{"size": 2}]}')
    assert found == {"size": 1.0, "pair": '[1, "a"]', "counts": "{}", "children": ['{"size": 2}']}
    with pytest.raises(stoker.InputError, match="too large"):
        shape.columns('{"size": 1e999}')
    with pytest.raises(stoker.InputError, match="surrogate"):
        shape.columns(r'{"pair": ["\ud800"]}')
    with pytest.raises(stoker.InputError, match="surrogate"):
        shape_of(r'{"type": "object", "properties": {"\ud800": {}}}')


def test_a_plain_schema_is_closed_and_a_regex_matches_or_is_an_error(model):
    sampled, prompts = {"temperature": 2, "seed": 1}, list("abcdef")
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2, None]}}, "required": ["n"]}
    result = model.predict(prompts, sampled | {"schema": schema, "max_tokens": 12})
    assert [json.loads(text) for text in result.text] == result[["n"]].to_dict("records")
    for limit in (6, 9):  # the first leaves no room for the end of text
        result = model.predict(prompts, sampled | {"regex": r"[A-Z]{2}-\d{3}", "max_tokens": limit})
        assert all(re.fullmatch(r"[A-Z]{2}-[0-9]{3}", text) for text in result.text)
    cut = model.predict("a", {"regex": r"\d{3}", "max_tokens": 2})
    assert (cut.text[0], "Raise `max_tokens`" in cut.error[0]) == (None, True)


def having(**properties):
    return {"schema": {"type": "object", "properties": properties}}


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"schema": {"type": "array"}}, "should be an object's"),
        ({"schema": "{"}, "cannot be read"),
        (having(Error={}), "named 'Error'"),
        (having(n={"type": "integer", "default": "none"}), "default of 'n'"),
        (having(n={"$ref": "#/nowhere"}), "cannot be enforced"),
        (having(n={}) | {"json_schema": "{}"}, "`json_schema`"),
        (having(n={}) | {"stop": "x"}, "`schema` cannot be combined with `stop`"),
        ({"regex": "("}, "cannot be enforced"),
    ],
)
def test_mistakes_are_named(model, params, words):
    with pytest.raises(stoker.InputError, match=words):
        model.predict("Hi", params)
