"""A decoder of 1.7 billion weights in 16 bits, and BART-large, each beside its peers."""

from dataclasses import replace

from . import decoders, seq2seq
from .harness import Run
from .precisions import wide_dtype
from .workloads import SMOL_LARGE, peer_workloads


def run(bench: Run) -> None:
    if bench.includes(SMOL_LARGE):
        once = replace(bench, rounds=1, precisions=[wide_dtype()])  # a round takes minutes
        workloads = {name: peer_workloads()[name] for name in ("mixed", "single")}
        decoders.race(once, SMOL_LARGE, decoders.gguf_peers(once, SMOL_LARGE), workloads, {})
    if bench.includes(seq2seq.BART):
        seq2seq.race(bench, seq2seq.BART)
