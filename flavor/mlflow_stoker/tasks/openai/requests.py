"""OpenAI's requests. A field that would change the answer is obeyed, or refused by name."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema

from ...errors import InputError
from ...params import MAX_SCHEMA_LENGTH, EmbeddingParams, SamplingParams
from ...text.cells import require_text
from ...validation import NOT_BOOLEAN, Count, Strict, validate

MAX_CHOICES = 128
MAX_INPUTS = 2048
MAX_MESSAGES = 4096
MAX_LOGPROBS = 20
MAX_TOOLS = 128

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), NOT_BOOLEAN]
Bias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]

# These fields are checked by hand, for the sake of the message. The schemas say what passes.
TEXT = {"type": "string", "minLength": 1}
_IDS = {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 1}
_TOKEN_ID: dict[str, Any] = {"pattern": "^[0-9]+$"}
_PART = {
    "type": "object",
    "required": ["type", "text"],
    "properties": {"type": {"const": "text"}, "text": {"type": "string"}},
}
_CONTENT = {"anyOf": [{"type": ["string", "null"]}, {"type": "array", "items": _PART}]}


def _one_or_more(*kinds: dict[str, Any]) -> WithJsonSchema:
    several = {"type": "array", "items": {"anyOf": [*kinds]}, "minItems": 1, "maxItems": MAX_INPUTS}
    return WithJsonSchema({"anyOf": [*kinds, several]})


class OpenAiRequest(Strict):
    # Fields that cannot change the answer here.
    inert: ClassVar[tuple[str, ...]] = ("model", "user")
    # Fields that we cannot obey, each with the value that asks for nothing.
    refused: ClassVar[dict[str, Any]] = {}

    @classmethod
    def columns(cls) -> tuple[str, ...]:
        return (*cls.model_fields, *cls.inert, *cls.refused)

    @classmethod
    def parse(cls, row: Mapping[str, Any]) -> Self:
        for name, neutral in cls.refused.items():
            if row.get(name) not in (None, neutral):
                raise InputError(f"`{name}` is not supported. Leave it out of the request.")
        fields = {k: v for k, v in row.items() if k not in cls.inert and k not in cls.refused}
        return validate(cls, fields, InputError, "field")


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationRequest(OpenAiRequest, SamplingParams):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), NOT_BOOLEAN] = 1
    logit_bias: Bias = Field(default_factory=dict, json_schema_extra={"propertyNames": _TOKEN_ID})
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self) -> dict[str, Any]:
        return self.model_dump(include=set(SamplingParams.model_fields), exclude_none=True)


class CompletionRequest(GenerationRequest):
    refused: ClassVar[dict[str, Any]] = {"suffix": "", "best_of": 1, "echo": False}

    prompt: Annotated[Any, _one_or_more(TEXT, _IDS)]
    logprobs: Alternatives | None = None


def _text_of(content: Any) -> str | None:
    """A message's content as one string. Parts are joined by line breaks."""
    if content is None:
        return None
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind != "text":
            raise ValueError(f"content of type {kind!r} is not supported, only 'text'")
    return "\n".join(require_text(part.get("text"), "content", allow_blank=True) for part in parts)


def _small(schema: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(schema)) > MAX_SCHEMA_LENGTH:
        raise ValueError(f"a schema may have at most {MAX_SCHEMA_LENGTH} characters")
    return schema


class Function(Strict):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: Annotated[dict[str, Any], AfterValidator(_small)] = Field(
        default_factory=lambda: {"type": "object", "properties": {}, "additionalProperties": False}
    )
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(BaseModel):
    """Clients send a response's message back whole, so other keys may come along."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, AfterValidator(_text_of), WithJsonSchema(_CONTENT)] = None
    tool_calls: list[ToolCall] | None = None


class NamedSchema(Strict):
    name: str = ""
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InputError(
                "`response_format` takes a `json_schema` if, and only if, that is its type."
            )
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class ChatRequest(GenerationRequest):
    inert: ClassVar[tuple[str, ...]] = (
        *OpenAiRequest.inert,
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
    )
    refused: ClassVar[dict[str, Any]] = {
        "audio": None,
        "function_call": "none",
        "functions": [],
        "modalities": ["text"],
        "moderation": None,
        "prediction": None,
        "reasoning_effort": None,
        "store": False,
        "verbosity": None,
        "web_search_options": None,
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True


class EmbeddingRequest(OpenAiRequest, EmbeddingParams):
    input: Annotated[Any, _one_or_more(TEXT)]
    encoding_format: Literal["float", "base64"] = "float"


def texts_or_tokens(value: Any, name: str) -> list[str | list[int]]:
    """`prompt` and `input` are a text, a list of ids, or a list of either."""

    def is_tokens(item: Any) -> bool:
        return isinstance(item, list) and bool(item) and all(type(id) is int for id in item)

    items = value if isinstance(value, list) and not is_tokens(value) else [value]
    if not 1 <= len(items) <= MAX_INPUTS:
        raise InputError(f"`{name}` has {len(items)} items, and must have from 1 to {MAX_INPUTS}.")
    names = [name] if len(items) == 1 else [f"{name}[{index}]" for index in range(len(items))]
    return [v if is_tokens(v) else require_text(v, n) for v, n in zip(items, names, strict=True)]
