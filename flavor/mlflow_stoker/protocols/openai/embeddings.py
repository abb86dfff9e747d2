"""The `llm/v1/embeddings` task."""

import base64
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ...errors import InputError, TooLongError
from ...params import EmbeddingParams
from ...preprocess.encoder_input import Encoded, collect_inputs
from ...preprocess.truncation import TOO_LONG
from ...services.output_processor import OutputProcessor, Row
from ...tasks.columns import TRUNCATED, Inputs, optional
from ...tasks.embed import FeatureExtraction
from ...tasks.task import Task
from ..route import Route, mark_if_truncated
from .requests import EmbeddingRequest, texts_or_tokens


class Embeddings(FeatureExtraction):
    name = "llm/v1/embeddings"
    Params = EmbeddingParams  # type: ignore[assignment]
    required = ("input",)
    optional = tuple(name for name in EmbeddingRequest.columns() if name != "input")
    example: ClassVar[Row] = {"input": "Hi"}
    route = Route(
        "/v1/embeddings", EmbeddingRequest, ("object", "model", "data", "usage"), vectors=True
    )
    tabular = False
    start = Task.start

    @classmethod
    def inputs(cls, params: Any) -> Inputs:
        return Inputs(cls.required, cls.optional)

    @classmethod
    def outputs(cls, params: Any) -> pa.Schema:
        item = {"object": pa.string(), "index": pa.int64(), "embedding": pa.list_(pa.float64())}
        data = pa.list_(pa.struct([*item.items(), optional(TRUNCATED, pa.bool_())]))
        usage = pa.struct({"prompt_tokens": pa.int64(), "total_tokens": pa.int64()})
        head = dict.fromkeys(("object", "model"), pa.string())
        return pa.schema(head | {"data": data, "usage": usage})

    @classmethod
    def may_truncate(cls, truncation: str | None) -> bool:
        return False  # each item of `data` says so itself

    def check_storable(self, row: Row) -> None:
        if row.get("encoding_format") == "base64":
            raise InputError("Batch results hold vectors as numbers. Leave out `encoding_format`.")

    def begin(self, row: Row, params: EmbeddingParams, *, stream: bool = False) -> OutputProcessor:
        request = EmbeddingRequest.parse(row)
        params = params.overridden(request.model_dump(include=set(EmbeddingParams.model_fields)))
        self.check_params(params)
        inputs = collect_inputs(self._inputs(request, params), "input")
        tokens = sum(len(encoded.tokens) for encoded in inputs)

        def respond(vectors: list[np.ndarray]) -> dict[str, Any]:
            data = [
                {"object": "embedding", "index": index, "embedding": _format(vector, request)}
                | mark_if_truncated(inputs[index].truncated)
                for index, vector in enumerate(vectors)
            ]
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return {"object": "list", "data": data, "model": self.model_name, "usage": usage}

        return self._embedder.embed(inputs, params, respond)

    def _inputs(self, request: EmbeddingRequest, params: EmbeddingParams) -> Iterator[Encoded]:
        for index, item in enumerate(texts_or_tokens(request.input, "input", some_blank=True)):
            text = item if isinstance(item, str) else self._embedder.input.text_of(item)
            if text is None:
                raise InputError(
                    "`input` has token ids that this model's tokenizer would not write, with its "
                    "special tokens, for any text. Send text, or ids from /tokenize. LangChain "
                    "sends OpenAI's ids unless you set check_embedding_ctx_length=False."
                )
            if count := request.truncate_prompt_tokens:
                (text,) = self._embedder.input.truncate_texts(
                    [text], count, self._embedder.prompt(params)
                )
            if (encoded := self._embedder.encode(text, params)).truncated and not count:
                self._check_cut(index)
            yield encoded

    def _check_cut(self, index: int) -> None:
        """MLflow's callers get the mark, which the signature declares."""


class EmbeddingsRoute(Embeddings):
    """OpenAI's API refuses a long input, and its clients show no mark on one that was cut."""

    def _check_cut(self, index: int) -> None:
        if self.services.config.settings.truncation is None:
            raise TooLongError(
                f"{TOO_LONG} `input[{index}]` has more than max_context="
                f"{self.services.config.plan.max_context} tokens. Shorten it or, to have it cut, "
                "send `truncate_prompt_tokens` or serve with `truncation` set to 'left' or 'right'."
            )


def _format(vector: np.ndarray, request: EmbeddingRequest) -> str | list[float]:
    if request.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
