"""The size of a step, cut after a failure and restored after steady success."""

from .batch import Batch

_STEPS_TO_RECOVER = 32


class Throttle:
    def __init__(self, rows: int, tokens: int) -> None:
        self.rows = self._full_rows = rows
        self.tokens = self._full_tokens = tokens
        self._good_steps = 0

    def succeeded(self) -> None:
        self._good_steps += 1
        if self._good_steps % _STEPS_TO_RECOVER == 0:
            self.rows = min(self._full_rows, self.rows * 2)
            self.tokens = min(self._full_tokens, self.tokens * 2)

    def shrink(self, batch: Batch, *, out_of_memory: bool) -> bool:
        """Ask for half of the batch that failed. False if there is nothing smaller to try.

        Halving the rows corners a row that raises; halving the tokens eases memory as well.
        """
        self._good_steps = 0
        tokens = sum(span.size for span in batch)
        # A row that exceeds the budget is one that its scheduler cannot cut into chunks.
        divisible = 1 < tokens <= self.tokens
        if len(batch) == 1 and not (out_of_memory and divisible):
            return False
        self.rows = max(1, len(batch) // 2) if len(batch) > 1 else self.rows
        if out_of_memory:
            self.tokens = max(1, tokens // 2)
        return True

    def reset(self) -> None:
        """The row at fault is gone, so the others need not be held back."""
        self.rows, self.tokens = self._full_rows, self._full_tokens
