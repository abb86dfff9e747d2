"""Turns a freshly loaded model into its CPU form: float32 arithmetic over narrow weights."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from ..logs import progress
from .linears import PackedLinear
from .memory import discard
from .skeleton import float32_buffers


def prepack(model: Any) -> list[str]:
    """Convert in place, a tensor at a time, and return the names of the kernels in use.

    Afterwards no weight is a view of the checkpoint's files.
    """
    owners = Counter(p.data_ptr() for _, p in model.named_parameters(remove_duplicate=False))
    linears = [(n, m) for n, m in model.named_modules() if type(m) in (nn.Linear, Conv1D)]

    def pack(item: tuple[str, Any]) -> str:
        name, module = item
        weight, bias = module.weight.data, None if module.bias is None else module.bias.data
        packed = PackedLinear(weight.T if isinstance(module, Conv1D) else weight, bias)
        model.set_submodule(name, packed)
        if owners[weight.data_ptr()] == 1:
            discard(weight)
        module.weight = None
        return packed.kernel.name

    kernels = set()
    with (
        progress(len(linears), "Packing weights", "layer", leave=False) as bar,
        ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool,
    ):
        for kernel in pool.map(pack, linears):
            kernels.add(kernel)
            bar.update()

    tables = {id(m.weight) for m in model.modules() if _is_lookup(m)}
    for module in model.modules():
        if _is_lookup(module):
            module.register_forward_hook(_widen_output)
        else:  # a table that something else computes with cannot stay narrow
            tables -= {id(weight) for weight in module.parameters(recurse=False)}
    distinct = Counter(weight.data_ptr() for weight in model.parameters())
    for weight in model.parameters():
        if type(weight) is nn.Parameter and weight.is_floating_point():
            old = weight.data
            weight.data = old.to(old.dtype if id(weight) in tables else torch.float32, copy=True)
            if distinct[old.data_ptr()] == 1:
                discard(old)
    _restore_buffers(model)
    return sorted(kernels)


def _is_lookup(module: nn.Module) -> bool:
    return type(module) is nn.Embedding or (
        isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")
    )


def _widen_output(module: Any, inputs: Any, output: Tensor) -> Tensor:
    if not hasattr(module, "embed_scale"):
        return output.float()
    # The stock module has scaled in the table's narrow type, and rounded.
    return F.embedding(inputs[0], module.weight).float() * module.embed_scale


def _restore_buffers(model: Any) -> None:
    buffers = {n: b for n, b in model.named_buffers() if b.is_floating_point()}
    rounded = any(buffer.dtype != torch.float32 for buffer in buffers.values())
    exact = float32_buffers(model) if rounded else {}
    for name, buffer in buffers.items():
        buffer.data = exact.get(name, buffer).to(torch.float32, copy=True)
