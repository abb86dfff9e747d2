"""Finds the header of a table that may have a title, or an export's details, above it."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

from .names import Names

_HEADER_ROWS = 100  # the first rows with anything in them, among which it is looked for
_is_number = re.compile(r"[-+.,\s]*\d[-+\d.,\s]*").fullmatch


def find_header(numbered: Iterable[tuple[int, Sequence[str]]], needed: Sequence[str]) -> int | None:
    """The number of the row that has the `needed` names. Blank rows may be left out."""
    filled = dict(islice(((n, row) for n, row in numbered if "".join(row).strip()), _HEADER_ROWS))
    rows, numbers = list(filled.values()), list(filled)
    found = [at for at, row in enumerate(rows) if needed and all(map(Names(row).alike, needed))]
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
