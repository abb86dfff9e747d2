"""The object that `load_model` returns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from ..errors import InputError, StokerError
from ..logs import logger, progress
from ..params import Params
from ..planning.plan import Plan
from ..preprocess.media_cells import resolve_paths
from ..services.output_processor import Row
from ..tasks.columns import Inputs
from .frames import as_frame, rows_of
from .prompt_registry import with_prompt_text
from .results import Responses, Table
from .scorer import Scorer
from .tracing import Call, plain, traced_stream


class Model:
    """A loaded model. Any number of threads may call it at once, and they share its steps.

    Get one from `load_model`. Closing it, or dropping it, ends its threads and frees its memory.
    """

    def __init__(self, scorer: Scorer, *, reads_paths: bool = False) -> None:
        self._scorer, self._reads_paths = scorer, reads_paths

    @property
    def task(self) -> str:
        return self._scorer.task.name

    @property
    def plan(self) -> Plan:
        """Where the model was placed on this host, and what it costs."""
        return self._scorer.plan

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        """Score a DataFrame, a dict, a string, or a list of strings or dicts.

        Table tasks return a DataFrame with the input's index; a row that cannot be scored has its
        cause in `error`. The `llm/v1` tasks return one response for one request, and raise if it
        fails; for several they return a list, with an error object for each that failed.
        """
        if not self._scorer.settings.tracing:
            return self._predict(self._scorer, data, params)
        with Call(self._scorer, params) as call:
            return self._predict(call.watching(self._scorer), data, params)

    def _params(self, given: Mapping[str, Any] | None) -> Params:
        """Only in the caller's own process is a registered prompt fetched."""
        known = self._scorer.task.Params.model_fields
        return self._scorer.params(with_prompt_text(given, known) if self._reads_paths else given)

    def _predict(self, scorer: Scorer, data: Any, params: Mapping[str, Any] | None) -> Any:
        task, checked = type(self._scorer.task), self._params(params)
        frame = as_frame(data, task, inputs := task.inputs(checked), params)
        output = (
            Table(task.outputs(checked), frame.index) if task.tabular else Responses(len(frame))
        )
        failures, first = 0, (len(frame), "")
        with (
            closing(scorer.score(self._rows(frame, inputs), checked)) as outcomes,
            progress(len(frame), "Scoring", "row", quiet=len(frame) < 2) as bar,
        ):
            for position, outcome in outcomes:
                if isinstance(outcome, StokerError):
                    if not task.tabular and len(frame) == 1:
                        raise outcome
                    message = f"Row {frame.index[position]}: {outcome}"
                    if scorer.settings.on_error == "raise":
                        raise type(outcome)(message)
                    failures, first = failures + 1, min(first, (position, message))
                output.put(position, outcome)
                bar.update()
        if failures:
            logger.warning("%d of %d rows failed; see `error`. %s", failures, len(frame), first[1])
        return output.result()

    def _rows(self, frame: Any, inputs: Inputs) -> Iterator[Row]:
        rows = rows_of(frame, inputs)
        if inputs.media and self._reads_paths:
            return (resolve_paths(row, inputs.media, Path()) for row in rows)
        return rows

    def predict_stream(
        self, data: Any, params: Mapping[str, Any] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Chunks of the answer to one row, as it is generated. Closing the iterator stops it."""
        task, checked = type(self._scorer.task), self._params(params)
        frame = as_frame(data, task, inputs := task.inputs(checked), params)
        if len(frame) != 1:
            raise InputError(f"`predict_stream` takes one row, and the input has {len(frame)}.")
        row = next(self._rows(frame, inputs))
        if not self._scorer.settings.tracing:
            return self._scorer.stream(row, checked)
        return traced_stream(self._scorer, row, checked, params)

    def predict_fn(self, **params: Any) -> Callable[..., Any]:
        """A `predict_fn` for `mlflow.genai.evaluate`, whose `inputs` are one row's columns.

        It returns the text for `text-generation`, and the whole row or response for other tasks.
        It raises if the row fails, and is always traced, since evaluation reads the traces.
        """
        scorer, task = self._scorer, type(self._scorer.task)
        inputs = task.inputs(checked := self._params(params))

        def predict(**cells: Any) -> Any:
            with Call(scorer, params) as call:
                rows = self._rows(as_frame([cells], task, inputs, params), inputs)
                ((_, outcome),) = call.watching(scorer).score(rows, checked)
                if isinstance(outcome, StokerError):
                    raise outcome
                return outcome[task.main_output] if task.main_output else plain(outcome)

        return predict

    def close(self) -> None:
        """Calls that are still running get a ClosedError. Closing twice is harmless."""
        self._scorer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<stoker.Model {self._scorer.task.model_name!r}, {self.task}>"


def scorer_of(model: Model) -> Scorer:
    """A function, since a property would be part of the public interface."""
    return model._scorer
