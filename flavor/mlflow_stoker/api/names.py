"""Finds a column under the name that a person gave it."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from ..errors import InputError

_LONGEST = 200  # a longer name is matched only as it is written
Spellings = Sequence[Callable[[str], str]]


def folded(name: str) -> str:
    return name.strip().casefold()


def _joined(name: str) -> str:
    if len(name) > _LONGEST:
        return name
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name)).casefold()


ANY_CASE: Spellings = (str, folded)
ANY_SPELLING: Spellings = (*ANY_CASE, _joined)


class Names:
    """`Max Tokens`, `max-tokens` and `maxTokens` are each `max_tokens`. The nearest one wins."""

    def __init__(self, names: Iterable[str], spellings: Spellings = ANY_SPELLING) -> None:
        self.all = list(names)
        self._spelt = [(spell, list(map(spell, self.all))) for spell in spellings]

    def alike(self, wanted: str) -> list[str]:
        for spell, spelt in self._spelt:
            if (key := spell(wanted)) in spelt:
                return [name for name, other in zip(self.all, spelt, strict=True) if other == key]
        return []

    def find(self, wanted: str) -> str | None:
        if len(set(alike := self.alike(wanted))) > 1:
            raise InputError(
                f"The columns {alike!s:.500} could each be {wanted!r}. Rename all but one."
            )
        if len(alike) > 1:
            raise InputError(f"The input has more than one column named {wanted!r}.")
        return alike[0] if alike else None
