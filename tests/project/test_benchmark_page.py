"""The benchmark's judging, and the page that it writes."""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks import __main__ as command
from benchmarks import precisions
from benchmarks.harness import Race, Run, table
from benchmarks.publish import DEFAULT, fill
from benchmarks.results import Result
from benchmarks.word_errors import word_error_rate
from tests.support.manual import DOCS

PAGE = (DOCS / "performance.md").read_text()
RACE = re.compile(
    r"\| (?:float32|bfloat16|int8|nf4) \| ([\d.]+) \| [^|]+ \| ([\d.]+) \| ([\d.]+) \|"
)


def test_each_ratio_on_the_page_follows_from_its_seconds():
    rows = RACE.findall(PAGE)
    assert [row for row in rows if f"{float(row[1]) / float(row[0]):.2f}" != row[2]] == []


def test_the_page_has_a_place_for_each_section_and_keeps_those_that_were_not_run():
    assert [name for name in DEFAULT if f"<!-- {name} -->" not in PAGE] == []
    assert fill(PAGE, {}) == PAGE


def test_a_precision_meets_the_fastest_peer_of_as_many_bits_or_more(tmp_path):
    bench = Run(tmp_path, tmp_path, 1, None, None, None, None, [""], ["float32", "int8"])
    times = {"stoker, float32": [8.554], "stoker, int8": [0.3801]}
    times |= {"A, float32": [9], "A, F16": [0.2], "B, Q8_0": [0.3], "B, Q4_0": [0.1]}
    precisions.judge(bench, "owner/model", {"rows": times}, {}, {})
    assert bench.races == [
        Race("model", "rows", "float32", 8.55, "A, float32", 9),
        Race("model", "rows", "int8", 0.38, "A, F16", 0.2),
    ]
    assert len(bench.missed) == 1


def test_what_is_slower_than_a_peer_lists_itself():
    ahead = Race("model", "rows", "int8", 0.38, "A, Q8_0", 8.55)
    result = Result("", [ahead, replace(ahead, precision="nf4", seconds=9)], "a host", 3, [])
    page = fill("<!-- slower -->\nold\n<!-- end -->", {"decoders": result})
    assert RACE.findall(page) == [("9.00", "8.55", "0.95")]
    assert "1 of the 2 races" in page


def test_a_run_saves_each_section_and_goes_on_past_a_failure(tmp_path, monkeypatch):
    def prints(bench):
        table(["a"], [["1"]])

    sections = {".speech": lambda bench: 1 / 0, ".start": prints}
    monkeypatch.setattr(command, "import_module", lambda n, _: SimpleNamespace(run=sections[n]))
    monkeypatch.setattr(command, "os", SimpleNamespace(environ={}))
    monkeypatch.setattr(sys, "argv", ["", "speech", "start", "--results", str(tmp_path)])
    with pytest.raises(SystemExit, match="Failed: the section speech"):
        command.main()
    assert Result.read(tmp_path, "speech").gaps == ["the section speech failed"]
    assert Result.read(tmp_path, "start").tables == ["| a |\n| --- |\n| 1 |"]


def test_the_word_error_rate_counts_each_kind_of_edit():
    assert word_error_rate(["a b c d", "e f g h"], [" a x c d y", "f g h"]) == 3 / 8
