"""What OpenAI's routes share: fields, and the envelope, usage and chunks of a generation."""

import time
import uuid
from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, WithJsonSchema

from ...engine.events import Delta, Finished
from ...engine.job import Job
from ...errors import InputError
from ...generation.detokenizer import TokenBytes
from ...generation.generator import JobOptions
from ...generation.grammar import choice_grammar, regex_grammar, schema_grammar
from ...params import MAX_SCHEMA_LENGTH, CompletionParams, LongText, Schema, SmallSchema
from ...preprocess.prompts import Prompt
from ...preprocess.tokenizer import require_text
from ...services.output_processor import OutputProcessor, Result
from ...validation import NOT_BOOLEAN, Nested
from ..generating import ANY_OBJECT, SamplingRequest
from ..route import MAX_INPUTS, Context, Kept

MAX_CHOICES = 128
MAX_LOGPROBS = 20
LEAST_LOGPROB = -9999.0  # OpenAI's value for minus infinity, which JSON lacks
RESPONSE_KEYS = ("id", "object", "created", "model", "choices", "usage")

# They steer OpenAI's own service, and cannot change an answer.
SERVICE_FIELDS = (
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
)

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), NOT_BOOLEAN]
Bias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
_TOKEN_ID: dict[str, Any] = {"pattern": "^[0-9]+$"}


def texts_or_ids(text: dict[str, Any]) -> WithJsonSchema:
    """The schema of what `texts_or_tokens` takes. It is checked by hand, for the message's sake."""
    kinds = [text, {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 1}]
    several = {"type": "array", "items": {"anyOf": kinds}, "minItems": 1, "maxItems": MAX_INPUTS}
    return WithJsonSchema({"anyOf": [*kinds, several]})


def texts_or_tokens(value: Any, name: str, *, some_blank: bool = False) -> list[str | list[int]]:
    """`prompt` and `input` are a text, a list of ids, or a list of either.

    With `some_blank`, texts may be blank as long as not all are.
    """

    def is_tokens(item: Any) -> bool:
        return isinstance(item, list) and bool(item) and all(type(id) is int for id in item)

    items = value if isinstance(value, list) and not is_tokens(value) else [value]
    if not 1 <= len(items) <= MAX_INPUTS:
        raise InputError(f"`{name}` has {len(items)} items, and must have from 1 to {MAX_INPUTS}.")
    names = [name] if len(items) == 1 else [f"{name}[{index}]" for index in range(len(items))]
    blank = some_blank and any(not isinstance(item, str) or item.strip() for item in items)
    return [
        item if is_tokens(item) else require_text(item, name, allow_blank=blank)
        for item, name in zip(items, names, strict=True)
    ]


class NamedSchema(Nested):
    name: str = ""
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    definition: SmallSchema = Field(alias="schema")


class StreamOptions(Nested):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding, which clients discard


class StructuredOutputs(Nested):
    """As vLLM has them."""

    definition: Schema | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: LongText | None = None
    choice: Annotated[list[LongText], Field(min_length=1, max_length=MAX_INPUTS)] | None = None

    def grammar(self) -> str:
        if len(self.model_fields_set) != 1:
            raise InputError(
                "`structured_outputs` takes one of json, json_object, regex and choice."
            )
        if self.choice is not None:
            if sum(map(len, self.choice)) > MAX_SCHEMA_LENGTH:
                raise InputError(f"`choice` may have {MAX_SCHEMA_LENGTH} characters in all.")
            return choice_grammar(self.choice)
        if self.regex is not None:
            return regex_grammar(self.regex)
        return schema_grammar(ANY_OBJECT if self.definition is None else self.definition)


class GenerationRequest(SamplingRequest):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), NOT_BOOLEAN] = 1
    logit_bias: Bias = Field(default_factory=dict, json_schema_extra={"propertyNames": _TOKEN_ID})
    stream_options: StreamOptions = StreamOptions()
    structured_outputs: StructuredOutputs | None = None
    truncate_prompt_tokens: Kept | None = None

    @abstractmethod
    def alternatives(self) -> int | None:
        """How many are listed beside each token. None if no log-probabilities are wanted."""

    def grammar(self, json_schema: str | None) -> str | None:
        if self.structured_outputs is None:
            return super().grammar(json_schema)
        if self.json_schema is not None:
            raise InputError("Send `structured_outputs` or `json_schema`, and not both.")
        return self.structured_outputs.grammar()

    def job_options(self, params: CompletionParams, *, stream: bool) -> JobOptions:
        logprobs = self.alternatives()
        return replace(
            super().job_options(params, stream=stream),
            n=self.n,
            deltas=stream or logprobs is not None,
            logprobs=logprobs,
            logit_bias=self.logit_bias,
        )


class OpenAiOutputProcessor(OutputProcessor):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    jobs: list[Job]

    def __init__(
        self, request: GenerationRequest, context: Context, prompts: list[Prompt], jobs: list[Job]
    ) -> None:
        unasked = request.truncate_prompt_tokens is None
        super().__init__(jobs, truncated=unasked * sum(prompt.truncated for prompt in prompts))
        self.choices = request.n  # for each prompt
        self._generator = context.services.generator
        self.with_logprobs = jobs[0].request.sampling.logprobs is not None
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self._with_usage = request.stream_options.include_usage
        self._header: Result = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": context.model_name,
        }

    @property
    def token_bytes(self) -> TokenBytes:
        return self._generator.token_bytes

    @abstractmethod
    def choice(self, key: int, end: Finished) -> Result:
        """A choice of the whole response, less its index."""

    @abstractmethod
    def pieces(self, key: int, event: Delta | Finished) -> list[Result]:
        """The choices of the chunks that an event gives rise to, less their index."""

    def feed(self, key: int, event: Delta | Finished) -> list[Result]:
        super().feed(key, event)
        header = {**self._header, "object": self.chunk_object}
        chunks: list[Result] = [
            {**header, "choices": [{"index": key, **p}]} for p in self.pieces(key, event)
        ]
        if self.done and self._with_usage:
            chunks.append({**header, "choices": [], "usage": self._usage()})
        return chunks

    def result(self) -> Result:
        choices = [{"index": key, **self.choice(key, end)} for key, end in enumerate(self.finished)]
        whole: Result = {"object": self.whole_object, "choices": choices, "usage": self._usage()}
        return self._header | whole

    def _usage(self) -> Result:
        cached = sum(end.cached_tokens for end in self.finished[:: self.choices])
        generated = sum(end.completion_tokens for end in self.finished)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
