"""Random-weight models on one GPU, beside `generate` and transformers' continuous batching.

It needs neither MLflow nor a network. `--device cpu --shapes toy` checks the script itself.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from mlflow_stoker.runtime.memory import release_unused
from tests.support.engine import greedy, running
from tests.support.tiny import byte_tokenizer

from .harness import table

_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # those fields, the intermediate size, the vocabulary, and whether the head is tied
    "Llama-3.2-1B": (2048, 16, 32, 8, 8192, 128256, True),
    "Llama-3.1-8B": (4096, 32, 32, 8, 14336, 128256, False),
    "toy": (64, 2, 4, 2, 128, 1000, False),
}
_GENERATE_BATCH = 64

Work = list[tuple[list[int], int]]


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


def _generate(model: Any, work: Work) -> None:
    """Batches of rows sorted by output length, which is `generate` at its best."""
    ordered = sorted(work, key=lambda row: row[1])
    for start in range(0, len(ordered), _GENERATE_BATCH):
        batch = ordered[start : start + _GENERATE_BATCH]
        width = max(len(prompt) for prompt, _ in batch)
        ids = torch.tensor([[0] * (width - len(p)) + p for p, _ in batch], device=model.device)
        model.generate(ids, attention_mask=ids != 0, max_new_tokens=batch[-1][1], do_sample=False)


def _continuous(model: Any, work: Work) -> None:
    config = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    with model.continuous_batching_context_manager(generation_config=config) as manager:
        for prompt, limit in work:
            manager.add_request(prompt, max_new_tokens=limit)
        results = [manager.get_result(timeout=120) for _ in work]
    if sum(len(r.generated_tokens) for r in results if r) != sum(limit for _, limit in work):
        raise RuntimeError("it did not generate every token")


def _rate(run: Callable[[Work], Any], work: Work) -> float:
    start = time.perf_counter()
    run(work)
    return sum(limit for _, limit in work) / (time.perf_counter() - start)


def _peer(run: Callable[[Any, Work], None], model: Any, work: Work) -> str:
    try:
        return f"{_rate(lambda rows: run(model, rows), work):.0f}"
    except Exception as error:  # a peer's failure is a result, and must not cost us ours
        return f"failed: {type(error).__name__}: {str(error)[:80]}"


def _measure(shape: str, device: str, work: Work, folder: Path) -> list[str]:
    model, on_gpu = _model(shape, device), device != "cpu"
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    peers = [_peer(run, model, work) for run in (_generate, _continuous)]
    del model
    release_unused()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    with running(folder, device_map=device) as scorer:

        def ours(rows: Work) -> None:
            greedy(scorer, [prompt for prompt, _ in rows], [limit for _, limit in rows])

        rates = _rate(ours, work), _rate(ours, [([7] * 32, 256)])
        (planned,) = scorer.plan.devices
        peak = torch.cuda.max_memory_reserved(device) if on_gpu else float("nan")
        memory = (f"{size / 2**30:.2f}" for size in (planned.total - planned.overhead, peak))
        return [shape, *peers, *(f"{rate:.0f}" for rate in rates), *memory, scorer.kernels[1]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--longest", type=int, default=512, help="tokens, in and out, from 100")
    options, choose = parser.parse_args(), random.Random(0)
    lengths = [
        [choose.randint(100, options.longest) for _ in "io"] for _ in range(options.requests)
    ]
    work = [(choose.choices(range(3, 1000), k=given), wanted) for given, wanted in lengths]
    header = ["tokens/s", "`generate`", "transformers' batching", "stoker", "stoker, one row"]
    for shape in options.shapes:
        with tempfile.TemporaryDirectory(prefix="stoker-bench-") as folder:
            row = _measure(shape, options.device, work, Path(folder))
        table([*header, "GiB planned, less context", "GiB reserved", "attention"], [row])


if __name__ == "__main__":
    main()
