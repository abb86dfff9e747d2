"""OpenAI's Responses API. It is stateless here: each request brings its whole conversation."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, field_validator

from ...engine.events import Delta, Finished
from ...errors import InputError, StokerError, error_body
from ...generation.conversation import Conversation, Effort, PendingChat
from ...generation.grammar import schema_grammar
from ...generation.reply import Part, Piece
from ...generation.tools import MAX_NAME, Function, Mode, Name, Toolbox
from ...params import ChatParams, JsonObject
from ...preprocess import multimodal
from ...preprocess.chat_template import Message
from ...preprocess.tokenizer import require_text
from ...services.output_processor import OutputProcessor, Result, Value
from ...validation import Count, Nested
from ..generating import (
    ANY_OBJECT,
    Callers,
    ConversationRequest,
    Echoed,
    MessageList,
    PartStream,
    ToolList,
    Turns,
    chat_route,
    image_part,
    join_paragraphs,
    or_text,
    refuse_editing,
)
from ..route import Context, RequestBody
from .common import SERVICE_FIELDS, NamedSchema, StreamOptions

_ITEM_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "call": "response.function_call_arguments",
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
_ECHOED |= {"temperature", "top_p", "text", "tool_choice", "tools", "truncation"}
_HISTORY = "Nothing is stored here: send the earlier items in `input`."


class TextPart(Echoed):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = Annotated[list[TextPart], or_text(TextPart)]


class ImagePart(Echoed):
    type: Literal["input_image"]
    image_url: str  # no file is stored here, so a `file_id` would not do
    detail: str | None = None


_Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Parts = Annotated[list[_Part], or_text(_Part)]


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
    MessageList[Annotated[AnyItem, Field(discriminator="type")]],
    BeforeValidator(_as_items, str | MessageList[AnyItem]),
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
    tools: ToolList[FunctionTool]


AnyTool = Annotated[FunctionTool | Namespace, Field(discriminator="type")]


class NamedFunction(Nested):
    type: Literal["function"]
    name: Name


class AllowedFunctions(Nested):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: ToolList[NamedFunction]


class PlainFormat(Nested):
    type: Literal["text", "json_object"]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Nested):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(
        type="text"
    )
    verbosity: Literal["medium"] | None = None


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


class ResponsesRequest(ConversationRequest):
    inert: ClassVar[tuple[str, ...]] = (
        *RequestBody.inert,
        "max_tool_calls",  # it limits OpenAI's built-in tools
        "access_programs",
        "background_options",
        "client_metadata",
        "storage_routing",
        *(name for name in SERVICE_FIELDS if name != "prompt_cache_options"),
    )
    refused: ClassVar[dict[str, object]] = {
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

    chat_template_kwargs: JsonObject | None = None
    input: Items
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: ToolList[AnyTool] = Field(default_factory=list)
    tool_choice: Mode | NamedFunction | AllowedFunctions = "auto"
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

    def overrides(self) -> dict[str, object]:
        return super().overrides() | self.limit_as("max_output_tokens", self.max_output_tokens)

    def grammar(self, json_schema: str | None) -> str | None:
        if isinstance(form := self.text.format, SchemaFormat):
            return schema_grammar(json.dumps(form.definition))
        return super().grammar(ANY_OBJECT if form.type == "json_object" else json_schema)

    def to_conversation(self) -> Conversation:
        return Conversation(
            self._turns(),
            self._toolbox(),
            self.chat_template_kwargs,
            self.reasoning.effort,
            truncate_prompt_tokens=-1 if self.truncation == "auto" else None,
            limit_name="max_tokens" if self.max_tokens else "max_output_tokens",
        )

    def _toolbox(self) -> Toolbox | None:
        offered = []
        for name, namespace, tool in self.functions():
            if len(name) > MAX_NAME:
                raise InputError(
                    f"With its namespace, {name!r} has more than {MAX_NAME} characters."
                )
            about = join_paragraphs(namespace.description if namespace else None, tool.description)
            offered.append(tool.model_copy(update={"name": name, "description": about or None}))
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return Toolbox.of(offered, choice, parallel=parallel)
        if isinstance(choice, NamedFunction):
            return Toolbox.of(offered, "required", [choice.name], parallel=parallel)
        names = [tool.name for tool in choice.tools]
        return Toolbox.of(offered, choice.mode, names, parallel=parallel)

    def _turns(self) -> list[Message]:
        gathered = Turns()
        asked = [at for at, item in enumerate(self.input) if getattr(item, "role", "") == "user"]
        kept_from = asked[-1] if asked and self.reasoning.context == "current_turn" else 0
        for at, item in enumerate(self.input):
            if isinstance(item, InputCall):
                name = ".".join(filter(None, [item.namespace, item.name]))
                gathered.add_call(item.call_id, name, item.arguments)
            elif isinstance(item, InputResult):
                gathered.add_result(item.call_id, map(_part, item.output))
            elif isinstance(item, InputReasoning):
                if at >= kept_from:
                    gathered.add_reasoning(_join_texts(item.content or item.summary or []))
            elif item.role == "user":
                gathered.add("user", map(_part, item.content))
            else:
                role = "assistant" if item.role == "assistant" else "system"
                gathered.add(role, [_join_texts(item.content)], extend=role == "assistant")
        turns = gathered.finish()
        if turns[-1]["role"] == "user" and isinstance(turns[-1]["content"], str):
            require_text(turns[-1]["content"], "input")
        if self.instructions:  # many templates allow only one system message
            own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
            given = require_text(self.instructions, "instructions", allow_blank=True)
            turns.insert(0, {"role": "system", "content": "\n\n".join([given, *own])})
        return turns


def _part(part: TextPart | ImagePart) -> str | multimodal.ImagePart:
    return part.text if isinstance(part, TextPart) else image_part(part.image_url, part.detail)


def _join_texts(parts: Sequence[TextPart | ImagePart]) -> str:
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    if len(texts) < len(parts):
        raise InputError("An `input_image` can be only in a user's message or a function's output.")
    return "\n".join(texts)


def begin_response(request: ResponsesRequest, context: Context[ChatParams]) -> OutputProcessor:
    chat = request.start(context)
    tokens = len(chat.prompt.tokens)
    for entry in request.context_management:
        refuse_editing(tokens, entry.compact_threshold or tokens, "tokens")
    return _Response(request, chat, context.model_name)


RESPONSES = chat_route(
    path="/v1/responses",
    request=ResponsesRequest,
    begin=begin_response,
    keys=("id", "object", "status", "output", "usage"),
    named_events=True,
    name="responses",
)


class _Response(PartStream):
    def __init__(self, request: ResponsesRequest, chat: PendingChat, model: str) -> None:
        super().__init__(chat)
        self._sequence = count()
        self._id = uuid.uuid4().hex
        self._names = {
            name: {"name": tool.name} | ({"namespace": namespace.name} if namespace else {})
            for name, namespace, tool in request.functions()
        }
        self._begun: Result = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            "store": False,
            **request.model_dump(include=_ECHOED, by_alias=True),
        }

    def feed(self, key: int, event: Delta | Finished) -> list[Result]:
        return [*map(self._number, super().feed(key, event))]

    def _number(self, event: Result) -> Result:
        return event | {"sequence_number": next(self._sequence)}

    def result(self) -> Result:
        self.reply.raise_if_failed()
        (end,), cut = self.finished, self.reply.reason == "length"
        return {
            **self._begun,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [*map(self._item, self.reply.parts)],
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": end.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": end.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reply.reasoning_tokens},
                "total_tokens": self.prompt_tokens + end.completion_tokens,
            },
        }

    def on_start(self) -> list[Result]:
        kinds = ("response.created", "response.in_progress")
        return [{"type": kind, "response": self._begun} for kind in kinds]

    def on_open(self, part: Part) -> list[Result]:
        empty: Result = {"arguments": ""} if part.kind == "call" else {"content": []}
        item = self._item(part) | empty | {"status": "in_progress"}
        added: Result = {"type": "response.output_item.added", "output_index": part.index}
        inner = self._about(part, "response.content_part.added", part=_text_part(part, ""))
        return [added | {"item": item}] if part.kind == "call" else [added | {"item": item}, inner]

    def on_delta(self, piece: Piece) -> Result:
        part = piece.part
        return self._about(part, f"{_EVENTS[part.kind]}.delta", delta=piece.text)

    def on_close(self, part: Part) -> list[Result]:
        done, item = f"{_EVENTS[part.kind]}.done", self._item(part)
        last: Result = {
            "type": "response.output_item.done",
            "output_index": part.index,
            "item": item,
        }
        if part.kind == "call":
            return [self._about(part, done, name=item["name"], arguments=part.text), last]
        inner = self._about(part, "response.content_part.done", part=_text_part(part, part.text))
        return [self._about(part, done, text=part.text), inner, last]

    def on_end(self) -> list[Result]:
        response = self.result()
        return [{"type": f"response.{response['status']}", "response": response}]

    def failure(self, error: StokerError) -> Result:
        """Clients raise on an `error` key, and the protocol's own fields are beside it."""
        body = error_body(error)
        fields = {name: body["error"][name] for name in ("code", "message", "param")}
        return self._number({"type": "error", **fields, **body})

    def _item_id(self, part: Part) -> str:
        return f"{_ITEM_PREFIXES[part.kind]}_{self._id}{part.index:02}"

    def _item(self, part: Part) -> Result:
        cut = self.reply.reason == "length" and part is self.reply.parts[-1]
        item = {"id": self._item_id(part), "status": "incomplete" if cut else "completed"}
        if part.kind == "call":
            call = {"call_id": part.id, **self._names[part.name], "arguments": part.text}
            return {"type": "function_call", **item, **call}
        content = [_text_part(part, part.text)]
        if part.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _about(self, subject: Part, kind: str, **fields: Value) -> Result:
        event: Result = {
            "type": kind,
            "item_id": self._item_id(subject),
            "output_index": subject.index,
        }
        within: Result = {} if subject.kind == "call" else {"content_index": 0}
        logprobs: Result = {"logprobs": []} if kind.startswith(_EVENTS["content"]) else {}
        return event | within | logprobs | fields


def _text_part(part: Part, text: str) -> Result:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
