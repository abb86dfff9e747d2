"""flan-t5-small, beside `generate` row by row."""

from functools import partial

from . import contenders
from .harness import Contender, Run, loaded, ratio, times_table
from .workloads import generation_workloads

FLAN_T5 = "google/flan-t5-small"


def run(bench: Run) -> None:
    rows = generation_workloads(bench.workloads)["mixed"]
    generators: dict[str, Contender] = {
        "stoker": partial(contenders.stoker, bench.saved(FLAN_T5)),
        "generate, row by row": partial(contenders.generate_row_by_row, FLAN_T5),
    }
    with loaded(generators, rows[:1]) as field:
        times = field.race([rows] * bench.rounds, once=["generate, row by row"])
    times_table({"flan-t5-small, mixed": times})
    speed_up = ratio(times["generate, row by row"], times["stoker"])
    bench.target("flan-t5-small, times as fast as row by row", speed_up, 3)
