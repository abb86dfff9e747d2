"""The parent's side: starts the ranks of one replica, sends them steps, and watches over them."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Generic, TypeVar

from ...devices.peers import NCCL_ADVICE
from ...devices.threads import usable_threads
from ...engine.step import SampledTokens, StepInput
from ...errors import ClosedError, describe
from ...logs import VERBATIM, logger, phase
from ...model_info.checkpoint import Checkpoint
from ...model_info.engine_config import EngineConfig
from ..passes import Finding, Replica

PULSE = 0.25  # seconds between a rank's signs of life

Value = TypeVar("Value")
# In seconds.
_SILENCE = 2, 20  # the least and the most for which a running rank may give no sign of life
_SILENCE_AT_START = 600  # importing from a cold disk is slow
_STUCK = 60  # with no rank reaching its next collective, in a step or in one that all have entered
_STRAGGLING = 5  # for the other ranks to reply, once one has failed


@dataclass(frozen=True)
class Reply(Generic[Value]):
    """To the engine config, or to a step."""

    value: Value | None
    error: Exception | None
    collectives: int  # ranks that differ in this count cannot go on together


@dataclass(frozen=True)
class Note:
    """A line for the parent's log."""

    level: int
    text: str


def start_ranks(engine_config: EngineConfig) -> list[Replica] | Finding:
    """All the replicas load at once. The caller closes their runners."""
    groups, replicas = [], []
    with ExitStack() as on_failure, phase("Starting the ranks"):
        for devices in engine_config.plan.ranks:
            groups.append(RankGroup(devices, engine_config.settings.timeout))
            on_failure.callback(groups[-1].close)
        for group in groups:
            group.begin(engine_config)
        for group in groups:
            if isinstance(outcome := group.wait_for_load(), Finding):
                return outcome
            replicas.append(outcome)
        on_failure.pop_all()
    return replicas


def spawn(orders: Connection, pulse: Connection) -> subprocess.Popen:
    """A new interpreter, as neither CUDA nor OpenMP survives a fork. It imports this very copy of
    the package, which may be a logged model's own. Ctrl-C at a terminal does not reach it."""
    descriptors = orders.fileno(), pulse.fileno()
    paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", str(__package__), *map(str, (os.getpid(), *descriptors))],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


class _Rank:
    def __init__(self, name: str) -> None:
        self.name = name
        (self.orders, orders), (self._pulse, pulse) = Pipe(), Pipe()
        self.its_ends = orders, pulse
        self.process: subprocess.Popen | None = None
        self.collectives = 0
        self.waiting = False  # for the latest of them to end, as it loads
        self.silent = 0.0  # seconds

    def listen(self) -> None:
        self.silent += PULSE
        with suppress(EOFError, OSError):  # its status says how it ended
            while self._pulse.poll():
                (self.collectives, self.waiting), self.silent = self._pulse.recv(), 0

    def ending(self) -> str | None:
        if self.process is None or (status := self.process.poll()) is None:
            return None
        if status == -signal.SIGKILL:
            return "was killed, perhaps by the system for lack of memory"
        return f"ended with signal {-status}" if status < 0 else f"ended with status {status}"

    def end(self) -> None:
        for connection in (*self.its_ends, self._pulse):
            connection.close()
        if self.process is not None:
            self.process.kill()


class RankGroup:
    """A Runner. Once any rank is lost, all are ended, and every call gets a ClosedError."""

    def __init__(self, devices: list[str], timeout: float | None) -> None:
        self._lost: Future[ClosedError] = Future()
        self._devices = devices
        self._ranks = [
            _Rank(f"Rank {rank} of {len(devices)}, on {device},")
            for rank, device in enumerate(devices)
        ]
        # Short enough that a waiting call hears the cause before it runs out of time.
        self._patience = min(max((timeout or float("inf")) / 2, _SILENCE[0]), _SILENCE[1])
        self._started = False
        self._steps, self._stepping = 0, False
        self._latest: Future[SampledTokens] | None = None
        self._stuck = 0.0  # seconds
        self._verdict: Future[str] = Future()  # set by a caller, for the watcher
        self._folder = Path(tempfile.mkdtemp(prefix="stoker-ranks-"))
        self._watcher = threading.Thread(target=self._watch, name="stoker-ranks", daemon=True)
        self._watcher.start()

    def begin(self, engine_config: EngineConfig) -> None:
        stored = engine_config.checkpoint  # sent without what it has cached
        unread = Checkpoint(
            stored.folder, trust_remote_code=stored.trust_remote_code, compiled=stored.compiled
        )
        threads = max(1, usable_threads() // sum(map(len, engine_config.plan.ranks)))
        for index, rank in enumerate(self._ranks):
            job = index, self._devices, threads, self._folder / "store"
            self._send(rank, (replace(engine_config, checkpoint=unread), *job))

    def wait_for_load(self) -> Replica | Finding:
        outcome: Replica | Finding = _value(self._replies())
        if isinstance(outcome, Finding):
            return outcome
        self._started = True
        return replace(outcome, runner=self, report=replace(outcome.report, ranks=len(self._ranks)))

    def execute(self, step: StepInput) -> SampledTokens:
        return self.start(step)()

    def start(self, step: StepInput) -> Callable[[], SampledTokens]:
        """The ranks take one step at a time, so this waits for the one before. If that fails,
        this one is not sent: nobody would read its replies."""
        if (earlier := self._latest) and (step.awaits or not earlier.done()):
            step.fill_awaited(self._settle(earlier).result().tokens)
        self._steps, self._stepping = self._steps + 1, True
        for rank in self._ranks:
            self._send(rank, step)
        self._latest = own = Future[SampledTokens]()
        return lambda: self._settle(own).result()

    def _settle(self, step: Future[SampledTokens]) -> Future[SampledTokens]:
        if not step.done():
            try:
                step.set_result(self._output())
            except Exception as error:
                step.set_exception(error)
        return step

    def _output(self) -> SampledTokens:
        replies = self._replies()
        self._stepping = False
        failed = [(rank, reply.error) for rank, reply in replies.items() if reply.error]
        lost = [(rank, error) for rank, error in failed if isinstance(error, ClosedError)]
        counts = {reply.collectives for reply in replies.values()}
        if lost or len(replies) < len(self._ranks) or len(counts) > 1:
            rank, error = (lost or failed)[0]
            self._end(f"{rank.name} failed in the middle of a step ({describe(error)})")
            raise self._loss()
        return _value(replies)

    def on_loss(self, callback: Callable[[ClosedError], None]) -> None:
        self._lost.add_done_callback(lambda lost: callback(lost.result()))

    def close(self) -> None:
        self._end("The ranks were closed")
        if threading.current_thread() is not self._watcher:  # the collector may run on any thread
            self._watcher.join()
        for rank in self._ranks:
            rank.orders.close()

    def _send(self, rank: _Rank, message: object) -> None:
        try:
            rank.orders.send(message)
        except OSError:
            raise self._loss() from None

    def _replies(self) -> dict[_Rank, Reply]:
        """In the order of their arrival. After a failure, those that wait for it never reply."""
        waiting: dict[Any, _Rank] = {rank.orders: rank for rank in self._ranks}
        replies, deadline = {}, None
        while waiting:
            ready = wait(waiting, None if deadline is None else deadline - time.monotonic())
            if not ready:
                break
            for rank in [waiting[connection] for connection in ready]:
                try:
                    message = rank.orders.recv()
                except (EOFError, OSError):
                    raise self._loss() from None
                if isinstance(message, Note):
                    logger.log(message.level, "%s", message.text, extra=VERBATIM)
                    continue
                replies[waiting.pop(rank.orders)] = message
                if (message.error or isinstance(message.value, Finding)) and deadline is None:
                    deadline = time.monotonic() + min(_STRAGGLING, self._patience)
        return replies

    def _loss(self) -> ClosedError:
        return ClosedError(*self._lost.result().args)

    def _end(self, cause: str) -> None:
        if not self._verdict.done():
            self._verdict.set_result(cause)

    def _watch(self) -> None:
        """The ranks start on this thread, since Linux ends them with the thread that began them."""
        try:
            for rank in self._ranks:
                rank.process = spawn(*rank.its_ends)
                for connection in rank.its_ends:
                    connection.close()
            cause = self._first_fault()
        except Exception as error:
            cause = f"The ranks could not be run ({describe(error)})"
        advice = "Load it again."
        if self._stuck > _STUCK and self._devices[0] != "cpu":
            advice = NCCL_ADVICE
        message = f"{cause}, so the model has stopped. {advice}"
        self._lost.set_result(ClosedError(message))
        for rank in self._ranks:
            rank.end()
        for process in filter(None, (rank.process for rank in self._ranks)):
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _first_fault(self) -> str:
        """Time is counted in this loop's turns, so a pause of the whole host is no fault."""
        progress = None
        while True:
            with suppress(TimeoutError):
                return self._verdict.result(PULSE)
            for rank in self._ranks:
                rank.listen()
                if ending := rank.ending():
                    return f"{rank.name} {ending}"
                if rank.silent > (self._patience if self._started else _SILENCE_AT_START):
                    return f"{rank.name} has hung, with no sign of life for {rank.silent:.0f} s"
            before, progress = progress, (self._steps, [r.collectives for r in self._ranks])
            # A rank that reads its weights slowly is the last, and is not waiting.
            last = min(self._ranks, key=lambda rank: (rank.collectives, not rank.waiting))
            due = self._stepping or last.waiting
            self._stuck = self._stuck + PULSE if due and progress == before else 0
            if self._stuck > _STUCK:
                place = "a step" if self._stepping else "an exchange that every rank has entered"
                return f"{last.name} has hung, with no progress in {place} for {_STUCK} s"


def _value(replies: dict[_Rank, Reply[Value]]) -> Value:
    """The first error or finding, since any later one may only be its result."""
    for reply in replies.values():
        if reply.error:
            raise reply.error
        if isinstance(reply.value, Finding):
            return reply.value
    return next(reply.value for reply in replies.values() if reply.value is not None)
