"""The engine's own costs: growth with the rows, the share of a step, and stalls."""

import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .harness import Run, in_fresh_process, table
from .workloads import SMOL, long_prompt, words

_PARAMS = {"raw": True, "ignore_eos": True}
_WAITING = 10_000
_STEPS = 24


def _prompts(count: int, seed: int) -> list[str]:
    choose = random.Random(seed)
    return [words(choose, 4) for _ in range(count)]


def _growth(uri: str) -> list[float]:
    """Seconds for 64 rows, which fill a step, before and after 640."""
    import mlflow_stoker as stoker

    model, seconds = stoker.load_model(uri), []
    for seed, count in enumerate((64, 640, 64)):
        start = time.perf_counter()
        model.predict(_prompts(count, seed), _PARAMS | {"max_tokens": 4})
        seconds.append(time.perf_counter() - start)
    return seconds


def _share_outside_the_model(uri: str, params: dict[str, Any]) -> float:
    """All of a step but the forward pass: scheduling, sampling, decoding text and delivery."""
    from mlflow_stoker.engine.events import Channel
    from mlflow_stoker.flavor.load import open_any

    scorer = open_any(uri, {})
    (engine,), spent = scorer.replicas._engines, defaultdict(list)

    def timed(owner: Any, name: str) -> None:
        function = getattr(owner, name)

        def call(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter_ns()
            result = function(*arguments, **options)
            spent[name].append(time.perf_counter_ns() - start)
            return result

        setattr(owner, name, call)

    timed(engine, "step")
    timed(engine._runner, "logits")
    # Straight to the engine, since a frame would hand it only a window of its rows.
    given = scorer.params(_PARAMS | params | {"max_tokens": 16})
    jobs = [scorer.task.begin({"prompt": p}, given).jobs[0] for p in _prompts(_WAITING + 200, 0)]
    engine.submit(Channel(lambda _: None), jobs)
    while (usage := engine.usage())["steps"] <= _STEPS + 1:
        time.sleep(0.2)
    # The first step also takes all the rows in.
    share = 1 - sum(spent["logits"][1:][:_STEPS]) / sum(spent["step"][1:][:_STEPS])
    scorer.close()
    if usage["waiting"] < _WAITING:
        raise RuntimeError("Too few rows were left waiting.")
    return share


def _stall(uri: str) -> tuple[float, float]:
    """A long prompt's seconds, and the longest gap in a stream that is running when it arrives."""
    import mlflow_stoker as stoker

    model = stoker.load_model(uri)
    stream = model.predict_stream("1, 2, 3,", _PARAMS | {"max_tokens": 1000})
    next(stream)
    start = last = time.perf_counter()
    gap = 0.0
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(model.predict, long_prompt(), _PARAMS | {"max_tokens": 1})
        while not long.done():
            next(stream)
            gap, last = max(gap, time.perf_counter() - last), time.perf_counter()
    return last - start, gap


def run(bench: Run) -> None:
    uri = bench.saved(SMOL)
    before, many, after = in_fresh_process(_growth, uri)
    table(["rows", "seconds"], [["64", f"{before:.2f}, {after:.2f}"], ["640", f"{many:.2f}"]])
    bench.target("ten times the rows, times the time", 2 * many / (before + after), 0, 11)
    for name, params in {"greedy": {}, "sampled": {"temperature": 0.7, "top_p": 0.9}}.items():
        share = in_fresh_process(_share_outside_the_model, uri, params)
        bench.target(f"{name}, per cent of a step outside the model", 100 * share, 0, 5)
    whole, gap = in_fresh_process(_stall, uri)
    bench.target(f"seconds that a stream pauses, in a long prompt's {whole:.1f}", gap, 0, 0.5)
