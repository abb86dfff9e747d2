"""Arrow's columns as input, and results as Arrow."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mlflow_stoker.api.frames import as_frame, to_frame
from mlflow_stoker.api.table import Batch, Binding, read_cells
from mlflow_stoker.catalog import all_tasks, task_named
from mlflow_stoker.errors import InputError
from mlflow_stoker.tasks.columns import VECTOR, is_optional
from tests.support.tables import rows_of

TEXTS = ["a", None, "b"]


@pytest.mark.parametrize(
    "data",
    [
        {"text": pa.array(TEXTS)},
        {"Text": pa.chunked_array([TEXTS[:1], TEXTS[1:]]), "id": range(3)},
        {"text": pa.array(TEXTS).dictionary_encode(), "id": pa.array([1, 2, 3])},
        {"text": pd.array(TEXTS, "string")},
        {"text": pd.Index(TEXTS)},
        {"text": list(pa.array(TEXTS))},
        pa.array(TEXTS),
        pa.table({"text": TEXTS}),
        pa.record_batch({"text": TEXTS}),
    ],
)
def test_a_column_of_any_library_gives_a_row_for_each_value(data):
    task = task_named("text-classification")
    inputs = task.inputs(task.Params())
    assert list(rows_of(as_frame(data, task, inputs), inputs)) == [{"text": "a"}, {}, {"text": "b"}]


def sample(kind, *, full):
    """Unless it is `full`, its lists are empty and it lacks what it may lack."""
    if pa.types.is_struct(kind):
        return {
            f.name: sample(f.type, full=full) if full or not is_optional(f) else None for f in kind
        }
    if kind == VECTOR:
        return np.ones(2, np.float32)
    if pa.types.is_list(kind):
        return [sample(kind.value_type, full=full)] if full else []
    return {pa.string(): "a", pa.bool_(): True, pa.int64(): 1}.get(kind, 0.5)


def frame_of(task, params, outcomes, index):
    """What `predict` returns if its rows end so."""
    batch = Batch([], Binding({}), index, outcomes=dict(enumerate(outcomes)))
    results = batch.to_arrow(task.__new__(task), params, task.result_schema(params, None))
    return to_frame(results, index)


SCHEMA = {"properties": {"n": {"type": "array", "items": {"type": "number"}}}, "type": "object"}
MORE = {"top_k": 2, "timestamps": True, "chat_template_kwargs": {}, "schema": SCHEMA}


@pytest.mark.parametrize(
    "task", [task for task in all_tasks() if task.tabular], ids=lambda t: t.name
)
def test_results_have_the_same_arrow_types_in_every_call(task, tmp_path):
    *fields, _ = task.result_schema(params := task.Params.pick_from(MORE), None)
    kinds, wanted = pa.struct(fields), [*(field.type for field in fields), pa.string()]
    good, sparse, bad = sample(kinds, full=True), sample(kinds, full=False), InputError("No.")
    for outcomes in ([], [good], [sparse], [bad], [good, bad]):
        index = pd.RangeIndex(len(outcomes))
        frame = pd.DataFrame(index=index).join(frame_of(task, params, outcomes, index))
        found = pa.Table.from_pandas(frame).schema.types
        assert found == wanted
        assert frame["error"].tolist() == [None if o is not bad else "No." for o in outcomes]
        frame.to_parquet(tmp_path / "out.parquet")
        assert len(pd.read_parquet(tmp_path / "out.parquet")) == len(outcomes)


def test_a_column_with_no_value_behaves_as_any_other():
    def result(outcome):
        task = task_named("text-classification")
        return frame_of(task, task.Params(), [outcome], pd.Index([7]))[["label", "error"]]

    clean, failed = result({"label": "a"}), result(InputError("No."))
    assert clean["error"][7] is None and clean.iloc[0]["error"] is None
    assert clean.to_json(orient="records") == '[{"label":"a","error":null}]'
    assert clean["error"].fillna("").str.len().tolist() == [0]
    assert failed[failed["label"] == "a"].empty
    assert len(failed[failed["label"] != "a"]) == 1
    assert not clean["error"].any() and not clean[["error"]].any().any()
    assert pd.concat([clean, failed])["error"].fillna("").tolist() == ["", "No."]


def test_vectors_are_arrays_that_the_caller_may_change():
    task, index = task_named("feature-extraction"), pd.RangeIndex(3)
    first, last = np.float32([1, 2]), np.float32([3, 4])
    outcomes = [{"embedding": first}, InputError("No \ud800."), {"embedding": last}]
    frame = frame_of(task, task.Params(), outcomes, index)
    assert frame["error"].tolist() == [None, "No \\ud800.", None]
    frame["embedding"][0][:] = 0
    assert [frame["embedding"][row].tolist() for row in (0, 2)] == [[0, 0], [3, 4]]
    assert (frame["embedding"][1], frame["embedding"][2].dtype) == (None, np.float32)


def test_a_period_is_read_as_its_text_and_not_as_a_count():
    months = pd.PeriodIndex(["2024-01", None], freq="M")
    own = pa.Table.from_pandas(pd.DataFrame({"month": months}))
    notes = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq": "M"}'}
    plain = pa.table([[648, None]], pa.schema([pa.field("month", pa.int64(), metadata=notes)]))
    for table in (own, plain):
        assert list(read_cells(table, ["month"])) == [{"month": "2024-01"}, {"month": None}]
