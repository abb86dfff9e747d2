"""A task joined to its running engines: the object that every entry point scores through."""

import os
import weakref
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any, Protocol, Self, TypeVar

from ..cancellation import Deadline
from ..devices.context import lost_context
from ..devices.memory import release_unused
from ..devices.threads import respect_cpu_limit
from ..engine.events import Delta, Event, Failed
from ..engine.job import AnyJob
from ..engine.replicas import Replicas, Stream, create_engine
from ..errors import ClosedError, DeadlineError, DoesNotFitError, InputError, StokerError
from ..identity import Identity
from ..imports import importing
from ..loader.load import start_replicas
from ..logs import VERBATIM, logger, phase, quiet_libraries
from ..model_info.checkpoint import Head
from ..model_info.engine_config import EngineConfig
from ..params import Params
from ..planning.plan import summarize
from ..services.output_processor import OutputProcessor, Result, Row
from ..settings import Settings
from ..tasks.encoding import NumberedRow, RowSlice, SlicedTask
from ..tasks.task import Task
from .prefix_order import order_jobs, order_rows
from .repeats import Outcome, Repeats

# Rows are tokenized a window at a time, so that a frame of any length takes bounded memory.
_WINDOW_ROWS = 4096
_WINDOW_TOKENS = 2**18
_WINDOW_MEDIA = 2**28  # bytes of prepared images
_CHUNK_ROWS = 512  # that are tokenized at once, for a task that takes slices

T = TypeVar("T")
Watch = Callable[[Row, Callable[[], OutputProcessor]], OutputProcessor]  # it starts the row itself


class Trace(Protocol):
    """It lists rows in the table's order, which is not that in which they start."""

    position: int | None  # of the row that is about to start

    def repeat(self, position: int, original: int, outcome: Result | StokerError) -> None: ...


class Engines:
    """The running replicas of one model. Closing it, or dropping it, ends them."""

    def __init__(self, config: EngineConfig) -> None:
        self.config, replicas = start_replicas(config)  # the check at load may change it
        self.report, self.cleanup = replicas[0].report, ExitStack()
        for replica in replicas:
            self.cleanup.callback(replica.runner.close)
        tokens = self.config.plan.max_batch_tokens
        engines = [
            create_engine(r.scheduler, r.runner, r.max_rows, tokens, overlaps=r.overlaps)
            for r in replicas
        ]
        for engine in engines:
            engine.lost_device = lost_context
        self.replicas = Replicas(engines, config.settings.max_queue, respect_cpu_limit)
        self.close = weakref.finalize(self, _shut_down, self.replicas, self.cleanup, os.getpid())


@dataclass(eq=False)
class Scorer:
    """Several may share their engines: each adapter that a server names has one."""

    engines: Engines
    task: Task
    defaults: Params
    settings: Settings
    identity: Identity = field(default_factory=Identity)
    adapters: Mapping[str, Identity] = field(default_factory=dict)  # that a server offers by name
    watch: Watch | None = None  # for a call that is traced
    trace: Trace | None = None
    merges_rows: bool = True  # not so if `watch` makes equal rows differ

    def __post_init__(self) -> None:
        engines = self.engines
        self.engine_config, self.plan = engines.config, engines.config.plan
        self.report, self.replicas, self.close = engines.report, engines.replicas, engines.close

    @classmethod
    @quiet_libraries()
    def start(
        cls, config: EngineConfig, kind: type[Task], defaults: Params, name: str, **fields: Any
    ) -> Self:
        """Loads the model. The task is made first, so that it can refuse before a weight is
        read."""
        if not config.plan.fits:
            raise DoesNotFitError(f"No weights were read.\n{config.plan}")
        logger.debug("%s", config.plan, extra=VERBATIM)
        with phase("Reading the tokenizer"), importing():
            task = kind.create(config, name)
        engines = Engines(config)
        if engines.config is not config:
            with ExitStack() as on_failure:
                on_failure.callback(engines.close)
                task = kind.create(engines.config, name)
                on_failure.pop_all()
        logger.info("Ready, with %s. %s", engines.report, summarize(engines.config.plan))
        defaults = defaults.with_adapters() if config.adapters else defaults
        return cls(engines, task, defaults, config.settings, **fields)

    def for_adapter(self, name: str) -> Self:
        """Its rows get one of `adapters` by default, and its replies say so."""
        task = type(self.task)(self.task.services, name)
        if (fitted := self.task.calibration) and fitted.params.get("adapter") == name:
            task.calibration = fitted
        defaults = self.defaults.override({"adapter": name})
        return replace(self, task=task, defaults=defaults, identity=self.adapters[name])

    def params(self, given: Mapping[str, object] | None) -> Params:
        """A call's params over the logged ones."""
        params = self.defaults.override(given)
        params.require_needed(self.task.name)
        self.task.check_params(params)
        self.task.calibration_for(params)
        return params

    def score(
        self, rows: Iterable[Row | InputError], params: Params
    ) -> Generator[Outcome, None, None]:
        """Each row's position with its result or its error, in the order in which they finish.
        A row that could not be read is given as its error."""
        with closing(ScoringCall(self, params)) as call:
            call.add(enumerate(rows))
            while call.busy:
                yield from call.advance()
        self.warn_of_truncation(call.truncated)

    def _slice_rows(
        self, rows: Iterator[NumberedRow], params: Params, deadline: Deadline
    ) -> Iterator[RowSlice | NumberedRow]:
        if isinstance(self.task, SlicedTask) and not self.watch:
            while chunk := list(islice(rows, _CHUNK_ROWS)):
                yield from deadline.run(partial(self.task.slice_rows, chunk, params))
        yield from rows

    def _start(
        self, row: Row, params: Params, deadline: Deadline, *, stream: bool = False
    ) -> OutputProcessor:
        start = partial(self.task.start, row, params, stream=stream)
        return deadline.run(partial(self.watch, row, start) if self.watch else start)

    def stream(self, row: Row, params: Params) -> Iterator[Result]:
        """The chunks of one row. Closing the iterator stops the work."""
        if not self.task.streams:
            raise InputError(f"The task {self.task.name} does not stream. Use `predict`.")
        deadline = Deadline(self.settings.timeout)
        processor = self._start(row, params, deadline, stream=True)
        self.warn_of_truncation(processor.truncated)
        return self._chunks(processor, deadline)

    def _chunks(self, processor: OutputProcessor, deadline: Deadline) -> Iterator[Result]:
        with Stream(self.replicas, deadline) as stream:
            stream.submit(processor.jobs)
            while not processor.done:
                event = stream.next_event()
                if isinstance(event, Failed):
                    raise event.error
                yield from processor.feed(event.key, event)

    def warn_of_truncation(self, rows: int) -> None:
        if rows:
            logger.warning(
                "%d row(s) were truncated to fit max_context=%d. Load with truncation='error' to "
                "refuse such rows.",
                rows,
                self.plan.max_context,
            )


class ScoringCall:
    """One call of the engines, to which rows can be added while it runs. Closing it stops them."""

    def __init__(self, scorer: Scorer, params: Params) -> None:
        plan, self._scorer, self._params = scorer.plan, scorer, params
        self.deadline, self.truncated = Deadline(scorer.settings.timeout), 0
        self._window = _Window(max(_WINDOW_TOKENS, 2 * plan.kv_tokens * len(plan.replicas)))
        self._pending: Iterator[RowSlice | NumberedRow] | None = None
        self._repeats = Repeats(scorer.task)
        self._known: deque[Outcome] = deque()  # of rows that equal a finished one
        self._stream = Stream(scorer.replicas, self.deadline)

    @property
    def busy(self) -> bool:
        return bool(self._pending or self._window.rows)

    @property
    def wants_rows(self) -> bool:
        """Whether all that was added is with the engine, and all that came back was given out."""
        return not self._pending and self._window.fullness <= 0.5 and not self._stream.wait(0)

    def add(self, rows: Iterator[NumberedRow]) -> None:
        """Only while it `wants_rows`, or is not `busy`."""
        task, params = self._scorer.task, self._params
        self._repeats.trim()
        rows = order_rows(rows, task.inputs(params)) if task.head is Head.GENERATE else rows
        rows = self._drop_repeats(rows) if self._scorer.merges_rows else rows
        self._pending = self._scorer._slice_rows(rows, params, self.deadline)

    def _drop_repeats(self, rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
        for position, row in rows:
            if isinstance(row, InputError) or not (original := self._repeats.find(position, row)):
                yield position, row
                continue
            self.truncated += original.truncated
            if original.result is None:
                original.waiting.append(position)
            else:
                self._known.append(self._repeat(position, original.position, original.result))

    def _repeat(self, position: int, original: int, outcome: Result | StokerError) -> Outcome:
        if not isinstance(outcome, StokerError):
            outcome = self._scorer.task.copy_result(outcome)
        if self._scorer.trace:
            self._scorer.trace.repeat(position, original, outcome)
        return position, outcome

    def advance(self, patience: float | None = None) -> Iterator[Outcome]:
        """Submits more rows if there is room. Otherwise it reads one event, and waits for that at
        most `patience` seconds."""
        outcomes: Iterable[Outcome] = ()
        if self._pending and self._window.fullness <= 0.5:
            outcomes = self._submit(self._pending)
        elif patience is None or self._stream.wait(patience):
            received = self._window.receive(self._stream.next_event())
            outcomes = self.deadline.run(lambda: list(received))  # making a result can take long
        for position, outcome in outcomes:
            waiting = self._repeats.finish(position, outcome)
            self._known += (self._repeat(other, position, outcome) for other in waiting)
            yield position, outcome
        while self._known:
            yield self._known.popleft()

    def _submit(self, pending: Iterator[RowSlice | NumberedRow]) -> Iterator[Outcome]:
        window, stream = self._window, self._stream
        if shared := self._scorer.task.begin_call(self._params):
            list(self._scorer._chunks(shared, self.deadline))
            shared.result()
        for item in pending:
            if isinstance(item, RowSlice):
                window.add(item.job, item.outcomes)
            elif isinstance(
                row := catch_refusal(partial(self._start, item[0]), item[1]), InputError
            ):
                self._scorer.replicas.count_refused_row()
                yield item[0], row
            else:
                self.truncated += self._repeats.note_start(item[0], row)
                window.add_row(item[0], row)
                if any(job.request.media for job in row.jobs):  # slow to prepare
                    stream.submit(window.take_new_jobs())
            if window.fullness >= 1:
                break
        else:
            self._pending = None
        if jobs := window.take_new_jobs():
            stream.submit(jobs)

    def _start(self, position: int, row: Row) -> OutputProcessor:
        if self._scorer.trace:
            self._scorer.trace.position = position
        return self._scorer._start(row, self._params, self.deadline)

    def close(self) -> None:
        self._stream.close()


def catch_refusal(step: Callable[[Row], T], row: Row | InputError) -> T | InputError:
    """A row that is refused, here or by an earlier step, goes on as its error."""
    try:
        return row if isinstance(row, InputError) else step(row)
    except InputError as error:
        return error.with_traceback(None)


def _shut_down(replicas: Replicas, cleanup: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # a forked child has no threads to end, and its parent needs the files
        replicas.close()
        cleanup.close()
        release_unused()


_Reader = Callable[[Event], Iterable[Outcome]]  # gives the outcomes of the rows that an event ends


class _Window:
    """The rows of one call that are with the engine."""

    def __init__(self, max_tokens: int) -> None:
        self.rows = 0
        self._jobs: dict[int, tuple[AnyJob, _Reader]] = {}  # by key in the stream
        self._new: list[AnyJob] = []
        self._keys = count()
        self._tokens = 0
        self._max_tokens = max_tokens
        self._uses: Counter[int] = Counter()  # rows about one image share its arrays
        self._media_bytes = 0

    @property
    def fullness(self) -> float:
        rows, media = self.rows / _WINDOW_ROWS, self._media_bytes / _WINDOW_MEDIA
        return max(rows, self._tokens / self._max_tokens, media)

    def add(self, job: AnyJob, read: _Reader) -> None:
        self._new.append(job := replace(job, key=next(self._keys)))
        self._jobs[job.key] = job, read
        self._count(job, 1)

    def add_row(self, position: int, processor: OutputProcessor) -> None:
        failed = False

        def read(key: int, event: Event) -> Iterator[Outcome]:
            nonlocal failed
            if failed:  # in another of its jobs
                return
            if isinstance(event, Failed):
                failed = True
                yield position, event.error
                return
            processor.feed(key, event)
            if processor.done:
                yield position, _read_result(processor)

        for job in processor.jobs:
            self.add(job, partial(read, job.key))

    def _count(self, job: AnyJob, change: int) -> None:
        self.rows += change * job.rows
        self._tokens += change * job.request.size
        for media in job.request.media:
            arrays = id(media.arrays)
            before, self._uses[arrays] = self._uses[arrays], self._uses[arrays] + change
            if not (before and self._uses[arrays]):
                self._media_bytes += change * media.nbytes
            if not self._uses[arrays]:
                del self._uses[arrays]

    def take_new_jobs(self) -> list[AnyJob]:
        jobs, self._new = self._new, []
        return order_jobs(jobs)

    def receive(self, event: Event) -> Iterable[Outcome]:
        if isinstance(event, Failed) and isinstance(event.error, ClosedError | DeadlineError):
            raise event.error  # the call's failure, not the row's
        job, read = self._jobs[event.key]
        if not isinstance(event, Delta):
            del self._jobs[event.key]
            self._count(job, -1)
        return read(event)


def _read_result(processor: OutputProcessor) -> Result | StokerError:
    try:
        return processor.result()
    except (ClosedError, DeadlineError):
        raise
    except StokerError as error:
        return error
