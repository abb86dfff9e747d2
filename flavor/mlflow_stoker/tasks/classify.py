"""The `text-classification` and `text-ranking` tasks."""

from typing import Any, ClassVar

import numpy as np
import torch

from ..errors import CheckpointError
from ..model_info.checkpoint import Checkpoint, Head, tuned_head
from ..model_info.engine_config import EngineConfig
from ..model_info.sentence_config import (
    MODULES,
    ranking_activation,
    read_sentence_config,
    require_known,
    saved_as,
    unsupported_module,
)
from ..params import ClassificationParams, LabelParams, TextParams
from ..preprocess.encoder_input import Encoded
from .columns import Fields
from .encoding import EncoderTask, Encoding, encoder_input, require_head
from .task import OutputProcessor, Row


def _classifies(checkpoint: Checkpoint) -> bool:
    return tuned_head(checkpoint.architecture) is Head.CLASSIFY


class _Classifier(EncoderTask):
    head = Head.CLASSIFY

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        super().__init__(engine_config, model_name)
        declared = read_sentence_config(engine_config.checkpoint, self.head)
        self._input = encoder_input(engine_config, declared, pairs=True)
        self._prompt = declared.default_prompt

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        if saved_as(checkpoint) == "CrossEncoder" and len(listed := checkpoint.json(MODULES)) > 1:
            raise unsupported_module(listed[1]["type"], 1)
        require_head(checkpoint, cls.head, "classification")

    def _encode(self, text: str, pair: str | None) -> Encoded:
        return self._input.encode(text, pair, prompt=self._prompt)


class TextClassification(_Classifier):
    name = "text-classification"
    Params = ClassificationParams
    required = ("text",)
    optional = ("text_pair",)
    example: ClassVar[Row] = {"text": "Hi"}

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        super().__init__(engine_config, model_name)
        self._config = engine_config.checkpoint.config

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return _classifies(checkpoint)

    @classmethod
    def answer_columns(cls, params: LabelParams) -> Fields:
        more: Fields = {"labels": ["text"], "scores": ["number"]} if params.top_k else {}
        return {"label": "text", "score": "number", **more}

    def begin(
        self, row: Row, params: ClassificationParams, *, stream: bool = False
    ) -> OutputProcessor:
        text, pair = self._text(row, "text"), row.get("text_pair")
        encoded = self._encode(text, None if pair in (None, "") else self._text(row, "text_pair"))
        return Encoding([encoded], lambda logits: labelled(logits[0], self._config, params.top_k))


def labelled(logits: np.ndarray, config: Any, top_k: int | None) -> dict[str, Any]:
    """Scores are those of transformers' pipelines."""
    scores, kind = torch.from_numpy(logits), config.problem_type
    if kind != "regression":
        independent = kind == "multi_label_classification" or len(logits) == 1
        scores = scores.sigmoid() if independent else scores.softmax(0)
    values, ids = (part.tolist() for part in scores.topk(min(top_k or 1, len(logits))))
    labels = [config.id2label[id] for id in ids]
    more = {"labels": labels, "scores": values} if top_k else {}
    return {"label": labels[0], "score": values[0], **more}


def _check_answers(checkpoint: Checkpoint) -> None:
    if len(listed := checkpoint.json(MODULES)) > 2:
        raise unsupported_module(listed[2]["type"], 2)
    file, known = f"{listed[1]['path']}/config.json", ("true_token_id", "false_token_id")
    require_known(checkpoint, file, checkpoint.json(file), known, module_input_name="causal_logits")
    vocabulary = checkpoint.config.get_text_config().vocab_size
    if not all(0 <= token < vocabulary for token in checkpoint.answers):
        raise CheckpointError(f"{file} names a token that is not among the model's {vocabulary}.")


class TextRanking(_Classifier):
    name = "text-ranking"
    Params = TextParams
    required = ("query", "text")
    example: ClassVar[Row] = {"query": "Hi", "text": "Hi"}
    span_type = "RERANKER"

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        super().__init__(engine_config, model_name)
        self._activation = ranking_activation(engine_config.checkpoint)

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
    def check(cls, checkpoint: Checkpoint) -> None:
        ranking_activation(checkpoint)
        if checkpoint.answers:
            return _check_answers(checkpoint)
        if checkpoint.architecture.endswith("ForCausalLM") and not saved_as(checkpoint):
            raise CheckpointError(
                f"{checkpoint.architecture} has no trained head for ranking, and no {MODULES} "
                "that names the tokens of its answer. If it ranks by answering yes or no, pass "
                "`sentence_transformers.CrossEncoder(source)` as the source."
            )
        super().check(checkpoint)
        if (labels := checkpoint.config.num_labels) != 1:
            raise CheckpointError(
                f"text-ranking needs a model with one output, and this has {labels}. Use "
                "text-classification, with a `text_pair` column."
            )

    @classmethod
    def answer_columns(cls, params: Any) -> Fields:
        return {"score": "number"}

    def begin(self, row: Row, params: Any, *, stream: bool = False) -> OutputProcessor:
        encoded = self._encode(*(self._text(row, name) for name in self.required))
        return Encoding([encoded], lambda logits: {"score": self._score(logits[0])})

    def _score(self, logit: np.ndarray) -> float:
        return float(self._activation(torch.from_numpy(logit)))
