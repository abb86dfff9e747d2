"""Random-weight models on one GPU, beside `generate` and transformers' continuous batching.

It needs neither MLflow nor a network. `--device cpu --shapes toy` checks the script itself.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from mlflow_stoker.devices.memory import release_unused
from tests.support.engine import greedy, running
from tests.support.tiny import byte_tokenizer

from .harness import table
from .transformers_peers import Work, batched_generate, continuous_batching

_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # those fields, the intermediate size, the vocabulary, and whether the head is tied
    "Llama-3.2-1B": (2048, 16, 32, 8, 8192, 128256, True),
    "Llama-3.1-8B": (4096, 32, 32, 8, 14336, 128256, False),
    "toy": (64, 2, 4, 2, 128, 1000, False),
}
_GENERATE_BATCH = 64


def _model(shape: str, device: str) -> Any:
    *sizes, intermediate, vocabulary, tied = SHAPES[shape]
    config = transformers.LlamaConfig(
        **dict(zip(_FIELDS, sizes, strict=True)),
        intermediate_size=intermediate,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
        max_position_embeddings=2048,
        eos_token_id=None,
        pad_token_id=0,
    )
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _rate(run: Callable[[Work], int], work: Work) -> float:
    start = time.perf_counter()
    if (made := run(work)) != sum(limit for _, limit in work):
        raise RuntimeError("it did not generate every token")
    return made / (time.perf_counter() - start)


def _bandwidth(device: str) -> float:
    """Bytes read each second."""
    memory = torch.ones(2**28, device=device)
    float(memory.sum())
    start = time.perf_counter()
    float(torch.stack([memory.sum() for _ in range(20)]).sum())
    return 20 * memory.nbytes / (time.perf_counter() - start)


def _peer(run: Callable[[Any, Work], int], model: Any, work: Work) -> str:
    try:
        return f"{_rate(lambda rows: run(model, rows), work):.0f}"
    except Exception as error:  # a peer's failure is a result, and must not cost us ours
        return f"failed: {type(error).__name__}: {str(error)[:80]}"


def _measure(shape: str, device: str, work: Work, folder: Path) -> list[str]:
    model, on_gpu = _model(shape, device), device != "cpu"
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    runs = partial(batched_generate, size=_GENERATE_BATCH), continuous_batching
    peers = [_peer(run, model, work) for run in runs]
    read = sum(weight.nbytes for weight in (*model.model.layers.parameters(), model.lm_head.weight))
    limit = _bandwidth(device) / read  # tokens each second, for one row
    del model
    release_unused()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    with running(folder, device_map=device) as scorer:

        def ours(rows: Work) -> int:
            return sum(map(len, greedy(scorer, [p for p, _ in rows], [n for _, n in rows])))

        rates = _rate(ours, work), _rate(ours, [([7] * 32, 256)])
        (planned,) = scorer.plan.devices
        peak = torch.cuda.max_memory_reserved(device) if on_gpu else float("nan")
        memory = (f"{size / 2**30:.2f}" for size in (planned.total - planned.overhead, peak))
        return [
            shape,
            *peers,
            *(f"{rate:.0f}" for rate in rates),
            f"{rates[1] / limit:.0%}",
            *memory,
            scorer.report.kernels,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--longest", type=int, default=1024, help="tokens, in and out, from 100")
    options, choose = parser.parse_args(), random.Random(0)
    lengths = [
        [choose.randint(100, options.longest) for _ in "io"] for _ in range(options.requests)
    ]
    work = [(choose.choices(range(3, 1000), k=given), wanted) for given, wanted in lengths]
    header = ["tokens/s", "`generate`", "transformers' batching", "stoker", "stoker, one row"]
    for shape in options.shapes:
        with tempfile.TemporaryDirectory(prefix="stoker-bench-") as folder:
            row = _measure(shape, options.device, work, Path(folder))
        table(
            [*header, "of bandwidth", "GiB planned, less context", "GiB reserved", "attention"],
            [row],
        )


if __name__ == "__main__":
    main()
