"""Files as people save them, and the files that we hand back."""

import csv
import datetime
import gzip
import json
from contextlib import closing

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlflow_stoker.api.columns import choose_free_names
from mlflow_stoker.batch.io.formats import open_reader, open_writer
from mlflow_stoker.batch.selection import Selection
from mlflow_stoker.catalog import task_named
from mlflow_stoker.errors import InputError, SettingsError

CLEAN = 'id,prompt\n007,NA\n2,"Café, or\ntea; which?"\n'
PROMPTS = [{"prompt": "NA"}, {"prompt": "Café, or\ntea; which?"}]


def rows(path, encoding=None):
    reader = open_reader(path, encoding=encoding)
    selection = Selection(task_named("text-generation"), None, None)
    binding = selection.bind(reader.names, all_text=reader.all_text)
    return [row for chunk in reader.chunks(1) for row in binding.read_rows(chunk)]


def written(source, output, texts):
    reader, results = open_reader(source), pa.table({"text": texts})
    with closing(open_writer(output, output, reader, results.schema)) as writer:
        writer.write(next(reader.chunks(100)), results)
    return writer


def file(folder, content, name="in.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding):
    path = file(tmp_path, CLEAN.encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        rows(path)
    assert rows(path, encoding) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.tsv", 'id\tprompt\n1\t"Best TV\n2\tIt is 55"\n', "Line 2 .* stray quote"),
        ("in.csv", "prompt,note,note\na,b,c\n", "more than one column named 'note'"),
        ("in.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', "Line 3 .* not a JSON object"),
        ("in.jsonl", '[{"prompt": "a"}]', "it is a list"),
        ("in.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' more than once"),
        pytest.param("in.jsonl", "[" * 100_000, "Line 1 .* not a JSON object", id="deep"),
        ("in.parquet", CLEAN, "as Parquet"),
    ],
)
def test_a_fault_is_named(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        rows(file(tmp_path, content, name))


def test_no_text_becomes_a_formula(tmp_path):
    risky = ["=1+1", "+A1", "- item", "@SUM(A1)", " \n=cmd", "\tx", "-2+3"]
    safe = ["-5", "+1.5e3", "a=b", "007", "a\r=b"]
    lines = "".join(json.dumps({"=a": text}) + "\n" for text in risky + safe)
    writer = written(file(tmp_path, lines, "in.jsonl"), tmp_path / "out.csv", risky + safe)
    with (tmp_path / "out.csv").open(newline="") as output:
        header, *body = csv.reader(output)
    assert header == ["'=a", "text"]
    assert body == [[f"'{text}"] * 2 for text in risky] + [[text] * 2 for text in safe]
    assert writer.escaped == 2 * len(risky) + 1


def test_a_spreadsheet_gets_its_own_dialect_back(tmp_path):
    written(file(tmp_path, "\ufeffid;Prompt\r\n007;é\r\n"), tmp_path / "out.csv", ["a;=b"])
    assert (
        tmp_path / "out.csv"
    ).read_bytes().decode() == '\ufeffid;Prompt;text\r\n007;é;"a;=b"\r\n'


def test_values_that_json_lacks(tmp_path):
    table = pa.table({"day": [datetime.date(2020, 1, 2)], "x": [float("nan")], "raw": [b"\xff"]})
    pq.write_table(table, tmp_path / "in.parquet")
    written(tmp_path / "in.parquet", tmp_path / "out.jsonl", ["a"])
    found = json.loads((tmp_path / "out.jsonl").read_text())
    assert found == {"day": "2020-01-02", "x": None, "raw": "/w==", "text": "a"}


def test_json_lines_become_parquet_only_if_each_column_has_a_type(tmp_path):
    source = file(tmp_path, '{"a": 1}\n{"a": 2.5, "b": [1]}\n', "in.jsonl")
    written(source, tmp_path / "out.parquet", ["x", "y"])
    found = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert found == {"a": [1, 2.5], "b": [None, [1]], "text": ["x", "y"]}
    with pytest.raises(InputError, match=r"'a' .* fit no one Parquet type"):
        open_reader(file(tmp_path, '{"a": 1}\n{"a": "x"}\n', "in.jsonl")).schema()


def test_a_row_of_totals_is_not_scored_as_the_templates_own_words():
    binding = Selection(task_named("llm/v1/chat"), None, "{a}: {b}").bind("abc", all_text=True)
    assert "cells are blank: a, b" in str(next(binding.read_rows([{"a": "", "b": " ", "c": "12"}])))


def test_an_output_gives_way_to_the_input():
    assert choose_free_names(["text", "error"], ["Text", "stoker_text"]) == [
        "stoker_stoker_text",
        "error",
    ]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_gzip_holds_what_the_plain_file_does(tmp_path, suffix):
    source = file(tmp_path, gzip.compress(f"\ufeff{CLEAN}".encode()), "in.csv.GZ")
    plain, packed = tmp_path / f"out.{suffix}", tmp_path / f"out.{suffix}.gz"
    for output in (plain, packed):
        written(source, output, ["a", "b"])
    whole = packed.read_bytes()
    assert gzip.decompress(whole) == plain.read_bytes()
    assert plain.read_text("utf-8").startswith("\ufeff") == (suffix != "jsonl")
    assert rows(source) == rows(packed) == PROMPTS
    for damaged in (whole[:-12], plain.read_bytes(), whole[:10] + b"\xff" * 20):
        packed.write_bytes(damaged)
        with pytest.raises(InputError, match="as gzip"):
            rows(packed)


def test_nothing_past_the_limit_is_read(tmp_path):
    pq.write_table(pa.table({"prompt": list("abcdefg")}), tmp_path / "in.parquet")
    for path in (
        file(tmp_path, 'prompt\na\nb\nc\n"unclosed\n'),
        file(tmp_path, "".join(f'{{"prompt": "{c}"}}\n' for c in "abc") + "{", "in.jsonl"),
        tmp_path / "in.parquet",
    ):
        reader = open_reader(path, limit=3)
        chunks = [reader.table(chunk, reader.schema()) for chunk in reader.chunks(2)]
        assert [chunk["prompt"].to_pylist() for chunk in chunks] == [["a", "b"], ["c"]]
        assert reader.rows == 3


@pytest.fixture
def parts(tmp_path):
    for name, columns in {
        "day=007/part-10.parquet": {"prompt": ["c", "d", "e"], "n": [3.5, 4, 5], "x": [1, 2, 3]},
        "day=007/part-2.snappy.parquet": {"n": [1, 2], "prompt": ["a", "b"]},
        "day=8%2F1/part-0.parquet": {"prompt": pa.nulls(0)},
        "day=8%2F1/part-1.parquet": {"prompt": ["f"]},
        "day=__HIVE_DEFAULT_PARTITION__/part-0.parquet": {"prompt": ["g"]},
        "_temporary/0/part-0.parquet": {"prompt": ["unfinished"]},
    }.items():
        (path := tmp_path / "in.parquet" / name).parent.mkdir(parents=True, exist_ok=True)
        stored = {"org.apache.spark.sql.parquet.row.metadata": "{}", "owner": "me"}
        pq.write_table(pa.table(columns, metadata=stored), path)
    (tmp_path / "in.parquet/_SUCCESS").touch()
    return tmp_path / "in.parquet"


def test_a_folder_of_parts_is_one_table(parts, tmp_path, logs):
    chunks = list(open_reader(parts, task_named("image-classification")).chunks(3))
    assert [len(chunk) for chunk in chunks] == [3, 3, 1] and not logs
    assert pa.concat_tables(chunks).to_pydict() == {
        "n": [1, 2, 3.5, 4, 5, None, None],
        "prompt": list("abcdefg"),
        "day": ["007"] * 5 + ["8/1", None],
        "x": [None, None, 1, 2, 3, None, None],
    }
    assert [len(chunk) for chunk in open_reader(parts, limit=4).chunks(3)] == [3, 1]
    written(parts, tmp_path / "out.parquet", list("1234567"))
    assert pq.read_schema(tmp_path / "out.parquet").metadata == {b"owner": b"me"}


def test_a_folder_that_is_not_one_table_is_refused(parts):
    with pytest.raises(SettingsError, match="a part of the input"):
        written(parts, parts / "out.parquet", list("1234567"))
    before = (reader := open_reader(parts)).digest()
    pq.write_table(pa.table({"n": ["text"]}), parts / "last.parquet")
    assert reader.digest() != before
    with pytest.raises(InputError, match=r"last\.parquet does not fit"):
        open_reader(parts)
    (parts / "_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta"):
        open_reader(parts)


def test_pandas_reads_an_output_whose_parts_differ_in_categories_and_types(tmp_path):
    frames = [
        pd.DataFrame({"shop": pd.Categorical([f"{part}-{n}" for n in range(100)]), "n": numbers})
        for part, numbers in enumerate([pd.array([1] * 100, "Int64"), [0.5] * 100])
    ]
    for year, frame in enumerate(frames):
        frame["year"] = pd.array([2020 + year] * 100, "Int64")
        frame.to_parquet(tmp_path / "in", partition_cols=["year"])
    reader, results = open_reader(tmp_path / "in"), pa.table({"text": ["a"] * 200})
    with closing(open_writer(*[tmp_path / "out.parquet"] * 2, reader, results.schema)) as writer:
        writer.write(next(reader.chunks(200)), results)
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert found["shop"].tolist() == pd.concat(frames)["shop"].tolist()
    assert found[["n", "year"]].iloc[[0, -1]].values.tolist() == [[1, "2020"], [0.5, "2021"]]


def test_a_named_range_index_is_kept_in_every_format(tmp_path):
    frame = pd.DataFrame({"prompt": list("abc")}, pd.RangeIndex(10, 16, 2, name="id"))
    frame.to_parquet(source := tmp_path / "in.parquet")
    chunks = open_reader(source, limit=2).chunks(1)
    assert [chunk["id"].to_pylist() for chunk in chunks] == [[10], [12]]
    for name, read in (("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)):
        written(source, tmp_path / name, list("xyz"))
        assert read(tmp_path / name).reset_index()["id"].tolist() == [10, 12, 14]
    assert pd.read_parquet(tmp_path / "out.parquet").index.name == "id"


def test_a_folder_loses_no_part_and_no_image_to_its_name(parts, tmp_path):
    pq.write_table(pa.table({"prompt": ["h"]}), parts / "000000_0")
    assert (open_reader(parts).rows, open_reader(parts, by_suffix=True).rows) == (8, 7)
    (images := tmp_path / "images").mkdir()
    for name in ("a.png", "b.svg", "labels.csv"):
        (images / name).touch()
    (chunk,) = open_reader(images, task_named("image-classification")).chunks(9)
    assert chunk == [{"image": "a.png"}, {"image": "b.svg"}]
