"""Chooses a reader or a writer by a file's name."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa

from ...api.csv_table import CsvTable
from ...errors import InputError, SettingsError
from ...tasks.task import Task
from .folder import MediaFolder, ParquetFolder, list_files
from .parquet import ParquetReader, ParquetWriter
from .readers import Delimited, JsonLines, Reader, is_gzipped
from .workbook import WorkbookReader, WorkbookWriter
from .writers import DelimitedWriter, JsonLinesWriter, Writer

_TEXT = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_FORMATS = _TEXT | {".parquet": "parquet", ".xlsx": "xlsx"}


def format_of(path: Path) -> str:
    known, name = (_TEXT, path.with_suffix("")) if is_gzipped(path) else (_FORMATS, path)
    if (kind := known.get(name.suffix.lower())) is None:
        raise SettingsError(
            f"The format of {path} is not known from its name, which should end in one of "
            f"{', '.join(_FORMATS)}. Only the first four may have .gz after that. From a "
            "spreadsheet, save it as .xlsx."
        )
    if kind == "xlsx" and not all(map(find_spec, ("python_calamine", "xlsxwriter"))):
        raise SettingsError(
            f"{path} needs python-calamine and XlsxWriter. Install mlflow-stoker with the extra "
            "`excel`."
        )
    return kind


def open_reader(
    path: Path,
    task: type[Task] = Task,
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    limit: int | None = None,
    needed: Sequence[str] = (),
    csv_table: type[CsvTable] = CsvTable,
    by_suffix: bool = False,
) -> Reader:
    """`limit` is the most rows to read. The `needed` columns tell the header from a title, and the
    table's sheet from others. With `by_suffix`, only its name makes a file part of a folder."""
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"There is no file {path}.")
    kind = "folder" if path.is_dir() else format_of(path)
    if encoding is not None and kind not in _TEXT.values():
        raise SettingsError(f"`--encoding` is for a text file, and {path} is none. Leave it out.")
    if sheet is not None and kind != "xlsx":
        raise SettingsError(f"`--sheet` is for a workbook, and {path} is none. Leave it out.")
    match kind:
        case "folder" if task.columns.media and not _has_only_parts(path, task):
            return MediaFolder(path, task, limit, by_suffix)
        case "folder":
            return ParquetFolder(path, limit, by_suffix)
        case "parquet":
            return ParquetReader(path, limit)
        case "xlsx":
            return WorkbookReader(path, sheet, limit, needed)
        case "jsonl":
            return JsonLines(path, encoding, limit)
    return Delimited(path, encoding, limit, tabs=kind == "tsv", needed=needed, csv_table=csv_table)


def open_writer(draft: Path, output: Path, reader: Reader, results: pa.Schema) -> Writer:
    """It writes to `draft`, in the format that the name of `output` asks for."""
    match kind := format_of(output):
        case "parquet" if isinstance(reader, ParquetFolder) and _is_inside(output, reader.path):
            raise SettingsError(f"{output} would become a part of the input. Put it elsewhere.")
        case "parquet":
            return ParquetWriter(draft, reader, results)
        case "xlsx":
            return WorkbookWriter(draft, reader, results)
        case "jsonl":
            return JsonLinesWriter(draft, reader, compress=is_gzipped(output))
    return DelimitedWriter(draft, reader, results, tabs=kind == "tsv", compress=is_gzipped(output))


def _is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _has_only_parts(folder: Path, task: type[Task]) -> bool:
    names = [name.lower() for name in list_files(folder)]
    return any(name.endswith(".parquet") for name in names) and not any(
        name.endswith(task.columns.suffixes) for name in names
    )
