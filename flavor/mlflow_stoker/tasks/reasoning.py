"""The `reasoning` column of a table task."""

from dataclasses import replace
from typing import Any

from ..engine.events import Delta, Finished
from ..generation.tool_parsers.parser import FormatParser
from ..generation.tool_parsers.reply_format import Thinking
from ..services.output_processor import OutputProcessor


class WithReasoning(OutputProcessor):
    """Takes the reasoning out of one job's text, so that `inner` sees only the answer."""

    def __init__(self, inner: OutputProcessor, thinking: Thinking, *, column: bool = True) -> None:
        super().__init__(inner.jobs, truncated=inner.truncated)
        self._inner, self._column = inner, column
        self._parser = FormatParser(thinking, {})
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._length = 0  # of the text so far

    def feed(self, key: int, event: Delta | Finished) -> list[dict[str, Any]]:
        super().feed(key, event)
        text = event.text if isinstance(event, Delta) else event.value[self._length :]
        found = self._parser.push(text, last=self.done)
        reasoning_text, answer = (
            "".join(each.text for each in found if each.kind == kind)
            for kind in ("reasoning", "content")
        )
        self._length += len(text)
        self._reasoning.append(reasoning_text)
        self._answer.append(answer)
        if isinstance(event, Delta):
            chunks = self._inner.feed(key, replace(event, text=answer))
        else:
            chunks = [{"text": answer, "finish_reason": None}] if answer else []
            chunks += self._inner.feed(key, replace(event, value="".join(self._answer)))
        if not self._column:
            return chunks
        first = (
            [{"text": "", "reasoning": reasoning_text, "finish_reason": None}]
            if reasoning_text
            else []
        )
        return first + [chunk | {"reasoning": ""} for chunk in chunks]

    def result(self) -> dict[str, Any]:
        added = {"reasoning": "".join(self._reasoning) or None} if self._column else {}
        return self._inner.result() | added
