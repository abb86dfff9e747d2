"""What chat and completions share: the envelope, usage, and the order of a stream's chunks."""

import time
import uuid
from abc import abstractmethod
from copy import copy
from typing import Any, ClassVar

import pyarrow as pa

from ...engine.events import Delta, Finished
from ...engine.job import Job
from ...errors import InputError
from ...generation.generator import Generator, require_language_model
from ...generation.token_bytes import TokenBytes
from ...model_info.checkpoint import Checkpoint, Head
from ...model_info.engine_config import EngineConfig
from ...params import CompletionParams
from ...preprocess.prompts import Prompt, Renderer
from ...services.output_processor import OutputProcessor, Row
from ...tasks.task import Task
from .requests import GenerationRequest

LEAST_LOGPROB = -9999.0  # OpenAI's value for minus infinity, which JSON lacks
RESPONSE_KEYS = ("id", "object", "created", "model", "choices", "usage")


class ChoosesAdapter(Task):
    """A request whose `model` is the name of an adapter gets that, and its reply says so."""

    def start(self, row: Row, params: Any, *, stream: bool = False) -> OutputProcessor:
        for adapter in self.services.config.adapters:
            if row.get("model") == adapter.name:
                named = copy(self)
                named.model_name = adapter.name
                return named.begin(row, params.overridden({"adapter": adapter.name}), stream=stream)
        return self.begin(row, params, stream=stream)


class OpenAiGeneration(ChoosesAdapter):
    head = Head.GENERATE
    tabular = False
    streams = True
    span_type = "LLM"
    columns_only = ("stop",)  # OpenAI's is either a string or a list
    unrepeatable = ("id", "created")

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        super().__init__(engine_config, model_name)
        self.generator = Generator(engine_config, may_sample=True)
        self.token_bytes = TokenBytes(self.generator.renderer.backend)

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require_language_model(checkpoint)

    def check_params(self, params: CompletionParams) -> None:
        self.generator.check_adapter(params)

    @classmethod
    @abstractmethod
    def answer(cls, params: Any) -> dict[str, pa.DataType]:
        """What a choice holds."""

    @classmethod
    def outputs(cls, params: Any) -> pa.Schema:
        choice = {"index": pa.int64(), "finish_reason": pa.string(), **cls.answer(params)}
        usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), pa.int64())
        head = dict.fromkeys(("object", "model", "id"), pa.string()) | {"created": pa.int64()}
        return pa.schema(head | {"choices": pa.list_(pa.struct(choice)), "usage": pa.struct(usage)})

    def check_storable(self, row: Row) -> None:
        if row.get("logprobs") is not None and row["logprobs"] is not False:
            raise InputError("Batch results have no column for `logprobs`. Use `predict` for them.")

    def renderer(self, request: GenerationRequest) -> Renderer:
        renderer, count = self.generator.renderer, request.truncate_prompt_tokens
        return (
            renderer
            if count is None
            else renderer.with_left_truncation(None if count == -1 else count)
        )

    def jobs(
        self,
        request: GenerationRequest,
        prompts: list[Prompt],
        params: CompletionParams,
        *,
        stream: bool,
        logprobs: int | None,
        deltas: bool = False,
        **options: Any,
    ) -> list[Job]:
        if request.stream and not stream:
            raise InputError(
                "`stream` is not possible in this call. Use `predict_stream`, or the /v1 "
                "routes of `stoker serve`."
            )
        return self.generator.jobs(
            prompts,
            params.model_copy(update={"json_schema": None}),  # it is in the caller's grammar
            choices=request.n,
            deltas=deltas or stream or logprobs is not None,
            logit_bias=request.logit_bias,
            logprobs=logprobs,
            cache_salt=request.cache_salt,
            **options,
        )


class OpenAiOutputProcessor(OutputProcessor):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        task: OpenAiGeneration,
        request: GenerationRequest,
        prompts: list[Prompt],
        jobs: list[Job],
    ) -> None:
        unasked = request.truncate_prompt_tokens is None
        super().__init__(jobs, truncated=unasked * sum(prompt.truncated for prompt in prompts))
        self._choices = request.n
        self.token_bytes = task.token_bytes
        self.with_logprobs = jobs[0].request.sampling.logprobs is not None
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self._with_usage = request.stream_options.include_usage
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": task.model_name,
        }

    @abstractmethod
    def choice(self, key: int, end: Finished) -> dict[str, Any]:
        """A choice of the whole response, less its index."""

    @abstractmethod
    def pieces(self, key: int, event: Delta | Finished) -> list[dict[str, Any]]:
        """The choices of the chunks that an event gives rise to, less their index."""

    def feed(self, key: int, event: Delta | Finished) -> list[dict[str, Any]]:
        super().feed(key, event)
        header = {**self._header, "object": self.chunk_object}
        chunks = [{**header, "choices": [{"index": key, **p}]} for p in self.pieces(key, event)]
        if self.done and self._with_usage:
            chunks.append({**header, "choices": [], "usage": self._usage()})
        return chunks

    def result(self) -> dict[str, Any]:
        choices = [{"index": key, **self.choice(key, end)} for key, end in enumerate(self.finished)]
        return {
            **self._header,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def _usage(self) -> dict[str, Any]:
        cached = sum(end.cached_tokens for end in self.finished[:: self._choices])
        generated = sum(end.completion_tokens for end in self.finished)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
