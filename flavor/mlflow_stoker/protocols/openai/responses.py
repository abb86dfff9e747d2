"""OpenAI's Responses API. It is stateless here: each request brings its whole conversation."""

import time
import uuid
from typing import Any

from ...errors import StokerError
from ...generation.reply import Part, Piece
from ...params import ChatParams
from ...services.output_processor import OutputProcessor, Row
from ..generating import ChatTranslation, Event, PartStream
from ..route import Route
from .chat import Turn
from .responses_request import ResponsesRequest

_ITEM_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "call": "response.function_call_arguments",
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
_ECHOED |= {"temperature", "top_p", "text", "tool_choice", "tools", "truncation"}


class Responses(ChatTranslation):
    name = "responses"
    route = Route(
        "/v1/responses",
        ResponsesRequest,
        ("id", "object", "status", "output", "usage"),
        named_events=True,
    )
    streams = True

    def begin(self, row: Row, params: ChatParams, *, stream: bool = False) -> OutputProcessor:
        request = ResponsesRequest.parse(row)
        limit = "max_tokens" if request.max_tokens else "max_output_tokens"
        turn = self.chat.turn(request.chat_request(), params, stream=stream, limit=limit)
        request.check_context(len(turn.prompt.tokens))
        return _Response(request, turn, self.model_name, stream)


class _Response(PartStream):
    numbered = True

    def __init__(self, request: ResponsesRequest, turn: Turn, model: str, stream: bool) -> None:
        truncated = turn.prompt.truncated and request.truncation != "auto"
        super().__init__(turn, stream=stream, truncated=truncated)
        self._id = uuid.uuid4().hex
        self._names = {
            name: {"name": tool.name} | ({"namespace": namespace.name} if namespace else {})
            for name, namespace, tool in request.functions()
        }
        self._begun = {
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

    def whole(self) -> dict[str, Any]:
        (end,), cut = self.finished, self.reply.reason == "length"
        return self._begun | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(index, part) for index, part in enumerate(self.reply.parts)],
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

    def begun(self) -> list[Event]:
        kinds = ("response.created", "response.in_progress")
        return [{"type": kind, "response": self._begun} for kind in kinds]

    def opened(self, index: int, part: Part) -> list[Event]:
        empty: Event = {"arguments": ""} if part.kind == "call" else {"content": []}
        item = self._item(index, part) | empty | {"status": "in_progress"}
        events = [{"type": "response.output_item.added", "output_index": index, "item": item}]
        if part.kind != "call":
            events.append(
                self._about(index, part, "response.content_part.added", part=_text(part, ""))
            )
        return events

    def added(self, index: int, piece: Piece) -> Event:
        part = piece.part
        return self._about(index, part, f"{_EVENTS[part.kind]}.delta", delta=piece.text)

    def closed(self, index: int, part: Part) -> list[Event]:
        done = f"{_EVENTS[part.kind]}.done"
        if part.kind == "call":
            events = [
                self._about(
                    index, part, done, name=self._names[part.name]["name"], arguments=part.text
                )
            ]
        else:
            events = [
                self._about(index, part, done, text=part.text),
                self._about(index, part, "response.content_part.done", part=_text(part, part.text)),
            ]
        item = self._item(index, part)
        return [*events, {"type": "response.output_item.done", "output_index": index, "item": item}]

    def ended(self) -> list[Event]:
        response = self.whole()
        return [{"type": f"response.{response['status']}", "response": response}]

    def failure(self, error: StokerError) -> Event:
        """Clients raise on an `error` key, and the protocol's own fields are beside it."""
        body = super().failure(error)
        fields = {name: body["error"][name] for name in ("code", "message", "param")}
        return self.in_order([{"type": "error", **fields, **body}])[0]

    def _item_id(self, index: int, part: Part) -> str:
        return f"{_ITEM_PREFIXES[part.kind]}_{self._id}{index:02}"

    def _item(self, index: int, part: Part) -> dict[str, Any]:
        cut = self.reply.reason == "length" and part is self.reply.parts[-1]
        item = {"id": self._item_id(index, part), "status": "incomplete" if cut else "completed"}
        if part.kind == "call":
            call = {"call_id": part.id, **self._names[part.name], "arguments": part.text}
            return {"type": "function_call", **item, **call}
        content = [_text(part, part.text)]
        if part.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _about(self, index: int, subject: Part, kind: str, **fields: Any) -> Event:
        event = {"type": kind, "item_id": self._item_id(index, subject), "output_index": index}
        within: Event = {} if subject.kind == "call" else {"content_index": 0}
        logprobs: Event = {"logprobs": []} if kind.startswith(_EVENTS["content"]) else {}
        return event | within | logprobs | fields


def _text(part: Part, text: str) -> dict[str, Any]:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
