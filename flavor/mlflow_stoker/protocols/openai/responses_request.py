"""The request of OpenAI's Responses API, and the chat request that it amounts to."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, field_validator

from ...errors import InputError
from ...preprocess.tokenizer import require_text
from ...validation import Count
from ..generating import (
    AS_MESSAGES,
    Callers,
    Echoed,
    TranslatedRequest,
    assistant_turn,
    for_chat,
    refuse_editing,
)
from .requests import (
    MAX_TOOLS,
    SERVICE_FIELDS,
    ChatRequest,
    Effort,
    Function,
    Name,
    NamedSchema,
    Nested,
    OpenAiRequest,
    StreamOptions,
)

_HISTORY = "Nothing is stored here: send the earlier items in `input`."


class TextPart(Echoed):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Content = Annotated[list[TextPart], BeforeValidator(_as_parts, str | list[TextPart])]


class ImagePart(Echoed):
    type: Literal["input_image"]
    image_url: str  # no file is stored here, so a `file_id` would not do
    detail: str | None = None


_Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Parts = Annotated[list[_Part], BeforeValidator(_as_parts, str | list[_Part])]


class InputMessage(Echoed):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class InputCall(Echoed):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class InputResult(Echoed):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts


class InputReasoning(Echoed):
    type: Literal["reasoning"]
    content: Content | None = None
    summary: Content | None = None


def _as_items(value: Any) -> Any:
    """`input` may be one question, and a message need not say that it is one."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    if any(isinstance(item, dict) and item.get("type") == "item_reference" for item in items):
        raise ValueError(f"an `item_reference` is not supported. {_HISTORY}")
    return [i | {"type": i.get("type") or "message"} if isinstance(i, dict) else i for i in items]


AnyItem = InputMessage | InputCall | InputResult | InputReasoning
Items = Annotated[
    list[Annotated[AnyItem, Field(discriminator="type")]],
    Field(min_length=1),
    AS_MESSAGES,
    BeforeValidator(_as_items, str | Annotated[list[AnyItem], Field(min_length=1), AS_MESSAGES]),
]


class FunctionTool(Function):
    type: Literal["function"]
    output_schema: dict[str, Any] | None = None  # of what the caller's own function returns
    defer_loading: bool | None = None  # there is no search for tools, so each is in the prompt
    allowed_callers: Callers | None = None
    asynchronous: bool | None = Field(None, alias="async")  # the model never waits for a call


class Namespace(Nested):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS)]


AnyTool = Annotated[FunctionTool | Namespace, Field(discriminator="type")]


class NamedFunction(Nested):
    type: Literal["function"]
    name: Name

    def as_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name}}


class AllowedFunctions(Nested):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedFunction], Field(max_length=MAX_TOOLS)]

    def as_chat(self) -> dict[str, Any]:
        allowed = {"mode": self.mode, "tools": [tool.as_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


class PlainFormat(Nested):
    type: Literal["text", "json_object"]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Nested):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(
        type="text"
    )
    verbosity: Literal["medium"] | None = None

    def as_chat(self) -> dict[str, Any]:
        if isinstance(self.format, PlainFormat):
            return {"type": self.format.type}
        return {"type": "json_schema", "json_schema": {"schema": self.format.definition}}


class Reasoning(Nested):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # the reasoning comes whole
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    experimental: Annotated[dict[str, Any], Field(max_length=0)] | None = None


class Compaction(Nested):
    type: Literal["compaction"]
    compact_threshold: Count | None = None  # with none, it is for what would not fit


class ImageOptions(Nested):
    context_compression: Literal["auto", "disabled"] = "auto"


class CacheOptions(Echoed):
    prewarm: Literal[False] | None = None


def _not_logprobs(name: str) -> str:
    """The rest are outputs that no reply has here."""
    if name.endswith("logprobs"):
        raise ValueError("/v1/chat/completions has log-probabilities")
    return name


class ResponsesRequest(TranslatedRequest):
    inert: ClassVar[tuple[str, ...]] = (
        *OpenAiRequest.inert,
        "max_tool_calls",  # it limits OpenAI's built-in tools
        "access_programs",
        "background_options",
        "client_metadata",
        "storage_routing",
        *(name for name in SERVICE_FIELDS if name != "prompt_cache_options"),
    )
    refused: ClassVar[dict[str, Any]] = {
        "background": False,
        "conversation": None,
        "moderation": None,
        "previous_response_id": None,
        "prompt": None,
        "top_logprobs": 0,
    }
    remedies: ClassVar[dict[str, str]] = {
        "conversation": _HISTORY,
        "previous_response_id": _HISTORY,
        "top_logprobs": "/v1/chat/completions has log-probabilities.",
    }

    input: Items
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[AnyTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[Annotated[str, AfterValidator(_not_logprobs)]] = Field(default_factory=list)
    context_management: list[Compaction] = Field(default_factory=list)
    image: ImageOptions | None = None
    prompt_cache_options: CacheOptions | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    stream_options: StreamOptions = StreamOptions()

    @field_validator("tools", mode="before")
    @classmethod
    def _only_functions(cls, tools: Any) -> Any:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("type") not in (None, "function", "namespace"):
                raise ValueError(f"only 'function' is supported, and not {tool['type']!r:.80}")
        return tools

    def functions(self) -> Iterator[tuple[str, Namespace | None, FunctionTool]]:
        """Each with the name that the model knows it by."""
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from ((f"{tool.name}.{inner.name}", tool, inner) for inner in tool.tools)
            else:
                yield tool.name, None, tool

    def check_context(self, tokens: int) -> None:
        for entry in self.context_management:
            refuse_editing(tokens, entry.compact_threshold or tokens, "tokens")

    def chat_request(self) -> ChatRequest:
        if self.max_tokens and self.max_output_tokens not in (None, self.max_tokens):
            raise InputError("`max_tokens` and `max_output_tokens` disagree. Send only one.")
        functions = []
        for name, namespace, tool in self.functions():
            about = filter(None, [namespace and namespace.description, tool.description])
            named = {"name": name, "description": "\n\n".join(map(str, about)) or None}
            functions.append(tool.model_dump(include=set(Function.model_fields)) | named)
        choice = self.tool_choice
        fields = self.as_chat(
            messages=self._turns(),
            max_tokens=self.max_output_tokens,
            tools=[{"type": "function", "function": function} for function in functions],
            tool_choice=choice if isinstance(choice, str) else choice.as_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.as_chat(),
            reasoning_effort=self.reasoning.effort,
            truncate_prompt_tokens=-1 if self.truncation == "auto" else None,
        )
        return ChatRequest.parse(fields)

    def _turns(self) -> list[dict[str, Any]]:
        turns: list[dict[str, Any]] = []
        names: dict[str, str] = {}  # by call: some templates ask whose result a result is
        asked = [at for at, item in enumerate(self.input) if getattr(item, "role", "") == "user"]
        kept_from = asked[-1] if asked and self.reasoning.context == "current_turn" else 0
        for at, item in enumerate(self.input):
            if isinstance(item, InputReasoning) and at < kept_from:
                continue
            if isinstance(item, InputCall):
                names[item.call_id] = name = ".".join(filter(None, [item.namespace, item.name]))
                call = {
                    "id": item.call_id,
                    "function": {"name": name, "arguments": item.arguments},
                }
                assistant_turn(turns)["tool_calls"].append(call)
            elif isinstance(item, InputResult):
                about = {"tool_call_id": item.call_id, "name": names.get(item.call_id)}
                turns.append(
                    {"role": "tool", "content": list(map(_chat_part, item.output)), **about}
                )
            elif isinstance(item, InputReasoning):
                assistant_turn(turns)["reasoning_content"] = _text(
                    item.content or item.summary or []
                )
            elif item.role == "user" and any(isinstance(p, ImagePart) for p in item.content):
                turns.append({"role": "user", "content": list(map(_chat_part, item.content))})
            elif item.role == "assistant":
                assistant_turn(turns)["content"].append(_text(item.content))
            else:
                turns.append({"role": item.role, "content": _text(item.content)})
        if turns[-1]["role"] == "user" and isinstance(turns[-1]["content"], str):
            require_text(turns[-1]["content"], "input")
        if self.instructions:  # many templates allow only one system message
            own = [turns.pop(0)["content"]] if turns[0]["role"] in ("system", "developer") else []
            turns.insert(0, {"role": "system", "content": "\n\n".join([self.instructions, *own])})
        return for_chat(turns)


def _chat_part(part: TextPart | ImagePart) -> dict[str, Any]:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}


def _text(parts: Sequence[TextPart | ImagePart]) -> str:
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    if len(texts) < len(parts):
        raise InputError("An `input_image` can be only in a user's message or a function's output.")
    return "\n".join(texts)
