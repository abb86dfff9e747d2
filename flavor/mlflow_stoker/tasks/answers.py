"""The `question-answering` task, which finds the answer in a context."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..errors import InputError
from ..models.blueprint import Blueprint
from ..models.checkpoint import Checkpoint, tuned_head
from ..text.windows import Passage
from ..validation import Count
from .columns import Fields
from .encoding import Encoding, Windowed, WindowParams, require_head, softmax
from .task import Exchange, Row

_ANSWER_TOKENS = 15


class AnswerParams(WindowParams):
    max_answer_len: Count | None = None
    handle_impossible_answer: bool | None = None
    align_to_words: bool | None = None


class QuestionAnswering(Windowed):
    name = "question-answering"
    head = "answer"
    Params = AnswerParams
    required = ("question", "context")
    example: ClassVar[Row] = {"question": "Who?", "context": "Me."}
    main_output = "answer"

    def __init__(self, blueprint: Blueprint, model_name: str) -> None:
        super().__init__(blueprint, model_name)
        tokenizer = blueprint.checkpoint.tokenizer
        self._no_answer = tokenizer.cls_token_id
        # transformers trains a model that pads on the left with its context first.
        self._context = int(tokenizer.padding_side == "right")

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return tuned_head(checkpoint.architecture) == cls.head

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require_head(checkpoint, cls.head, "question answering")

    @classmethod
    def answer_columns(cls, params: Any) -> Fields:
        return {"answer": "text", "start": "count", "end": "count", "score": "number"}

    def check_params(self, params: AnswerParams) -> None:
        super().check_params(params)
        if params.handle_impossible_answer and self._no_answer is None:
            raise InputError(
                "`handle_impossible_answer` needs a tokenizer with a `cls_token`, which stands for "
                "no answer. Leave it out."
            )

    def begin(self, row: Row, params: AnswerParams, *, stream: bool = False) -> Exchange:
        question, context = self._text(row, "question"), self._text(row, "context")
        texts = [question, context] if self._context else [context, question]
        passage = self._windows.cover(texts, params.stride, long=self._context)
        if not passage.body:
            raise InputError("`context` has no tokens.")
        return Encoding(passage.inputs, partial(self._answer, context, passage, params))

    def _answer(
        self, context: str, passage: Passage, params: AnswerParams, logits: list[np.ndarray]
    ) -> dict[str, Any]:
        """A span's score is the probability of its start times that of its end, in its window."""
        best, none = (-1.0, 0, 0), 1.0
        for window, encoded, own in zip(passage.windows, passage.inputs, logits, strict=True):
            ours = own[passage.inside(window)]
            if self._no_answer in encoded.tokens:
                ours = np.vstack([ours, own[encoded.tokens.index(self._no_answer)]])
            starts, ends = softmax(ours.T)
            none = min(none, float(starts[len(window) :].sum() * ends[len(window) :].sum()))
            longest = params.max_answer_len or _ANSWER_TOKENS
            score, first, last = _likeliest(starts[: len(window)], ends[: len(window)], longest)
            if score > best[0]:
                best = score, window[first], window[last]
        if params.handle_impossible_answer and none > best[0]:
            return {"answer": "", "start": 0, "end": 0, "score": none}
        words = params.align_to_words is not False
        start, end = self._span(passage, best[1], words)[0], self._span(passage, best[2], words)[1]
        return {"answer": context[start:end], "start": start, "end": end, "score": best[0]}

    def _span(self, passage: Passage, token: int, whole_word: bool) -> tuple[int, int]:
        encoding: Any = passage.encoding
        if whole_word and (word := encoding.token_to_word(token)) is not None:
            return encoding.word_to_chars(word, self._context)
        return encoding.token_to_chars(token)


def _likeliest(starts: np.ndarray, ends: np.ndarray, longest: int) -> tuple[float, int, int]:
    """The best span's score, and its first and last token."""
    longest = min(longest, len(ends))
    scores = starts[:, None] * sliding_window_view(np.pad(ends, (0, longest - 1)), longest)
    first, more = divmod(int(scores.argmax()), longest)
    return float(scores[first, more]), first, first + more
