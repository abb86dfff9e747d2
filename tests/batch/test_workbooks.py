"""Workbooks as people save them, and those that we hand back. openpyxl is the other party."""

from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlflow_stoker.batch.io import formats, workbook
from mlflow_stoker.batch.io.formats import open_reader, open_writer
from mlflow_stoker.batch.legacy import find_format
from mlflow_stoker.batch.selection import Selection
from mlflow_stoker.catalog import task_named
from mlflow_stoker.errors import InputError, SettingsError

HEADER, *ROWS = CLEAN = [["id", "prompt"], ["007", "NA"], [2, "Café, or\ntea?"]]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
NOTES = [["Exported today"]]


@pytest.fixture
def book(tmp_path):
    def save(*sheets, hidden=(), merged=()):
        made = openpyxl.Workbook()
        made.remove(made.active)
        for number, rows in enumerate(sheets):
            sheet = made.create_sheet(f"S{number}")
            sheet.sheet_state = "hidden" if number in hidden else "visible"
            for row in rows:
                sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
        made.active = len(sheets) - 1
        made.save(tmp_path / "in.xlsx")
        return tmp_path / "in.xlsx"

    return save


def records(path, **options):
    return [cells for chunk in open_reader(path, **options).chunks(2) for cells in chunk]


def copy(source, output, **results):
    reader = open_reader(source)
    results = pa.table(results or {"error": pa.nulls(reader.rows)})
    with closing(open_writer(output, output, reader, results.schema)) as writer:
        writer.write(next(reader.chunks(100)), results)
    return output


@pytest.mark.parametrize(
    "sheets",
    [
        [CLEAN, NOTES],
        [[], CLEAN],
        [[[], *([None, *row] for row in CLEAN)]],
        [[[first, None, second, " "] for first, second in CLEAN]],
        [[HEADER, [], ROWS[0], [" ", None], ROWS[1], [" "]]],
    ],
)
def test_margins_blank_rows_and_other_sheets_change_nothing(book, sheets):
    assert records(book(*sheets)) == RECORDS


@pytest.mark.parametrize(
    "sheets",
    [
        [[["Report"], [], *CLEAN]],
        [[["Prompt"], ["Exported", date(2026, 1, 31)], *CLEAN]],
        [[[None, None, None, "Draft"], *CLEAN]],
        [[["Survey", "Customers", "Q3"], [], *CLEAN]],
        [NOTES, [], [["Report"], *CLEAN], NOTES],
    ],
)
def test_the_needed_columns_find_the_header_and_the_sheet(book, sheets):
    assert records(book(*sheets), needed=["prompt"]) == RECORDS


def test_two_sheets_with_the_needed_columns_are_refused_unless_the_job_is_old(book):
    path = book(CLEAN, NOTES, CLEAN[:2])
    with pytest.raises(InputError, match=r"'S0' and 'S2' .* `--sheet`"):
        records(path, needed=["prompt"])
    assert records(path, needed=["prompt"], sheet="S2") == RECORDS[:1]
    selection = Selection(task_named("text-generation"), None, None)
    assert records(path, **find_format({"format_version": 3}).reading(selection)) == RECORDS


def test_any_name_will_do(book, tmp_path):
    assert records(book(CLEAN).rename(tmp_path / "Mes données 表.XLSX")) == RECORDS


def test_a_sheet_is_chosen_by_name_and_a_hidden_one_only_so(book, logs):
    assert records(book(NOTES, CLEAN, hidden=[0])) == RECORDS and not logs
    assert records(book(CLEAN, NOTES, hidden=[0]), sheet="s0 ", limit=1) == RECORDS[:1]
    path = book(CLEAN, NOTES)
    assert records(path) == RECORDS and "'S0' of ['S0', 'S1']" in logs[0]
    with pytest.raises(InputError, match=r"no sheet 'Data', only \['S0', 'S1'\]"):
        records(path, sheet="Data")


def test_merged_cells_fill_their_rows_and_a_single_column_keeps_its_gaps(book):
    path = book([HEADER, [1, "a"], [None, "b"], [None, "c"]], merged=["A2:A3", "D9:E12"])
    assert [row["id"] for row in records(path)] == [1, 1, None]
    path = book([["prompt"], ["a"], [], ["prompt"], [" "]])
    assert [row["prompt"] for row in records(path)] == ["a", None, "prompt"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([["Report"], [], *CLEAN], "Row 3 .* column 2, .* passed over only if"),
        ([["a", "b", "a"]], "more than one column named 'a'"),
        ([*CLEAN, *CLEAN], "Row 4 .* repeats the header"),
        ([], "no visible sheet"),
        ([[" "]], "no visible sheet"),
    ],
)
def test_a_fault_is_named(book, rows, cause):
    with pytest.raises(InputError, match=cause):
        records(book(rows))


def test_another_kind_of_file_and_a_missing_extra_are_named(book, monkeypatch):
    path = book(CLEAN)
    for content in (path.read_bytes()[:900], b"id,prompt\n", b""):
        path.write_bytes(content)
        with pytest.raises(InputError, match="as a workbook"):
            records(path)
    monkeypatch.setattr(formats, "find_spec", lambda name: None)
    with pytest.raises(SettingsError, match="the extra `excel`"):
        records(path)


TYPED = {
    "count": [12, None],
    "share": [0.25, 3],
    "flag": [True, False],
    "day": [date(2026, 1, 31), None],
    "when": [datetime(2026, 1, 31, 9, 30), date(2026, 2, 1)],
    "hour": [time(9, 30), None],
    "span": [timedelta(hours=30), None],
    "mixed": [1, "a"],
}


def test_the_model_reads_text_and_the_output_keeps_types(book, tmp_path):
    path = book([list(TYPED), *zip(*TYPED.values(), strict=True)])
    template = "{count}|{share}|{flag}|{day}|{when}"
    binding = Selection(task_named("text-generation"), None, template).bind(TYPED, all_text=True)
    assert [binding.read_row(cells)["prompt"].text() for cells in records(path)] == [
        "12|0.25|True|2026-01-31|2026-01-31 09:30:00",
        "|3|False||2026-02-01",
    ]
    again = records(copy(path, tmp_path / "out.xlsx"))
    assert {name: [row[name] for row in again] for name in TYPED} == TYPED
    table = pq.read_table(copy(path, tmp_path / "out.parquet")).drop_columns("error")
    changed = {"when": [TYPED["when"][0], datetime(2026, 2, 1)], "mixed": ["1", "a"]}
    assert table.to_pydict() == TYPED | changed
    assert table.schema.types[:3] == [pa.int64(), pa.float64(), pa.bool_()]


def test_text_stays_text(book, tmp_path):
    texts = ["=1+1", "{=A1}", "-2", "@a", "007", "http://a.example", "<r><t>a</t></r>", " a & b "]
    source = book([["id"], *([n] for n in range(len(texts)))])
    output = copy(source, tmp_path / "out.xlsx", **{"=name": texts})
    cells = openpyxl.load_workbook(output).active["B"]
    assert [(cell.value, cell.data_type) for cell in cells] == [(t, "s") for t in ["=name", *texts]]
    assert cells[1].quotePrefix and not any(cell.hyperlink for cell in cells)
    odd = ["a\r\nb\x00\x1b", "_x0041_"]
    assert [row["text"] for row in records(copy(book(CLEAN), output, text=odd))] == odd


def test_what_a_sheet_would_alter_is_text_or_refused(book, tmp_path, monkeypatch):
    source, output = book(CLEAN), tmp_path / "out.xlsx"
    columns = {
        "long": ([2**60 + 1, 5], [str(2**60 + 1), 5]),
        "money": ([Decimal("1.10"), Decimal("1234567890123456.78")], [1.1, "1234567890123456.78"]),
        "odd": ([float("nan"), float("inf")], ["nan", "inf"]),
        "old": ([date(1850, 1, 1), date(1950, 1, 1)], ["1850-01-01", date(1950, 1, 1)]),
        "zoned": ([datetime(2026, 1, 1, tzinfo=UTC), None], ["2026-01-01T00:00:00+00:00", None]),
        "scores": ([[0.25, 0.75], []], ["[0.25, 0.75]", "[]"]),
    }
    found = records(copy(source, output, **{name: given for name, (given, _) in columns.items()}))
    for name, (_, wanted) in columns.items():
        assert [row[name] for row in found] == wanted
    with pytest.raises(InputError, match="Row 2 has 32,768 characters in 'text'"):
        copy(source, output, text=["a" * 32_767, "😀" * 16_384])
    monkeypatch.setattr(workbook, "_MOST_ROWS", 2)
    with pytest.raises(InputError, match="A sheet holds 1 rows"):
        copy(source, output)
