"""The `llm/v1/chat` task."""

from functools import cached_property
from typing import Any

from ...engine.events import Delta, Finished
from ...errors import CheckpointError, InputError
from ...params import ChatParams
from ...runtime.checkpoint import Checkpoint
from ...text.cells import require_text
from ..task import Exchange, Row
from .generation import LEAST_LOGPROB, OpenAiExchange, OpenAiGeneration
from .requests import ChatRequest


class Chat(OpenAiGeneration):
    name = "llm/v1/chat"
    Params = ChatParams
    required = ("messages",)
    optional = tuple(name for name in ChatRequest.columns() if name != "messages")

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        super().check(checkpoint)
        if not checkpoint.tokenizer.chat_template:
            raise CheckpointError(
                "llm/v1/chat needs a chat template, and this model has none. Use "
                "llm/v1/completions or text-generation, or set the tokenizer's `chat_template`."
            )

    def begin(self, row: Row, params: ChatParams, *, stream: bool = False) -> Exchange:
        request = ChatRequest.parse(row)
        params = params.overridden(request.sampling()).overridden(_renamed(request))
        if request.top_logprobs is not None and not request.logprobs:
            raise InputError("`top_logprobs` needs `logprobs` to be true.")
        prompt = self.generator.prompter.chat(_turns(request, params.system), params.max_tokens)
        logprobs = (request.top_logprobs or 0) if request.logprobs else None
        jobs = self.jobs(
            request, [prompt], params, stream=stream, logprobs=logprobs, default_max_tokens=None
        )
        return _Chat(self, request, [prompt], jobs)


def _renamed(request: ChatRequest) -> dict[str, Any]:
    """The params that a chat request knows by other names."""
    limits = {request.max_tokens, request.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise InputError("`max_tokens` and `max_completion_tokens` disagree. Send only one.")
    schema = request.response_format and request.response_format.definition()
    return {"max_tokens": request.max_completion_tokens, "json_schema": schema}


def _turns(request: ChatRequest, system: str | None) -> list[dict[str, Any]]:
    turns = [message.model_dump(exclude_none=True) for message in request.messages]
    for turn in turns:
        if turn["role"] == "developer":  # OpenAI's newer name, which templates do not know
            turn["role"] = "system"
        if "content" not in turn and not turn.get("tool_calls"):
            raise InputError(f"A {turn['role']} message has no `content`.")
    if turns[-1]["role"] == "user":
        require_text(turns[-1]["content"], "content")
    if system is not None and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    return turns


class _Chat(OpenAiExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    @cached_property
    def _opened(self) -> set[int]:
        return set()

    def choice(self, end: Finished, deltas: list[Delta]) -> dict[str, Any]:
        message = {"role": "assistant", "content": end.value}
        return {"message": message, "finish_reason": end.reason, "logprobs": self._logprobs(deltas)}

    def pieces(self, key: int, event: Delta | Finished) -> list[dict[str, Any]]:
        if isinstance(event, Finished):
            return [{"delta": {}, "finish_reason": event.reason}]
        delta = {"content": event.text} | ({} if key in self._opened else {"role": "assistant"})
        if key in self._opened and not event.text and not self.with_logprobs:
            return []
        self._opened.add(key)
        return [{"delta": delta, "finish_reason": None, "logprobs": self._logprobs([event])}]

    def _logprobs(self, deltas: list[Delta]) -> dict[str, Any] | None:
        if not self.with_logprobs:
            return None
        content = [
            self._entry(token.id, token.logprob or 0.0)
            | {"top_logprobs": [self._entry(*other) for other in token.alternatives]}
            for token in (delta.token for delta in deltas)
        ]
        return {"content": content}

    def _entry(self, id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self.token_bytes.text(id),
            "bytes": list(self.token_bytes(id)),
            "logprob": max(logprob, LEAST_LOGPROB),
        }
