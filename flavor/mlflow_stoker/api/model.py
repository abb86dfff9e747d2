"""The object that `load_model` returns."""

import asyncio
from collections.abc import (
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import Context
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, TypeVar

import pandas as pd
import pyarrow as pa

from ..cancellation import cancelling_context
from ..errors import InputError, StokerError, error_body
from ..params import Params
from ..planning.plan import Plan
from ..services.output_processor import Result, Row, Value
from .frames import TableReader, select_columns, to_frame, to_records
from .prompt_registry import with_prompt_text
from .scorer import Scorer
from .table import Batch, join_columns, score_batches, stored_schema
from .tracing import list_arrays, trace_call, trace_stream

_Table = TypeVar("_Table")


class Model:
    """A loaded model. Any number of threads may call it at once, and they share its steps.

    Get one from `load_model`. Closing it, or dropping it, ends its threads and frees its memory.
    """

    def __init__(self, scorer: Scorer, *, reads_paths: bool = False) -> None:
        self._scorer, self._folder = scorer, Path() if reads_paths else None

    @property
    def task(self) -> str:
        return self._scorer.task.name

    @property
    def plan(self) -> Plan:
        """Where the model was placed on this host, and what it costs."""
        return self._scorer.plan

    def predict(
        self, data: object, params: Mapping[str, object] | None = None
    ) -> pd.DataFrame | Result | list[Result]:
        """Score a table, a dict, a string, or a list of strings or dicts. A table is a DataFrame,
        a `datasets.Dataset`, or whatever offers Arrow's stream interface, as polars and DuckDB do.

        Table tasks return a DataFrame with the input's index; a row that cannot be scored has its
        cause in `error`. The `llm/v1` tasks return one response for one request, and raise if it
        fails; for several they return a list, with an error object for each that failed.
        """
        return self._predict(data, params, to_frame)

    def _predict(
        self,
        data: object,
        params: Mapping[str, object] | None,
        convert: Callable[[pa.Table, Sequence[object]], _Table],
    ) -> _Table | Result | list[Result]:
        with trace_call(self._scorer, params) as scorer:
            checked = self._check_params(params)
            batch, task = self._reader(checked, params).read(data), scorer.task
            if len(batch.index) == 1 and not task.tabular:
                return _answer(scorer, batch.rows(), checked)
            # A response may have fields that no schema has, such as `logprobs`.
            (batch,) = score_batches(
                scorer, [batch], checked, report=True, total=len(batch.index), stored=False
            )
            if task.tabular:
                schema = task.result_schema(checked, scorer.settings.truncation)
                return convert(batch.to_arrow(task, checked, schema), batch.index)
            outcomes = (batch.outcomes[position] for position in range(len(batch.index)))
            return [error_body(o) if isinstance(o, StokerError) else o for o in outcomes]

    def predict_batches(
        self, data: object, params: Mapping[str, object] | None = None, *, keep: Sequence[str] = ()
    ) -> pa.RecordBatchReader:
        """Score what `predict` takes, or an iterator of batches, as the results are read.

        The results are in the input's order, after the input's columns that `keep` names. Their
        schema is known at once. Memory does not grow with the input. Dropping the reader stops it.
        """
        checked, keep = self._check_params(params), [keep] if isinstance(keep, str) else keep
        task, truncation = self._scorer.task, self._scorer.settings.truncation
        declare = task.result_schema if task.tabular else partial(stored_schema, type(task))
        schema = declare(checked, truncation)
        batches = self._reader(checked, params).read_batches(data, keep)
        first = list(islice(batches, 1))  # so that wrong columns are refused now
        kept = select_columns(first[0].cells, keep, None).schema if first else pa.schema([])

        def results(batches: Iterator[Batch]) -> Generator[pa.RecordBatch, None, None]:
            with (
                trace_call(self._scorer, params) as scorer,
                closing(score_batches(scorer, batches, checked, report=True)) as scored,
            ):
                for batch in scored:
                    table = batch.to_arrow(task, checked, schema)
                    table = join_columns(select_columns(batch.cells, keep, kept), table)
                    yield from table.combine_chunks().to_batches()

        whole = join_columns(kept.empty_table(), schema.empty_table()).schema
        return pa.RecordBatchReader.from_batches(whole, results(chain(first, batches)))

    def predict_stream(
        self, data: object, params: Mapping[str, object] | None = None
    ) -> Iterator[Result]:
        """Chunks of the answer to one row, as it is generated. Closing the iterator stops it."""
        checked = self._check_params(params)
        batch = self._reader(checked, params).read(data)
        if (rows := len(batch.index)) != 1:
            raise InputError(f"`predict_stream` takes one row, and the input has {rows}.")
        if isinstance(row := next(batch.rows()), InputError):
            raise row
        if not self._scorer.settings.tracing:
            return self._scorer.stream(row, checked)
        return trace_stream(self._scorer, row, checked, params)

    async def apredict(
        self, data: object, params: Mapping[str, object] | None = None
    ) -> pd.DataFrame | Result | list[Result]:
        """`predict`, for asyncio. Cancelling the task stops the work."""
        with cancelling_context() as context:
            return await self._run(context, self.predict, data, params)

    async def apredict_stream(
        self, data: object, params: Mapping[str, object] | None = None
    ) -> AsyncIterator[Result]:
        """`predict_stream`, for asyncio. Cancelling the task, or `aclose`, stops the work."""
        with cancelling_context() as context:
            chunks = await self._run(context, self.predict_stream, data, params)
            while (chunk := await self._run(context, next, chunks, None)) is not None:
                yield chunk

    def predict_fn(self, **params: object) -> Callable[..., Value]:
        """A `predict_fn` for `mlflow.genai.evaluate`, whose `inputs` are one row's columns.

        It returns the text for `text-generation`, and the whole row or response for other tasks.
        It raises if the row fails, and is always traced, since evaluation reads the traces.
        """
        checked, main = self._check_params(params), self._scorer.task.main_output

        def predict(**cells: object) -> Value:
            with trace_call(self._scorer, params, always=True) as scorer:
                result = _answer(
                    scorer, self._reader(checked, params).read([cells]).rows(), checked
                )
                return result[main] if main else list_arrays(result)

        return predict

    def close(self) -> None:
        """Calls that are still running get a ClosedError. Closing twice is harmless."""
        self._scorer.close()
        vars(self).pop("_threads", None)  # they end when it is dropped

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<stoker.Model {self._scorer.task.model_name!r}, {self.task}>"

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        """Enough to fill the engine. asyncio's own are too few, and have other work."""
        rows = self.plan.max_sequences * len(self.plan.replicas)
        return ThreadPoolExecutor(max(2 * rows, 32), "stoker-call")

    async def _run(self, context: Context, work: Callable[..., Any], *arguments: object) -> Any:
        return await asyncio.wrap_future(self._threads.submit(context.run, work, *arguments))

    def _check_params(self, given: Mapping[str, object] | None) -> Params:
        """Only in the caller's own process is a registered prompt fetched."""
        known = self._scorer.task.Params.model_fields
        return self._scorer.params(with_prompt_text(given, known) if self._folder else given)

    def _reader(self, checked: Params, given: Mapping[str, object] | None) -> TableReader:
        task = type(self._scorer.task)
        return TableReader(task, task.inputs(checked), given, self._folder)


def _answer(scorer: Scorer, rows: Iterable[Row | InputError], params: Params) -> Result:
    """The result of the only row. It raises if that fails."""
    ((_, outcome),) = scorer.score(rows, params)
    if isinstance(outcome, StokerError):
        raise outcome
    return outcome


def predict_records(model: Model, data: object, params: Mapping[str, object] | None) -> object:
    """`predict` for a server, with a table's rows as dicts. For a few rows, a DataFrame takes
    longer to make and to take apart than a small model does to answer."""
    return model._predict(data, params, lambda results, _: to_records(results))


def scorer_of(model: Model) -> Scorer:
    """A function, since a property would be part of the public interface."""
    return model._scorer
