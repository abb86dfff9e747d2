"""`stoker serve` at ten times its capacity: answers, memory and health, on Linux."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import server

from .harness import Run, in_fresh_process, table
from .memory import MIB, resident
from .workloads import SMOL, generation_workloads

_ROWS, _QUEUE = 64, 16
_CLIENTS = 10 * (_ROWS + _QUEUE)


def _imports() -> int:
    """What the server holds before it plans: a plan counts what comes on top of that."""
    from transformers import LlamaForCausalLM  # noqa: F401

    import mlflow_stoker.flavor.load
    import mlflow_stoker.server.run  # noqa: F401

    return resident("VmRSS")


def run(bench: Run) -> None:
    rows, imports = generation_workloads(bench.workloads)["shared"], in_fresh_process(_imports)
    flags = "--max-sequences", _ROWS, "--max-queue", _QUEUE
    with server("stoker", "serve", bench.saved(SMOL), *flags) as running:

        def ask(index: int) -> str | None:
            status, reply = running.call("/v1/completions", rows[index] | {"temperature": 0})
            if status not in (200, 429):
                raise RuntimeError(f"{status}: {reply}")
            if status == 429:
                return None
            return f"{reply['choices'][0]['text']} {reply['usage']['total_tokens']}"

        expected, together = list(map(ask, range(len(rows)))), threading.Barrier(_CLIENTS)

        def client(number: int) -> int:
            """Three requests, a second apart, as `Retry-After` asks. Counts those answered."""
            together.wait()
            answers = []
            for index in ((number + turn) % len(rows) for turn in range(3)):
                answers.append(ask(index))
                if answers[-1] not in (None, expected[index]):
                    raise RuntimeError(f"{answers[-1]!r} is not {expected[index]!r}")
                time.sleep(1)
            return 3 - answers.count(None)

        with ThreadPoolExecutor(_CLIENTS) as pool:
            clients, health = [pool.submit(client, n) for n in range(_CLIENTS)], []
            while not all(each.done() for each in clients):
                start = time.perf_counter()
                if running.status("/health") != 200:
                    raise RuntimeError("The server was not healthy.")
                health.append(time.perf_counter() - start)
                time.sleep(0.1)
        answered = sum(each.result() for each in clients)
        peak = resident("VmHWM", running.process.pid) - imports
        planned = int(running.metrics()["stoker_planned_bytes", "cpu"])
    health.sort()
    figures = [answered, 3 * _CLIENTS - answered, peak // MIB, planned // MIB]
    table(
        ["clients", "right", "429", "peak MiB", "planned MiB", "health, median and worst s"],
        [[*map(str, [_CLIENTS, *figures]), f"{health[len(health) // 2]:.3f}, {health[-1]:.2f}"]],
    )
    bench.target("peak over plan", peak / planned, 0, 1)
