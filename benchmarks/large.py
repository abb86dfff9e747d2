"""A model of 1.7 billion weights, beside OpenVINO GenAI and llama.cpp."""

from dataclasses import replace

from .engines import race
from .harness import Run
from .workloads import SMOL_LARGE


def run(bench: Run) -> None:
    once = replace(bench, rounds=1)  # a round takes ten minutes on two cores
    race(once, SMOL_LARGE, {"mixed": 1, "single": 1}, in_pairs=True)
