"""Reads delimited text as people save it, whether it is a file or the body of a request."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice, repeat
from typing import Protocol, TextIO

import pandas as pd

from ..errors import InputError
from .columns import Names

DELIMITERS = ",;\t|"
MAX_ROW_CHARACTERS = 20_000_000
MAX_ROW_VALUES = 1_000_000  # counted by the marks between them, and in a CSV by line breaks too
MAX_COLUMNS = 50_000
_NO_DELIMITER = "\x1f"  # with one column, a comma in a line can only be part of the text
_SAMPLE = 100_000  # characters in which the delimiter is looked for
_QUOTING = "Put the whole cell in quotes, and double each quote inside it."
_HEADER_ROWS = 100  # the first rows with anything in them, among which it is looked for
_is_number = re.compile(r"[-+.,\s]*\d[-+\d.,\s]*").fullmatch


class Limits(Protocol):
    """Each raises if its size is too much, and is asked before the work that it bounds."""

    def check_header(self, characters: int) -> None: ...

    def check_table(self, rows: int, columns: int) -> None: ...

    def check_values(self, count: int) -> None: ...


def read_lines(file: TextIO) -> Iterator[str]:
    """One that is past the limit comes truncated, for `check_row` to refuse."""
    return iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), "")


def check_row(characters: int, values: int, line: int, where: object) -> None:
    if characters > MAX_ROW_CHARACTERS or values > MAX_ROW_VALUES:
        limit = (
            f"{MAX_ROW_CHARACTERS:,} characters"
            if characters > MAX_ROW_CHARACTERS
            else f"{MAX_ROW_VALUES:,} values"
        )
        raise InputError(
            f"The row on line {line} of {where} has more than the limit of {limit}. Look for an "
            "unclosed quote or missing line breaks."
        )


def check_columns(count: int, where: object) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"There are more than the limit of {MAX_COLUMNS:,} columns in {where}.")


class CsvTable:
    """The header decides the delimiter. A fault in a row is refused with its line.

    `open_text` gives the text from its start, with its line ends as they are. The header is the
    row that has the `needed` names, or else the first.
    """

    keeps_blank_lines = True  # in a table of one column

    def __init__(
        self,
        open_text: Callable[[], AbstractContextManager[TextIO]],
        name: str,
        *,
        delimiters: str = DELIMITERS,
        limits: Limits | None = None,
        needed: Sequence[str] = (),
    ) -> None:
        self._open, self._name, self._limits = open_text, name, limits
        csv.field_size_limit(2**31 - 1)  # an overlong cell is that row's error, not the table's
        self._find_dialect(delimiters, needed)
        with self._open() as file:
            _, self.names, _ = next(self._parse(self._read_header_lines(file)))
        if limits:
            limits.check_table(0, len(self.names))
        check_columns(len(self.names), name)
        while self.names and not self.names[-1].strip():
            self.names.pop()
        if not self.names:
            raise self._fault(self._skip + 1, "should be a header, and names no column.")
        self.skipped = 0  # blank rows, once `rows` has been read through

    def rows(self, *, keep_empty: bool = False) -> Iterator[list[str]]:
        """With one column, a blank line above another row is an empty cell. With more it is
        skipped, and so is a row of empty cells unless `keep_empty`."""
        width, filled, waiting = len(self.names), 0, 0
        narrow, self.skipped = width == 1 and self.keeps_blank_lines, 0
        with self._open() as file:
            for number, row, lines in islice(self._parse(read_lines(file)), 1, None):
                blank = not any(map(str.strip, row)) and not (narrow and len(row) == 1)
                if blank:
                    self.skipped += 1
                    waiting += narrow or (keep_empty and len(row) > 1)
                if self._limits:
                    count = filled + waiting + (not blank)
                    self._limits.check_table(max(count, self.skipped), max(width, len(row)))
                if blank:
                    continue
                self._check(number, row, lines)
                if waiting:
                    self.skipped -= waiting
                    yield from repeat([""] * width, waiting)
                filled, waiting = filled + waiting + 1, 0
                yield row[:width]

    def _find_dialect(self, choices: str, needed: Sequence[str]) -> None:
        with self._open() as file:
            lines = enumerate(self._read_header_lines(file))
            filled = (pair for pair in lines if pair[1].strip(f' \r\n"{DELIMITERS}'))
            self._skip, line = next(filled, (0, ""))
            if declared := re.match(r'sep=([^"\r\n])', line, re.IGNORECASE):
                choices, (self._skip, line) = declared[1], next(filled, (0, ""))
            if not line:
                raise InputError(
                    f"Cannot read {self._name}: it is empty, and should begin with a header."
                )
            check_columns(max(map(line.count, choices)) + 1, self._name)
            sample = line + file.read(_SAMPLE)  # a quoted name may hold line breaks
        lines_read = list(io.StringIO(sample, newline=""))
        # Where several delimiters give a header, as a title of one word does, the widest is it.
        found = (_measure_header(lines_read, mark, needed) for mark in choices)
        _, self.title_lines = max(found, key=lambda each: (each[0], -each[1]))
        self._skip += self.title_lines
        headers = {
            mark: next(csv.reader(lines_read[self.title_lines :][:21], delimiter=mark))
            for mark in choices
        }
        # Between equals, a comma is the likeliest to be part of a name.
        self.delimiter = self._mark = max(choices, key=lambda m: (len(headers[m]), m != ","))
        later = headers[self.delimiter][1:]
        if not later and not declared:
            self.delimiter, self._mark = ",", _NO_DELIMITER
        self._spaced = self._are_spaced(later)

    def _are_spaced(self, later_names: list[str]) -> bool:
        """Whether a space follows each delimiter, and so is no part of a cell."""
        return any(later_names) and all(name.startswith(" ") for name in later_names if name)

    def _read_header_lines(self, file: TextIO) -> Iterator[str]:
        size = 0
        for number, line in enumerate(read_lines(file), 1):
            if self._limits:
                self._limits.check_header(size := size + len(line))
            check_row(len(line), number, number, self._name)
            yield line

    def _parse(self, file: Iterable[str]) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each row, between the number of its first line and the lines that it was read from."""
        number, cells, size = self._skip + 1, 0, 0
        taken: list[str] = []

        def lines() -> Iterator[str]:
            nonlocal cells, size
            for line in islice(file, self._skip, None):
                # A row is built whole, so it is measured as it comes in.
                cells, size = cells + line.count(self._mark) + 1, size + len(line)
                if self._limits:
                    self._limits.check_values(number + cells)
                check_row(size, cells, number, self._name)
                taken.append(line)
                yield line

        rows = csv.reader(lines(), delimiter=self._mark, skipinitialspace=self._spaced, strict=True)
        try:
            for row in rows:
                yield number, row, taken
                number, cells, size, taken = number + len(taken), 0, 0, []
        except csv.Error as error:
            raise self._fault(
                number, f"has a stray or unclosed quote ({error}). {_QUOTING}"
            ) from None

    def _check(self, number: int, row: list[str], lines: list[str]) -> None:
        width = len(self.names)
        if len(row) < width or any(map(str.strip, row[width:])):
            raise self._fault(
                number,
                f"has {len(row)} cell(s), and the header on line {self._skip + 1} has {width}: "
                f"{self.names!s:.500}. Give each row a cell for each column, and put a cell in "
                f"quotes if it holds {self.delimiter!r} or a line break. A row above the header "
                "is passed over only if the header has the columns to score.",
            )
        # Data may well equal a header of one name.
        if [row[0].lstrip("\ufeff"), *row[1:width]] == self.names and len(set(self.names)) > 1:
            raise self._fault(number, "repeats the header. Remove it.")
        if len(lines) > 1 and self._are_rows(lines, len(row)):
            raise self._fault(
                number,
                f"seems to have a stray quote: it closes only on line {number + len(lines) - 1}, "
                f"and each of these lines looks like a row of its own. {_QUOTING} If they are "
                "meant as one row, put all its cells in quotes.",
            )

    def _are_rows(self, lines: list[str], width: int) -> bool:
        """Two stray quotes make valid CSV, in which the rows between them are one cell's text.

        Text seldom has a row's number of delimiters in each line, without the space that follows
        a comma in prose, and with each line beginning as the first does: with a number, or not.
        """
        if width == 1 or "".join(lines).count('"') != 2:
            return False
        beginnings = set()
        for line in filter(str.strip, lines):
            first, *others = line.split(self._mark)
            if len(others) != width - 1 or (not self._spaced and f"{self._mark} " in line):
                return False
            beginnings.add((not first.strip(), first.isdigit()))
        return len(beginnings) == 1

    def _fault(self, number: int, what: str) -> InputError:
        return InputError(f"Line {number} of {self._name} {what}")


def find_header(numbered: Iterable[tuple[int, Sequence[str]]], needed: Sequence[str]) -> int | None:
    """The number of the row that has the `needed` names. Blank rows may be left out."""
    filled = dict(islice(((n, row) for n, row in numbered if "".join(row).strip()), _HEADER_ROWS))
    rows, numbers = list(filled.values()), list(filled)
    found = [at for at, row in enumerate(rows) if needed and all(map(Names(row).find_all, needed))]
    if not found:
        return None
    widths = [max(n for n, cell in enumerate(row, 1) if cell.strip()) for row in rows]
    for at in found[1:]:  # the first may be a title, such as "Reviews" above a column `reviews`
        below = range(at + 1, len(rows))[:10]
        regular = all(len(rows[n]) == len(rows[at]) for n in below)
        if regular and widths[found[0]] < max((widths[n] for n in below), default=0) <= widths[at]:
            return numbers[at]
    # It may be data that happens to equal a column's name, as when it begins with a row's number,
    # or goes on from rows that are as full. Only in a narrow table can those be a title or details.
    at, alone = found[0], len(found) == 1
    if at and _is_number(rows[at][0]):
        return None
    *above, own = ({*filter(str.strip, row)} for row in rows[: at + 1])
    if all(len(row) < len(own) for row in above):
        return numbers[at]
    apart = numbers[at - 1] < numbers[at] - 1 or len(rows[at - 1]) != len(rows[at])
    narrow = len(own) <= 2 and not any(map(_is_number, own))
    return numbers[at] if alone and (narrow or (apart and numbers[at] + 1 in numbers)) else None


def _measure_header(lines: list[str], mark: str, needed: Sequence[str]) -> tuple[int, int]:
    """With this delimiter, the header's width and the lines above it, or zeros if none is found."""
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
    rows, ends = zip(*((row, reader.line_num) for row in reader), strict=True)
    at = find_header(enumerate(rows), needed)
    return (0, 0) if at is None else (len(rows[at]), ends[at - 1] if at else 0)


def normalize_newlines(cell: str) -> str:
    """Which system a table was saved on must not change the answer."""
    return cell.replace("\r\n", "\n").replace("\r", "\n")


def read_body(
    body: bytes, limits: Limits | None = None, needed: Sequence[str] = ()
) -> pd.DataFrame:
    """Every cell is text, and only an empty one is null. A caller matches answers to rows by
    their places, so a row of empty cells keeps its own."""

    def text() -> TextIO:
        return io.TextIOWrapper(io.BytesIO(body), encoding="utf-8-sig", newline="")

    try:
        table = CsvTable(text, "the CSV", limits=limits, needed=needed)
        rows = list(table.rows(keep_empty=True))
    except UnicodeDecodeError as error:
        raise InputError(f"The CSV is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    cells = [[normalize_newlines(cell) or None for cell in row] for row in rows]
    return pd.DataFrame(cells, columns=table.names, dtype=object)
