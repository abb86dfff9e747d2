"""Our settings at each precision, and the rules by which a race across precisions is judged."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from .harness import Contender, Race, Run, Times, in_fresh_process, median, ratio, times_table
from .openvino_peer import computes_in_bfloat16

PRECISIONS = ("float32", "bfloat16", "int8", "nf4")
_BITS = {"float32": 32, "bfloat16": 16, "F16": 16, "int8": 8, "Q8_0": 8, "nf4": 4, "Q4_0": 4}

Targets = Mapping[str, Mapping[str, float]]  # our least lead, by workload and then by precision


@cache
def wide_dtype() -> str:
    """The fastest arithmetic for unquantized weights."""
    return "bfloat16" if in_fresh_process(computes_in_bfloat16) else "float32"


def raced(bench: Run) -> list[str]:
    """The run's precisions, less bfloat16 on a processor that has no such instructions."""
    return [own for own in bench.precisions if own != "bfloat16" or own == wide_dtype()]


def our_name(precision: str) -> str:
    return f"stoker, {precision}"


def our_settings(precision: str) -> dict[str, str]:
    return {"dtype" if bits_of(precision) > 8 else "quantization": precision}


def ours_at_each_precision(bench: Run, load: Callable[..., Any]) -> dict[str, Contender]:
    return {our_name(own): partial(load, **our_settings(own)) for own in raced(bench)}


def bits_of(name: str) -> int:
    """A contender's name ends with its format. A server at a URL is taken to have 16."""
    return _BITS.get(name.rpartition(" ")[2], 16)


def judge(
    bench: Run,
    model: str,
    results: Mapping[str, Times],
    losses: Mapping[str, str],
    targets: Targets,
) -> None:
    """Prints the times, which are by workload, and sets each of our precisions beside the fastest
    peer of as many bits or more. Where a precision has no target, it is to be no slower."""
    print(f"\n### {model}")
    times_table(results, loss=losses)
    wide, int8, model = our_name("bfloat16"), our_name("int8"), model.rpartition("/")[2]
    for work, times in results.items():
        rivals = [name for name in times if not name.startswith("stoker")]
        for precision in raced(bench):
            ours, fair = (
                our_name(precision),
                [n for n in rivals if bits_of(n) >= bits_of(precision)],
            )
            peer = min(fair, key=lambda name: median(times[name]))
            both = median(times[ours]), peer, median(times[peer])
            race = Race(model, work, precision, *both, losses.get(ours, ""), losses.get(peer, ""))
            bench.races.append(race)
            least = targets.get(work, {}).get(precision, 1)
            bench.target(f"{model}, {work}: {precision}, times as fast as {peer}", race.lead, least)
        if wide in times and int8 in times:
            lead = ratio(times[wide], times[int8])
            bench.target(f"{model}, {work}: int8, times as fast as our bfloat16", lead, 1)
