"""OpenAI's `/v1/chat/completions`."""

import json
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema

from ...engine.batch import Token
from ...engine.events import Delta, Finished
from ...errors import InputError
from ...generation.conversation import Conversation, Effort, PendingChat, effort_options
from ...generation.grammar import regex_grammar, schema_grammar
from ...generation.reply import Part, Piece, Reply
from ...generation.tools import Function, Mode, Toolbox
from ...params import ChatParams, JsonObject, LongText, SmallSchema
from ...preprocess.multimodal import ImagePart
from ...preprocess.tokenizer import require_text
from ...services.output_processor import OutputProcessor, Result
from ...validation import Count, Nested, Strict
from ..generating import (
    ANY_OBJECT,
    ConversationRequest,
    MessageList,
    ToolList,
    chat_route,
    image_part,
)
from ..route import Context, RequestBody
from .common import (
    LEAST_LOGPROB,
    RESPONSE_KEYS,
    SERVICE_FIELDS,
    Alternatives,
    GenerationRequest,
    NamedSchema,
    OpenAiOutputProcessor,
)

# A message's content is checked by hand, for the sake of the refusal. This says what passes.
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
    return image_part(image.get("url"), image.get("detail"))


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Allowed(Strict):
    mode: Literal["auto", "required"]
    tools: ToolList[Tool]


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


class ResponseFormat(Nested):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: SmallSchema | LongText | None = None  # where huggingface_hub puts a schema or a regex

    def grammar(self) -> str | None:
        given = self.json_schema.definition if self.json_schema else self.value
        if self.json_schema and (self.type != "json_schema" or self.value is not None):
            raise InputError(
                "`response_format` takes a `json_schema` only if that is its type, and then "
                "no `value`."
            )
        if given is None and self.type in ("text", "json_object"):
            return None if self.type == "text" else schema_grammar(ANY_OBJECT)
        if given is None or self.type == "text" or (self.type == "regex" and type(given) is dict):
            needs = {"text": "no `value`", "json_schema": "a `json_schema`", "json": "a `value`"}
            needed = needs.get(self.type, "text as its `value`")
            raise InputError(f"A `response_format` of type {self.type!r} takes {needed}.")
        text = given if isinstance(given, str) else json.dumps(given)
        return regex_grammar(text) if self.type == "regex" else schema_grammar(text)


class ChatRequest(GenerationRequest, ConversationRequest):
    inert: ClassVar[tuple[str, ...]] = (
        *RequestBody.inert,
        "metadata",
        "prediction",  # it only speeds an answer up
        *SERVICE_FIELDS,
    )
    refused: ClassVar[dict[str, object]] = {
        "audio": None,
        "modalities": ["text"],
        "moderation": None,
        "verbosity": "medium",
        "web_search_options": None,
    }

    messages: MessageList[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    response_format: ResponseFormat | None = None
    tools: ToolList[Tool] = Field(default_factory=list)
    tool_choice: Mode | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    functions: ToolList[Function] = Field(default_factory=list)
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

    def overrides(self) -> dict[str, object]:
        limit = self.limit_as("max_completion_tokens", self.max_completion_tokens)
        return super().overrides() | limit

    def alternatives(self) -> int | None:
        if self.top_logprobs is not None and not self.logprobs:
            raise InputError("`top_logprobs` needs `logprobs` to be true.")
        return (self.top_logprobs or 0) if self.logprobs else None

    def to_conversation(self) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise InputError(
                "`continue_final_message` and `add_generation_prompt` cannot both be true."
            )
        return Conversation(
            _turns(self.messages),
            self._toolbox(),
            self.chat_template_kwargs,
            self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            limit_name="max_completion_tokens" if self.max_completion_tokens else "max_tokens",
        )

    def _toolbox(self) -> Toolbox | None:
        """`functions` and `function_call` are OpenAI's older names for `tools` and
        `tool_choice`."""
        older = self.function_call
        if self.tools and (self.functions or older not in (None, "none")):
            raise InputError("Send `tools` and `tool_choice`, or `functions` and `function_call`.")
        choice = self.tool_choice if self.tools or older is None else older
        offered = [tool.function for tool in self.tools] or self.functions
        parallel = self.parallel_tool_calls and not self.functions
        if isinstance(choice, str):
            return Toolbox.of(offered, choice, parallel=parallel)
        if isinstance(choice, AllowedTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return Toolbox.of(offered, choice.allowed_tools.mode, names, parallel=parallel)
        function = choice.function if isinstance(choice, Tool) else choice
        return Toolbox.of(offered, "required", [function.name], parallel=parallel)


def _turns(messages: list[Message]) -> list[dict[str, Any]]:
    turns = [message.model_dump(exclude_none=True) for message in messages]
    id = ""
    for at, turn in enumerate(turns):
        if turn["role"] == "developer":  # OpenAI's newer name, which templates do not know
            turn["role"] = "system"
        if called := turn.pop("function_call", None):  # its older forms, which have no ids
            id = f"call_{at:024}"
            call = {"id": id, "type": "function", "function": called}
            turn.setdefault("tool_calls", []).append(call)
        if turn["role"] == "function":
            turn |= {"role": "tool", "tool_call_id": id}
        if "content" not in turn and isinstance(turn.get("refusal"), str):
            turn["content"] = turn["refusal"]
        if "content" not in turn and not (turn["role"] == "assistant" and turn.get("tool_calls")):
            raise InputError(f"A {turn['role']} message has no `content`.")
        if not turn.get("tool_calls"):  # templates take the key itself to mean that there are calls
            turn.pop("tool_calls", None)
    return turns


def begin_chat(request: ChatRequest, context: Context[ChatParams]) -> OutputProcessor:
    generator, effort = context.services.generator, request.reasoning_effort
    if effort not in (None, "none") and not (
        generator.format.reasoning or effort_options(generator, effort)
    ):
        raise InputError(
            "`reasoning_effort` cannot be obeyed: the chat template is not a thinking model's. "
            "Leave it out of the request."
        )
    return _Chat(request, context, request.start(context))


CHAT = chat_route(
    path="/v1/chat/completions",
    request=ChatRequest,
    begin=begin_chat,
    keys=RESPONSE_KEYS,
    name="llm/v1/chat",
    span_attributes={"mlflow.message.format": "openai"},
)


class _Chat(OpenAiOutputProcessor):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, context: Context, chat: PendingChat) -> None:
        super().__init__(request, context, [chat.prompt], chat.jobs)
        self._replies = chat.replies
        self._older = bool(request.functions)  # it is answered in the form that it was asked in
        self._unopened = set(range(len(chat.jobs)))

    def choice(self, key: int, end: Finished) -> Result:
        reply = self._replies[key]
        reply.raise_if_failed()
        content, calls = reply.of_kind("content"), reply.of_kind("call")
        text = "".join(part.text for part in content)
        message: Result = {"role": "assistant", "content": text or (None if calls else "")}
        message["refusal"] = None
        if reasoning := reply.of_kind("reasoning"):
            message["reasoning"] = "".join(part.text for part in reasoning)
        if calls and self._older:
            message["function_call"] = _call(calls[0], calls[0].text)["function"]
        elif calls:
            message["tool_calls"] = [_call(call, call.text) for call in calls]
        logprobs = self._logprobs([token for part in content for token in part.tokens])
        return {"message": message, "finish_reason": self._reason(reply), "logprobs": logprobs}

    def pieces(self, key: int, event: Delta | Finished) -> list[Result]:
        reply = self._replies[key]
        if (pieces := reply.feed(event)) is None:
            return []
        choices = [_chunk({"role": "assistant", "content": ""})] if key in self._unopened else []
        self._unopened.discard(key)
        for piece in pieces:
            logprobs = self._logprobs(piece.tokens) if piece.part.kind == "content" else None
            choices.append(_chunk(self._delta(piece), logprobs))
        if isinstance(event, Finished):
            choices.append(_chunk({}) | {"finish_reason": self._reason(reply)})
        return choices

    def _delta(self, piece: Piece) -> Result:
        if piece.part.kind != "call":
            return {piece.part.kind: piece.text}
        call = _call(piece.part, "") if piece.opens else {"function": {"arguments": piece.text}}
        if self._older:
            return {"function_call": call["function"]}
        return {"tool_calls": [{"index": piece.part.number, **call}]}

    def _reason(self, reply: Reply) -> str:
        return "function_call" if self._older and reply.reason == "tool_calls" else reply.reason

    def _logprobs(self, tokens: list[Token]) -> Result | None:
        if not self.with_logprobs:
            return None
        content = [
            self._entry(token.id, token.logprob or 0.0)
            | {"top_logprobs": [self._entry(*other) for other in token.alternatives]}
            for token in tokens
            if not self.token_bytes.is_special(token.id)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, id: int, logprob: float) -> Result:
        return {
            "token": self.token_bytes.text(id),
            "bytes": list(self.token_bytes(id)),
            "logprob": max(logprob, LEAST_LOGPROB),
        }


def _chunk(delta: Result, logprobs: Result | None = None) -> Result:
    return {"delta": delta, "finish_reason": None, "logprobs": logprobs}


def _call(part: Part, arguments: str) -> Result:
    function = {"name": part.name, "arguments": arguments}
    return {"id": part.id, "type": "function", "function": function}
