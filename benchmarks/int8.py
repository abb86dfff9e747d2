"""int8 weights beside 16-bit weights, on a CPU."""

from functools import partial

from . import contenders
from .harness import Run, loaded, ratio, times_table
from .workloads import SMOL, WARM_UP, generation_workloads, salted

_TARGETS = {"mixed": 1, "single": 1.3}


def run(bench: Run) -> None:
    workloads = generation_workloads(bench.workloads)
    field_of = {
        "16 bits": partial(contenders.stoker, bench.saved(SMOL)),
        "int8": partial(contenders.stoker, bench.saved(SMOL, quantization="int8")),
    }
    with loaded(field_of, WARM_UP) as field:
        results = {
            name: field.race(
                [salted(workloads[name], n) for n in range(bench.rounds + 4 * (name == "single"))]
            )
            for name in _TARGETS
        }
    times_table(results)
    for name, times in results.items():
        speed_up = ratio(times["16 bits"], times["int8"])
        bench.target(f"{name}, int8 times as fast as 16 bits", speed_up, _TARGETS[name])
