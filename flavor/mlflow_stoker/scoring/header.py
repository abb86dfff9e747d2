"""Finds the header of a table that may have a title, or an export's details, above it."""

import re
from collections.abc import Sequence

from .names import Names

HEADER_ROWS = 100  # the first rows with anything in them, among which it is looked for


def find_header(rows: Sequence[Sequence[str]], needed: Sequence[str]) -> int | None:
    """The place of the row that has the `needed` names. None of `rows` is blank."""
    found = [at for at, row in enumerate(rows) if needed and all(map(Names(row).alike, needed))]
    if not found:
        return None
    widths = [max(n for n, cell in enumerate(row, 1) if cell.strip()) for row in rows]
    for at in found[1:]:  # the first may be a title, such as "Reviews" above a column `reviews`
        below = range(at + 1, len(rows))[:10]
        regular = all(len(rows[n]) == len(rows[at]) for n in below)
        if regular and widths[found[0]] < max((widths[n] for n in below), default=0) <= widths[at]:
            return at
    # Below a row that is as full, it may be data that happens to equal a column's name. Only in a
    # narrow table can that row be a title, or a detail with its value.
    *above, own = ({*filter(str.strip, row)} for row in rows[: found[0] + 1])
    if all(len(row) < len(own) for row in above):
        return found[0]
    has_number = any(re.fullmatch(r"[-+\d.,\s]+", cell) for cell in own)
    return None if len(own) > 2 or len(found) > 1 or has_number else found[0]
