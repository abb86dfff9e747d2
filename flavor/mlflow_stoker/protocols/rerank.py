"""Reranking, in the shape that Cohere, Jina and vLLM share."""

import uuid
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, WithJsonSchema

from ..errors import InputError
from ..model_info.checkpoint import Head
from ..params import Params
from ..preprocess.encoder_input import Encoded, collect_inputs
from ..preprocess.tokenizer import require_text
from ..services.encoding import Classifier, Encoding, require_ranker
from ..services.output_processor import OutputProcessor, Result
from ..validation import Count
from .route import MAX_INPUTS, Context, Kept, RequestBody, Route, mark_if_truncated

_MOST_REPEATED = 2**22  # characters of the query, which is read with each document
_TEXT = {"type": "string"}
_WRAPPED = {"type": "object", "required": ["text"], "properties": {"text": _TEXT}}
Document = Annotated[object, WithJsonSchema({"anyOf": [_TEXT, _WRAPPED]})]


class RerankRequest(RequestBody):
    inert: ClassVar[tuple[str, ...]] = (*RequestBody.inert, "priority")
    refused: ClassVar[dict[str, object]] = {"rank_fields": ["text"], "max_chunks_per_doc": 1}

    query: str
    documents: Annotated[list[Document], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: Count | None = None
    truncate_prompt_tokens: Kept | None = None


def begin_ranking(request: RerankRequest, context: Context[Params]) -> OutputProcessor:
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
    pairs = (_encode_pair(context.services.classifier, request, query, text) for text in texts)
    inputs = collect_inputs(pairs, "documents")
    tokens = sum(len(encoded.tokens) for encoded in inputs)

    def respond(outputs: list[np.ndarray]) -> Result:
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
            "model": context.model_name,
            "results": results[: request.top_n],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    return Encoding(inputs, respond)


def _encode_pair(ranker: Classifier, request: RerankRequest, query: str, text: str) -> Encoded:
    if request.max_tokens_per_doc:
        text = ranker.input.head(text, request.max_tokens_per_doc)
    if count := request.truncate_prompt_tokens:
        query, text = ranker.input.truncate_texts([query, text], count, ranker.prompt)
    return ranker.input.encode(query, text, prompt=ranker.prompt)


RERANK = Route(
    path="/v1/rerank",
    aliases=("/v2/rerank", "/rerank"),
    request=RerankRequest,
    begin=begin_ranking,
    keys=("id", "model", "results", "usage"),
    head=Head.CLASSIFY,
    check=require_ranker,
    Params=Params,
    name="text-ranking",
    span_type="RERANKER",
)
