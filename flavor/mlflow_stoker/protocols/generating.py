"""What the translated protocols share."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar

import pyarrow as pa
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from ..engine.events import Delta, Finished
from ..errors import CheckpointError, InputError
from ..generation.reply import Part, Piece
from ..model_info.engine_config import EngineConfig
from ..params import JsonObject
from ..services.output_processor import OutputProcessor
from ..tasks.task import Task
from .openai.chat import Chat, Turn
from .openai.common import ChoosesAdapter
from .openai.requests import MAX_MESSAGES, SamplingRequest

Event = dict[str, Any]
AS_MESSAGES = Field(max_length=MAX_MESSAGES)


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


class Translation(Task):
    """It is served beside the logged task, and cannot be logged itself. `chat` is the server's one
    chat task, or the reason that the model has none."""

    tabular = False

    def __init__(self, engine_config: EngineConfig, model_name: str, chat: Chat | str) -> None:
        super().__init__(engine_config, model_name)

    @classmethod
    def outputs(cls, params: Any) -> pa.Schema:
        return pa.schema([])


class ChatTranslation(ChoosesAdapter, Translation):
    span_type = "CHAT_MODEL"

    def __init__(self, engine_config: EngineConfig, model_name: str, chat: Chat | str) -> None:
        super().__init__(engine_config, model_name, chat)
        if isinstance(chat, str):
            raise CheckpointError(chat)
        self.chat = chat


class TranslatedRequest(SamplingRequest):
    """It takes chat's sampling fields by their own names, beside those of its protocol."""

    chat_template_kwargs: JsonObject | None = None

    def as_chat(self, **fields: Any) -> dict[str, Any]:
        own = self.model_dump(include=set(TranslatedRequest.model_fields))
        return own | {name: value for name, value in fields.items() if value is not None}


class Echoed(BaseModel):
    """Part of a conversation. Clients send replies back whole, so other keys may come along."""

    model_config = ConfigDict(frozen=True)


def assistant_turn(turns: list[dict[str, Any]]) -> dict[str, Any]:
    """The turn to which the assistant's next reasoning, text or call belong."""
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": [], "tool_calls": []})
    return turns[-1]


def for_chat(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins the texts of each assistant's turn. One of calls alone has no content."""
    for turn in (turn for turn in turns if turn["role"] == "assistant"):
        turn["content"] = "".join(turn["content"]) or (None if turn["tool_calls"] else "")
    return turns


class Immediate(OutputProcessor):
    """An answer that needs no work of the engine."""

    def __init__(self, answer: dict[str, Any]) -> None:
        super().__init__([])
        self._answer = answer

    def result(self) -> dict[str, Any]:
        return self._answer


class PartStream(OutputProcessor):
    """A reply that streams as a row of parts, each of which is opened, added to and closed."""

    numbered: ClassVar[bool] = False  # whether each event has a `sequence_number`

    def __init__(self, turn: Turn, *, stream: bool, truncated: bool) -> None:
        super().__init__(turn.jobs, truncated=truncated)
        (self.reply,) = turn.replies
        self.prompt_tokens = len(turn.prompt.tokens)
        self._stream = stream
        self._sent = 0
        self._open: tuple[int, Part] | None = None

    @abstractmethod
    def begun(self) -> list[Event]: ...

    @abstractmethod
    def opened(self, index: int, part: Part) -> list[Event]: ...

    @abstractmethod
    def added(self, index: int, piece: Piece) -> Event: ...

    @abstractmethod
    def closed(self, index: int, part: Part) -> list[Event]: ...

    @abstractmethod
    def ended(self) -> list[Event]: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    def feed(self, key: int, event: Delta | Finished) -> list[Event]:
        super().feed(key, event)
        pieces = self.reply.feed(event)
        if not self._stream:
            return []
        if self.reply.error:
            raise self.reply.error
        events = [] if self._sent else self.begun()
        for piece in pieces:
            index = piece.part.index
            if piece.opens:
                events += [*self._close(), *self.opened(index, piece.part)]
                self._open = index, piece.part
            if piece.text:
                events.append(self.added(index, piece))
        return self.in_order(events + (self._close() + self.ended() if self.done else []))

    def result(self) -> dict[str, Any]:
        if self.reply.error:
            raise self.reply.error
        return self.whole()

    def in_order(self, events: list[Event]) -> list[Event]:
        first, self._sent = self._sent, self._sent + len(events)
        if not self.numbered:
            return events
        return [event | {"sequence_number": n} for n, event in enumerate(events, first)]

    def _close(self) -> list[Event]:
        return self.closed(*self._open) if self._open else []
