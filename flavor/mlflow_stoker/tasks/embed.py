"""The `feature-extraction` and `token-embedding` tasks."""

import numpy as np
import pyarrow as pa

from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.sentence_config import read_pooling_spec, saved_as
from ..params import EmbeddingParams, FeatureParams, TextParams
from ..services.output_processor import Result
from ..services.services import Services
from .columns import VECTOR
from .encoding import SlicedTask


class FeatureExtraction(SlicedTask[FeatureParams]):
    name = "feature-extraction"
    head = Head.EMBED
    Params = FeatureParams
    span_type = "EMBEDDING"

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        self._embedder = services.embedder
        self._input = self._embedder.input

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        headless = checkpoint.architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining"))
        return headless or bool(saved_as(checkpoint))

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        read_pooling_spec(checkpoint)

    @classmethod
    def outputs(cls, params: FeatureParams) -> pa.Schema:
        return pa.schema({"embedding": VECTOR})

    def check_params(self, params: EmbeddingParams) -> None:
        self._embedder.check_params(params)

    def _prompt(self, params: FeatureParams) -> tuple[str, int]:
        return self._embedder.prompt(params), self._embedder.count_unpooled(params)

    def _answer(self, params: FeatureParams, output: np.ndarray) -> Result:
        return {"embedding": self._embedder.shorten(output, params)}


class TokenEmbedding(SlicedTask[TextParams]):
    """The last layer's state for each token, with no pooling."""

    name = "token-embedding"
    head = Head.TOKEN_EMBED
    Params = TextParams
    span_type = "EMBEDDING"

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        self._input = services.plain_input

    @classmethod
    def outputs(cls, params: TextParams) -> pa.Schema:
        return pa.schema({"embeddings": pa.list_(VECTOR)})

    def _answer(self, params: TextParams, output: np.ndarray) -> Result:
        return {"embeddings": list(output)}
