"""Fits a filled template into the context by cutting its cells, and never its own words."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..errors import InputError, TooLongError
from ..preprocess.truncation import CHARACTERS_PER_TOKEN, TOO_LONG
from ..template import Filled

if TYPE_CHECKING:
    from .task import OutputProcessor


def fit_to_context(
    filled: Filled, begin: Callable[[str], "OutputProcessor"], *, from_left: bool
) -> "OutputProcessor":
    """`begin` is the task's own, which cuts a long text wherever it must. That shows how many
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


def _length(processor: "OutputProcessor") -> int:
    return max(len(job.request.tokens) for job in processor.jobs)
