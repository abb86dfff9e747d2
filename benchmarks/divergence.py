"""What quantizing costs a decoder: KL divergence from float32. Nothing here is timed."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from . import contenders
from .harness import Field, Run, loaded, table
from .precisions import our_name, our_settings
from .workloads import HELD_OUT, SMOL, SMOL_LARGE, SMOL_MEDIUM, WARM_UP, passages

GGUF_FORMS = {"float32": "F16", "bfloat16": "F16", "int8": "Q8_0", "nf4": "Q4_0"}
_MODELS = SMOL, SMOL_MEDIUM, SMOL_LARGE
_WINDOWS, _TOKENS = 2, 512
_START = HELD_OUT + 100_000


def _windows(name: str) -> list[list[int]]:
    from tokenizers import Tokenizer

    texts = passages([_TOKENS] * _WINDOWS, start=_START)
    return [own.ids[:_TOKENS] for own in Tokenizer.from_pretrained(name).encode_batch(texts)]


def _divergence(exact: np.ndarray, logits: np.ndarray) -> float:
    import torch

    p, q = (torch.from_numpy(x).log_softmax(-1) for x in (exact, logits))
    return float((p.exp() * (p - q)).sum(-1).mean())


def _stock_logits(name: str, windows: list[list[int]], form: str | None = None) -> np.ndarray:
    """With a `form` it imitates llama.cpp, which rounds the weights of each linear layer to that,
    and its inputs to Q8_0. The head stays exact, as ours does."""
    import gguf
    import torch
    import transformers

    def rounded(x: Any, form: str) -> Any:
        kind = gguf.GGMLQuantizationType[form]
        return torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), kind), kind))

    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in model.base_model.modules():
        if form and isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight.detach(), form))
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], "Q8_0"))
    return model(torch.tensor(windows)).logits.numpy()


def _write_exact(path: Path, name: str, windows: list[list[int]]) -> None:
    np.save(path, _stock_logits(name, windows))


def _write_simulated(
    path: Path, name: str, windows: list[list[int]], form: str, exact: str
) -> None:
    logits = _stock_logits(name, windows, form)
    path.write_text(json.dumps(_divergence(np.load(path.parents[1] / exact), logits)))


def exact_logits(bench: Run, name: str) -> Path:
    return bench.cached(f"{name}-logits.npy", _write_exact, name, _windows(name))


def measured(bench: Run, name: str, field: Field, contender: str) -> float:
    logits = np.stack([field.outputs(contender, tokens) for tokens in _windows(name)])
    return _divergence(np.load(exact_logits(bench, name)), logits)


def simulated(bench: Run, name: str, form: str) -> float:
    arguments = name, _windows(name), form, exact_logits(bench, name).name
    return json.loads(bench.cached(f"{name}-{form}.json", _write_simulated, *arguments).read_text())


def judge_int8(bench: Run, name: str, ours: float) -> None:
    times = round(ours, 5) / round(simulated(bench, name, "Q8_0"), 5)
    bench.target(f"{name}: int8's KL divergence, times that of simulated Q8_0", times, 0, 1.5)


def prepare(bench: Run) -> None:
    for name in filter(bench.includes, _MODELS):
        simulated(bench, name, "Q8_0")
        simulated(bench, name, "Q4_0")


def run(bench: Run) -> None:
    precisions, rows, in_int8 = bench.at("int8", "nf4").precisions, [], dict[str, float]()
    for name in filter(bench.includes, _MODELS):
        rows.append([name.partition("/")[2]])
        for precision in precisions:
            load = partial(contenders.stoker, name, max_context=1024, **our_settings(precision))
            with loaded({precision: load}, WARM_UP) as field:
                ours = measured(bench, name, field, precision)
            rows[-1] += [f"{ours:.4f}", f"{simulated(bench, name, GGUF_FORMS[precision]):.4f}"]
            in_int8 |= {name: ours} if precision == "int8" else {}
    columns = [f for own in precisions for f in (our_name(own), f"{GGUF_FORMS[own]}, simulated")]
    table(["KL divergence from float32", *columns], rows)
    for name, ours in in_int8.items():
        judge_int8(bench, name, ours)
