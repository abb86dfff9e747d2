"""Measures a workbook before calamine reads it. calamine builds every cell between a sheet's
corners, and a copy of a shared text for each use, and ends the process if memory runs out."""

import io
import re
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

from ...errors import InputError
from .readers import TEXT_ALLOWANCE, ZIP_ALLOWANCE, check_unpacked

MAX_EMPTY_CELLS = 4_000_000  # in the rectangle around a sheet's cells, beyond 20 for each of those
_REMEDY = "Save the sheet as CSV."
_CELL = re.compile(r"([A-Za-z]{1,3})(\d+)")
Text = tuple[int, bool]  # its length, and whether it is more than spaces


class Archive:
    """It raises what zipfile and expat raise for a damaged file."""

    def __init__(self, path: Path, archive: ZipFile) -> None:
        self._path, self._zip = path, archive
        size = sum(part.file_size for part in archive.infolist())
        check_unpacked(path, size, ZIP_ALLOWANCE, _REMEDY)
        if damaged := archive.testzip():  # which also finds a size that is not true
            raise ValueError(f"{damaged} is damaged")

    def open_for_sheet(self, name: str) -> IO[bytes] | Path:
        """The workbook or, if spaces stand far outside that sheet's table, a copy without them."""
        part, sheet = self._find_part(self._parts[name]), _Sheet(self._shared)
        with self._zip.open(part) as file:
            sheet.parser.ParseFile(file)
        check_unpacked(self._path, sheet.characters, TEXT_ALLOWANCE, _REMEDY)
        most = MAX_EMPTY_CELLS + 20 * sheet.filled
        if sheet.rows * sheet.columns > most:
            raise InputError(
                f"The sheet {name!r} of {self._path} reaches row {sheet.rows:,} and column "
                f"{sheet.columns:,} with only {sheet.filled:,} cells, which is past the limit of "
                f"{MAX_EMPTY_CELLS:,} empty ones. Delete what stands outside the table."
            )
        strays = [s for r, c, s in sheet.spaces if r > sheet.rows or c > sheet.columns]
        return self._copy_without(part, strays) if strays else self._path

    def _copy_without(self, part: str, spans: list[tuple[int, int]]) -> IO[bytes]:
        with ZipFile(copy := io.BytesIO(), "w") as archive:
            for name in dict.fromkeys(self._zip.namelist()):
                content = self._zip.read(name)
                if name == part:
                    edges = iter([0, *(edge for span in spans for edge in span), len(content)])
                    content = b"".join(content[a:b] for a, b in zip(edges, edges, strict=True))
                archive.writestr(name, content)
        copy.seek(0)
        return copy

    def _find_part(self, ending: str) -> str:
        names = [n for n in self._zip.namelist() if f"/{n}".lower().endswith(f"/{ending.lower()}")]
        if len(names) != 1:
            raise KeyError(f"it should have one part {ending}")
        return names[0]

    @cached_property
    def _parts(self) -> dict[str, str]:
        book, links = (
            ElementTree.fromstring(self._zip.read(self._find_part(name)))
            for name in ("workbook.xml", "workbook.xml.rels")
        )
        targets = {link.get("Id"): link.get("Target", "").lstrip("/") for link in links}
        return {
            sheet.get("name", ""): targets[value]
            for sheet in book.iterfind("{*}sheets/{*}sheet")
            for key, value in sheet.items()
            if key.endswith("}id")
        }

    @cached_property
    def _shared(self) -> list[Text]:
        texts: list[Text] = []
        for name in self._zip.namelist():
            if name.lower().endswith("sharedstrings.xml"):
                with self._zip.open(name) as file:
                    for _, item in ElementTree.iterparse(file):
                        if item.tag.rpartition("}")[2] == "si":
                            text = "".join(item.itertext())
                            texts.append((len(text), bool(text.strip())))
                            item.clear()
        return texts


class _Sheet:
    """`rows` and `columns` reach to the last cell with more than spaces. Each other cell with a
    value is in `spaces`, with its row, its column and the bytes of that value."""

    def __init__(self, shared: list[Text]) -> None:
        self.rows = self.columns = self.filled = self.characters = 0
        self.spaces: list[tuple[int, int, tuple[int, int]]] = []
        self._shared, self._is_shared = shared, False
        self._row = self._column = self._from = 0
        self._text: list[str] | None = None
        self.parser = expat.ParserCreate()
        self.parser.buffer_text = True
        self.parser.StartElementHandler, self.parser.EndElementHandler = self._start, self._end

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "c":
            self._column, self._is_shared = self._column + 1, attributes.get("t") == "s"
            if "r" in attributes:
                if not (place := _CELL.fullmatch(attributes["r"])):
                    raise ValueError(f"{attributes['r']!r:.50} is not a cell")
                self._column, self._row = _column_number(place[1]), int(place[2])
        elif tag in ("v", "is") and self._text is None:
            self._text, self._from = [], self.parser.CurrentByteIndex
            self.parser.CharacterDataHandler = self._text.append
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), 0

    def _end(self, tag: str) -> None:
        if self._text is None or tag.rpartition(":")[2] != "c":
            return
        text, self._text, self.parser.CharacterDataHandler = "".join(self._text), None, None
        filled = bool(text.strip())
        size, filled = self._shared[int(text)] if self._is_shared and filled else (0, filled)
        self.characters += size
        if filled:
            self.filled += 1
            self.rows, self.columns = max(self.rows, self._row), max(self.columns, self._column)
        else:
            self.spaces.append(
                (self._row, self._column, (self._from, self.parser.CurrentByteIndex))
            )


@lru_cache(maxsize=2**14)
def _column_number(letters: str) -> int:
    return sum((ord(c) - ord("@")) * 26**at for at, c in enumerate(reversed(letters.upper())))
