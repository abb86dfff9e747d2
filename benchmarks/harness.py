"""Runs contenders in turn, each in a process of its own, and reports what they took."""

import multiprocessing
import statistics
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

# Loads a model, and returns the function that does a piece of work and says how much it did.
Contender = Callable[[], Callable[[Any], int]]

Times = dict[str, list[float]]  # the seconds of each round, by contender

# Contenders are forks of a process that has imported these, which spares each some seconds.
_PRELOADED = [
    "pandas",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]

_LONGEST_PAUSE = 2  # seconds

_work: Any


@dataclass(frozen=True)
class Probed:
    """A loaded contender that can also show its outputs, from which its loss is computed."""

    work: Callable[[Any], int]
    outputs: Callable[[Any], Any]

    def __call__(self, work: Any) -> int:
        return self.work(work)


def remembering(answer: Callable[[Any], Any], amount: Callable[[Any], int] = len) -> Probed:
    """It keeps its last outputs, so that the loss of a timed round needs no second pass."""
    last: list[Any] = [None, None]

    def work(given: Any) -> int:
        last[:] = given, answer(given)
        return amount(last[1])

    return Probed(work, lambda given: last[1] if given == last[0] else answer(given))


@dataclass(frozen=True)
class Race:
    """One of our precisions beside the fastest peer, with seconds rounded as they are printed."""

    model: str
    work: str
    precision: str
    seconds: float
    peer: str
    peer_seconds: float
    loss: str = ""
    peer_loss: str = ""

    @property
    def lead(self) -> float:
        return self.peer_seconds / self.seconds


@dataclass
class Verdict:
    missed: list[str] = field(default_factory=list, kw_only=True)

    def target(self, what: str, value: float, least: float, most: float = float("inf")) -> None:
        met = least <= value <= most
        goal = f"{least:g} or more" if most == float("inf") else f"{least:g} to {most:g}"
        print(
            f"- {what}: **{value:.4g}** (target {goal}: {'met' if met else 'MISSED'})", flush=True
        )
        if not met:
            self.missed.append(what)


@dataclass
class Run(Verdict):
    """The options of one run of the benchmarks, and its verdict."""

    scratch: Path
    cache: Path
    rounds: int
    workloads: Path | None
    sentences: Path | None
    url: str | None
    baseline: Path | None
    models: Sequence[str]  # parts of the names of those to race
    precisions: Sequence[str]
    races: list[Race] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """The run goes on past a failure, and reports it at its end."""
        try:
            yield
        except Exception:
            traceback.print_exc(file=sys.stdout)
            self.failed.append(what)

    def includes(self, model: str) -> bool:
        return any(part.lower() in model.lower() for part in self.models)

    def at(self, *precisions: str) -> "Run":
        """This run, with only those of its precisions that are among these."""
        return replace(self, precisions=[own for own in self.precisions if own in precisions])

    def cached(self, name: str, write: Callable[..., None], *arguments: Any) -> Path:
        """What `write(path, *arguments)` makes, kept between runs. Never use it for our own
        results or artifacts, which must follow the code."""
        digest = zlib.crc32(repr(arguments).encode())
        path = self.cache / f"{digest:08x}-{name.rpartition('/')[2]}"
        if not path.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.cache) as unfinished:
                _in_forked_process(write, Path(unfinished, path.name), *arguments)
                Path(unfinished, path.name).rename(path)
        return path

    def saved(self, source: str, **arguments: Any) -> str:
        path = self.scratch / "-".join([source, *map(str, arguments.values())]).replace("/", "-")
        if not path.exists():
            _in_forked_process(_save, source, path, arguments)
        return str(path)


def _save(source: str, path: Path, arguments: dict[str, Any]) -> None:
    import mlflow_stoker as stoker

    stoker.save_model(source, path, **arguments)


def _name_main() -> None:
    """pyspark, which MLflow imports, exits if the main module has no file, as a spawned one."""
    sys.modules["__main__"].__file__ = __file__


def fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _name_main)


def _forked_process() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return ProcessPoolExecutor(1, context, _name_main)


def _in_forked_process(function: Callable[..., None], *arguments: Any) -> None:
    with _forked_process() as process:
        process.submit(function, *arguments).result()


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with fresh_process() as process:
        return process.submit(function, *arguments).result()


def _load(contender: Contender) -> None:
    global _work
    _work = contender()


def _timed(work: Any) -> tuple[float, int]:
    start = time.perf_counter()
    amount = _work(work)
    return time.perf_counter() - start, amount


def _outputs(work: Any) -> Any:
    return _work.outputs(work)


def _wait_until_idle() -> None:
    """The last contender's threads may still be spinning, or its JVM compiling."""
    deadline = time.monotonic() + _LONGEST_PAUSE
    while psutil.cpu_percent(0.05) * psutil.cpu_count() > 25 and time.monotonic() < deadline:
        pass


class Field:
    """Loaded contenders."""

    def __init__(self, processes: dict[str, ProcessPoolExecutor]) -> None:
        self._processes = processes

    def race(
        self, rounds: list[Any], once: Container[str] = (), without: Container[str] = ()
    ) -> Times:
        """Interleaved, so that a slow spell falls on all alike. Those in `once` take part in the
        middle round only."""
        times: Times = {name: [] for name in self._processes if name not in without}
        for number, work in enumerate(rounds):
            amounts = {}
            for name in times:
                if name in once and number != len(rounds) // 2:
                    continue
                _wait_until_idle()
                seconds, amounts[name] = self._processes[name].submit(_timed, work).result()
                times[name].append(seconds)
            if len(set(amounts.values())) > 1:
                raise RuntimeError(f"The contenders did different amounts of work: {amounts}")
        return times

    def outputs(self, name: str, work: Any) -> Any:
        """Of a contender that is `Probed`. Ask after its races, since this may disturb it."""
        return self._processes[name].submit(_outputs, work).result()


@contextmanager
def loaded(contenders: Mapping[str, Contender], warm_up: Any) -> Iterator[Field]:
    with ExitStack() as stack:
        processes = {name: stack.enter_context(_forked_process()) for name in contenders}
        for name, contender in contenders.items():  # together, their spinning threads would fight
            processes[name].submit(_load, contender).result()
        field = Field(processes)
        field.race([warm_up])
        yield field


def median(times: list[float]) -> float:
    """Rounded as it is printed, so that a reader can check each ratio."""
    return float(f"{statistics.median(times):.3g}")


def ratio(slower: list[float], faster: list[float]) -> float:
    return median(slower) / median(faster)


def spread(times: list[float]) -> str:
    span = f" ({min(times):.2f} to {max(times):.2f})" if len(times) > 1 else ""
    return f"{median(times):g}{span}"


def figure(seconds: float) -> str:
    """With the three digits of a `median`, zeros included."""
    return f"{seconds:#.3g}" if seconds < 100 else f"{seconds:.0f}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *rows])


def table(header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{markdown(header, rows)}\n", flush=True)


def times_table(results: Mapping[str, Times], **more: Mapping[str, str]) -> None:
    """`results` is by workload. `more` has further columns, each by contender."""
    seconds = {
        title: {name: spread(own) for name, own in times.items()}
        for title, times in results.items()
    }
    columns = {**seconds, **{title: cells for title, cells in more.items() if cells}}
    rows = [[name, *(own.get(name, "") for own in columns.values())] for name in names_in(results)]
    table(["seconds", *columns], rows)


def names_in(results: Mapping[str, Times]) -> list[str]:
    return list(dict.fromkeys(name for times in results.values() for name in times))
