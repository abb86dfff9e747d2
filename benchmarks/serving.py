"""Throughput and latency over HTTP, with 32 clients."""

import http.client
import json
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from tests.support.servers import server, stock_server

from . import contenders
from .harness import Run, in_fresh_process, loaded, table
from .workloads import MINILM, SMOL, generation_workloads, salted, sentences

CLIENTS = 32
WIDE = {"UVICORN_LOOP": "mlflow_stoker.server.loop:wide"}

Result = tuple[float, list[float]]  # seconds in all, and for each request


def load_test(url: str, path: str, bodies: list[Any], clients: int = CLIENTS) -> Result:
    own = threading.local()

    def ask(body: Any) -> float:
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=600)
        start = time.perf_counter()
        own.connection.request(
            "POST", path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        response = own.connection.getresponse()
        reply = response.read()
        if response.status != 200:
            raise RuntimeError(f"{response.status}: {reply[:300]!r}")
        return time.perf_counter() - start

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        latencies = list(pool.map(ask, bodies))
    return time.perf_counter() - start, latencies


def _report(title: str, results: dict[str, list[Result]]) -> dict[str, float]:
    """Prints a table, and returns each contender's requests per second."""
    rates, rows = {}, []
    for name, rounds in results.items():
        latencies = [seconds for _, each in rounds for seconds in each]
        rates[name] = statistics.median(len(each) / seconds for seconds, each in rounds)
        cuts = statistics.quantiles(latencies, n=100, method="inclusive")
        rows.append([name, f"{rates[name]:.2f}", f"{cuts[49]:.3f}", f"{cuts[98]:.3f}"])
    table([title, "requests/s", "median s", "99th percentile s"], rows)
    return rates


def _generation(bench: Run) -> None:
    uri, rows = (
        bench.saved(SMOL, task="llm/v1/completions"),
        generation_workloads(bench.workloads)["mixed"],
    )
    results: dict[str, list[Result]] = {}
    with ExitStack() as stack:
        frame = {"DataFrame": partial(contenders.stoker, bench.saved(SMOL))}
        field = stack.enter_context(loaded(frame, rows[:1]))
        routes = {
            "`stoker serve`": (server("stoker", "serve", uri), "/v1/completions"),
            "stock server, wide pool": (stock_server(uri, "-t", "600", **WIDE), "/invocations"),
            "stock server": (stock_server(uri, "-t", "600"), "/invocations"),
        }
        urls = {name: (stack.enter_context(s).url, path) for name, (s, path) in routes.items()}
        for work in (salted(rows, n) for n in range(bench.rounds)):
            (seconds,) = field.race([work])["DataFrame"]
            results.setdefault("one DataFrame", []).append((seconds, [seconds] * len(work)))
            for name, where in urls.items():
                bodies = [row | {"ignore_eos": True} for row in work]
                results.setdefault(name, []).append(load_test(*where, bodies))
    rates = _report("mixed", results)
    bench.target(
        "HTTP over DataFrame throughput", rates["`stoker serve`"] / rates["one DataFrame"], 0.85
    )


def _embeddings(bench: Run) -> None:
    uri, stock = bench.saved(MINILM, task="llm/v1/embeddings"), bench.scratch / "stock-embeddings"
    save: Callable[[], None] = partial(
        contenders.save_stock_flavor, MINILM, stock, task="llm/v1/embeddings"
    )
    in_fresh_process(save)
    bodies = [{"input": text} for text in sentences(bench.sentences)[:640]]
    routes = {
        "`stoker serve`": (server("stoker", "serve", uri), "/v1/embeddings"),
        "stock server, wide pool": (stock_server(uri, **WIDE), "/invocations"),
        "stock server": (stock_server(uri), "/invocations"),
        "`mlflow.transformers`, stock server": (stock_server(stock), "/invocations"),
    }
    results: dict[str, list[Result]] = {name: [] for name in routes}
    with ExitStack() as stack:
        urls = {name: (stack.enter_context(s).url, path) for name, (s, path) in routes.items()}
        for where in urls.values():
            load_test(*where, bodies[:CLIENTS])
        for _ in range(bench.rounds):
            for name, where in urls.items():
                results[name].append(load_test(*where, bodies))
    ours, *_, theirs = _report("MiniLM, one sentence each", results).values()
    bench.target("requests/s, times those of mlflow.transformers", ours / theirs, 5)


def run(bench: Run) -> None:
    _generation(bench)
    _embeddings(bench)
