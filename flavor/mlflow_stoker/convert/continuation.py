"""Tokens in and tokens out, as for `generate`. It is in no catalog: a converted model runs it to
answer as transformers' pipeline did, which tokenizes and decodes in its own way."""

from typing import ClassVar, cast

import pyarrow as pa

from ..engine.events import Delta, Finished
from ..engine.job import Job
from ..errors import InputError
from ..generation.decoding import check_search
from ..generation.generator import JobOptions
from ..generation.grammar import schema_grammar
from ..model_info.checkpoint import Head
from ..params import CompletionParams, GenerationParams
from ..preprocess.tokenizer import encode_text, require_text
from ..preprocess.truncation import clip
from ..services.output_processor import OutputProcessor, Result, Row
from ..services.services import Services
from ..tasks.columns import Inputs
from ..tasks.task import Task
from ..validation import Count


class ContinuationParams(CompletionParams):
    num_beams: Count | None = None


class Continuation(Task[ContinuationParams]):
    name = "text-generation"
    head = Head.GENERATE
    Params = ContinuationParams
    # As in `generate`, `max_length` counts the tokens that the reply follows.
    columns = Inputs(("prompt",), ("max_length",))
    example: ClassVar[Row] = {"prompt": "Hi", "max_length": 4}
    span_type = "LLM"

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        self._generator = services.generator

    @classmethod
    def outputs(cls, params: ContinuationParams) -> pa.Schema:
        return pa.schema(dict.fromkeys(("prompt_ids", "ids"), pa.list_(pa.int64())))

    def check_params(self, params: ContinuationParams) -> None:
        self._generator.check_params(params)
        check_search(GenerationParams.of(params.given()))

    def begin(
        self, row: Row, params: ContinuationParams, *, stream: bool = False
    ) -> OutputProcessor:
        renderer = self._generator.renderer
        text = require_text(row.get("prompt"), "prompt", allow_blank=True)
        text = clip(text, renderer.max_context, renderer.side)
        tokens = encode_text(renderer.backend, text, special=True).ids
        prompt = renderer.tokens(tokens, params.max_tokens)
        if limit := cast(int | None, row.get("max_length")):
            if (room := limit - (len(prompt.tokens) if prompt.continued else 1)) < 1:
                raise InputError(f"The prompt alone has max_length={limit} tokens or more.")
            params = params.model_copy(
                update={"max_tokens": min(room, renderer.room_after(prompt))}
            )
        grammar = None if params.json_schema is None else schema_grammar(params.json_schema)
        (job,) = self._generator.jobs([prompt], params, JobOptions(deltas=True, grammar=grammar))
        return _Tokens(job, truncated=prompt.truncated)


class _Tokens(OutputProcessor):
    def __init__(self, job: Job, *, truncated: bool) -> None:
        super().__init__([job], truncated=truncated)
        self._ids: list[int] = []

    def feed(self, key: int, event: Delta | Finished) -> list[Result]:
        if isinstance(event, Delta):
            self._ids.append(event.token.id)
        return super().feed(key, event)

    def result(self) -> Result:
        return {"prompt_ids": list(self.jobs[0].request.tokens), "ids": self._ids}
