"""The column `truncated`, of every table task that may cut its text."""

from abc import abstractmethod
from typing import Any, ClassVar

from ..engine.events import Delta, Finished
from ..params import TextParams
from .columns import Fields
from .task import OutputProcessor, Row, Task

TRUNCATED = "truncated"


class Truncatable(Task):
    truncates: ClassVar[bool] = False  # by default, and not only if `truncation` says so

    @classmethod
    @abstractmethod
    def answer_columns(cls, params: Any) -> Fields:
        """Those of `outputs` that `begin` fills."""

    @classmethod
    def outputs(cls, params: Any) -> Fields:
        return cls.answer_columns(params) | cls.truncation_column(params)

    @classmethod
    def truncation_column(cls, params: Any) -> Fields:
        may_cut = isinstance(params, TextParams) and (cls.truncates or params.truncates)
        return {TRUNCATED: "boolean"} if may_cut else {}

    def start(self, row: Row, params: Any, *, stream: bool = False) -> OutputProcessor:
        processor = super().start(row, params, stream=stream)
        return _Marked(processor) if self.tabular and self.truncation_column(params) else processor


def mark_if_truncated(truncated: bool) -> dict[str, bool]:
    """For an item of a reply whose shape is another API's."""
    return {TRUNCATED: True} if truncated else {}


class _Marked(OutputProcessor):
    """A stream has the mark in its last chunk, beside the counts."""

    def __init__(self, inner: OutputProcessor) -> None:
        super().__init__(inner.jobs, truncated=bool(inner.truncated))  # a row counts once
        self._inner, self._mark = inner, {TRUNCATED: self.truncated}

    def feed(self, key: int, event: Delta | Finished) -> list[dict[str, Any]]:
        super().feed(key, event)
        chunks = self._inner.feed(key, event)
        return [*chunks[:-1], chunks[-1] | self._mark] if chunks and self.done else chunks

    def result(self) -> dict[str, Any]:
        return self._inner.result() | self._mark
