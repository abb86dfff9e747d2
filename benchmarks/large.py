"""A model of 1.7 billion weights in 16 bits, beside OpenVINO GenAI and llama.cpp."""

from dataclasses import replace

from .engines import gguf_peers, race
from .harness import Run
from .workloads import SMOL_LARGE, peer_workloads

_TARGETS = {"mixed": {"bfloat16": 1}, "single": {"bfloat16": 1}}


def run(bench: Run) -> None:
    once = replace(bench, rounds=1, precisions=["bfloat16"])  # a round takes minutes on two cores
    race(once, SMOL_LARGE, gguf_peers(once, SMOL_LARGE), peer_workloads(), _TARGETS)
