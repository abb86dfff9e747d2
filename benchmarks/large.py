"""A model of 1.7 billion weights in 16 bits, beside OpenVINO GenAI and llama.cpp."""

from dataclasses import replace

from .decoders import gguf_peers, race
from .harness import Run
from .precisions import wide_dtype
from .workloads import SMOL_LARGE, peer_workloads


def run(bench: Run) -> None:
    once = replace(bench, rounds=1, precisions=[wide_dtype()])  # a round takes minutes on two cores
    workloads = {name: peer_workloads()[name] for name in ("mixed", "single")}
    race(once, SMOL_LARGE, gguf_peers(once, SMOL_LARGE), workloads, {})
