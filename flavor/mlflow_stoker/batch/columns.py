"""Which of a table's columns a task reads, and what the columns that it adds are called."""

import difflib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..api.csv_table import plain_breaks
from ..api.frames import columns_that_set, plain_value
from ..api.names import ANY_CASE, ANY_SPELLING, Names, folded
from ..errors import InputError, SettingsError
from ..logs import logger
from ..params import Params
from ..preprocess.media_cells import resolve_paths
from ..services.output_processor import Row
from ..tasks.task import Task
from ..template import Template, parse_template
from ..validation import nearest
from .io.readers import cell_text


class Selection:
    """The task's text comes from `column`, from `template`, or from the column of its own name.

    Its other inputs come from the columns of their names, unless `column_map` names another or
    none, or the job gives `params` of those names. A table that lacks the text under its own name
    was not made for the model, so it gives only the options that `column_map` or the param
    `option_columns` names.

    `effective` is those params over the logged ones, whose template, unless `template` replaces
    it, says what the inputs are. `prefix` is what the caller writes before an option's name, such
    as a command's `--`. `legacy` chooses columns as a job did whose checkpoint has format 1.
    """

    def __init__(
        self,
        task: type[Task],
        column: str | None,
        template: str | None,
        column_map: Mapping[str, str | None] | None = None,
        params: Collection[str] = (),
        effective: Params | None = None,
        *,
        prefix: str = "",
        legacy: bool = False,
    ) -> None:
        self._column_option, self._template_option = f"`{prefix}column`", f"`{prefix}template`"
        self._map_option = f"`{prefix}column-map`" if prefix else "`column_map`"
        if column is not None and template is not None:
            raise SettingsError(f"Give {self._column_option} or {self._template_option}, not both.")
        self._task, self._legacy, self._map = task, legacy, dict(column_map or {})
        self._template = None if template is None else _parse(template, self._template_option, task)
        effective = effective or task.Params()
        plain = effective.model_copy(update={"template": None})
        inputs = task.inputs(effective if template is None else plain)
        options = [n for n in task.inputs(plain).optional if n in task.options()]
        more = (name for name in options if name not in inputs.names)
        self._inputs = replace(inputs, optional=(*inputs.optional, *more))
        if column is not None and len(quoted := self._inputs.quoted) > 1:
            raise SettingsError(
                f"The template reads {list(quoted)}, so {self._column_option} is not enough. Say "
                f"where each is with {self._map_option}."
            )
        self._check_map(text_is_given=column is not None or template is not None)
        if column is not None:
            self._map[self._inputs.required[-1]] = column
        given = {} if legacy else columns_that_set(params)
        self._unread = {name: f"the param `{param}` is given" for name, param in given.items()}
        if not legacy and (template or inputs.quoted or inputs.required[-1] in self._map):
            self._unread |= dict.fromkeys(options, "the job names the columns to score")
        listed = set(getattr(effective, "option_columns", None) or ()) - set(given)
        # An earlier release's model lists them all, and so its one-word names must match exactly.
        self._exact = {n for n in listed if "_" not in n and "option_columns" not in params}
        self._unread = {n: why for n, why in self._unread.items() if n not in listed - self._exact}
        self._told: set[str] = set()

    @property
    def needed(self) -> list[str]:
        """The columns without which `bind` fails."""
        *others, main = self._inputs.required
        asked = {name: name for name in (others if self._template else [*others, main])} | self._map
        return [*filter(None, asked.values()), *(self._template.columns if self._template else ())]

    def _check_map(self, *, text_is_given: bool) -> None:
        task, inputs, option = self._task, self._inputs, self._map_option
        for name, column in self._map.items():
            if name not in inputs.names:
                raise SettingsError(
                    f"{option} names {name!r}, which is not an input of {task.name}. "
                    f"{nearest(name, inputs.names)}"
                )
            if column is None and name in inputs.required:
                raise SettingsError(f"{task.name} needs {name!r}, so {option} must name a column.")
            if name == inputs.required[-1] and text_is_given:
                raise SettingsError(
                    f"{option} names {name!r}, which {self._column_option} or "
                    f"{self._template_option} gives already. Leave one out."
                )

    def bind(self, columns: Sequence[str], *, all_text: bool = False) -> "Binding":
        """`all_text` is for CSV and workbooks, which write a null only as an empty cell."""
        names = Names(columns, ANY_CASE if self._legacy else ANY_SPELLING)
        *others, main = self._inputs.required
        remedy = f"Name the right one with {self._map_option}."
        asked = {name: name for name in others} | self._map
        found = {
            name: _require(column, names, remedy)
            for name, column in asked.items()
            if column is not None and name != main
        }
        template = self._template and Template(
            tuple(
                (text, name and _require(name, names, "Write a literal brace as {{ or }}."))
                for text, name in self._template.pieces
            )
        )
        if not template:
            if not self._inputs.quoted:
                remedy = (
                    f"Name the one to score with {self._column_option}, or combine several with "
                    f"{self._template_option}."
                )
            pictured = [name for name in self._inputs.media if name != main]
            if pictured and not self._inputs.quoted:
                remedy = (
                    f"Give {self._template_option} to ask the same of every {pictured[0]}, or name "
                    f"the column of prompts with {self._column_option}."
                )
            text = asked.get(main)
            found[main] = _require(main if text is None else text, names, remedy)
            if not self._inputs.quoted and found[main] in map(names.find, pictured):
                raise InputError(f"The column {found[main]!r} holds no prompts. {remedy}")
        taken = {*found.values(), *(template.columns if template else ())}
        for name in self._inputs.optional:
            if name in self._exact - {*asked, *taken} and name in names.all:
                found[name] = name
            elif name in self._unread and name not in asked:
                self._tell_unread(name, set(names.alike(name)) - taken)
            elif name not in asked and (column := names.find(name)) and column not in taken:
                found[name] = column
        texts = (main, *self._inputs.quoted)
        return Binding(
            main,
            texts,
            found,
            template,
            all_text,
            self._template_option,
            self._legacy,
            self._task.tabular,
            self._inputs.media,
        )

    def _tell_unread(self, name: str, columns: set[str]) -> None:
        for column in columns - self._told:  # Ray binds each batch
            self._told.add(column)
            logger.warning(
                "The column %r is not read, since %s. For each row's own value, map `%s` to it "
                "with %s.",
                column,
                self._unread[name],
                name,
                self._map_option,
            )


@dataclass(frozen=True)
class Binding:
    main: str
    texts: tuple[str, ...]  # the inputs in which an empty CSV cell is empty text, and not a null
    columns: dict[str, str]  # the table's, by the task's names
    template: Template | None
    all_text: bool
    template_option: str
    legacy: bool
    tabular: bool
    media: tuple[str, ...]
    folder: Path | None = None  # from which paths in those inputs start, if any may be read

    @property
    def sources(self) -> list[str]:
        quoted = self.template.columns if self.template else ()
        return list(dict.fromkeys([*quoted, *self.columns.values()]))

    def __str__(self) -> str:
        inputs = {column: name for name, column in self.columns.items()}
        return ", ".join(
            repr(column)
            + (f" as `{inputs[column]}`" if inputs.get(column, column) != column else "")
            for column in self.sources
        )

    def row(self, cells: Mapping[str, Any]) -> Row | InputError:
        row = {
            name: plain_value(cells.get(column), media=True)
            if name in self.media
            else self._value(cells, column)
            for name, column in self.columns.items()
        }
        if self.folder is not None:
            row = resolve_paths(row, self.media, self.folder)
        try:
            if template := self.template:
                filled = template.filled({n: self._value(cells, n) for n in template.columns})
                if filled.cells and not "".join(filled.cells.values()).strip():  # a row of totals
                    raise InputError(f"The template's cells are blank: {', '.join(filled.cells)}.")
                row[self.main] = filled if self.tabular else filled.text()
            if not self.tabular and isinstance(row.get("messages"), str):
                row["messages"] = self._messages(row["messages"])
        except InputError as error:
            return error
        return {
            name: value
            for name, value in row.items()
            if value is not None and not (self.all_text and value == "" and name not in self.texts)
        }

    def _value(self, cells: Mapping[str, Any], column: str) -> Any:
        value = plain_value(cells.get(column))
        if not self.all_text:
            return value
        text = cell_text(value)
        return text.replace("\r\n", "\n") if self.legacy else plain_breaks(text)

    def _messages(self, text: str) -> Any:
        if folded(self.columns.get("messages", "")) != "messages":
            return [{"role": "user", "content": text}]
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise InputError(
                "`messages` should be a list of messages, or JSON for one. To send plain text as "
                f"a user's message, use {self.template_option}."
            ) from None


def _parse(template: str, option: str, task: type[Task]) -> Template:
    if task.required[-1] in task.media:
        raise SettingsError(f"{option} makes text, and {task.name} reads none. Leave it out.")
    try:
        return parse_template(template, may_be_constant=bool(task.media))
    except ValueError as error:
        raise SettingsError(f"{option} {error}") from None


def _require(wanted: str, names: Names, remedy: str) -> str:
    if (found := names.find(wanted)) is None:
        by_folded = {folded(name): name for name in names.all}
        if close := difflib.get_close_matches(folded(wanted), by_folded, n=1):
            remedy = f"Did you mean {by_folded[close[0]]!r}? {remedy}"
        raise InputError(f"The input has no column {wanted!r}, only {names.all!s:.1000}. {remedy}")
    return found


def free_names(outputs: Sequence[str], inputs: Sequence[str]) -> list[str]:
    """An input keeps its name, and the output gives way. Case is ignored, as Spark and SQL do."""
    taken, names = set(map(folded, inputs)), []
    for name in outputs:
        while folded(name) in taken:
            name = f"stoker_{name}"
        names.append(name)
        taken.add(folded(name))
    return names
