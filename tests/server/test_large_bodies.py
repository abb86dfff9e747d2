"""Large bodies are read and written a piece at a time, with the same result."""

import asyncio
import io
import json
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlflow_stoker import json_pieces
from mlflow_stoker.cancellation import Deadline
from mlflow_stoker.errors import DeadlineError, InputError
from mlflow_stoker.mlflow_compat.patches import dump_predictions
from mlflow_stoker.server import bodies, limits, middleware
from mlflow_stoker.server.bodies import read_json_object
from mlflow_stoker.server.parquet import read_parquet

TEXT = st.text('\\"[]{},aé\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXT, inner, max_size=4),
    max_leaves=20,
)


def dumps(value):
    return json.dumps(value).encode()


def marks(value):
    """The brackets, commas and colons of its JSON."""
    if not isinstance(value, list | dict):
        return ""
    if isinstance(value, list):
        return f"[{','.join(map(marks, value))}]"
    return f"{{{','.join(f':{marks(each)}' for each in value.values())}}}"


@given(VALUES, st.integers(1, 7), st.sampled_from(["utf-8", "utf-16"]))
def test_pieces_of_any_size_give_what_the_whole_does(value, size, encoding):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_AT_ONCE", 0)
        patch.setattr(json_pieces, "_ITEMS", size)
        patch.setattr(limits, "_SLICE", size)
        body = json.dumps(reply := {"data": value}).encode(encoding)
        assert read_json_object(body) == reply
        assert json.loads(b"".join(json_pieces.dump_pieces(reply, dumps))) == reply
        assert b"".join(map(bytes, limits._scan_structure(body))).decode() == marks(reply)


def test_other_threads_can_run_between_the_values_of_a_large_body():
    """They can whenever a call returns to Python."""
    body, returns = dumps({"input": ["a" * 1000] * 2000}), []
    sys.setprofile(lambda _, event, __: returns.append(event == "return"))
    try:
        read_json_object(body)
    finally:
        sys.setprofile(None)
    assert sum(returns) > 2000


def test_no_piece_of_a_reply_grows_with_its_choices_or_their_tokens():
    choice = {"logprobs": {"top_logprobs": [{"a": 0.5}] * 5000}}
    assert max(map(len, json_pieces.dump_pieces({"choices": [choice] * 3}, dumps))) < 15_000


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"a": dict.fromkeys(range(200_001))}, "200,000 keys in one object"),
        (dict.fromkeys(range(1025)), "1,024 fields"),
    ],
)
def test_an_object_with_too_many_keys_is_refused(value, words):
    with pytest.raises(InputError, match=words):
        read_json_object(dumps(value))


def test_a_large_reply_is_sent_in_slices(monkeypatch):
    monkeypatch.setattr(middleware, "_SLICE", 3)
    sent = asyncio.Queue()
    asyncio.run(middleware._send_in_slices({"body": b"abcdef"}, sent.put))
    slices = [sent.get_nowait() for _ in range(sent.qsize())]
    assert slices == [{"body": b"abc", "more_body": True}, {"body": b"def"}]


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize("rows", [0, 3])
def test_parquet_is_read_as_pandas_reads_it(rows):
    columns = {
        "a": [{"b": "x"}, {"b": None}, None],
        "a.b": pd.array([1, None, 3], "Int64"),
        "kind": pd.Categorical(["p", "q", "p"]),
        "ids": [[1, 2], [], [1]],
        "chat": [[{"role": "user", "turn": 1}], None, []],
    }
    table = pa.Table.from_pandas(pd.DataFrame(columns, index=[5, 2, 9]))
    body = parquet(table.slice(0, rows), row_group_size=2)
    pd.testing.assert_frame_equal(read_parquet(body), pd.read_parquet(io.BytesIO(body)))


def test_parquet_may_hold_no_more_objects_than_json():
    with pytest.raises(InputError, match="200,000 lists and objects"):
        read_parquet(parquet(pa.table({"a": [[{"b": 1}] * 200_000]})))


@pytest.mark.parametrize("in_a_list", [False, True])
def test_parquet_cannot_repeat_an_entry_past_the_limit(in_a_list, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2**18)
    cells = pa.DictionaryArray.from_arrays([0] * 1000, ["x" * 100_000])
    column = pa.ListArray.from_arrays([0, 1000], cells) if in_a_list else cells
    body, pool = parquet(pa.table({"a": column}), store_schema=False), pa.default_memory_pool()
    before = pool.total_bytes_allocated()
    with pytest.raises(limits.HttpError, match="Unpacked"):
        read_parquet(body)
    assert pool.total_bytes_allocated() - before < 10**7


def test_a_reply_is_not_written_on_past_its_deadline():
    class Slow(np.ndarray):
        def tolist(self):
            deadline.timeout = 1e-9
            written.append(self)
            return [0.5]

    written, deadline = [], Deadline(3600)
    rows = [{"embedding": np.zeros(1).view(Slow)}] * 2
    with pytest.raises(DeadlineError):
        deadline.run(lambda: dump_predictions(rows, bare=False))
    assert len(written) == 1
