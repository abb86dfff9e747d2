"""A text made from a row's cells, such as "{subject}: {body}"."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from string import Formatter
from typing import Any, Self

from .errors import InputError, TooLongError

REGISTRY = "prompts:/"
_MOST_REPEATS = 16  # of one column, or a small request could ask for a text of gigabytes
_MOST_REPEATED = 2**22  # characters that all the repeats may add to a row
_ADVICE = "Write a column as {name}, and a literal brace as {{ or }}."


class Composed(str):
    """Text that knows which of its parts are data, and which are its author's own words."""

    parts: Sequence[tuple[str, bool]]

    def __new__(cls, parts: Sequence[tuple[str, bool]]) -> Self:
        text = super().__new__(cls, "".join(part for part, _ in parts))
        text.parts = parts
        return text

    def __getnewargs__(self) -> tuple[Any]:
        return (self.parts,)


@dataclass(frozen=True)
class Template:
    pieces: tuple[tuple[str, str | None], ...]  # literal text, then a column or nothing

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, name in self.pieces if name is not None))

    def fill(self, cells: Mapping[str, object]) -> "Filled":
        quoted = {name: _quote(cells.get(name), name) for name in self.columns}
        used = sum(len(quoted[name]) for _, name in self.pieces if name)
        if (repeated := used - sum(map(len, quoted.values()))) > _MOST_REPEATED:
            raise TooLongError(
                f"The `template` repeats {repeated:,} characters of this row, and the limit is "
                f"{_MOST_REPEATED:,}. Name a long column once."
            )
        return Filled(self, quoted)


@dataclass(frozen=True)
class Filled:
    """It keeps the cells apart from the template, so that only they are ever cut."""

    template: Template
    cells: dict[str, str]

    def text(self, most: int | None = None, *, from_left: bool = False) -> str:
        """With no more than `most` characters of each cell."""
        cells = self.cells
        if most is not None:
            kept = slice(-most, None) if from_left else slice(most)
            cells = {name: cell[kept] for name, cell in cells.items()}
        parts = []
        for words, name in self.template.pieces:
            parts += [(words, False), (cells[name] if name else "", True)]
        return Composed(parts)


@lru_cache(maxsize=16)
def parse_template(text: str, *, may_be_constant: bool = False) -> Template:
    """Raises ValueError, with words that follow the template's name."""
    if text.startswith(REGISTRY):
        raise ValueError(
            "names a registered prompt, which a server or a pyfunc model does not fetch. Log the "
            "model with it, or give the prompt's text."
        )
    try:
        parts = list(Formatter().parse(text))
    except ValueError as error:
        raise ValueError(f"cannot be read: {error}. {_ADVICE}") from None
    if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
        raise ValueError(f"has braces that hold no plain column name. {_ADVICE}")
    uses = Counter(name for _, name, _, _ in parts if name)
    if not (uses or may_be_constant):
        raise ValueError(f"names no column, so all rows would be alike. {_ADVICE}")
    if max(uses.values(), default=0) > _MOST_REPEATS:
        raise ValueError(f"names one column more than {_MOST_REPEATS} times.")
    return Template(tuple((literal, name) for literal, name, _, _ in parts))


def _quote(value: object, column: str) -> str:
    if value is None:
        raise InputError(f"`{column}` is null, and the template needs it.")
    if isinstance(value, bytes):
        raise InputError(f"`{column}` holds bytes, and the template needs text.")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    # pandas and Spark make floats of the integers in any batch that has a null among them.
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
