"""What this machine can do at best, and so the least time that a workload could take."""

import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from .harness import Times, in_fresh_process, median, names_in, table
from .precisions import wide_dtype
from .workloads import Rows, shared_length


@dataclass(frozen=True)
class Machine:
    dtype: str
    flops: float  # each second, in the best kernel with that arithmetic
    bandwidth: float  # bytes read each second

    def __str__(self) -> str:
        return f"{self.flops / 1e9:.0f} GFLOP/s in {self.dtype} and {self.bandwidth / 1e9:.0f} GB/s"


def _best_seconds(work: Callable[[], Any], repeats: int) -> float:
    return min(timeit.repeat(work, number=1, repeat=repeats))


def _measure(dtype: str) -> Machine:
    import torch

    from mlflow_stoker.backends.catalog import variants
    from mlflow_stoker.backends.operands import Weight

    rows, memory = torch.randn(480, 2048, dtype=getattr(torch, dtype)), torch.ones(2**28)
    weight = torch.randn(3072, 2048, dtype=rows.dtype)
    seconds = min(
        _best_seconds(partial(backend.linear, rows, backend.pack(Weight(stored))), 24)
        for kind, stored in (("reference", weight), ("cpu", weight), ("cpu", weight.bfloat16()))
        for backend in variants(kind)
    )
    flops = 2 * len(rows) * weight.numel() / seconds
    return Machine(dtype, flops, memory.nbytes / _best_seconds(memory.sum, 8))


@cache
def this_machine() -> Machine:
    return in_fresh_process(_measure, wide_dtype())


@cache
def _block_weights(name: str) -> int:
    """Those that multiply every token."""
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(name))
    return sum(
        module.weight.numel()
        for path, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D", "Conv2d") and "pooler" not in path
    )


def encoder_floor(name: str, tokens: int) -> float:
    """Seconds for the arithmetic of the linear layers alone."""
    return 2 * tokens * _block_weights(name) / this_machine().flops


def decoder_floor(name: str, rows: Rows) -> float:
    """Seconds for the linear layers alone, with 16-bit weights and no drafts: their arithmetic, or
    one reading of them for each token of the longest output, whichever is more."""
    import transformers
    from tokenizers import Tokenizer

    config, machine = transformers.AutoConfig.from_pretrained(name), this_machine()
    blocks, head = _block_weights(name), config.vocab_size * config.hidden_size
    encoded = Tokenizer.from_pretrained(name).encode_batch([row["prompt"] for row in rows])
    prompts, outputs = [own.ids for own in encoded], [row["max_tokens"] for row in rows]
    shared = (len(rows) - 1) * shared_length(prompts)
    tokens = sum(map(len, prompts)) - shared + sum(outputs) - len(rows)
    arithmetic = 2 * (tokens * blocks + sum(outputs) * head) / machine.flops
    return max(arithmetic, max(outputs) * 2 * (blocks + head) / machine.bandwidth)


def print_shares(results: Mapping[str, Times], floors: Mapping[str, float]) -> None:
    """Each 16-bit time's share of the limit. Both arguments are by workload."""

    def shares(name: str) -> list[str]:
        return [
            f"{floors[workload] / median(times[name]):.0%}" if name in times else ""
            for workload, times in results.items()
        ]

    rows = [
        [name, *shares(name)] for name in names_in(results) if name.endswith(("F16", wide_dtype()))
    ]
    least = ["least seconds", *(f"{floors[workload]:.3f}" for workload in results)]
    if rows:
        table([f"share of the limit, at {this_machine()}", *results], [least, *rows])
