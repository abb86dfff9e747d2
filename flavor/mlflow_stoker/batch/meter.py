"""The progress of a file's scoring."""

import time

from ..logs import logger, progress

_LOG_EVERY = 30  # seconds, where there is no terminal to draw a bar in


class Meter:
    """It observes the engines, so the rate moves while a chunk is still being scored."""

    def __init__(self, total: int, done: int) -> None:
        self._bar = progress(total, "Scoring", "row", initial=done, smoothing=0, miniters=0)
        self._total, self._done, self._tokens = total, done, 0
        self._start = self._logged = time.monotonic()

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / max(time.monotonic() - self._start, 1e-9)

    def step(self, rows: int, tokens: int) -> None:
        self._tokens += tokens
        rate = f"{self.tokens_per_second:,.0f} tokens/s"
        if not self._bar.disable:
            self._bar.set_postfix_str(rate, refresh=False)
            self._bar.update(0)
        elif time.monotonic() - self._logged > _LOG_EVERY:
            self._logged = time.monotonic()
            logger.info("%s of %s rows, %s", f"{self._done:,}", f"{self._total:,}", rate)

    def first_output(self, seconds: float) -> None:
        """The engines report this too. It says nothing of a batch job's progress."""

    def advance(self, rows: int) -> None:
        self._done += rows
        self._bar.update(rows)

    def close(self) -> None:
        self._bar.close()
