"""Decoding with a Gemma 3, a Phi and a GPT-NeoX of random weights, beside a Llama of their size."""

from functools import partial
from typing import Any

from . import contenders
from .harness import Contender, Run, loaded, ratio, times_table
from .precisions import wide_dtype
from .random_models import random_checkpoint
from .workloads import WARM_UP, salted

# GPT-NeoX has a KV head for each head. Two matrices of 4,224 are as many weights as three of 2,816.
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
_FAMILIES: dict[str, dict[str, Any]] = {
    "Llama": {"model_type": "llama", "intermediate_size": 2816},
    "Gemma 3": {"model_type": "gemma3_text", "intermediate_size": 2816, "sliding_window": 512},
    "Phi": {"model_type": "phi", "intermediate_size": 4224},
    "GPT-NeoX": {"model_type": "gpt_neox", "intermediate_size": 4224},
}
_LAYERS, _VOCABULARY = 12, 4096  # with a small head, the blocks take nearly all of the time
_WORKLOADS = {
    "one row, 64 out": [{"prompt": "a", "max_tokens": 64}],
    "16 rows, 48 out": [{"prompt": str(row), "max_tokens": 48} for row in range(16)],
}


def run(bench: Run) -> None:
    field_of: dict[str, Contender] = {
        name: partial(
            contenders.stoker,
            random_checkpoint(bench, _HEADS | kind, _LAYERS, _VOCABULARY),
            dtype=wide_dtype(),
            max_context=1024,
            max_draft_tokens=0,
        )
        for name, kind in _FAMILIES.items()
    }
    with loaded(field_of, WARM_UP) as field:
        results = {
            name: field.race([salted(rows, n) for n in range(bench.rounds + 2)])
            for name, rows in _WORKLOADS.items()
        }
    times_table(results)
    for workload, times in results.items():
        for name in list(_FAMILIES)[1:]:
            cost = ratio(times[name], times["Llama"])
            bench.target(f"{name}, {workload}, times Llama's seconds", cost, 0, 1.1)
