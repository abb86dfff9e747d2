"""The `question-answering` task, which finds the answer in a context."""

from functools import partial
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from ..errors import InputError
from ..model_info.checkpoint import Head
from ..preprocess.windows import BEGINS_WORD, END, START, WindowedText, strip_span
from ..services.encoding import Encoding
from ..services.output_processor import OutputProcessor, Result, Row
from ..services.services import Services
from ..validation import Count
from .columns import Inputs
from .encoding import SpanTask, WindowParams, softmax

_ANSWER_TOKENS = 15


class AnswerParams(WindowParams):
    max_answer_len: Count | None = None
    handle_impossible_answer: bool | None = None
    align_to_words: bool | None = None


class QuestionAnswering(SpanTask[AnswerParams]):
    name = "question-answering"
    head = Head.ANSWER
    Params = AnswerParams
    columns = Inputs(("question", "context"))
    example: ClassVar[Row] = {"question": "Who?", "context": "Me."}
    main_output = "answer"

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        tokenizer = services.config.checkpoint.tokenizer
        self._no_answer = tokenizer.cls_token_id
        # transformers trains a model that pads on the left with its context first.
        self._context = int(tokenizer.padding_side == "right")

    @classmethod
    def outputs(cls, params: AnswerParams) -> pa.Schema:
        span = {"start": pa.int64(), "end": pa.int64()}
        return pa.schema({"answer": pa.string(), **span, "score": pa.float64()})

    def check_params(self, params: AnswerParams) -> None:
        super().check_params(params)
        if params.handle_impossible_answer and self._no_answer is None:
            raise InputError(
                "`handle_impossible_answer` needs a tokenizer with a `cls_token`, which stands for "
                "no answer. Leave it out."
            )

    def begin(self, row: Row, params: AnswerParams, *, stream: bool = False) -> OutputProcessor:
        question, context = self._text(row, "question"), self._text(row, "context")
        (passage,) = self._windows.cover(context, params.stride, [question], long=self._context)
        if not len(passage.tokens):
            raise InputError("`context` has no tokens.")
        return Encoding(passage.inputs, partial(self._answer, context, passage, params))

    def _answer(
        self, context: str, passage: WindowedText, params: AnswerParams, logits: list[np.ndarray]
    ) -> Result:
        """A span's score is the probability of its start times that of its end, in its window."""
        best, none = (-1.0, 0, 0), 1.0
        for window, encoded, own in zip(passage.windows, passage.inputs, logits, strict=True):
            size = len(ours := own[passage.inside(window)])
            if self._no_answer in encoded.tokens:
                ours = np.vstack([ours, own[encoded.tokens.index(self._no_answer)]])
            starts, ends = softmax(ours.T)
            none = min(none, float(starts[size:].sum() * ends[size:].sum()))
            longest = params.max_answer_len or _ANSWER_TOKENS
            score, first, last = _find_best_span(starts[:size], ends[:size], longest)
            if score > best[0]:
                best = score, window.start + first, window.start + last
        if params.handle_impossible_answer and none > best[0]:
            return {"answer": "", "start": 0, "end": 0, "score": none}
        (score, first, last), tokens = best, passage.tokens
        if params.align_to_words is not False:
            edges = np.append(np.flatnonzero(tokens[:, BEGINS_WORD]), len(tokens))
            first, last = edges[edges <= first][-1], edges[edges > last][0] - 1
        answer, start, end = strip_span(context, int(tokens[first, START]), int(tokens[last, END]))
        return {"answer": answer, "start": start, "end": end, "score": score}


def _find_best_span(starts: np.ndarray, ends: np.ndarray, longest: int) -> tuple[float, int, int]:
    """The best span's score, and its first and last token."""
    longest = min(longest, len(ends))
    reach = sliding_window_view(np.pad(ends, (0, longest - 1)), longest)
    first = int((scores := starts * reach.max(1)).argmax())
    return float(scores[first]), first, first + int(reach[first].argmax())
