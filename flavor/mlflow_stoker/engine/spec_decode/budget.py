"""Whether a draft model saves more time than it takes, judged by the times that were measured."""

from collections import deque
from statistics import median

# Credit is counted in plain steps: those without draft tokens.
_FIRST_CREDIT = 3.0
_MOST_CREDIT = 16.0  # so that it stops soon after it begins to lose
_ALLOWANCE = 0.02  # earned by every step, and so the share of time that it may go on losing
_TIMING_INTERVAL = 48  # steps


class DraftBudget:
    """For steps of one number of rows. Drafting spends credit, and accepted tokens earn it."""

    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=3)
        self._untimed = 0
        self._credit = _FIRST_CREDIT
        self._after_reading = _FIRST_CREDIT  # less the time that the draft model spent catching up

    @property
    def needs_timing(self) -> bool:
        """The next step should be a plain one."""
        return len(self._plain) < 2 or self._untimed >= _TIMING_INTERVAL

    @property
    def plain_seconds(self) -> float:
        return median(self._plain)

    @property
    def may_propose(self) -> bool:
        return self._credit >= 0

    @property
    def may_read(self) -> bool:
        """Whether the draft model may begin on a prompt, or on many tokens that it missed."""
        return self._after_reading >= 0

    def record_plain_step(self, seconds: float) -> None:
        self._plain.append(seconds)
        self._untimed = 0

    def record_step(self, tokens: float = 0, seconds: float = 0, reading: float = 0) -> None:
        """A step that the model drafted for gave each row so many `tokens` in so many `seconds`,
        and took some more for `reading`. Any other step has none of these."""
        gain = _ALLOWANCE + tokens - seconds / self.plain_seconds
        self._credit = min(self._credit + gain, _MOST_CREDIT)
        gain -= reading / self.plain_seconds
        self._after_reading = min(self._after_reading + gain, _MOST_CREDIT)
        self._untimed += 1
