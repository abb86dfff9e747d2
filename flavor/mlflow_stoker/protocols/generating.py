"""What the protocols that generate share. One for chat is a `ConversationRequest`, which makes a
`Conversation` of a body, and an output processor, which makes events of a `Reply`."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ..engine.events import Delta, Finished
from ..errors import InputError
from ..generation.conversation import (
    MAX_MESSAGES,
    Conversation,
    PendingChat,
    require_chat_model,
    start_chat,
)
from ..generation.generator import JobOptions
from ..generation.grammar import schema_grammar
from ..generation.reply import Part, Piece
from ..generation.tools import MAX_TOOLS
from ..model_info.checkpoint import Head
from ..params import ChatParams, CompletionParams, SamplingParams
from ..preprocess.chat_template import Message
from ..preprocess.multimodal import ImagePart
from ..preprocess.prompts import Content
from ..preprocess.tokenizer import require_text
from ..services.output_processor import OutputProcessor, Result
from ..validation import NOT_BOOLEAN
from .route import Context, RequestBody, Route

T = TypeVar("T")
P = TypeVar("P", bound=CompletionParams)

MessageList = Annotated[list[T], Field(min_length=1, max_length=MAX_MESSAGES)]
ToolList = Annotated[list[T], Field(max_length=MAX_TOOLS)]
ANY_OBJECT = '{"type": "object"}'
_SAMPLING = set(SamplingParams.model_fields)


class SamplingRequest(RequestBody, SamplingParams):
    """Every protocol takes these fields by these names, beside its own."""

    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1), NOT_BOOLEAN] | None = None
    stream: bool = False
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    def overrides(self) -> dict[str, object]:
        """To other servers, `top_p=0` keeps the likeliest token alone, and `top_k=-1` is off."""
        given = self.model_dump(include=_SAMPLING, exclude_none=True)
        if self.top_k == -1:
            given["top_k"] = 0
        if self.top_p == 0:
            given |= {"top_p": 1.0, "top_k": 1}
        if self.max_tokens == 0:  # the engine writes one token to compute a prompt
            given["max_tokens"] = 1
        return given

    def grammar(self, json_schema: str | None) -> str | None:
        """What the answer is held to. `json_schema` is the param, which may be a default."""
        return None if json_schema is None else schema_grammar(json_schema)

    def job_options(self, params: CompletionParams, *, stream: bool) -> JobOptions:
        if self.stream and not stream:
            raise InputError(
                "`stream` is not possible in this call. Use `predict_stream`, or the /v1 "
                "routes of `stoker serve`."
            )
        grammar = self.grammar(params.json_schema)
        return JobOptions(
            may_sample=True, deltas=stream, cache_salt=self.cache_salt, grammar=grammar
        )

    def resolve(self, context: Context[P]) -> tuple[P, JobOptions]:
        params = context.defaults.model_copy(update=self.overrides())
        return params, self.job_options(params, stream=context.stream)


class ConversationRequest(SamplingRequest):
    @abstractmethod
    def to_conversation(self) -> Conversation: ...

    def limit_as(self, name: str, limit: int | None) -> dict[str, int]:
        """The override of `max_tokens` by the protocol's own name for it."""
        if limit and self.max_tokens not in (None, limit):
            raise InputError(f"`max_tokens` and `{name}` disagree. Send only one.")
        return {"max_tokens": limit} if limit else {}

    def start(self, context: Context[ChatParams]) -> PendingChat:
        params, options = self.resolve(context)
        generator, conversation = context.services.generator, self.to_conversation()
        return start_chat(generator, conversation, params, options, stream=context.stream)


chat_route = partial(
    Route,
    head=Head.GENERATE,
    check=require_chat_model,
    Params=ChatParams,
    streams=True,
    span_type="CHAT_MODEL",
)


class Echoed(BaseModel):
    """Part of a conversation. Clients send replies back whole, so other keys may come along."""

    model_config = ConfigDict(frozen=True)


def or_text(parts: Any) -> BeforeValidator:
    """For a list of `parts` that may be given as one text."""

    def as_parts(content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return BeforeValidator(as_parts, str | list[parts])


def _has_direct(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise ValueError("should have 'direct', since no code is run here")
    return callers


Callers = Annotated[list[str], AfterValidator(_has_direct)]


def refuse_editing(count: int, trigger: int, unit: str) -> None:
    """Until its trigger, an edit of the context asks for nothing."""
    if count > trigger:
        raise InputError(
            f"`context_management` asks to shorten a conversation of more than {trigger:,} {unit}, "
            f"which is not supported, and this one has {count:,}. Shorten it, or leave that out."
        )


def join_paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def image_part(url: object, detail: object = None) -> ImagePart:
    if not isinstance(url, str):
        raise InputError("an `image_url` needs a `url`, which is a base64 `data:` URL")
    if detail not in (None, "auto", "high", "original"):
        raise InputError(
            "an `image_url`'s `detail` can be only 'auto', 'high' or 'original'. For less, shrink "
            "the image, or load the model with `image_options`."
        )
    return ImagePart(url, "image_url")


class Turns:
    """Gathers turns from a protocol that has a conversation as a row of blocks or items."""

    def __init__(self) -> None:
        self._turns: list[Message] = []
        self._names: dict[str, str] = {}  # by call: some templates ask whose result a result is

    def add(self, role: str, parts: Iterable[str | ImagePart], *, extend: bool = False) -> Message:
        """With `extend`, parts join the last turn if it has their role."""
        if not (extend and self._turns and self._turns[-1]["role"] == role):
            calls: Message = {"tool_calls": []} if role == "assistant" else {}
            self._turns.append({"role": role, "content": [], **calls})
        self._turns[-1]["content"] += parts
        return self._turns[-1]

    def add_reasoning(self, text: str) -> None:
        self.add("assistant", (), extend=True)["reasoning_content"] = text

    def add_call(self, id: str, name: str, arguments: str) -> None:
        self._names[id] = name
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self.add("assistant", (), extend=True)["tool_calls"].append(call)

    def add_result(self, id: str, parts: Iterable[str | ImagePart]) -> None:
        named = {"name": self._names[id]} if id in self._names else {}
        self.add("tool", parts).update(tool_call_id=id, **named)

    def finish(self) -> list[Message]:
        """A turn of calls alone has no content."""
        for turn in self._turns:
            turn["content"] = _join(turn["content"], "" if turn["role"] == "assistant" else "\n")
            if not turn.get("tool_calls"):  # templates take the key itself to mean that there are
                turn.pop("tool_calls", None)
            elif not turn["content"]:
                del turn["content"]
        return self._turns


def _join(parts: list[str | ImagePart], gap: str) -> Content:
    """One string, unless there are images."""
    found: list[Any] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        group = list(run)
        texts = (require_text(part, "content", allow_blank=True) for part in group)
        found += [gap.join(texts)] if is_text else group
    return "".join(found) if all(isinstance(part, str) for part in found) else found


class PartStream(OutputProcessor):
    """A reply that streams as a row of parts, each of which is opened, added to and closed."""

    def __init__(self, chat: PendingChat) -> None:
        super().__init__(chat.jobs, truncated=chat.truncated)
        (self.reply,) = chat.replies
        self.prompt_tokens = len(chat.prompt.tokens)
        self._started = False
        self._open: Part | None = None

    @abstractmethod
    def on_start(self) -> list[Result]: ...

    @abstractmethod
    def on_open(self, part: Part) -> list[Result]: ...

    @abstractmethod
    def on_delta(self, piece: Piece) -> Result: ...

    @abstractmethod
    def on_close(self, part: Part) -> list[Result]: ...

    @abstractmethod
    def on_end(self) -> list[Result]: ...

    def feed(self, key: int, event: Delta | Finished) -> list[Result]:
        super().feed(key, event)
        if (pieces := self.reply.feed(event)) is None:
            return []
        events, self._started = [] if self._started else self.on_start(), True
        for piece in pieces:
            if piece.opens:
                events += self._close() + self.on_open(piece.part)
                self._open = piece.part
            if piece.text:
                events.append(self.on_delta(piece))
        return events + self._close() + self.on_end() if self.done else events

    def _close(self) -> list[Result]:
        return self.on_close(self._open) if self._open else []
