"""Text generation with a small model through `predict`, beside every peer."""

import statistics
from functools import partial

from . import chart, contenders
from .harness import Contender, Run, in_fresh_process, loaded, ratio, table, times_table
from .machine import floor, measure_machine
from .openvino_peer import openvino, write_gguf
from .workloads import SMOL, WARM_UP, generation_workloads, salted

_OVER_MLFLOW = {"mixed": 10, "shared": 15, "single": 4}
_OVER_OPENVINO = {"mixed": 1, "shared": 1.5, "single": 1}
_EVERY_ROUND = ("stoker", "OpenVINO GenAI")  # the others would take hours


def _contenders(bench: Run) -> dict[str, Contender]:
    uri, gguf = bench.saved(SMOL), bench.scratch / "small.gguf"
    in_fresh_process(write_gguf, SMOL, gguf)
    field: dict[str, Contender] = {
        "stoker": partial(contenders.stoker, uri),
        "stoker, no drafts": partial(contenders.stoker, uri, max_draft_tokens=0),
        "OpenVINO GenAI": partial(openvino, SMOL, gguf),
        "OpenVINO GenAI, prompt lookup": partial(openvino, SMOL, gguf, speculate=True),
        "transformers, continuous": partial(contenders.transformers_continuous, SMOL),
        "transformers, batches of 16": partial(contenders.transformers_batched, SMOL),
        "mlflow.transformers": partial(
            contenders.mlflow_transformers, SMOL, bench.scratch / "stock"
        ),
    }
    return field | ({bench.url: partial(contenders.openai_server, bench.url)} if bench.url else {})


def run(bench: Run) -> None:
    workloads, field_of = generation_workloads(bench.workloads), _contenders(bench)
    results, machines = {}, {}
    with loaded(field_of, WARM_UP) as field:
        for name, rows in workloads.items():
            machines[name] = in_fresh_process(measure_machine)
            # A workload of one row is short, and needs more rounds to settle.
            rounds = [salted(rows, n) for n in range(bench.rounds + 2 * (len(rows) == 1))]
            once = set(field_of) - {*_EVERY_ROUND, bench.url} if len(rows) > 1 else set()
            results[name] = field.race(rounds, once=once)
    times_table(results)
    limits = []
    for name, machine in machines.items():
        least = floor(SMOL, workloads[name], machine)
        ours = (statistics.median(results[name][n]) for n in ("stoker", "stoker, no drafts"))
        limits.append([name, str(machine), f"{least:.2f}", *(f"{least / s:.0%}" for s in ours)])
    table(["workload", "machine", "floor, s", "our share", "with no drafts"], limits)
    if bench.chart:
        chart.draw(results, "Seconds with SmolLM2-135M on a CPU; shorter is better", bench.chart)

    for name in (name for name in _OVER_MLFLOW if name in results):
        times = results[name]
        speed_up = ratio(times["mlflow.transformers"], times["stoker"])
        bench.target(f"{name}, times as fast as mlflow.transformers", speed_up, _OVER_MLFLOW[name])
        speed_up = min(ratio(times[n], times["stoker"]) for n in times if "OpenVINO" in n)
        bench.target(
            f"{name}, times as fast as OpenVINO at its best", speed_up, _OVER_OPENVINO[name]
        )
