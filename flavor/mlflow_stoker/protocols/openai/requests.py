"""OpenAI's requests. A field that would change the answer is obeyed, or refused by name."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema, model_validator

from ...errors import InputError
from ...generation.grammar import choice_grammar, regex_grammar, schema_grammar
from ...params import MAX_SCHEMA_LENGTH, EmbeddingParams, JsonObject, SamplingParams, Schema
from ...preprocess.multimodal import ImagePart
from ...preprocess.tokenizer import require_text
from ...validation import NOT_BOOLEAN, Count, Strict, validate

MAX_CHOICES = 128
MAX_INPUTS = 2048
MAX_MESSAGES = 4096
MAX_LOGPROBS = 20
MAX_TOOLS = 128
MAX_TOOLS_LENGTH = 1_000_000  # characters of all their schemas
MAX_DEPTH = 64  # of a schema
MAX_ECHOED = 2_000_000  # log-probabilities of prompts in one answer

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
Kept = Count | Literal[-1]  # tokens of an input, where -1 is as many as fit
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Pattern = Annotated[str, Field(max_length=MAX_SCHEMA_LENGTH)]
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
_IMAGE_URL = {"type": "object", "required": ["url"], "properties": {"url": {"type": "string"}}}
_IMAGE_PART = {
    "type": "object",
    "required": ["type", "image_url"],
    "properties": {"type": {"const": "image_url"}, "image_url": _IMAGE_URL},
}
_PARTS = {"type": "array", "items": {"anyOf": [_PART, _IMAGE_PART]}}
_CONTENT = {"anyOf": [{"type": ["string", "null"]}, _PARTS]}


def _one_or_more(*kinds: dict[str, Any]) -> WithJsonSchema:
    several = {"type": "array", "items": {"anyOf": [*kinds]}, "minItems": 1, "maxItems": MAX_INPUTS}
    return WithJsonSchema({"anyOf": [*kinds, several]})


class OpenAiRequest(Strict):
    # Fields that cannot change the answer here.
    inert: ClassVar[tuple[str, ...]] = ("model", "user")
    # Fields that we cannot obey, each with the value that asks for nothing.
    refused: ClassVar[dict[str, Any]] = {}
    remedies: ClassVar[dict[str, str]] = {}  # for those that cannot just be left out

    @classmethod
    def columns(cls) -> tuple[str, ...]:
        return (*cls.model_fields, *cls.inert, *cls.refused)

    @classmethod
    def parse(cls, row: Mapping[str, Any]) -> Self:
        for name, neutral in cls.refused.items():
            if row.get(name) not in (None, neutral):
                remedy = cls.remedies.get(name, "Leave it out of the request.")
                raise InputError(f"`{name}` is not supported. {remedy}")
        fields = {k: v for k, v in row.items() if k not in cls.inert and k not in cls.refused}
        return validate(cls, fields, InputError, "field")


class Nested(Strict):
    """An object inside a request. As at the top, a null field is one that was not given."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return (
            {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value
        )


class StreamOptions(Nested):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding, which clients discard


class StructuredOutputs(Nested):
    """As vLLM has them."""

    definition: Schema | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: Pattern | None = None
    choice: Annotated[list[Pattern], Field(min_length=1, max_length=MAX_INPUTS)] | None = None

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
        return schema_grammar('{"type": "object"}' if self.definition is None else self.definition)


class SamplingRequest(OpenAiRequest, SamplingParams):
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1), NOT_BOOLEAN] | None = None
    stream: bool = False
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    def sampling(self) -> dict[str, Any]:
        """To other servers, `top_p=0` keeps the likeliest token alone, and `top_k=-1` is off."""
        given = self.model_dump(include=set(SamplingParams.model_fields), exclude_none=True)
        if self.top_k == -1:
            given["top_k"] = 0
        if self.top_p == 0:
            given |= {"top_p": 1, "top_k": 1}
        return given


class GenerationRequest(SamplingRequest):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), NOT_BOOLEAN] = 1
    logit_bias: Bias = Field(default_factory=dict, json_schema_extra={"propertyNames": _TOKEN_ID})
    stream_options: StreamOptions = StreamOptions()
    structured_outputs: StructuredOutputs | None = None
    truncate_prompt_tokens: Kept | None = None

    def grammar(self, json_schema: str | None) -> str | None:
        """What the answer is held to. `json_schema` is the param, which may be a default."""
        if self.structured_outputs is None:
            return None if json_schema is None else schema_grammar(json_schema)
        if self.json_schema is not None:
            raise InputError("Send `structured_outputs` or `json_schema`, and not both.")
        return self.structured_outputs.grammar()


class CompletionRequest(GenerationRequest):
    refused: ClassVar[dict[str, Any]] = {"suffix": "", "best_of": 1}

    prompt: Annotated[Any, _one_or_more(TEXT, _IDS)]
    max_tokens: Annotated[int, Field(ge=0), NOT_BOOLEAN] | None = None
    logprobs: Alternatives | None = None
    echo: bool = False

    def sampling(self) -> dict[str, Any]:
        """To score a prompt alone is not to generate, so it is not a value of the param."""
        if self.max_tokens == 0 and not self.echo:
            raise InputError("`max_tokens` must be at least 1, unless `echo` is true.")
        return super().sampling() | ({"max_tokens": 1} if self.max_tokens == 0 else {})


def _content_of(content: Any) -> str | list[Any] | None:
    """A message's content as one string, unless it has images. Texts that follow one another are
    joined by line breaks."""
    if content is None:
        return None
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    found: list[Any] = []
    for kind, run in groupby(
        parts, lambda p: p.get("type") if isinstance(p, dict) else type(p).__name__
    ):
        if kind in ("text", "refusal"):
            texts = (require_text(part.get(kind), "content", allow_blank=True) for part in run)
            found.append("\n".join(texts))
        elif kind == "image_url":
            found += map(_image_of, run)
        else:
            raise ValueError(
                f"content of type {kind!r} is not supported, only 'text' and 'image_url'"
            )
    return "".join(found) if all(isinstance(part, str) for part in found) else found


def _image_of(part: dict[str, Any]) -> ImagePart:
    given = part.get("image_url")
    image = given if isinstance(given, dict) else {"url": given}
    if not isinstance(image.get("url"), str):
        raise ValueError("an `image_url` needs a `url`, which is a base64 `data:` URL")
    if image.get("detail") not in (None, "auto", "high", "original"):
        raise ValueError(
            "an `image_url`'s `detail` can be only 'auto', 'high' or 'original'. For less, shrink "
            "the image, or load the model with `image_options`"
        )
    return ImagePart(image["url"], "image_url")


def _no_parameters() -> dict[str, Any]:
    return {"type": "object", "properties": {}, "additionalProperties": False}


def _small(schema: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if len(level) > MAX_SCHEMA_LENGTH:
            break
    if 0 < len(level) <= MAX_SCHEMA_LENGTH:
        raise ValueError(f"a schema may be nested at most {MAX_DEPTH} levels deep")
    if level or len(json.dumps(schema)) > MAX_SCHEMA_LENGTH:
        raise ValueError(f"a schema may have at most {MAX_SCHEMA_LENGTH} characters")
    return schema


SmallSchema = Annotated[dict[str, Any], AfterValidator(_small)]
Name = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]


class Function(Nested):
    name: Name
    description: str | None = None
    parameters: Annotated[SmallSchema, AfterValidator(lambda given: given or _no_parameters())] = (
        Field(default_factory=_no_parameters)
    )
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Allowed(Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)]


class AllowedTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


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

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[Any, AfterValidator(_content_of), WithJsonSchema(_CONTENT)] = None
    tool_calls: list[ToolCall] | None = None
    function_call: CalledFunction | None = None
    audio: None = None  # no earlier reply is stored


class NamedSchema(Nested):
    name: str = ""
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    definition: SmallSchema = Field(alias="schema")


class ResponseFormat(Nested):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: SmallSchema | Pattern | None = None  # where huggingface_hub puts a schema or a regex

    def grammar(self) -> str | None:
        given = self.json_schema.definition if self.json_schema else self.value
        if self.json_schema and (self.type != "json_schema" or self.value is not None):
            raise InputError(
                "`response_format` takes a `json_schema` only if that is its type, and then "
                "no `value`."
            )
        if given is None and self.type in ("text", "json_object"):
            return None if self.type == "text" else schema_grammar('{"type": "object"}')
        if given is None or self.type == "text" or (self.type == "regex" and type(given) is dict):
            needs = {"text": "no `value`", "json_schema": "a `json_schema`", "json": "a `value`"}
            needed = needs.get(self.type, "text as its `value`")
            raise InputError(f"A `response_format` of type {self.type!r} takes {needed}.")
        text = given if isinstance(given, str) else json.dumps(given)
        return regex_grammar(text) if self.type == "regex" else schema_grammar(text)


class ChatRequest(GenerationRequest):
    inert: ClassVar[tuple[str, ...]] = (
        *OpenAiRequest.inert,
        "metadata",
        "prediction",  # it only speeds an answer up
        *SERVICE_FIELDS,
    )
    refused: ClassVar[dict[str, Any]] = {
        "audio": None,
        "modalities": ["text"],
        "moderation": None,
        "verbosity": "medium",
        "web_search_options": None,
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Function], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    function_call: Literal["none", "auto"] | Function | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: JsonObject | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def grammar(self, json_schema: str | None) -> str | None:
        if not (grammar := self.response_format and self.response_format.grammar()):
            return super().grammar(json_schema)
        if self.structured_outputs:
            raise InputError("Send `structured_outputs` or `response_format`, and not both.")
        return grammar


class EmbeddingRequest(OpenAiRequest, EmbeddingParams):
    input: Annotated[Any, _one_or_more({"type": "string"}, _IDS)]
    truncate_prompt_tokens: Kept | None = None
    encoding_format: Literal["float", "base64"] = "float"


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
