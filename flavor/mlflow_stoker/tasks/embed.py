"""The `feature-extraction` task."""

from collections.abc import Callable
from typing import Any, ClassVar, cast

import numpy as np

from ..errors import InputError
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.engine_config import EngineConfig
from ..model_info.sentence_config import (
    PoolingSpec,
    read_pooling_spec,
    read_sentence_config,
    saved_as,
)
from ..params import EmbeddingParams, FeatureParams
from ..preprocess.encoder_input import Encoded
from ..validation import nearest
from .columns import Fields
from .encoding import EncoderTask, Encoding, encoder_input
from .task import OutputProcessor, Row


class FeatureExtraction(EncoderTask):
    name = "feature-extraction"
    head = Head.EMBED
    Params: ClassVar[type[EmbeddingParams]] = FeatureParams
    required: ClassVar[tuple[str, ...]] = ("text",)
    example: ClassVar[Row] = {"text": "Hi"}
    span_type = "EMBEDDING"

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        super().__init__(engine_config, model_name)
        self._declared = read_sentence_config(engine_config.checkpoint, self.head)
        self._input = encoder_input(engine_config, self._declared, pairs=False)
        self._spec = cast(PoolingSpec, engine_config.pooling)
        self._width = self._spec.width(engine_config.footprint.hidden)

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
        if (params.dimensions or 0) > self._width:
            raise InputError(
                f"dimensions={params.dimensions} is more than the model's {self._width}."
            )
        if params.prompt_name is not None and params.prompt_name not in self._declared.prompts:
            raise InputError(
                f"The checkpoint declares no prompt named {params.prompt_name!r} (`prompt_name`). "
                f"{nearest(params.prompt_name, self._declared.prompts)}"
            )

    def begin(self, row: Row, params: EmbeddingParams, *, stream: bool = False) -> OutputProcessor:
        return self._embed([self._encode(self._text(row, "text"), params)], params, _first)

    def _prompt(self, params: EmbeddingParams) -> str:
        name = params.prompt_name
        return self._declared.default_prompt if name is None else self._declared.prompts[name]

    def _encode(self, text: str, params: EmbeddingParams) -> Encoded:
        return self._input.encode(text, prompt=self._prompt(params))

    def _embed(
        self,
        inputs: list[Encoded],
        params: EmbeddingParams,
        finish: Callable[[list[np.ndarray]], dict[str, Any]],
    ) -> OutputProcessor:
        whole = self._spec.include_prompt
        unpooled = 0 if whole else self._input.prefix_length(self._prompt(params))
        return Encoding(
            inputs, lambda rows: finish([self._shorten(v, params) for v in rows]), unpooled
        )

    def _shorten(self, vector: np.ndarray, params: EmbeddingParams) -> np.ndarray:
        """`dimensions` normalises again, as OpenAI's does. The checkpoint's `truncate_dim` does
        not, as in sentence-transformers."""
        head = vector[: params.dimensions or self._declared.truncate_dim]
        if params.normalize or (params.dimensions and self._spec.normalized):
            return head / max(np.linalg.norm(head), 1e-12)
        return head.copy()


def _first(vectors: list[np.ndarray]) -> dict[str, Any]:
    return {"embedding": vectors[0]}
