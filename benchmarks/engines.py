"""Text generation beside OpenVINO GenAI and llama.cpp, all on 16-bit weights with no drafts."""

import statistics
from collections.abc import Mapping
from functools import partial

from . import chart, contenders, llama_cpp_peer
from .gguf_file import write_gguf
from .harness import BFLOAT16, Contender, Run, in_fresh_process, loaded, table, times_table
from .machine import floor, measure_machine
from .openvino_peer import computes_in_bfloat16, openvino
from .workloads import SMOL, WARM_UP, generation_workloads, salted

Results = dict[str, dict[str, list[float]]]


def race(
    bench: Run, model: str, targets: Mapping[str, float], *, in_pairs: bool = False
) -> Results:
    """`targets` says how many times as fast as the fastest peer we should be on each workload.
    `in_pairs` loads each peer beside only the one of ours that it is set against."""
    gguf = bench.scratch / f"{model.rpartition('/')[2]}.gguf"
    in_fresh_process(write_gguf, model, gguf)
    peers: dict[str, Contender] = {
        "OpenVINO GenAI": partial(openvino, model, gguf),
        "llama.cpp": partial(llama_cpp_peer.llama_cpp, llama_cpp_peer.build(), gguf),
    }
    if bench.url and model == SMOL:
        peers[bench.url] = partial(contenders.openai_server, bench.url)
    ours = {"stoker": partial(contenders.stoker, bench.saved(model), max_draft_tokens=0)}
    if in_fresh_process(computes_in_bfloat16):
        ours[BFLOAT16] = partial(ours["stoker"], dtype="bfloat16")
    workloads = {n: r for n, r in generation_workloads(bench.workloads).items() if n in targets}
    machine = in_fresh_process(measure_machine)
    everyone: dict[str, Contender] = {**ours, **peers}
    groups = [list(everyone)]
    if in_pairs:
        groups = [[list(ours)[-1], "OpenVINO GenAI"], ["stoker", "llama.cpp"]]
    results: Results = {name: {} for name in workloads}
    for group in groups:
        with loaded({name: everyone[name] for name in group}, WARM_UP) as field:
            for name, rows in workloads.items():
                rounds = bench.rounds * (1 + (len(rows) == 1))  # one row is short, and needs more
                results[name] |= field.race([salted(rows, n) for n in range(rounds)])
    times_table(results)
    least = {name: floor(model, rows, machine) for name, rows in workloads.items()}
    table(
        [f"at {machine}", "least seconds", "our default's share of that limit"],
        [
            [name, f"{seconds:.2f}", f"{seconds / statistics.median(results[name]['stoker']):.0%}"]
            for name, seconds in least.items()
        ],
    )
    for name, times in results.items():
        bench.target_lead(name, times, targets[name])
    return results


def run(bench: Run) -> None:
    results = race(bench, SMOL, {"mixed": 1.3, "shared": 1.3, "single": 1.3, "long": 1})
    if bench.chart:
        chart.draw(results, "Seconds with SmolLM2-135M on a CPU; shorter is better", bench.chart)
