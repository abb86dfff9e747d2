"""Our settings at each precision, and the rules by which a race across precisions is judged."""

from collections.abc import Mapping
from functools import cache

from .harness import Run, Times, in_fresh_process, median, ratio
from .openvino_peer import computes_in_bfloat16

PRECISIONS = ("bfloat16", "int8", "nf4")
_QUANTIZED = {"int8": 8, "Q8_0": 8, "nf4": 4, "Q4_0": 4}


@cache
def wide_dtype() -> str:
    """The arithmetic of the races on unquantized weights."""
    if in_fresh_process(computes_in_bfloat16):
        return "bfloat16"
    print("This processor has no bfloat16, so the 16-bit races compute in float32.")
    return "float32"


def our_name(precision: str) -> str:
    return f"stoker, {precision if precision in _QUANTIZED else wide_dtype()}"


def our_settings(precision: str) -> dict[str, str]:
    return {"quantization": precision} if precision in _QUANTIZED else {"dtype": wide_dtype()}


def bits_of(name: str) -> int:
    """A quantized contender's name ends with its format."""
    return _QUANTIZED.get(name.rpartition(" ")[2], 16)


def judge(bench: Run, what: str, times: Times, targets: Mapping[str, float]) -> None:
    """`targets` has our least lead at each precision, over peers of as many bits or more."""
    for precision, least in targets.items():
        ours = our_name(precision)
        peers = [n for n in times if not n.startswith("stoker") and bits_of(n) >= bits_of(ours)]
        if ours in times and peers:
            peer = min(peers, key=lambda name: median(times[name]))
            lead = ratio(times[peer], times[ours])
            bench.target(f"{what}: {ours}, times as fast as {peer}", lead, least)
    wide, int8 = our_name("bfloat16"), our_name("int8")
    if wide in times and int8 in times:
        bench.target(f"{what}: {int8}, times as fast as {wide}", ratio(times[wide], times[int8]), 1)
