"""int8 weights beside 16-bit weights, on a CPU."""

from functools import partial

from . import contenders
from .harness import Run, loaded, ratio, times_table
from .workloads import SMOL, SMOL_LARGE, WARM_UP, generation_workloads, salted

_TARGETS = {"mixed": 1, "single": 1.3}


def _race(bench: Run, model: str, rounds: dict[str, int], **settings: int) -> dict[str, float]:
    """Prints the seconds of each workload, and returns how many times as fast int8 is."""
    workloads = generation_workloads(bench.workloads)
    field_of = {
        "16 bits": partial(contenders.stoker, bench.saved(model), **settings),
        "int8": partial(contenders.stoker, bench.saved(model, quantization="int8"), **settings),
    }
    with loaded(field_of, WARM_UP) as field:
        results = {
            name: field.race([salted(workloads[name], n) for n in range(count)])
            for name, count in rounds.items()
        }
    times_table(results)
    return {name: ratio(times["16 bits"], times["int8"]) for name, times in results.items()}


def run(bench: Run) -> None:
    speed_ups = _race(bench, SMOL, {"mixed": bench.rounds, "single": bench.rounds + 4})
    for name, speed_up in speed_ups.items():
        bench.target(f"{name}, int8 times as fast as 16 bits", speed_up, _TARGETS[name])
    # The two write different text, so drafts would help them unequally.
    for model in (SMOL, SMOL_LARGE):
        (speed_up,) = _race(bench, model, {"single": bench.rounds}, max_draft_tokens=0).values()
        print(f"- {model}, single without drafts: int8 is {speed_up:.2f} times as fast.")
