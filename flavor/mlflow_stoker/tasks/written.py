"""The row that `text-generation` makes of what the model writes."""

from collections.abc import Callable
from typing import Any

from ..engine.events import Delta, Finished
from ..engine.job import Job
from ..errors import CutShortError
from ..services.output_processor import OutputProcessor

# The columns that a param adds, given the reply's text, or None if that text is not whole.
Reader = Callable[[str], dict[str, Any] | None]


class Written(OutputProcessor):
    def __init__(
        self, job: Job, read: Reader, *, truncated: bool, stream: bool, logprob: bool
    ) -> None:
        super().__init__([job], truncated=truncated)
        self._read, self._stream = read, stream
        self._logprob = 0.0 if logprob else None

    def feed(self, key: int, event: Delta | Finished) -> list[dict[str, Any]]:
        super().feed(key, event)
        if isinstance(event, Delta) and self._logprob is not None:
            self._logprob += event.token.logprob or 0
        return self._chunks(event) if self._stream else []

    def _chunks(self, event: Delta | Finished) -> list[dict[str, Any]]:
        if isinstance(event, Finished):
            return [self.result() | {"text": ""}]
        return [{"text": event.text, "finish_reason": None}] if event.text else []

    def result(self) -> dict[str, Any]:
        (end,) = self.finished
        if (added := self._read(end.value)) is None:
            raise CutShortError(
                f"The reply was cut short after {end.completion_tokens} tokens, before it had the "
                f"form that was asked for. Raise `max_tokens`. It ended with {end.value[-60:]!r}."
            )
        return {
            "text": end.value,
            **added,
            **({} if self._logprob is None else {"logprob": self._logprob}),
            "finish_reason": end.reason,
            "prompt_tokens": end.prompt_tokens,
            "completion_tokens": end.completion_tokens,
        }


class Chosen(Written):
    """Its text is the choice as it was given, which decoding its tokens might not give back."""

    def _chunks(self, event: Delta | Finished) -> list[dict[str, Any]]:
        if isinstance(event, Delta):
            return []
        return [{"text": self.result()["text"], "finish_reason": None}, *super()._chunks(event)]
