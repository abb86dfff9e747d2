"""How long a new process takes to its first answer, as a multiple of a bare `import torch`.

Files are warm, and each start has an empty cache of its own. With `--baseline CHECKOUT`, that code
logs the same models and starts each once.
"""

import compileall
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.servers import environment, free_port

from .harness import Run, Times, figure, median, ratio, table
from .workloads import MINILM, SMOL_LARGE, SMOL_MEDIUM

_MODELS = {  # each one's source, and what it is logged with
    "embedder": (MINILM, {}),
    "chat": (SMOL_MEDIUM, {}),
    "int8": (SMOL_MEDIUM, {"quantization": "int8"}),
    "large": (SMOL_LARGE, {}),
}
_SAVE = "import mlflow_stoker; mlflow_stoker.save_model({!r}, {!r}, **{!r})"
_REGISTER = """
import mlflow, pathlib
client = mlflow.MlflowClient()
for path in pathlib.Path({!r}).glob("*/MLmodel"):
    client.create_registered_model(path.parent.name)
    client.create_model_version(path.parent.name, str(path.parent))
"""
_STOKER = "-m", "mlflow_stoker"
_CHAT = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_ROW = "/invocations", {"inputs": {"prompt": ["Hi"]}, "params": {"max_tokens": 1}}
_TORCH, _READ = "`import torch`", "Reading the weights of SmolLM2-1.7B into memory"
_PATIENCE = 120  # seconds


class Code:
    """A checkout, with the models that it has logged. They are kept until its source changes."""

    def __init__(self, bench: Run, checkout: Path, role: str) -> None:
        self._source, self._scratch = checkout.resolve() / "flavor", bench.scratch
        digest = zlib.crc32(repr([*map(version, ("torch", "transformers", "mlflow"))]).encode())
        for path in sorted(self._source.rglob("*")):
            if path.suffix in (".py", ".c", ".h"):
                digest = zlib.crc32(path.read_bytes(), digest)
        self.models = bench.cache / f"start-{role}-{digest:08x}"
        for stale in {*bench.cache.glob(f"start-{role}-*")} - {self.models}:
            shutil.rmtree(stale)
        self.models.mkdir(parents=True, exist_ok=True)
        self._store = f"sqlite:///{bench.scratch}/start-{role}.db"
        compileall.compile_dir(self._source, quiet=1)  # as an install does
        for name, (source, arguments) in _MODELS.items():
            if bench.includes(source) and not (self.models / name).exists():
                self.run("-c", _SAVE.format(source, str(self.models / name), arguments))
        self.run("-c", _REGISTER.format(str(self.models)))

    def _options(self) -> dict[str, Any]:
        folder = tempfile.mkdtemp(dir=self._scratch)
        own = {"PYTHONPATH": str(self._source), "STOKER_CACHE_HOME": folder}
        return {"cwd": folder, "env": environment(**own, MLFLOW_TRACKING_URI=self._store)}

    def run(self, *arguments: str) -> float:
        """The seconds until the process has ended."""
        options, start = self._options(), time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
        if done.returncode:
            raise RuntimeError(f"{arguments} failed:\n{done.stderr.decode()}")
        return time.perf_counter() - start

    def serve(self, request: tuple[str, Any], *arguments: str) -> float:
        """The seconds until the server has answered with one token."""
        options, port, start = self._options(), free_port(), time.perf_counter()
        command = [sys.executable, *arguments, "--host", "127.0.0.1", "--port", str(port)]
        with (log := Path(options["cwd"], "log")).open("w") as file:
            server = subprocess.Popen(command, stdout=file, stderr=file, process_group=0, **options)
        try:
            while not _answers(port, *request):
                if server.poll() is not None or time.perf_counter() - start > _PATIENCE:
                    raise RuntimeError(f"{arguments} did not answer:\n{log.read_text()}")
                time.sleep(0.02)
            return time.perf_counter() - start
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _answers(port: int, path: str, body: Any) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE)
    with suppress(ConnectionError), closing(connection):
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        if (reply := connection.getresponse()).status not in (200, 503):
            raise RuntimeError(f"{path} answered {reply.status}: {reply.read()!r}")
        return reply.status == 200
    return False


def _plan(code: Code, uri: str) -> float:
    return code.run(*_STOKER, "plan", uri)


def _score(rows: Path, code: Code, uri: str) -> float:
    return code.run(*_STOKER, "score", uri, str(rows), "scored.csv")


def _serve(code: Code, uri: str) -> float:
    return code.serve(_CHAT, *_STOKER, "serve", uri)


def _mlflow_serve(code: Code, uri: str) -> float:
    return code.serve(_ROW, "-m", "mlflow", "models", "serve", "-m", uri, "--env-manager", "local")


def _read_weights(_: Code, folder: str) -> float:
    start = time.perf_counter()
    held = [path.read_bytes() for path in Path(folder).rglob("model*.safetensors")]
    seconds = time.perf_counter() - start
    assert held
    return seconds


class Start(NamedTuple):
    measure: Callable[[Code, str], float]
    model: str
    most: float | None = None  # times a bare import. Without it, the start must beat the baseline's
    registered: bool = False

    def seconds(self, code: Code) -> float:
        uri = f"models:/{self.model}/1" if self.registered else str(code.models / self.model)
        return self.measure(code, uri)


def _list_starts(bench: Run) -> dict[str, Start]:
    (rows := bench.scratch / "two-rows.csv").write_text("text\nA first row.\nAnd a second.\n")
    plan, score = "`stoker plan`, SmolLM2-360M", "`stoker score`, two rows with MiniLM"
    token = "First token of `stoker serve`, SmolLM2-"
    starts = {
        plan: Start(_plan, "chat", 2),
        score: Start(partial(_score, rows), "embedder", 3),
        f"{token}360M": Start(_serve, "chat", 3),
        f"{token}360M, logged in int8": Start(_serve, "int8", 3),
    }
    for name in (plan, score, f"{token}360M"):
        starts[f"{name}, from a `models:/` URI"] = starts[name]._replace(most=None, registered=True)
    starts["First token of `mlflow models serve`, SmolLM2-360M"] = Start(_mlflow_serve, "chat")
    starts[f"{token}1.7B"] = Start(_serve, "large", 3)
    return {name: each for name, each in starts.items() if bench.includes(_MODELS[each.model][0])}


def prepare(bench: Run) -> tuple[Code, Code | None]:
    ours = Code(bench, Path(__file__).parents[1], "ours")
    return ours, Code(bench, bench.baseline, "baseline") if bench.baseline else None


def run(bench: Run) -> None:
    (ours, baseline), starts = prepare(bench), _list_starts(bench)
    times: Times = {name: [] for name in (_TORCH, *starts, _READ)}
    for _ in range(bench.rounds):
        times[_TORCH].append(ours.run("-c", "import torch"))
        if bench.includes(SMOL_LARGE):
            times[_READ].append(_read_weights(ours, str(ours.models / "large")))
        for name, start in starts.items():
            times[name].append(start.seconds(ours))
    before = {name: [start.seconds(baseline)] for name, start in starts.items() if baseline}
    rows = []
    for name, own in times.items():
        if own:
            earlier = [figure(median(before[name])) if name in before else ""] if before else []
            rows.append([name, figure(median(own)), f"{ratio(own, times[_TORCH]):.1f}", *earlier])
    table(
        ["From a new process", "Seconds", f"Times {_TORCH}", *["Baseline, s"][: len(before)]], rows
    )
    for name, start in starts.items():
        if start.most:
            reading = 2 * ratio(times[_READ], times[_TORCH]) if start.model == "large" else 0
            multiple = ratio(times[name], times[_TORCH])
            bench.target(f"{name}, times {_TORCH}", multiple, 0, round(start.most + reading, 2))
        elif before:
            gain = ratio(before[name], times[name])
            bench.target(f"{name}, times as fast as the baseline", gain, 1.1)
