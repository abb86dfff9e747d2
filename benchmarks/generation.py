"""Text generation through `predict`, beside MLflow's own flavor."""

from functools import partial

from . import contenders
from .harness import Run, loaded, ratio, times_table
from .workloads import SMOL, generation_workloads, salted

_TARGETS = {"mixed": 5, "shared": 8, "single": 1.8}


def run(bench: Run) -> None:
    field_of = {
        "stoker": partial(contenders.stoker, bench.saved(SMOL)),
        "mlflow.transformers": partial(
            contenders.mlflow_transformers, SMOL, bench.scratch / "stock"
        ),
    }
    with loaded(field_of, [{"prompt": "Warm up", "max_tokens": 8}]) as field:
        results = {
            # A workload of one row is short, and needs more rounds to settle.
            name: field.race([salted(rows, n) for n in range(bench.rounds + 4 * (len(rows) == 1))])
            for name, rows in generation_workloads(bench.workloads).items()
        }
    times_table(results)
    for name, times in results.items():
        speed_up = ratio(times["mlflow.transformers"], times["stoker"])
        bench.target(
            f"{name}, times as fast as mlflow.transformers", speed_up, _TARGETS.get(name, 1)
        )
