"""Anthropic's Messages API."""

import uuid
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from ..engine.events import Delta, Finished
from ..errors import StokerError
from ..generation.reply import Part, Piece
from ..generation.tool_parsers.scanner import parse_json
from ..params import ChatParams
from ..services.output_processor import OutputProcessor, Row
from .anthropic.request import CountTokensRequest, MessagesRequest
from .generating import ChatTranslation, Event, Immediate, PartStream
from .openai.chat import Turn
from .route import Route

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


def error_body(error: StokerError) -> dict[str, Any]:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    details = {"type": kind, "message": str(error), "param": None, "code": error.code}
    coded = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": details | coded}


class Messages(ChatTranslation):
    name = "messages"
    route = Route(
        "/v1/messages",
        MessagesRequest,
        ("id", "type", "role", "content", "stop_reason", "usage"),
        named_events=True,
        error_body=error_body,
    )
    streams = True

    def begin(self, row: Row, params: ChatParams, *, stream: bool = False) -> OutputProcessor:
        asked = MessagesRequest.parse(row)
        request, thinking = asked.chat_request(), asked.thinking
        turn = self.chat.turn(
            request,
            params,
            stream=stream,
            budget=thinking.budget_tokens if thinking else None,
            shows_reasoning=not thinking or thinking.display != "omitted",
        )
        asked.check_context(len(turn.prompt.tokens))
        kind = _Message if asked.max_tokens else _Prewarming
        return kind(turn, self.model_name, request.stop or [], stream)


class CountTokens(ChatTranslation):
    name = "count_tokens"
    route = Route(
        "/v1/messages/count_tokens",
        CountTokensRequest,
        ("input_tokens",),
        computes=False,
        error_body=error_body,
    )

    def begin(self, row: Row, params: ChatParams, *, stream: bool = False) -> OutputProcessor:
        request = CountTokensRequest.parse(row).chat_request()
        return Immediate({"input_tokens": len(self.chat.tokens(request, params))})


class _Message(PartStream):
    def __init__(self, turn: Turn, model: str, stops: list[str], stream: bool) -> None:
        super().__init__(turn, stream=stream, truncated=turn.prompt.truncated)
        self._stops = stops  # the checkpoint's own are the natural end of a turn
        self._begun: dict[str, Any] = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def whole(self) -> dict[str, Any]:
        content = [_block(part, part.text) for part in self.reply.parts]
        return self._begun | self._ending() | {"content": content, "usage": self._usage()}

    def begun(self) -> list[Event]:
        return [{"type": "message_start", "message": self._begun}]

    def opened(self, index: int, part: Part) -> list[Event]:
        return [{"type": "content_block_start", "index": index, "content_block": _block(part, "")}]

    def added(self, index: int, piece: Piece) -> Event:
        kind, field = _DELTAS[piece.part.kind]
        delta = {"type": kind, field: piece.text}
        return {"type": "content_block_delta", "index": index, "delta": delta}

    def closed(self, index: int, part: Part) -> list[Event]:
        return [{"type": "content_block_stop", "index": index}]

    def ended(self) -> list[Event]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [ending, {"type": "message_stop"}]

    def failure(self, error: StokerError) -> Event:
        return error_body(error)

    def _ending(self) -> dict[str, Any]:
        reason, found = self.reply.reason, self.reply.stop_string
        if reason == "stop" and found in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": found}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        written = sum(end.completion_tokens for end in self.finished)
        return {"input_tokens": self.prompt_tokens, "output_tokens": written}


class _Prewarming(_Message):
    """The engine writes one token to compute the prompt, and the reply leaves it out."""

    def feed(self, key: int, event: Delta | Finished) -> list[Event]:
        if isinstance(event, Delta):
            return []
        return super().feed(key, replace(event, value="", completion_tokens=0, reason="length"))


def _block(part: Part, text: str) -> dict[str, Any]:
    if part.kind == "content":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": _arguments(text)}


def _arguments(text: str) -> Any:
    """Of a call that was cut short, the arguments that are whole, as a stream's reader has them."""
    try:
        return parse_json(text) or from_json(text, allow_partial=True)
    except ValueError:
        return {}
