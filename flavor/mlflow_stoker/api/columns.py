"""The names of a table's columns: which one a task reads, and what those that it adds are
called."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from ..errors import InputError

_OPENAI_NAMES = {"max_tokens": "max_completion_tokens", "json_schema": "response_format"}
_LONGEST = 200  # a longer name is matched only as it is written
Spellings = Sequence[Callable[[str], str]]


def fold_case(name: str) -> str:
    return name.strip().casefold()


def _join_words(name: str) -> str:
    if len(name) > _LONGEST:
        return name
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name)).casefold()


ANY_CASE: Spellings = (str, fold_case)
ANY_SPELLING: Spellings = (*ANY_CASE, _join_words)


class Names:
    """`Max Tokens`, `max-tokens` and `maxTokens` are each `max_tokens`. The nearest one wins."""

    def __init__(self, names: Iterable[str], spellings: Spellings = ANY_SPELLING) -> None:
        self.all = list(names)
        self._spelt = [(spell, list(map(spell, self.all))) for spell in spellings]

    def find_all(self, wanted: str) -> list[str]:
        for spell, spelt in self._spelt:
            if (key := spell(wanted)) in spelt:
                return [name for name, other in zip(self.all, spelt, strict=True) if other == key]
        return []

    def find(self, wanted: str) -> str | None:
        if len(set(alike := self.find_all(wanted))) > 1:
            raise InputError(
                f"The columns {alike!s:.500} could each be {wanted!r}. Rename all but one."
            )
        if len(alike) > 1:
            raise InputError(f"The input has more than one column named {wanted!r}.")
        return alike[0] if alike else None


def columns_that_set(params: Iterable[str]) -> dict[str, str]:
    """The columns through which a row would override these params, each with its param."""
    return {column: name for name in params for column in (name, _OPENAI_NAMES.get(name, name))}


def choose_free_names(outputs: Sequence[str], inputs: Sequence[str]) -> list[str]:
    """An input keeps its name, and the output gives way. Case is ignored, as Spark and SQL do."""
    taken, names = set(map(fold_case, inputs)), []
    for name in outputs:
        while fold_case(name) in taken:
            name = f"stoker_{name}"
        names.append(name)
        taken.add(fold_case(name))
    return names
