"""The `feature-extraction` task."""

from typing import Any, ClassVar

from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.engine_config import EngineConfig
from ..model_info.sentence_config import read_pooling_spec, saved_as
from ..params import EmbeddingParams, FeatureParams
from ..services.output_processor import OutputProcessor, Row
from .columns import Fields
from .encoding import EncoderTask


class FeatureExtraction(EncoderTask):
    name = "feature-extraction"
    head = Head.EMBED
    Params = FeatureParams
    required: ClassVar[tuple[str, ...]] = ("text",)
    example: ClassVar[Row] = {"text": "Hi"}
    span_type = "EMBEDDING"

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        super().__init__(engine_config, model_name)
        self._embedder = self.services.embedder

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        headless = checkpoint.architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining"))
        return headless or bool(saved_as(checkpoint))

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        read_pooling_spec(checkpoint)

    @classmethod
    def answer_columns(cls, params: Any) -> Fields:
        return {"embedding": ["float32"]}

    def check_params(self, params: EmbeddingParams) -> None:
        self._embedder.check_params(params)

    def begin(self, row: Row, params: EmbeddingParams, *, stream: bool = False) -> OutputProcessor:
        encoded = self._embedder.encode(self._text(row, "text"), params)
        return self._embedder.embed([encoded], params, lambda vectors: {"embedding": vectors[0]})
