"""The *mixed* workload with a model of 1.7 billion weights, beside OpenVINO GenAI."""

import statistics
from functools import partial

from . import contenders
from .harness import Contender, Run, in_fresh_process, loaded, ratio, times_table
from .machine import floor, measure_machine
from .openvino_peer import openvino, write_gguf
from .workloads import SMOL_LARGE, WARM_UP, generation_workloads, salted


def run(bench: Run) -> None:
    rows, gguf = generation_workloads(bench.workloads)["mixed"], bench.scratch / "large.gguf"
    in_fresh_process(write_gguf, SMOL_LARGE, gguf)
    field_of: dict[str, Contender] = {
        "stoker": partial(contenders.stoker, bench.saved(SMOL_LARGE)),
        "OpenVINO GenAI": partial(openvino, SMOL_LARGE, gguf),
    }
    machine = in_fresh_process(measure_machine)
    with loaded(field_of, WARM_UP) as field:
        times = field.race([salted(rows, n) for n in range(bench.rounds)])
    times_table({"SmolLM2-1.7B, mixed": times})
    least = floor(SMOL_LARGE, rows, machine)
    share = least / statistics.median(times["stoker"])
    print(f"- At {machine} the floor is {least:.0f} s, and our share of it {share:.0%}.")
    speed_up = ratio(times["OpenVINO GenAI"], times["stoker"])
    bench.target("SmolLM2-1.7B, times as fast as OpenVINO", speed_up, 1)
