"""A small file cannot cost what only a large one may."""

import gzip
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from mlflow_stoker.api import csv_table
from mlflow_stoker.batch.io import parquet, sheet_sizes
from mlflow_stoker.batch.io.formats import open_reader
from mlflow_stoker.errors import InputError


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    for module in (parquet, sheet_sizes):
        monkeypatch.setattr(module, "TEXT_ALLOWANCE", 2**22)
    for name, limit in {"ROW_CHARACTERS": 5000, "ROW_VALUES": 500, "COLUMNS": 50}.items():
        monkeypatch.setattr(csv_table, f"MAX_{name}", limit)


def read(path, size=1024):
    return list(open_reader(path, needed=["prompt"]).chunks(size))


@pytest.mark.parametrize(
    ("kind", "text", "limit"),
    [
        ("csv", "a" * 99_000, "5,000 characters"),
        ("csv", "prompt\n" + "a" * 5001, "line 2 .* 5,000 characters"),
        ("csv", 'prompt\n"' + "an unclosed quote\n" * 400, "line 2 .* 5,000 characters"),
        ("csv", 'prompt\n"' + "\n" * 600, "500 values"),
        ("csv", "id,prompt\n" + "," * 600, "500 values"),
        ("csv", ",".join(map(str, range(51))), "50 columns"),
        ("jsonl", "{}\n" + " " * 5001, "line 2 .* 5,000 characters"),
        ("jsonl", json.dumps({"prompt": [[]] * 300}), "500 values"),
        ("jsonl", "\n".join(json.dumps({n: 0}) for n in range(51)), "50 columns"),
        ("jsonl", '{"a":' * 65 + "1" + "}" * 65, "64 levels"),
    ],
    ids=lambda value: value[:12],
)
def test_a_row_past_a_limit_is_refused(tmp_path, kind, text, limit):
    (path := tmp_path / f"in.{kind}").write_text(text)
    with pytest.raises(InputError, match=limit):
        read(path)
    if kind == "csv":
        with pytest.raises(InputError, match=limit):
            csv_table.read_body(text.encode())


def sheet(path, cells):
    book = openpyxl.Workbook()
    for place, value in ({"A1": "id", "B1": "prompt", "A2": 1, "B2": "Hi"} | cells).items():
        book.active[place] = value
    book.save(path)
    return path


@pytest.mark.parametrize("place", ["A1048576", "XFD1", "XFD1048576"])
def test_a_stray_space_anywhere_changes_nothing(tmp_path, place):
    assert read(sheet(tmp_path / "in.xlsx", {place: " "})) == [[{"id": 1, "prompt": "Hi"}]]


def test_a_stray_value_far_from_the_table_is_named(tmp_path):
    with pytest.raises(InputError, match=r"row 1,048,576 and column 16,384 .* 4,000,000 empty"):
        read(sheet(tmp_path / "in.xlsx", {"XFD1048576": "x"}))


def test_a_file_that_unpacks_too_far_is_refused(tmp_path):
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(b"prompt\n" + b"a\n" * 2**23))
    with zipfile.ZipFile(sheet(tmp_path / "zip.xlsx", {}), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", b" " * 2**23)
    with xlsxwriter.Workbook(tmp_path / "shared.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["a" * 32_000] * 200)
    for name, cells in {
        "page": ["a" * 2**23],
        "dictionary": ["a" * 2**16] * 128,
        "list": [[0] * 2**20],
    }.items():
        pq.write_table(
            pa.table({"prompt": cells}), tmp_path / f"{name}.parquet", compression="zstd"
        )
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"limit of [14] MiB or 200 times its size"):
            read(path)
    assert len(read(tmp_path / "dictionary.parquet", size=8)) == 16


def test_too_many_columns_are_refused_before_the_footer_is_read(tmp_path, monkeypatch):
    def written(count):
        columns = {"prompt": ["a"]} | {str(n): [[1]] for n in range(1, count)}
        pq.write_table(pa.table(columns), path := tmp_path / "wide.parquet")
        return path

    assert read(written(50))[0].num_columns == 50
    monkeypatch.setattr(pq, "ParquetFile", None)
    for count in (51, 300):
        with pytest.raises(InputError, match="50 columns"):
            read(written(count))
