"""Constraints on a reply that may begin with reasoning."""

from collections.abc import Callable, Collection

import numpy as np
from tokenizers import Tokenizer

from ..engine.request import Constraint
from .tool_parsers.reply_format import Thinking

_BREAKS = 2  # tokens of line breaks that may stand on either side of the reasoning
_CHARACTER = 4  # tokens that may make up one character


class AfterReasoning:
    """A constraint that binds only what follows the reasoning, which it closes once its budget is
    spent. The output cannot end within the reasoning."""

    def __init__(
        self,
        answer: Callable[[], Constraint],
        thinking: Thinking,
        tokenizer: Tokenizer,
        ends: Collection[int],
        anything: np.ndarray,
    ) -> None:
        """`answer` makes a fresh constraint, and `anything` is the mask of all tokens."""
        assert thinking.tags
        self._direct, self._answer = answer(), answer()  # with no reasoning before it, and with
        self._tokenizer, self._ends, self._anything = tokenizer, ends, anything
        self._tags, self._budget = thinking.tags, thinking.budget
        self._opening, self._closing = map(self._encode, thinking.tags)
        self._breaks = {self._encode(text)[-1] for text in ("\n", "\n\n")}
        self._read = 0
        self._from = 0 if thinking.opened else None  # where the reasoning begins
        self._to: int | None = None  # and where it has ended
        self._has_none = False
        self._viable, self._allowed = True, anything  # of a direct answer, while it is in doubt

    def __call__(self, generated: list[int]) -> np.ndarray:
        while self._read < len(generated) and self._to is None and not self._has_none:
            self._read += 1
            self._follow(generated)
        if self._has_none:
            return self._direct(generated)
        if self._from is None:  # an answer may begin as the reasoning does
            self._allowed = self._direct(generated) if self._viable else self._mask(())
            done, rest = self._opening[: len(generated)], self._opening[len(generated) :]
            return self._allowed | self._mask(rest[:1] if done == generated else ())
        if self._to is None:
            return self._in_reasoning(generated, len(generated) - self._from)
        answer, breaks = generated[self._to :], 0
        while breaks < min(len(answer), _BREAKS) and answer[breaks] in self._breaks:
            breaks += 1
        mask = self._answer(answer[breaks:])
        return mask | self._mask(self._breaks) if len(answer) == breaks < _BREAKS else mask

    def _follow(self, generated: list[int]) -> None:
        (opening, closing), read = self._tags, self._read
        if self._from is not None:
            latest = generated[max(read - len(closing), self._from) : read]
            self._to = read if closing in self._tokenizer.decode(latest, False) else None
            return
        token = generated[read - 1]
        self._viable = bool(self._allowed[token // 8] >> token % 8 & 1)
        written = self._tokenizer.decode(generated[:read], False).lstrip()
        if written.startswith(opening):
            self._from, self._to = read, read if closing in written[len(opening) :] else None
        else:
            self._has_none = not opening.startswith(written) or read > len(opening) + _BREAKS

    def _in_reasoning(self, generated: list[int], length: int) -> np.ndarray:
        over = -1 if self._budget is None else length - self._budget
        in_character = self._tokenizer.decode(generated[-_CHARACTER:], False).endswith("\ufffd")
        if over < 0 or (in_character and over < _CHARACTER - 1):
            return ~self._mask(self._ends)
        closing = self._closing
        done = max(n for n in range(len(closing)) if not n or generated[-n:] == closing[:n])
        return self._mask([closing[done]])

    def _mask(self, tokens: Collection[int]) -> np.ndarray:
        mask = np.zeros_like(self._anything)
        for token in tokens:
            mask[token // 8] |= 1 << token % 8
        return mask

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids
