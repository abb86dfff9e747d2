"""The `zero-shot-classification` task: an entailment model weighs a hypothesis for each choice."""

from functools import partial
from string import Formatter
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator

from ..errors import CheckpointError
from ..logs import logger
from ..models.blueprint import Blueprint
from ..models.checkpoint import Checkpoint
from ..params import Choices
from ..text.cells import require_text
from .columns import Fields
from .encoding import Encoding, Windowed, WindowParams, require_head, softmax
from .task import Exchange, Row

_HYPOTHESIS = "This example is {}."


def _has_a_place(template: str) -> str:
    fields = [field for _, *field in Formatter().parse(template) if field[0] is not None]
    if fields not in ([["", "", None]], [["0", "", None]] * max(1, len(fields))):
        raise ValueError("should have one {} for the choice. Write other braces twice")
    return template


class ZeroShotParams(WindowParams):
    choices: Choices | None = None
    hypothesis_template: Annotated[str, AfterValidator(_has_a_place)] | None = None
    multi_label: bool | None = None


class ZeroShotClassification(Windowed):
    """It is never inferred: an entailment model that is given no task classifies pairs."""

    name = "zero-shot-classification"
    head = "classify"
    Params = ZeroShotParams
    required = ("text",)
    example: ClassVar[Row] = {"text": "Hi"}
    needs: ClassVar[Row] = {"choices": ["yes"]}
    main_output = "label"
    gives_offsets = False

    def __init__(self, blueprint: Blueprint, model_name: str) -> None:
        super().__init__(blueprint, model_name)
        labels = blueprint.checkpoint.config.id2label
        named = [id for id, label in labels.items() if label.lower().startswith("entail")]
        if not named:
            logger.warning(
                "None of the model's labels is `entailment`, so its last, %r, is taken for that. "
                "Unless it was trained for natural language inference, its scores mean nothing.",
                labels[max(labels)],
            )
        self._entailment = named[0] if named else -1
        self._contradiction = -1 if self._entailment == 0 else 0

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require_head(checkpoint, cls.head, "classification")
        if checkpoint.config.num_labels < 2:
            raise CheckpointError(
                f"{cls.name} needs a model of entailment, and this has only one output. Use "
                "text-ranking."
            )

    @classmethod
    def answer_columns(cls, params: Any) -> Fields:
        return {"label": "text", "score": "number", "scores": ["number"]}

    def check_params(self, params: ZeroShotParams) -> None:
        super().check_params(params)
        for choice in params.choices or ():
            require_text(choice, "choices")
        require_text(params.hypothesis_template or _HYPOTHESIS, "hypothesis_template")

    def begin(self, row: Row, params: ZeroShotParams, *, stream: bool = False) -> Exchange:
        choices = params.choices or []
        text, hypothesis = self._text(row, "text"), params.hypothesis_template or _HYPOTHESIS
        pairs = ([text, hypothesis.format(choice)] for choice in choices)
        inputs = [
            self._windows.cover(pair, params.stride, passes=len(choices)).inputs for pair in pairs
        ]
        alone = params.multi_label or len(choices) == 1
        finish = partial(self._label, choices, list(map(len, inputs)), alone)
        return Encoding([window for own in inputs for window in own], finish)

    def _label(
        self, choices: list[str], counts: list[int], alone: bool, logits: list[np.ndarray]
    ) -> dict[str, Any]:
        """Each choice is judged by the window that supports it best. Choices are weighed against
        one another, or each `alone` against its contradiction."""
        table = np.stack(logits)
        support = table[:, self._entailment] - (table[:, self._contradiction] if alone else 0)
        best = np.maximum.reduceat(support, np.cumsum([0, *counts[:-1]]))
        scores = softmax(np.stack([best, 0 * best], axis=1))[:, 0] if alone else softmax(best)
        label = choices[int(best.argmax())]
        return {"label": label, "score": float(scores.max()), "scores": scores.tolist()}
