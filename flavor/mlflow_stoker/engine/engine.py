"""One copy of a model at work: a scheduler, a runner and the step that joins them."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol, cast, runtime_checkable

from ..errors import ClosedError, DoesNotFitError, EngineError, StokerError, describe
from ..logs import logger
from .batch import Batch, Result, Scheduler
from .events import Channel, Delta, Event, Failed, Finished
from .flatten import FlatBatch
from .job import Job
from .request import Sequence
from .scheduler import TokenScheduler
from .step import QueuingRunner, Runner, StepInput, StepOutput

_STEPS_TO_RECOVER = 32


class Throttle:
    def __init__(self, rows: int, tokens: int) -> None:
        self.rows = self._full_rows = rows
        self.tokens = self._full_tokens = tokens
        self._good_steps = 0

    def succeeded(self) -> None:
        self._good_steps += 1
        if self._good_steps % _STEPS_TO_RECOVER == 0:
            self.rows = min(self._full_rows, self.rows * 2)
            self.tokens = min(self._full_tokens, self.tokens * 2)

    def shrink(self, batch: Batch, *, out_of_memory: bool) -> bool:
        """Ask for half of the batch that failed. False if there is nothing smaller to try.

        Halving the rows corners a row that raises; halving the tokens eases memory as well.
        """
        self._good_steps = 0
        tokens = sum(span.size for span in batch)
        # A row that exceeds the budget is one that its scheduler cannot cut into chunks.
        divisible = 1 < tokens <= self.tokens
        if len(batch) == 1 and not (out_of_memory and divisible):
            return False
        self.rows = max(1, len(batch) // 2) if len(batch) > 1 else self.rows
        if out_of_memory:
            self.tokens = max(1, tokens // 2)
        return True

    def reset(self) -> None:
        """The row at fault is gone, so the others need not be held back."""
        self.rows, self.tokens = self._full_rows, self._full_tokens


Wait = Callable[[], StepOutput]


class PendingStep:
    """Whatever goes wrong is raised by `wait`, by when the batch before it has been reported."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._errors: list[Exception] = []
        with self._until_wait():
            self.flat = FlatBatch(batch)

    def follow(self, earlier: "PendingStep", output: StepOutput) -> None:
        if not self._errors:
            self.flat.follow(earlier.flat, output)

    def start(self, begin: Callable[[StepInput], Wait]) -> None:
        if not self._errors:
            with self._until_wait():
                self._wait = begin(self.flat.input)

    def wait(self) -> StepOutput:
        if self._errors:
            raise self._errors.pop()  # not kept, as its traceback holds the step's tensors
        return self._wait()

    @contextmanager
    def _until_wait(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._errors.append(error)


_TOTALS = ("steps", "step_rows", "retries", "prompt_tokens", "completion_tokens", "failed_rows")


class _Row(NamedTuple):
    job: Job
    channel: Channel
    sequence: Sequence


class Observer(Protocol):
    def step(self, rows: int, tokens: int) -> None: ...

    def first_output(self, seconds: float) -> None: ...


@runtime_checkable
class Remote(Protocol):
    """A runner in other processes, which can be lost even while it has no work."""

    def on_loss(self, callback: Callable[[StokerError], None]) -> None: ...


@runtime_checkable
class Interruptible(Protocol):
    """A runner whose step can be long. It raises InterruptedError once nobody wants the result."""

    def interrupt_when(self, abandoned: Callable[[], bool]) -> None: ...


class Engine:
    """Any thread may call `submit`, `stop` and `usage`. One thread calls `step`, or `serve`.

    One that `overlaps` has a TokenScheduler and a QueuingRunner. While a step runs, it reports the
    one before and schedules the one after, so the device waits only for tokens to be filled in.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        max_rows: int,
        max_tokens: int,
        *,
        overlaps: bool = False,
    ) -> None:
        self._overlaps = overlaps
        self._pending: PendingStep | None = None  # started, and not yet waited for
        self._scheduler = scheduler
        self._runner: Runner | None = runner
        self._throttle = Throttle(max_rows, max_tokens)
        self._wake = threading.Condition()
        self._inbox: list[tuple[Channel, Job]] = []  # under _wake
        self._rows: dict[int, _Row] = {}
        self._channels: dict[Channel, dict[int, None]] = {}  # the ids of each call's rows
        self._ids = count()
        self._totals: Counter[str] = Counter(dict.fromkeys(_TOTALS, 0))
        self.observer: Observer | None = None
        self.stopped: StokerError | None = None  # why, once it has
        self.last_progress = time.monotonic()
        if isinstance(runner, Remote):
            runner.on_loss(self.stop)
        self._stepping: set[Channel] = set()  # the calls that have rows in the latest step
        if isinstance(runner, Interruptible):
            runner.interrupt_when(self._abandoned)

    @property
    def load(self) -> int:
        return len(self._inbox) + len(self._rows)

    @property
    def free_rows(self) -> int:
        return max(0, self._throttle.rows - self._scheduler.usage()["running"])

    def submit(self, channel: Channel, jobs: Iterable[Job]) -> None:
        with self._wake:
            if self.stopped:
                raise type(self.stopped)(*self.stopped.args)
            if not self.load:
                self.last_progress = time.monotonic()
            self._inbox.extend((channel, job) for job in jobs)
            self._wake.notify()

    def stop(self, reason: StokerError | None = None) -> None:
        with self._wake:
            self.stopped = self.stopped or reason or ClosedError("The model has been closed.")
            self._wake.notify()

    def usage(self) -> dict[str, int]:
        return {**self._scheduler.usage(), **self._totals}

    def serve(self) -> None:
        """Step until stopped. However this ends, every open row hears of it."""
        try:
            while True:
                with self._wake:
                    self._wake.wait_for(lambda: self.stopped or self.load or self._pending)
                if self.stopped:
                    break
                self.step()
        except BaseException as error:
            logger.exception("The engine has died")
            self.stop(
                ClosedError(f"The engine has died ({describe(error)}). Load the model again.")
            )
        finally:
            self._runner = self._pending = None  # frees the weights
            for channel, job in [*self._inbox, *((r.channel, r.job) for r in self._rows.values())]:
                if self.stopped and not channel.cancelled:
                    channel.deliver([Failed(job.key, self.stopped)])
            self._inbox, self._rows, self._channels = [], {}, {}

    def step(self) -> bool:
        """Admit what has arrived, and run one batch. False if there was nothing to run."""
        self._admit()
        self._sweep()
        pending, self._pending = self._pending, None
        if pending is None:
            batch = self._scheduler.next_batch(self._throttle.rows, self._throttle.tokens)
            if not batch or self._runner is None:
                if self._rows:
                    raise EngineError("rows are waiting that the scheduler can never run")
                return False
            pending = self._start(PendingStep(batch))
        following = self._ahead_of(pending.batch) if self._overlaps else None
        try:
            output = pending.wait()
        except Exception as error:
            self._recover(self._scheduler.abort(pending.batch), error)
            return True
        if following:
            following.follow(pending, output)
            self._pending = self._start(following)
        turning = [id for results in pending.flat.results(output) for id in self._report(results)]
        self._scheduler.commit(pending.batch)
        for row in (self._rows[id] for id in turning if id in self._rows):
            self._scheduler.restart(row.sequence, row.job.running)
        self._throttle.succeeded()
        return True

    def _start(self, pending: PendingStep) -> PendingStep:
        self._stepping = {self._rows[span.id].channel for span in pending.batch}
        for channel in self._stepping:
            channel.started = True
        rows = len({span.id for span in pending.batch})
        self._totals["steps"] += 1
        self._totals["step_rows"] += rows
        if self.observer:
            self.observer.step(rows, sum(span.size for span in pending.batch))
        runner = cast(QueuingRunner, self._runner)
        pending.start(
            runner.start if self._overlaps else lambda step: partial(runner.execute, step)
        )
        return pending

    def _abandoned(self) -> bool:
        return bool(self.stopped) or all(channel.over for channel in self._stepping)

    def _ahead_of(self, batch: Batch) -> PendingStep | None:
        """A search decides by each token what its row computes next."""
        if any(span.id in self._rows and self._rows[span.id].job.search for span in batch):
            return None
        scheduler, limits = cast(TokenScheduler, self._scheduler), self._throttle
        with scheduler.ahead_of(batch, limits.rows, limits.tokens) as following:
            return PendingStep(following) if following else None

    def _admit(self) -> None:
        with self._wake:
            for channel, job in self._inbox:
                sequence = Sequence(next(self._ids), channel.id, job.running)
                self._rows[sequence.id] = _Row(job, channel, sequence)
                self._channels.setdefault(channel, {})[sequence.id] = None
                self._scheduler.add(sequence)
            self._inbox = []

    def _sweep(self) -> None:
        """Drop the rows of calls that were cancelled or have run out of time."""
        for channel in [channel for channel in self._channels if channel.over]:
            rows = [self._retire(id) for id in list(self._channels[channel])]
            if not channel.cancelled:
                self._totals["failed_rows"] += len(rows)
                channel.deliver([Failed(row.job.key, channel.deadline.error()) for row in rows])

    def _report(self, outputs: Mapping[int, Result]) -> list[int]:
        """Returns the rows whose search has turned to another probe."""
        self.last_progress, turning = time.monotonic(), []
        outbox: dict[Channel, list[Event]] = defaultdict(list)
        for id, output in outputs.items():
            if (row := self._rows.get(id)) is None:
                continue
            if isinstance(output, EngineError) and self._scheduler.isolate(row.sequence):
                continue
            try:
                events = row.job.advance(row.sequence, output)
            except Exception as error:
                events = [Failed(row.job.key, EngineError(f"Decoding failed: {describe(error)}"))]
            if events is None:
                turning.append(id)
                continue
            self._count(row.channel, events)
            if events:
                outbox[row.channel] += events
                if not isinstance(events[-1], Delta):
                    self._retire(id)
        for channel, events in outbox.items():
            channel.deliver(events)
        self._sweep()
        return turning

    def _count(self, channel: Channel, events: list[Event]) -> None:
        if self.observer and not channel.answered:
            self.observer.first_output(time.monotonic() - channel.deadline.opened)
        channel.answered = True
        for event in events:
            if isinstance(event, Finished):
                self._totals["prompt_tokens"] += event.prompt_tokens
                self._totals["completion_tokens"] += event.completion_tokens
            self._totals["failed_rows"] += isinstance(event, Failed)

    def _retire(self, id: int) -> _Row:
        row = self._rows[id]
        self._scheduler.remove(row.sequence)
        del self._rows[id], self._channels[row.channel][id]
        if not self._channels[row.channel]:
            del self._channels[row.channel]
        return row

    def _recover(self, batch: Batch, error: Exception) -> None:
        """Retry with smaller steps, and fail only a row that cannot run alone."""
        if isinstance(error, ClosedError):  # the runner has been lost
            self.stop(error)
            return
        if isinstance(error, InterruptedError):  # the next step sweeps its rows away
            return
        out_of_memory = isinstance(error, MemoryError)
        if self._throttle.shrink(batch, out_of_memory=out_of_memory):
            self._totals["retries"] += 1
            logger.warning("A step failed (%s); retrying with a smaller one.", describe(error))
            return
        self._throttle.reset()
        failure: StokerError
        if out_of_memory:
            failure = DoesNotFitError(
                f"This row of {len(batch[0].history)} tokens ran out of memory even on its own. "
                "Shorten it, free the device, or load with a smaller `kv_cache_memory`."
            )
        else:
            logger.error("A row failed on its own.", exc_info=error)
            failure = EngineError(f"The model failed on this row: {describe(error)}")
        self._report({batch[0].id: failure})
