"""One MLflow span for each call. With `tracing` off, nothing here runs."""

from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import cast

import numpy as np

from ..engine.events import Delta, Finished
from ..errors import StokerError
from ..params import Params
from ..preprocess.media_cells import describe_cell
from ..protocols.route import Route
from ..services.output_processor import OutputProcessor, Result, Row
from .scorer import Scorer

MAX_ROWS = 100  # of a call's inputs and outputs that a span keeps; usage counts them all
_MODEL_ID = "mlflow.modelId"  # by which MLflow lists a trace under its logged model

request_id: ContextVar[str | None] = ContextVar("stoker_request_id", default=None)


class Call:
    """A span that watches the rows begun through it. It is never the active span, so it may end
    in another thread, or long after a stream was returned."""

    def __init__(
        self, scorer: Scorer, params: Mapping[str, object] | None = None, route: Route | None = None
    ) -> None:
        import mlflow

        from ..mlflow_compat.patches import start_span

        task = scorer.task
        route = route or getattr(task, "route", None)  # that of an `llm/v1` task
        subject, self._media = route or task, route.media if route else task.columns.media
        self.position: int | None = None
        self._inputs: dict[int, Row] = {}
        self._outputs: dict[int, Result] = {}
        self._rows = self._answered = 0
        self._usage = array("I")  # for each row, the tokens that it read and that it wrote
        self._refusal: str | None = None
        self._ended = False
        attributes: dict[str, object] = {"mlflow.llm.model": task.model_name}
        attributes |= route.span_attributes if route else {}
        if params:
            attributes["stoker.params"] = params
        facts = {**scorer.identity.known(), "request_id": request_id.get()}
        tags = {f"stoker.{name}": value for name, value in facts.items() if value}
        parent, model_id = mlflow.get_current_active_span(), scorer.identity.model_id
        self._span = start_span(
            subject.name,
            subject.span_type,
            parent_span=parent,
            attributes=attributes | tags,
            # These describe the whole trace, which is the caller's if there is a parent.
            tags=None if parent else tags,
            metadata={_MODEL_ID: model_id} if model_id and not parent else {},
        )

    def watch(self, row: Row, start: Callable[[], OutputProcessor]) -> OutputProcessor:
        position = self._rows if self.position is None else self.position
        self._rows += 1
        if position < MAX_ROWS:
            media = {name: describe_cell(row[name]) for name in self._media if name in row}
            self._inputs[position] = {**row, **media}
        try:
            return _Watched(start(), self, position)
        except StokerError as error:
            self._refusal = self._refusal or str(error)
            if position < MAX_ROWS:
                self._outputs[position] = {"error": str(error)}
            raise

    def repeat(self, position: int, original: int, outcome: Result | StokerError) -> None:
        """An equal row's outcome counts for this one too, with its tokens."""
        self._rows += 1
        if not isinstance(outcome, StokerError):
            self._count(position, *self._usage[2 * original : 2 * original + 2])
        if position < MAX_ROWS and original in self._inputs:
            self._inputs[position] = self._inputs[original]
            failed = isinstance(outcome, StokerError)
            self._outputs[position] = {"error": str(outcome)} if failed else self._outputs[original]

    def answered(self, position: int, result: Result, ends: list[Finished]) -> None:
        # A reply's usage counts a prompt once, however many choices it has.
        usage = cast(Mapping[str, int], result.get("usage", {}))
        read = usage.get("prompt_tokens", sum(end.prompt_tokens for end in ends))
        written = sum(end.completion_tokens for end in ends)
        self._count(position, read, usage.get("completion_tokens", written))
        if position < MAX_ROWS:
            self._outputs[position] = list_arrays(result)

    def _count(self, position: int, read: int, written: int) -> None:
        self._usage.extend([0] * (2 * position + 2 - len(self._usage)))
        self._usage[2 * position], self._usage[2 * position + 1] = read, written
        self._answered += 1

    def end(self, error: BaseException | None = None) -> None:
        if self._ended:
            return
        self._ended, span = True, self._span
        inputs = [self._inputs[position] for position in sorted(self._inputs)]
        outputs = [self._outputs.get(position) for position in sorted(self._inputs)]
        alone = self._rows == len(inputs) == 1
        span.set_inputs(inputs[0] if alone else inputs)
        span.set_outputs(outputs[0] if alone else outputs)
        read, written = sum(self._usage[::2]), sum(self._usage[1::2])
        usage = {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
        }
        failed = self._rows - self._answered
        span.set_attributes(
            {"mlflow.chat.tokenUsage": usage, "stoker.rows": self._rows, "stoker.failed": failed}
        )
        if not isinstance(error, Exception) and failed and not self._answered:
            error = StokerError(self._refusal or "The call ended before its answer was complete.")
        if isinstance(error, Exception):
            span.record_exception(error)
        span.end(status="ERROR" if isinstance(error, Exception) else "OK")


@contextmanager
def trace_call(
    scorer: Scorer, params: Mapping[str, object] | None, *, always: bool = False
) -> Iterator[Scorer]:
    """The scorer for one call, which is traced `always`, or if `tracing` is on."""
    if not (always or scorer.settings.tracing):
        yield scorer
        return
    call = Call(scorer, params)
    try:
        yield replace(scorer, watch=call.watch, trace=call)
    except BaseException as error:
        call.end(error)
        raise
    call.end()


def trace_stream(
    scorer: Scorer, row: Row, checked: Params, given: Mapping[str, object] | None
) -> Iterator[Result]:
    def chunks() -> Iterator[Result]:
        with trace_call(scorer, given) as traced:
            stream = traced.stream(row, checked)
            yield {}
            yield from stream

    started = chunks()
    next(started)  # a bad row is refused now, and a stream that is never read still ends its span
    return started


def list_arrays(result: Result) -> Result:
    lists = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in result.items()}
    chunks = cast(list[Result], result.get("chunks"))
    return lists | {"chunks": [*map(list_arrays, chunks)]} if chunks else lists


class _Watched(OutputProcessor):
    def __init__(self, inner: OutputProcessor, call: Call, position: int) -> None:
        super().__init__(inner.jobs, truncated=inner.truncated)
        self._inner, self._call, self._position = inner, call, position
        self._result: Result | None = None

    def feed(self, key: int, event: Delta | Finished) -> list[Result]:
        super().feed(key, event)
        chunks = self._inner.feed(key, event)
        if self.done:
            try:
                self._result = self._inner.result()
            except StokerError:
                return chunks  # `result` raises it again, where its consumer expects that
            self._call.answered(self._position, self._result, self.finished)
        return chunks

    def result(self) -> Result:
        return self._result or self._inner.result()

    def failure(self, error: StokerError) -> Result:
        return self._inner.failure(error)
