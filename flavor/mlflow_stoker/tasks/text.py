"""What the table tasks that read text share: the `template`, and the column `truncated`."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

from ..engine.events import Delta, Finished
from ..engine.job import EncodeJob
from ..errors import InputError, TooLongError
from ..params import TextParams
from ..preprocess.media_cells import split_cell
from ..preprocess.truncation import CHARACTERS_PER_TOKEN, TOO_LONG
from ..services.output_processor import OutputProcessor, Result, Row
from ..template import Filled, Template, parse_template
from .columns import TRUNCATED, Inputs
from .task import Task

P = TypeVar("P", bound=TextParams)


class TextTask(Task[P]):
    """A template makes the last of its `required` columns."""

    truncates: ClassVar[bool] = False  # by default, and not only if `truncation` says so

    @classmethod
    def inputs(cls, params: P) -> Inputs:
        """A table that a template reads was not made for the model, so its `temperature` is data
        unless `option_columns` names it. An `adapter` cannot be mistaken, since it must be one that
        the model holds."""
        own = cls.columns
        if (template := _template(params)) is None:
            return own
        required = tuple(dict.fromkeys([*own.required[:-1], *template.columns])) or own.media
        media = tuple(name for name in own.media if name not in template.columns)
        read = ("adapter", *(getattr(params, "option_columns", None) or ()))
        options = (name for name in cls.options() if name not in read)
        inputs = Inputs(
            required, own.optional, media, template.columns, own.instead if media else None
        )
        return inputs.without(*required, *options)

    @classmethod
    def may_truncate(cls, truncation: str | None) -> bool:
        return cls.truncates or truncation in ("left", "right")

    def start(self, row: Row, params: P, *, stream: bool = False) -> OutputProcessor:
        """The row's text may be `Filled` already."""
        processor = self._fill_and_begin(row, params, stream)
        marks = self.may_truncate(self.services.config.settings.truncation)
        return _Marked(processor) if marks else processor

    def _fill_and_begin(self, row: Row, params: P, stream: bool) -> OutputProcessor:
        (*others, main), media = self.columns.required, self.columns.media
        if not isinstance(filled := row.get(main), Filled):
            if (template := _template(params)) is None:
                return self.begin(row, params, stream=stream)
            filled = template.fill(row)
            if filled.cells and not any(cell.strip() for cell in filled.cells.values()):
                raise InputError(f"Every cell of the template is blank: {', '.join(filled.cells)}.")
            row = {n: cell for n, cell in row.items() if n in others or n not in filled.cells}
        if not (filled.cells or any(split_cell(row.get(name)) for name in media)):
            raise InputError(f"`{media[0]}` is blank, and the template names no other column.")
        config = self.services.config
        side = config.settings.truncation or config.checkpoint.bare_tokenizer.truncation_side
        return _fit_to_context(
            filled,
            lambda text: self.begin({**row, main: text}, params, stream=stream),
            from_left=side == "left",
        )


def _template(params: TextParams) -> Template | None:
    text = params.template
    return None if text is None else parse_template(text, may_be_constant=True)


def _fit_to_context(
    filled: Filled, begin: Callable[[str], OutputProcessor], *, from_left: bool
) -> OutputProcessor:
    """Only the cells are truncated, and never the words of the template.

    `begin` is the task's own, which cuts a long text wherever it must. That shows how many
    tokens there is room for, and the longest cells are then cut until no more are needed."""
    whole = begin(filled.text())
    if not whole.truncated:
        return whole
    room, best = _length(whole), None
    low, high = 1, min(max(map(len, filled.cells.values())), room * CHARACTERS_PER_TOKEN)
    while low <= high:
        most = (low + high) // 2
        try:
            trial = begin(filled.text(most, from_left=from_left))
        except InputError:  # all that was kept is blank
            low = most + 1
            continue
        if trial.truncated or _length(trial) > room:
            high = most - 1
        else:
            low, best = most + 1, trial
    if best is None:
        raise TooLongError(
            f"{TOO_LONG} There is room for {room} tokens, and they are all taken before the "
            "template's cells are put in. Shorten the `template`, or the row's other inputs."
        )
    best.truncated = True
    return best


def _length(processor: OutputProcessor) -> int:
    """Of its longest input."""
    return max(
        max(map(len, job.request.tokens)) if isinstance(job, EncodeJob) else job.request.size
        for job in processor.jobs
    )


class _Marked(OutputProcessor):
    """A stream has the mark in its last chunk, beside the counts."""

    def __init__(self, inner: OutputProcessor) -> None:
        super().__init__(inner.jobs, truncated=bool(inner.truncated))  # a row counts once
        self._inner, self._mark = inner, {TRUNCATED: self.truncated}

    def feed(self, key: int, event: Delta | Finished) -> list[Result]:
        super().feed(key, event)
        chunks = self._inner.feed(key, event)
        return [*chunks[:-1], chunks[-1] | self._mark] if chunks and self.done else chunks

    def result(self) -> Result:
        return self._inner.result() | self._mark
