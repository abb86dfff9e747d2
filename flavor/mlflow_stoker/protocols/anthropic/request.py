"""The request of Anthropic's Messages API, and the chat request that it amounts to."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ...errors import InputError
from ...params import StopStrings
from ...validation import NOT_BOOLEAN, Count
from ..generating import (
    AS_MESSAGES,
    Callers,
    Echoed,
    TranslatedRequest,
    assistant_turn,
    for_chat,
    refuse_editing,
)
from ..openai.requests import MAX_TOOLS, ChatRequest, Effort, Name, Nested, SmallSchema


class NoThreadsError(InputError):
    code = "thread_unsupported_request"  # on which Anthropic's tool runner goes on without one


class TextBlock(Echoed):
    type: Literal["text"]
    text: str


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Texts = Annotated[list[TextBlock], BeforeValidator(_as_blocks, str | list[TextBlock])]


class ImageSource(Echoed):
    type: Literal["base64"]  # no URL is fetched
    data: str


class ImageBlock(Echoed):
    type: Literal["image"]
    source: ImageSource
    transformations: dict[Literal["oversized_image"], Literal["downsize"]] | None = None


class TextSource(Echoed):
    type: Literal["text"]
    data: str


class DocumentBlock(Echoed):
    type: Literal["document"]
    source: TextSource
    title: str | None = None
    context: str | None = None
    citations: dict[Literal["enabled"], Literal[False]] | None = None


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
    content: Annotated[list[Shown], BeforeValidator(_as_blocks, str | list[Shown])] | None = None
    is_error: bool | None = None


Block = Annotated[
    TextBlock | ImageBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class BlockMessage(Echoed):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], BeforeValidator(_as_blocks, str | list[Block])]
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: dict[Literal["effort"], Effort | None] | None = None


class ClientTool(Nested):
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: SmallSchema
    strict: bool | None = None
    cache_control: Any = None  # every prefix is cached
    eager_input_streaming: bool | None = None  # arguments always stream
    defer_loading: bool = False  # there is no search for tools, so each is in the prompt
    allowed_callers: Callers | None = None
    input_examples: list[SmallSchema] | None = None

    def as_chat(self) -> dict[str, Any]:
        function = self.model_dump(include={"name", "description", "strict"})
        if self.input_examples:
            examples = f"Examples of input: {json.dumps(self.input_examples, ensure_ascii=False)}"
            function["description"] = "\n\n".join(filter(None, [self.description, examples]))
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class ClientToolChoice(Nested):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str | dict[str, Any]:
        if (self.type == "tool") != (self.name is not None):
            raise InputError("`tool_choice` takes a `name` if, and only if, its type is 'tool'.")
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingOptions(Nested):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None  # the reasoning is its own summary
    block_binding: Any = None  # no block is signed


class Amount(Nested):
    type: str
    value: Annotated[int, Field(ge=0), NOT_BOOLEAN] | None = None  # none for the type "all"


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


class CountTokensRequest(TranslatedRequest):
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
    refused: ClassVar[dict[str, Any]] = {
        "compaction": None,
        "container": None,
        "mcp_servers": [],
        "resumption": {"type": "disabled"},
    }

    messages: Annotated[list[BlockMessage], Field(min_length=1), AS_MESSAGES]
    system: Texts | None = None
    stop_sequences: StopStrings | None = None
    tools: Annotated[list[ClientTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ClientToolChoice = ClientToolChoice()
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    thread: Any = None

    def check_context(self, tokens: int) -> None:
        uses = sum(
            isinstance(b, ToolUseBlock) for message in self.messages for b in message.content
        )
        for edit in self.context_management.edits:
            usual = 150_000 if edit.type.startswith("compact") else 100_000
            trigger = edit.trigger or Amount(type="input_tokens", value=usual)
            if not edit.type.startswith("clear_thinking"):
                count = uses if trigger.type == "tool_uses" else tokens
                refuse_editing(count, trigger.value or 0, trigger.type)

    def chat_request(self) -> ChatRequest:
        if self.thread is not None:
            raise NoThreadsError(
                "`thread` is not supported. Send the whole conversation each time."
            )
        if self.stop and self.stop_sequences:
            raise InputError("Send `stop_sequences` or `stop`, and not both.")
        turns, schema = self._turns(), self.output_config.format
        prefilled = turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"]
        if prefilled and not turns[-1]["content"] and len(turns) > 1:
            turns, prefilled = turns[:-1], False
        fields = self.as_chat(
            messages=turns,
            continue_final_message=prefilled,
            max_tokens=1 if self.max_tokens == 0 else None,
            stop=self.stop_sequences,
            tools=[tool.as_chat() for tool in self.tools],
            tool_choice=self.tool_choice.as_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=schema and {"type": "json_schema", "value": schema.definition},
            reasoning_effort=self._effort(),
        )
        return ChatRequest.parse(fields)

    def _effort(self) -> str | None:
        """`adaptive` leaves it to the model, as saying nothing does."""
        kind = self.thinking.type if self.thinking else "adaptive"
        if kind == "disabled":
            return "none"
        later = (m.output_config.get("effort") for m in self.messages[::-1] if m.output_config)
        effort = next(filter(None, later), self.output_config.effort)
        return effort or ("medium" if kind == "enabled" else None)

    def _turns(self) -> list[dict[str, Any]]:
        turns: list[dict[str, Any]] = []
        for text in self.system or ():
            _add_part(turns, "system", {"type": "text", "text": text.text})
        names: dict[str, str] = {}  # by call: some templates ask whose result a result is
        asked = max((at for at, m in enumerate(self.messages) if m.role == "user"), default=0)
        for at, message in enumerate(self.messages):
            cleared = message.clear_at == "next_user_message" and at < asked
            if cleared or (message.output_config and not message.content):
                continue
            if not message.content and message.role != "assistant":
                raise InputError(f"A {message.role} message has no `content`.")
            for block in message.content or [TextBlock(type="text", text="")]:
                _add(turns, message.role, block, names)
        for edit in self.context_management.edits:
            if edit.type.startswith("clear_thinking") and (kept := getattr(edit.keep, "value", 0)):
                for turn in [turn for turn in turns if "reasoning_content" in turn][:-kept]:
                    del turn["reasoning_content"]
        if not turns:
            raise InputError("None of the `messages` has any `content`.")
        return for_chat(turns)


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[int, Field(ge=0), NOT_BOOLEAN]  # 0 only fills the cache


def _add(turns: list[dict[str, Any]], role: str, block: Block, names: dict[str, str]) -> None:
    """Messages of one role in a row are one turn, as they are for Anthropic."""
    if isinstance(block, TextBlock) and role == "assistant":
        assistant_turn(turns)["content"].append(block.text)
    elif not isinstance(block, TextBlock) and role != (
        "assistant" if isinstance(block, ToolUseBlock | ThinkingBlock) else "user"
    ):
        raise InputError(f"A {block.type} block cannot be in the `content` of a {role} message.")
    elif isinstance(block, TextBlock | ImageBlock | DocumentBlock):
        _add_part(turns, role, _part(block))
    elif isinstance(block, ToolResultBlock):
        content = list(map(_part, block.content or []))
        if block.is_error:
            first = content.pop(0)["text"] if content and "text" in content[0] else ""
            content.insert(0, {"type": "text", "text": f"Error: {first}"})
        about = {"tool_call_id": block.tool_use_id, "name": names.get(block.tool_use_id)}
        turns.append({"role": "tool", "content": content, **about})
    elif isinstance(block, ToolUseBlock):
        names[block.id] = block.name
        function = {"name": block.name, "arguments": json.dumps(block.input)}
        assistant_turn(turns)["tool_calls"].append({"id": block.id, "function": function})
    elif block.thinking:
        assistant_turn(turns)["reasoning_content"] = block.thinking


def _add_part(turns: list[dict[str, Any]], role: str, part: dict[str, Any]) -> None:
    if not turns or turns[-1]["role"] != role:
        turns.append({"role": role, "content": []})
    turns[-1]["content"].append(part)


def _part(block: TextBlock | ImageBlock | DocumentBlock) -> dict[str, Any]:
    if isinstance(block, ImageBlock):
        return {"type": "image_url", "image_url": {"url": block.source.data}}
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    texts = block.title, block.context, block.source.data
    return {"type": "text", "text": "\n\n".join(filter(None, texts))}
