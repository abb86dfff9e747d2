"""Finds stop strings in text that arrives piece by piece."""

from collections.abc import Sequence
from itertools import compress


class StopStrings:
    """Releases text only once it cannot be the start of a stop string.

    The text ends before the stop string that is completed first, however it was cut into pieces.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._shown: list[bool] = []  # for each character that is held
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, piece: str, *, hidden: bool = False) -> str:
        """A hidden piece can be part of a stop string, and is never released."""
        if self.stopped:
            return ""
        text = self._held = self._held + piece
        self._shown += [not hidden] * len(piece)
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.found, self._held = text[start:end], text[:start]
            return self.flush()
        return self._release(start_of_overlap(text, self._stops))

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, length: int) -> str:
        text = "".join(compress(self._held[:length], self._shown))
        self._held, self._shown = self._held[length:], self._shown[length:]
        return text


def start_of_overlap(text: str, stops: Sequence[str]) -> int:
    """Where the longest ending of `text` starts that one of `stops` begins with. What comes before
    is released, so each character is passed over once, however much is held."""
    for at in range(len(text) if stops else 0):
        ending = text[at:]
        if any(stop.startswith(ending) for stop in stops):
            return at
    return len(text)
