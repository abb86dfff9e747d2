"""The `text-classification` and `text-ranking` tasks."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa
import torch

from ..model_info.checkpoint import Checkpoint, Head, tuned_head
from ..model_info.sentence_config import ranking_activation, saved_as
from ..params import ClassificationParams, TextParams
from ..services.encoding import require_classifier, require_ranker
from ..services.output_processor import Result, Row
from ..services.services import Services
from .calibration import Calibration
from .columns import Inputs
from .encoding import SlicedTask, pick_top, top_schema
from .labels import Labels
from .text import P

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _classifies(checkpoint: Checkpoint) -> bool:
    return tuned_head(checkpoint.architecture) is Head.CLASSIFY


class _Classifying(SlicedTask[P]):
    head = Head.CLASSIFY

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        self._input = services.classifier.input

    def _prompt(self, params: P) -> tuple[str, int]:
        return self.services.classifier.prompt, 0


class TextClassification(_Classifying[ClassificationParams]):
    name = "text-classification"
    Params = ClassificationParams
    columns = Inputs(("text",), ("text_pair",))
    suits, check = staticmethod(_classifies), staticmethod(require_classifier)

    @classmethod
    def outputs(cls, params: ClassificationParams) -> pa.Schema:
        return top_schema("label", params.top_k)

    def _read_texts(self, row: Row) -> tuple[str, str | None]:
        text, pair = self._text(row, "text"), row.get("text_pair")
        return text, None if pair in (None, "") else self._text(row, "text_pair")

    def _answer(self, params: ClassificationParams, output: np.ndarray) -> Result:
        config = self.services.config.checkpoint.config
        return pick_labels(output, config, params.top_k, self.calibration_for(params))

    def labels(self, params: ClassificationParams) -> Labels | None:
        return list_classes(self.services.config.checkpoint.config)


def list_classes(config: "PreTrainedConfig") -> Labels | None:
    if config.problem_type == "regression":
        return None
    return Labels([config.id2label[id] for id in range(config.num_labels)], _is_independent(config))


def _is_independent(config: "PreTrainedConfig") -> bool:
    return config.problem_type == "multi_label_classification" or config.num_labels == 1


def pick_labels(
    logits: np.ndarray,
    config: "PreTrainedConfig",
    top_k: int | None,
    calibration: Calibration | None,
) -> Result:
    """Without a calibration, scores are those of transformers' pipelines."""
    scores = torch.from_numpy(logits)
    if config.problem_type != "regression":
        scores = scores.sigmoid() if _is_independent(config) else scores.softmax(0)
    if calibration:
        scores = torch.from_numpy(calibration.apply(scores.numpy()))
    return pick_top("label", scores, top_k, config.id2label.__getitem__)


class TextRanking(_Classifying[TextParams]):
    name = "text-ranking"
    Params = TextParams
    columns = Inputs(("query", "text"))
    example: ClassVar[Row] = {"query": "Hi", "text": "Hi"}
    span_type = "RERANKER"
    check = staticmethod(require_ranker)

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        self._activation = ranking_activation(services.config.checkpoint)

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        config, cross_encoder = checkpoint.config, saved_as(checkpoint) == "CrossEncoder"
        if not _classifies(checkpoint):
            return cross_encoder  # so that `check` names the modules that it is made of
        marked = (
            cross_encoder
            or hasattr(config, "sbert_ce_default_activation_function")
            or hasattr(config, "sentence_transformers")
        )
        # Many rankers have no mark, and never named their one label.
        unnamed = config.id2label.get(0) == "LABEL_0" and config.problem_type != "regression"
        return config.num_labels == 1 and (marked or unnamed)

    @classmethod
    def outputs(cls, params: TextParams) -> pa.Schema:
        return pa.schema({"score": pa.float64()})

    def _read_texts(self, row: Row) -> tuple[str, str | None]:
        return self._text(row, "query"), self._text(row, "text")

    def _answer(self, params: TextParams, output: np.ndarray) -> Result:
        return {"score": float(self._activation(torch.from_numpy(output)))}
