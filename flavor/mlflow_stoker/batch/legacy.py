"""How a job goes on that an earlier release began: it finds the rows and columns that it found
then, and is compared with what its checkpoint recorded. docs/format.md lists the rules."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ..api.columns import ANY_CASE
from ..api.csv_table import CsvTable
from ..logs import logger
from ..model_info.checkpoint import Head
from .checkpoint import FORMAT_VERSION
from .description import Description
from .resuming import JobFormat, Record
from .selection import JobBinding, Selection


def find_format(begun: Record) -> JobFormat:
    version = begun.get("format_version", FORMAT_VERSION)
    return {1: _Format1, 2: _Format3, 3: _Format3}.get(version, JobFormat)(begun)


class _Format3(JobFormat):
    """The header is the first row, and any table may give options. A registered prompt gives a job
    no params, and a table task is greedy unless its params say otherwise."""

    def reading(self, selection: Selection) -> dict[str, Any]:
        return {"by_suffix": True}

    def select(
        self, job: Description, column: str | None, column_map: Mapping[str, str | None]
    ) -> Selection:
        read = self._begun.get("columns") or {}
        options = {name: read[name] for name in job.task.options() if name in read}
        return super().select(job, column, {**options, **column_map})

    def adapt(self, job: Description, typed: Collection[str]) -> tuple[Description, Record]:
        logger.info("An earlier release began this job. Its remaining rows get this one's fixes.")
        recorded = self._begun["params"]
        kept = {name: job.given[name] for name in job.given.keys() & {*typed, "system"}}
        values = job.params.given() | {n: recorded.get(n) for n in job.given if n not in kept}
        values = {name: value for name, value in values.items() if value is not None}
        generates = job.task.tabular and job.task.head is Head.GENERATE
        greedy = {"temperature": 0.0, "num_beams": 1} if generates else {}
        params = job.task.Params.pick_from(greedy | values)
        # Reading an old model may add params too, by which it keeps its answers.
        compared = {name: values[name] for name in values.keys() & {*recorded, *typed}}
        return replace(job, params=params, given=kept), compared

    def record(self, job: Description, binding: JobBinding, template: str | None) -> Record:
        settings = job.settings.model_dump(include=set(self._begun["settings"]))
        older = {"settings": settings, "template": template}
        return {**super().record(job, binding, template), **older}


class _Csv1(CsvTable):
    """Every blank row is skipped, and stray quotes that pair up are not looked for."""

    keeps_blank_lines = False

    def _are_spaced(self, later_names: list[str]) -> bool:
        return all(later_names) and super()._are_spaced(later_names)

    def _are_rows(self, lines: list[str], width: int) -> bool:
        return False


class _Selection1(Selection):
    """A column beats a param, a name has one spelling but for case, and a lone CR is kept."""

    spellings = ANY_CASE

    @staticmethod
    def _normalize_newlines(text: str) -> str:
        return text.replace("\r\n", "\n")

    def _find_unread(self, given: Mapping[str, str], options: Collection[str]) -> dict[str, str]:
        return {}


class _Format1(_Format3):
    selection = _Selection1

    def reading(self, selection: Selection) -> dict[str, Any]:
        return super().reading(selection) | {"csv_table": _Csv1}

    def record(self, job: Description, binding: JobBinding, template: str | None) -> Record:
        return {**super().record(job, binding, template), "columns": None}
