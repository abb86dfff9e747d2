"""Damages small files of each format, reads them as a job does, and writes them out again.

python -m tests.soak.fuzz_files SEED CASES
"""

import gzip
import io
import json
import random
import re
import sys
import tempfile
import zipfile
from collections import Counter
from contextlib import closing
from datetime import date, datetime
from functools import cache
from pathlib import Path
from unittest import mock

import pandas as pd
import pyarrow as pa
import xlsxwriter

from mlflow_stoker.api.frames import read_csv_frame
from mlflow_stoker.batch.io.formats import open_reader, open_writer
from mlflow_stoker.batch.selection import Selection
from mlflow_stoker.catalog import task_named
from mlflow_stoker.errors import StokerError
from mlflow_stoker.logs import logger
from mlflow_stoker.server import limits
from tests.support.tables import rows_of

TASK = task_named("text-generation")
ROWS = [
    {"id": 1, "prompt": 'Café, "or"\ntea?', "day": date(2026, 1, 31), "more": [0.5, None]},
    {"id": 2, "prompt": "=NA", "day": None, "more": []},
    {"id": 3, "prompt": " ", "day": date(1999, 1, 1), "more": [1e300]},
]
PIECES = [
    *(bytes([byte]) for byte in b'",;\t|\r\n\0 \\[]{}:<>&\xff\x1f'),
    *(b"\xef\xbb\xbf", b"sep=;\n", b"prompt", b"\\ud800", b"null", b"NaN", b'{"a":{}}', b"[" * 70),
    *(b"<c/>", b"<row>", b"<v>1</v>", b"&#0;", b"_xD800_", b"\xc2\xa0"),
]
NUMBERS = [b"0", b"-1", b"7", b"1048576", b"4294967295", b"9" * 18, b"9" * 400, b"1e999", b"{}"]
OUTPUTS = ["csv", "jsonl", "parquet", "xlsx"]


@cache
def samples():
    frame = pd.DataFrame(ROWS).astype({"id": "category"}).set_axis(pd.RangeIndex(3, name="n"))
    with xlsxwriter.Workbook(workbook := io.BytesIO(), {"default_date_format": "yyyy-mm"}) as book:
        book.set_properties({"created": datetime(2026, 1, 1)})
        sheet = book.add_worksheet()
        for number, row in enumerate([["Report"], ROWS[0], *(row.values() for row in ROWS)]):
            sheet.write_row(number, 0, [bool(c) if isinstance(c, list) else c for c in row])
        sheet.merge_range("A6:A7", 4)
        book.add_worksheet().write(0, 0, "Notes")
    text = frame.to_csv().encode()
    return {
        "body": text,
        "csv": b"Report\n" + text,
        "tsv": frame.to_csv(sep="\t").encode(),
        "csv.gz": gzip.compress(text, mtime=0),
        "jsonl": "\n".join(json.dumps(row, default=str) for row in ROWS).encode(),
        "parquet": frame.to_parquet(compression=None),
        "xlsx": workbook.getvalue(),
    }


def damaged(data, choose):
    data = bytearray(data)
    for _ in range(choose.choice([1, 1, 2, 5])):
        at, numbers = choose.randrange(len(data) + 1), list(re.finditer(rb"\d+", bytes(data)))
        match choose.randrange(6):
            case 0 if numbers:
                data[slice(*choose.choice(numbers).span())] = choose.choice(NUMBERS)
            case 1:
                data[at:at] = choose.choice(PIECES)
            case 2:
                del data[at : at + choose.choice([1, 4, 40, len(data)])]
            case 3:
                data[at:at] = data[at : at + choose.randrange(40)] * choose.choice([1, 50])
            case _:
                data[at : at + 1] = choose.choice([choose.randbytes(1), b"\0", b"\x7f", b"9", b"Z"])
    return bytes(data)


def with_a_damaged_part(data, choose):
    """Damage to the zip itself seldom gets past its checksums."""
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(copy := io.BytesIO(), "w") as new,
    ):
        victim = choose.choice(
            [*old.namelist(), *["xl/worksheets/sheet1.xml"] * 9, *["xl/sharedStrings.xml"] * 3]
        )
        for name in old.namelist():
            new.writestr(
                name, damaged(old.read(name), choose) if name == victim else old.read(name)
            )
    return copy.getvalue()


def read_and_write(kind, data, folder, written_as):
    if kind == "body":
        inputs = TASK.inputs(TASK.Params())
        with mock.patch.object(logger, "disabled", True):  # it would name the other columns
            list(rows_of(read_csv_frame(data, TASK, inputs, limits), inputs))
        return
    (source := folder / f"in.{kind}").write_bytes(data)
    selection, output = Selection(TASK, None, "{id}: {prompt}"), folder / f"out.{written_as}"
    reader = open_reader(source, TASK, needed=selection.needed)
    binding = selection.bind(reader.names, all_text=reader.all_text)
    results = pa.table({"result": ["a", "b"]})
    with closing(open_writer(output, output, reader, results.schema)) as writer:
        for _, chunk in zip(range(50), reader.chunks(2), strict=False):
            rows = list(binding.read_rows(chunk))
            writer.write(chunk, results[: len(rows)])


def run(seed, cases):
    """How many files were `read`, and how many `refused`. Any other outcome raises."""
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in range(cases):
            choose = random.Random(f"{seed} {case}")
            kind, data = choose.choice(list(samples().items()))
            damage = with_a_damaged_part if kind == "xlsx" and choose.random() < 0.8 else damaged
            try:
                read_and_write(kind, damage(data, choose), Path(folder), choose.choice(OUTPUTS))
                outcomes["read"] += 1
            except StokerError:
                outcomes["refused"] += 1
            except BaseException as error:
                error.add_note(f"In case {case} of seed {seed}, a damaged {kind}.")
                raise
    return outcomes


if __name__ == "__main__":
    print(dict(run(*map(int, sys.argv[1:]))))
