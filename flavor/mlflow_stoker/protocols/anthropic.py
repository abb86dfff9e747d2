"""Anthropic's Messages API."""

import json
import uuid
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from ..engine.events import Delta, Finished
from ..errors import InputError, StokerError
from ..generation.conversation import Conversation, Effort, PendingChat, tokenize_chat
from ..generation.reply import Part, Piece
from ..generation.tool_parsers.scanner import parse_json
from ..generation.tools import Function, Mode, Name, Parameters, Toolbox
from ..params import ChatParams, JsonObject, SmallSchema, StopStrings
from ..preprocess.chat_template import Message
from ..preprocess.multimodal import ImagePart
from ..services.output_processor import Collector, OutputProcessor, Result, Value
from ..validation import ONE_KEY, Count, Nested, NonNegative
from .generating import (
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
from .route import Context

_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class NoThreadsError(InputError):
    code = "thread_unsupported_request"  # on which Anthropic's tool runner goes on without one


class TextBlock(Echoed):
    type: Literal["text"]
    text: str


Texts = Annotated[list[TextBlock], or_text(TextBlock)]


class ImageSource(Echoed):
    type: Literal["base64"]  # no URL is fetched
    data: str


class ImageBlock(Echoed):
    type: Literal["image"]
    source: ImageSource
    transformations: (
        Annotated[dict[Literal["oversized_image"], Literal["downsize"]], ONE_KEY] | None
    ) = None


class TextSource(Echoed):
    type: Literal["text"]
    data: str


class DocumentBlock(Echoed):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None
    citations: Annotated[dict[Literal["enabled"], Literal[False]], ONE_KEY] | None = None


Shown = Annotated[TextBlock | ImageBlock | DocumentBlock, Field(discriminator="type")]


class ThinkingBlock(Echoed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Shown], or_text(Shown)] | None = None
    is_error: bool | None = None


Block = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class BlockMessage(Echoed):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], or_text(Block)]
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Annotated[dict[Literal["effort"], Effort | None], ONE_KEY] | None = None


class ClientTool(Function):
    type: Literal["custom"] = "custom"
    parameters: Parameters = Field(alias="input_schema")
    cache_control: Any = None  # every prefix is cached
    eager_input_streaming: bool | None = None  # arguments always stream
    defer_loading: bool = False  # there is no search for tools, so each is in the prompt
    allowed_callers: Callers | None = None
    input_examples: list[SmallSchema] | None = None

    def with_examples(self) -> Function:
        if not self.input_examples:
            return self
        examples = f"Examples of input: {json.dumps(self.input_examples, ensure_ascii=False)}"
        return self.model_copy(update={"description": join_paragraphs(self.description, examples)})


class ClientToolChoice(Nested):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Nested):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None  # the reasoning is its own summary
    block_binding: Any = None  # no block is signed


class Amount(Nested):
    type: str
    value: NonNegative | None = None  # none for the type "all"


class ContextEdit(Echoed):
    type: Annotated[str, Field(pattern=r"^(clear_thinking|clear_tool_uses|compact)_\d+$")]
    keep: Amount | Literal["all"] = Amount(type="thinking_turns", value=1)
    trigger: Amount | None = None


class ContextManagement(Nested):
    edits: Annotated[list[ContextEdit], Field(max_length=16)] = Field(default_factory=list)


class OutputFormat(Nested):
    type: Literal["json_schema"]
    definition: SmallSchema = Field(alias="schema")


class OutputConfig(Nested):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(ConversationRequest):
    inert: ClassVar[tuple[str, ...]] = (
        "model",
        "betas",
        "billing_policy",
        "cache_control",
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",  # they are for refusals by policy
        "inference_geo",
        "metadata",
        "server_timeout_minutes",
        "service_tier",
        "speed",
        "user_profile_id",
        "workspace_id",
    )
    refused: ClassVar[dict[str, object]] = {
        "compaction": None,
        "container": None,
        "mcp_servers": [],
        "resumption": {"type": "disabled"},
    }

    chat_template_kwargs: JsonObject | None = None
    messages: MessageList[BlockMessage]
    system: Texts | None = None
    stop_sequences: StopStrings | None = None
    tools: ToolList[ClientTool] = Field(default_factory=list)
    tool_choice: ClientToolChoice = ClientToolChoice()
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    thread: Any = None

    def check_context(self, tokens: int) -> None:
        uses = sum(isinstance(block, ToolUseBlock) for m in self.messages for block in m.content)
        for edit in self.context_management.edits:
            usual = 150_000 if edit.type.startswith("compact") else 100_000
            trigger = edit.trigger or Amount(type="input_tokens", value=usual)
            if not edit.type.startswith("clear_thinking"):
                count = uses if trigger.type == "tool_uses" else tokens
                refuse_editing(count, trigger.value or 0, trigger.type)

    def overrides(self) -> dict[str, object]:
        stops = {} if self.stop_sequences is None else {"stop": self.stop_sequences}
        return super().overrides() | stops

    def grammar(self, json_schema: str | None) -> str | None:
        form = self.output_config.format
        return super().grammar(json.dumps(form.definition) if form else json_schema)

    def to_conversation(self) -> Conversation:
        if self.thread is not None:
            raise NoThreadsError(
                "`thread` is not supported. Send the whole conversation each time."
            )
        if self.stop and self.stop_sequences:
            raise InputError("Send `stop_sequences` or `stop`, and not both.")
        turns, thinking = self._turns(), self.thinking
        prefilled = turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]
        if prefilled and not turns[-1]["content"] and len(turns) > 1:
            turns, prefilled = turns[:-1], False
        return Conversation(
            turns,
            self._toolbox(),
            self.chat_template_kwargs,
            self._effort(),
            reasoning_budget=thinking.budget_tokens if thinking else None,
            shows_reasoning=not thinking or thinking.display != "omitted",
            continue_final_message=prefilled,
        )

    def _toolbox(self) -> Toolbox | None:
        choice, offered = self.tool_choice, [tool.with_examples() for tool in self.tools]
        if (choice.type == "tool") != (choice.name is not None):
            raise InputError("`tool_choice` takes a `name` if, and only if, its type is 'tool'.")
        mode, names = _MODES[choice.type], [choice.name] if choice.name else None
        return Toolbox.of(offered, mode, names, parallel=not choice.disable_parallel_tool_use)

    def _effort(self) -> Effort | None:
        """`adaptive` leaves it to the model, as saying nothing does."""
        kind = self.thinking.type if self.thinking else "adaptive"
        if kind == "disabled":
            return "none"
        later = (m.output_config.get("effort") for m in self.messages[::-1] if m.output_config)
        effort = next(filter(None, later), self.output_config.effort)
        return effort or ("medium" if kind == "enabled" else None)

    def _turns(self) -> list[Message]:
        gathered = Turns()
        if self.system:
            gathered.add("system", (block.text for block in self.system))
        asked = max((at for at, m in enumerate(self.messages) if m.role == "user"), default=0)
        for at, message in enumerate(self.messages):
            cleared = message.clear_at == "next_user_message" and at < asked
            if cleared or (message.output_config and not message.content):
                continue
            if not message.content and message.role != "assistant":
                raise InputError(f"A {message.role} message has no `content`.")
            for block in message.content or [TextBlock(type="text", text="")]:
                _add_block(gathered, message.role, block)
        turns = gathered.finish()
        for edit in self.context_management.edits:
            if edit.type.startswith("clear_thinking") and (kept := getattr(edit.keep, "value", 0)):
                for turn in [turn for turn in turns if "reasoning_content" in turn][:-kept]:
                    del turn["reasoning_content"]
        if not turns:
            raise InputError("None of the `messages` has any `content`.")
        return turns


class MessagesRequest(CountTokensRequest):
    max_tokens: NonNegative  # 0 only fills the cache


def _add_block(turns: Turns, role: str, block: Block) -> None:
    """Messages of one role in a row are one turn, as they are for Anthropic."""
    owner = "assistant" if isinstance(block, ToolUseBlock | ThinkingBlock) else "user"
    if role != owner and not isinstance(block, TextBlock):
        raise InputError(f"A {block.type} block cannot be in the `content` of a {role} message.")
    if isinstance(block, TextBlock | ImageBlock | DocumentBlock):
        turns.add(role, [_part(block)], extend=True)
    elif isinstance(block, ToolResultBlock):
        parts = list(map(_part, block.content or []))
        if block.is_error:
            first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {first}")
        turns.add_result(block.tool_use_id, parts)
    elif isinstance(block, ToolUseBlock):
        turns.add_call(block.id, block.name, json.dumps(block.input))
    elif block.thinking:
        turns.add_reasoning(block.thinking)


def _part(block: TextBlock | ImageBlock | DocumentBlock) -> str | ImagePart:
    if isinstance(block, ImageBlock):
        return image_part(block.source.data)
    if isinstance(block, TextBlock):
        return block.text
    return join_paragraphs(block.title, block.context, block.source.data)


def begin_message(request: MessagesRequest, context: Context[ChatParams]) -> OutputProcessor:
    chat = request.start(context)
    request.check_context(len(chat.prompt.tokens))
    kind = _Message if request.max_tokens else _Prewarming
    return kind(chat, context.model_name, request.stop_sequences or request.stop or [])


def count_tokens(request: CountTokensRequest, context: Context[ChatParams]) -> OutputProcessor:
    tokens = tokenize_chat(context.services.generator, request.to_conversation(), context.defaults)
    return Collector([], lambda _: {"input_tokens": len(tokens)})


def error_body(error: StokerError) -> Result:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    details: Result = {"type": kind, "message": str(error), "param": None, "code": error.code}
    if error.code:
        details["details"] = {"error_code": error.code}
    return {"type": "error", "error": details}


MESSAGES = chat_route(
    path="/v1/messages",
    request=MessagesRequest,
    begin=begin_message,
    keys=("id", "type", "role", "content", "stop_reason", "usage"),
    named_events=True,
    error_body=error_body,
    name="messages",
)
COUNT_TOKENS = chat_route(
    path="/v1/messages/count_tokens",
    request=CountTokensRequest,
    begin=count_tokens,
    keys=("input_tokens",),
    computes=False,
    streams=False,
    error_body=error_body,
)


class _Message(PartStream):
    def __init__(self, chat: PendingChat, model: str, stops: list[str]) -> None:
        super().__init__(chat)
        self._stops = stops  # the checkpoint's own are the natural end of a turn
        self._begun: Result = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def result(self) -> Result:
        self.reply.raise_if_failed()
        content = [_block(part, part.text) for part in self.reply.parts]
        return self._begun | self._ending() | {"content": content, "usage": self._usage()}

    def on_start(self) -> list[Result]:
        return [{"type": "message_start", "message": self._begun}]

    def on_open(self, part: Part) -> list[Result]:
        block = _block(part, "")
        return [{"type": "content_block_start", "index": part.index, "content_block": block}]

    def on_delta(self, piece: Piece) -> Result:
        kind, field = _DELTAS[piece.part.kind]
        delta = {"type": kind, field: piece.text}
        return {"type": "content_block_delta", "index": piece.part.index, "delta": delta}

    def on_close(self, part: Part) -> list[Result]:
        return [{"type": "content_block_stop", "index": part.index}]

    def on_end(self) -> list[Result]:
        ending: Result = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [ending, {"type": "message_stop"}]

    def failure(self, error: StokerError) -> Result:
        return error_body(error)

    def _ending(self) -> Result:
        reason, found = self.reply.reason, self.reply.stop_string
        if reason == "stop" and found in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": found}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        written = sum(end.completion_tokens for end in self.finished)
        return {"input_tokens": self.prompt_tokens, "output_tokens": written}


class _Prewarming(_Message):
    """The engine writes one token to compute the prompt, and the reply leaves it out."""

    def feed(self, key: int, event: Delta | Finished) -> list[Result]:
        if isinstance(event, Delta):
            return []
        return super().feed(key, replace(event, value="", completion_tokens=0, reason="length"))


def _block(part: Part, text: str) -> Result:
    if part.kind == "content":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": _arguments(text)}


def _arguments(text: str) -> Value:
    """Of a call that was cut short, the arguments that are whole, as a stream's reader has them."""
    try:
        return parse_json(text) or from_json(text, allow_partial=True)
    except ValueError:
        return {}
