"""The pass that hands a freshly read model's linear layers to its backend."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..backends.backend import Backend
from ..backends.operands import Weight
from ..devices.memory import discard
from ..devices.threads import create_packing_pool
from ..layers.linear import Linear, pack_patches, tie_lookup
from ..layers.moe import pack_experts
from ..layers.pooling import Pooler
from ..logs import phase, progress
from ..model_info import compat
from ..model_info.meta_model import float32_buffers
from ..model_info.moe import hold_experts
from ..model_info.quantization.bitsandbytes import BITSANDBYTES, quantized_weight
from ..model_info.units import embeds_patches, is_lookup, plain_weight, token_table
from ..planning.backends import BACKENDS
from ..planning.plan import Plan
from .passes import Load

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ROWS_AT_ONCE = 4096  # so that a table of tokens is never held twice while it is copied


def pack_weights(load: Load[Any]) -> None:
    plan, traits = load.plan, BACKENDS[load.plan.backend]
    with phase("Packing weights"):
        if traits.takes_experts:
            hold_experts(load.model)
        pack_experts(load.model, load.backend, repacks=plan.prepacked)
        if plan.prepacked or plan.quantization in BITSANDBYTES:
            pack_linears(load.model, load.backend, plan)
        if plan.prepacked:
            _copy_the_rest(load.model, load.dtype)
            for module in filter(embeds_patches, load.model.modules()):
                pack_patches(module, load.backend)


def weight_of(module: nn.Module) -> Weight | None:
    return plain_weight(module) or quantized_weight(module)


def pack_linears(model: nn.Module, backend: Backend, plan: Plan) -> None:
    """In place and a few layers at a time, so that the model is never held twice."""
    formats, dtype = BACKENDS[plan.backend].formats, getattr(torch, plan.dtype)
    owners = Counter(p.data_ptr() for _, p in model.named_parameters(remove_duplicate=False))
    places: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if not list(module.children()):
            places.setdefault(module, []).append(name)

    tables: dict[int, list[nn.Module]] = {}
    for table in filter(is_lookup, places) if plan.prepacked else ():
        tables.setdefault(id(table.weight), []).append(table)

    def pack(module: nn.Module) -> None:
        if (weight := weight_of(module)) is None or weight.format not in formats:
            return
        packed, stored = Linear(backend, weight, dtype), module.get_parameter("weight").data
        compat.inherit_dispatch(packed, module)
        for name in places[module]:
            model.set_submodule(name, packed)
        is_head = isinstance(module, nn.Linear) and weight.scales is None
        tied = tables.pop(id(module.weight), []) if is_head else []
        for table in tied:
            tie_lookup(table, packed)
        holders = sum(len(places[each]) for each in (module, *tied))
        if plan.prepacked and owners[stored.data_ptr()] == holders:
            discard(stored)
        del module.weight

    with (
        progress(len(places), "Packing weights", "layer", leave=False) as bar,
        create_packing_pool() as pool,
    ):
        for _ in pool.map(pack, places):
            bar.update()


def read_pooler(load: Load[Any]) -> Pooler | None:
    pooler = Pooler(load.config.checkpoint, load.spec.pooling) if load.spec.pooling else None
    if pooler and load.plan.prepacked:
        pack_linears(pooler, load.backend, load.plan)
    return pooler


def _copy_the_rest(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Copies the weights that were not packed, so that none is a view of the checkpoint. For
    float32 arithmetic they are widened, all but the table of tokens."""
    if dtype != torch.float32:
        _copy(model, lambda weight: weight.dtype)
        return
    restore_buffers(model)
    tokens = token_table(model)
    tables = {id(tokens)}
    for module in model.modules():
        if is_lookup(module) and module.weight is tokens and isinstance(tokens, nn.Parameter):
            module.register_forward_hook(_widen_output)
        else:  # a table that something else computes with cannot stay narrow
            tables -= {id(weight) for weight in module.parameters(recurse=False)}
    _copy(model, lambda weight: weight.dtype if id(weight) in tables else torch.float32)


def _copy(model: nn.Module, dtype_of: Callable[[Tensor], torch.dtype]) -> None:
    distinct = Counter(weight.data_ptr() for weight in model.parameters())
    for weight in model.parameters():
        if type(weight) is nn.Parameter and weight.is_floating_point():
            old, new = weight.data, torch.empty_like(weight.data, dtype=dtype_of(weight))
            parts = (torch.atleast_1d(each).split(_ROWS_AT_ONCE) for each in (old, new))
            for source, target in zip(*parts, strict=True):
                target.copy_(source)
                if distinct[old.data_ptr()] == 1:
                    discard(source)
            weight.data = new


def _widen_output(module: nn.Embedding, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if not hasattr(module, "embed_scale"):
        return output.float()
    # The stock module has scaled in the table's narrow type, and rounded.
    return F.embedding(inputs[0], module.weight).float() * module.embed_scale  # type: ignore[operator]


def restore_buffers(model: PreTrainedModel) -> None:
    buffers = {n: b for n, b in model.named_buffers() if b.is_floating_point()}
    rounded = any(buffer.dtype != torch.float32 for buffer in buffers.values())
    exact = float32_buffers(model) if rounded else {}
    for name, buffer in buffers.items():
        buffer.data = exact.get(name, buffer).to(torch.float32, copy=True)
