"""Counts a model's weights, in the largest pieces that a device map may not split."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..backends.operands import Weight
from ..planning.footprint import Unit
from . import compat
from .checkpoint import Checkpoint
from .moe import expert_matrices, is_transposed
from .quantization.bitsandbytes import stored_quantization
from .quantization.prequantized import packed_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.pytorch_utils import Conv1D


class WeightFormats:
    """The exceptions that `from_pretrained` makes, by the name of a module."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.stored = model.dtype
        self._fragile = compat.float32_modules(model)
        self._unquantized = compat.unquantized_modules(model)

    def is_fragile(self, name: str) -> bool:
        return bool(self._fragile & set(name.split(".")))

    def quantizes(self, name: str) -> bool:
        return name not in self._unquantized and not self.is_fragile(name)

    def dtype(self, name: str, usual: torch.dtype) -> torch.dtype:
        return torch.float32 if usual == torch.float16 and self.is_fragile(name) else usual


def is_linear(module: nn.Module) -> bool:
    kind: type = type(module)
    return kind in (nn.Linear, _conv1d()) or _only_multiplies(kind)


def _conv1d() -> type | None:
    """No layer is one until transformers has been imported, which a stored graph does without."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def plain_weight(module: nn.Module) -> Weight | None:
    """Of a linear layer that is not quantized. Nothing is copied."""
    if isinstance(module, nn.Linear) and is_linear(module):
        return Weight(module.weight.data, module.bias)
    if type(module) is _conv1d():
        return Weight(module.get_parameter("weight").data.T, module.get_parameter("bias"))
    return None


@cache
def _only_multiplies(kind: type[nn.Module]) -> bool:
    """A model's own subclass is tried on numbers, with nothing but a weight and a bias."""
    if not (issubclass(kind, nn.Linear) and kind.__module__.startswith("transformers")):
        return False
    x, weight, bias = torch.linspace(-3, 5, 27, dtype=torch.float32, device="cpu").view(3, 3, 3)
    try:
        actual = kind.forward(cast(nn.Linear, SimpleNamespace(weight=weight, bias=bias[0])), x)
        return torch.allclose(actual, F.linear(x, weight, bias[0]))
    except (AttributeError, RuntimeError, TypeError):
        return False


def embeds_patches(module: nn.Module) -> bool:
    """Whether it is a convolution of pixels that takes each once, and so a linear layer."""
    if type(module) not in (nn.Conv2d, nn.Conv3d):
        return False
    assert isinstance(module, nn.Conv2d | nn.Conv3d)
    dense = module.groups == 1 and {*module.dilation} == {1} and module.in_channels <= 4
    unpadded = module.padding == "valid" or not any(module.padding)
    return dense and unpadded and module.stride == module.kernel_size


def is_lookup(module: nn.Module) -> bool:
    return type(module) is nn.Embedding or (
        isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")
    )


def outputs_of(linear: nn.Linear | Conv1D) -> int:
    from transformers.pytorch_utils import Conv1D

    return linear.weight.shape[isinstance(linear, Conv1D)]


def token_table(model: PreTrainedModel) -> Tensor | None:
    """A model of images has none."""
    try:
        return getattr(model.get_input_embeddings(), "weight", None)
    except NotImplementedError:
        return None


def block_classes(model: PreTrainedModel) -> set[str]:
    lists = (m for m in model.modules() if isinstance(m, nn.ModuleList) and m)
    return compat.unsplittable_classes(model) | {type(modules[0]).__name__ for modules in lists}


def _split(
    module: nn.Module, name: str, blocks: set[str], stored: set[str]
) -> Iterator[tuple[str, nn.Module | Tensor]]:
    if name and (type(module).__name__ in blocks or not list(module.children())):
        yield name, module
        return
    for path, tensor in (*module.named_parameters(name, False), *module.named_buffers(name, False)):
        if path in stored:
            yield path, tensor
    for child_name, child in module.named_children():
        yield from _split(child, f"{name}.{child_name}".lstrip("."), blocks, stored)


def matrices_of(model: PreTrainedModel) -> dict[str, Tensor]:
    """Those of its linear layers and its experts."""
    return {
        f"{path}.{own}": tensor
        for path, module in model.named_modules()
        for own, tensor in (
            {"weight": module.get_parameter("weight")}
            if is_linear(module)
            else expert_matrices(module)
        ).items()
    }


def _find_quantized(model: PreTrainedModel, checkpoint: Checkpoint) -> dict[str, int]:
    """The matrices that are quantized, with their stored bytes, or those that could be."""
    matrices = matrices_of(model)
    if stored_quantization(checkpoint) != "none":
        return packed_bytes(checkpoint, model, matrices)
    quantizes = WeightFormats(model).quantizes
    return {n: 0 for n, m in matrices.items() if m.dim() == 3 or quantizes(n.rpartition(".")[0])}


def _find_lookup_tables(model: nn.Module) -> set[int]:
    """The ids of the weights that nothing but lookups and linear layers hold."""
    others = (module for module in model.modules() if not (is_lookup(module) or is_linear(module)))
    held = {id(weight) for module in others for weight in module.parameters(recurse=False)}
    return {id(module.weight) for module in model.modules() if is_lookup(module)} - held


def units_of(model: PreTrainedModel, checkpoint: Checkpoint, *, generates: bool) -> Iterator[Unit]:
    from transformers.pytorch_utils import Conv1D

    formats = WeightFormats(model)
    table, quantized = token_table(model), _find_quantized(model, checkpoint)
    owners: dict[int, str] = {}
    tables = _find_lookup_tables(model)  # the first head that is tied to one holds it for both
    for name, piece in _split(model, "", block_classes(model), set(model.state_dict())):
        if isinstance(piece, Tensor):
            yield Unit(name, other=piece.numel())
            continue
        counts: Counter[str] = Counter(other=sum(buffer.numel() for buffer in piece.buffers()))
        tied_to = None
        for path, module in piece.named_modules(prefix=name):
            experts = expert_matrices(module)
            if generates:  # attention over the latent holds a plain copy of these
                counts.update(
                    dict.fromkeys(("other", "copied"), compat.latent_expansion_size(module))
                )
            for own, weight in module.named_parameters(recurse=False):
                size, matrix = weight.numel(), own == "weight" and is_linear(module)
                if id(weight) in owners:
                    tied_to = owners[id(weight)] if owners[id(weight)] != name else tied_to
                    looked_up = isinstance(module, nn.Linear) and id(weight) in tables
                    counts["tied"] += size * (matrix and not looked_up)
                    tables -= {id(weight)} if matrix else set()
                elif (packed := quantized.get(f"{path}.{own}")) is not None:
                    transposed = is_transposed(module) if experts else isinstance(module, Conv1D)
                    rows = size // weight.shape[-2 if transposed else -1]
                    counts.update(linear=size, linear_rows=rows, packed=packed)
                elif matrix and formats.is_fragile(path):
                    counts.update(unquantized=size, fragile=size)
                elif matrix or own in experts:
                    counts["unquantized"] += size
                else:
                    counts["embedding" if weight is table else "other"] += size
                    plain = weight.dim() == 2 and not (experts or isinstance(module, nn.Embedding))
                    counts["copied"] += size * (plain or embeds_patches(module))
                owners.setdefault(id(weight), name)
        if (generates or checkpoint.answers) and piece is model.get_output_embeddings():
            counts["logits"] = model.get_output_embeddings().weight.shape[0]
        yield Unit(name, tied_to=tied_to, optional=not list(piece.parameters()), **counts)
