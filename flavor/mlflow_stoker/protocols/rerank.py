"""Reranking, in the shape that Cohere, Jina and vLLM share. It is a route, not a logged task."""

import uuid
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, WithJsonSchema

from ..errors import InputError
from ..params import Params
from ..preprocess.encoder_input import collect_inputs
from ..preprocess.tokenizer import require_text
from ..services.encoding import Encoding
from ..services.output_processor import OutputProcessor, Row
from ..tasks.classify import TextRanking
from ..tasks.task import Task
from ..validation import Count
from .openai.requests import MAX_INPUTS, Kept, OpenAiRequest
from .route import Route, mark_if_truncated

_MOST_REPEATED = 2**22  # characters of the query, which is read with each document
_TEXT = {"type": "string"}
_WRAPPED = {"type": "object", "required": ["text"], "properties": {"text": _TEXT}}
Document = Annotated[Any, WithJsonSchema({"anyOf": [_TEXT, _WRAPPED]})]


class RerankRequest(OpenAiRequest):
    inert: ClassVar[tuple[str, ...]] = (*OpenAiRequest.inert, "priority")
    refused: ClassVar[dict[str, Any]] = {"rank_fields": ["text"], "max_chunks_per_doc": 1}

    query: str
    documents: Annotated[list[Document], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: Count | None = None
    truncate_prompt_tokens: Kept | None = None


class Rerank(TextRanking):
    route = Route(
        "/v1/rerank",
        RerankRequest,
        ("id", "model", "results", "usage"),
        aliases=("/v2/rerank", "/rerank"),
    )
    tabular = False
    start = Task.start

    def begin(self, row: Row, params: Params, *, stream: bool = False) -> OutputProcessor:
        request = RerankRequest.parse(row)
        query = require_text(request.query, "query")
        texts = [
            require_text(
                item.get("text") if isinstance(item, dict) else item,
                f"documents[{index}]",
                allow_blank=True,
            )
            for index, item in enumerate(request.documents)
        ]
        if not any(text.strip() for text in texts):
            require_text(texts[0], "documents[0]")
        if (repeated := len(query) * (len(texts) - 1)) > _MOST_REPEATED:
            raise InputError(
                f"The `query` is repeated for each document, which makes {repeated:,} characters, "
                f"and the limit is {_MOST_REPEATED:,}. Shorten it, or send fewer `documents`."
            )
        pairs = (self._cut(request, query, text) for text in texts)
        inputs = collect_inputs((self._classifier.encode(*pair) for pair in pairs), "documents")
        tokens = sum(len(encoded.tokens) for encoded in inputs)

        def respond(outputs: list[np.ndarray]) -> dict[str, Any]:
            """Clients take a score to be from 0 to 1, whatever the checkpoint's activation."""
            logits = np.stack(outputs).ravel()
            scores = torch.from_numpy(logits).double().sigmoid().tolist()
            results = [
                {"index": index, "relevance_score": scores[index]}
                | ({"document": {"text": texts[index]}} if request.return_documents else {})
                | mark_if_truncated(inputs[index].truncated)
                for index in np.argsort(-logits, kind="stable").tolist()
            ]
            return {
                "id": f"rerank-{uuid.uuid4().hex}",
                "model": self.model_name,
                "results": results[: request.top_n],
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }

        return Encoding(inputs, respond)

    def _cut(self, request: RerankRequest, query: str, text: str) -> list[str]:
        if request.max_tokens_per_doc:
            text = self._classifier.input.head(text, request.max_tokens_per_doc)
        if count := request.truncate_prompt_tokens:
            return self._classifier.input.truncate_texts(
                [query, text], count, self._classifier.prompt
            )
        return [query, text]
