"""A linear layer that a backend computes."""

import functools
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..backends.backend import Backend
from ..backends.cpu.matrix import PanelMatrix
from ..backends.operands import Matrix, Weight


class Linear(nn.Module):
    def __init__(self, backend: Backend, weight: Weight, dtype: torch.dtype) -> None:
        super().__init__()
        self.backend, self.matrix = backend, backend.pack(weight)
        self.in_features, self.out_features = weight.inputs, weight.outputs
        self.bias = None if weight.bias is None else weight.bias.to(dtype, copy=True)
        self.weight = _LazyWeight.of(self.matrix, dtype, weight.values.device)

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.linear(x, self.matrix)


class TiedLookup(nn.Module):
    """Reads a table of tokens out of the packed head that it is tied to."""

    def __init__(self, matrix: PanelMatrix, dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix = matrix
        # transformers asks a parameter for a model's type and device, and some have no other left.
        self.empty = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.matrix.take_rows(ids).to(self.empty.dtype)


def tie_lookup(table: nn.Module, head: Linear) -> None:
    """The table gives up its own weight. It keeps its `forward`, which may scale what it finds."""
    assert isinstance(head.matrix, PanelMatrix)
    del table.weight
    table.weight = weight = _LazyWeight.of(head.matrix, head.weight.dtype, head.weight.device)
    table.lookup = weight.lookup = TiedLookup(head.matrix, weight.dtype)


def make_linear(backend: Backend, weight: Weight, dtype: torch.dtype) -> nn.Module:
    """One that is not quantized is torch's own."""
    if weight.scales is not None:
        return Linear(backend, weight, dtype)
    linear = nn.Linear(weight.inputs, weight.outputs, bias=False, device="meta")
    for name, part in (("weight", weight.values), ("bias", weight.bias)):
        if part is not None:
            setattr(linear, name, nn.Parameter(part.to(dtype), requires_grad=False))
    return linear


def answer_in_float32(layer: nn.Linear) -> None:
    """Its sums are no longer rounded to the type of its weights."""

    def forward(x: Tensor) -> Tensor:
        flat, weight = x.flatten(0, -2).to(layer.weight.dtype), layer.weight.T
        if x.is_cuda:
            y = torch.mm(flat, weight, out_dtype=torch.float32)
        else:
            y = flat.float() @ weight.float()
        return (y if layer.bias is None else y + layer.bias).unflatten(0, x.shape[:-1])

    vars(layer)["forward"] = forward


def pack_patches(convolution: nn.Module, backend: Backend) -> None:
    """One whose stride is its kernel becomes a linear layer of each patch."""
    weight, bias = convolution.get_parameter("weight"), getattr(convolution, "bias", None)
    matrix = backend.pack(Weight(weight.data.flatten(1), bias))

    def forward(x: Tensor) -> Tensor:
        for axis, size in enumerate(weight.shape[2:], 2):
            x = x.unfold(axis, size, size)
        patches = x.movedim(1, weight.dim() - 1).flatten(weight.dim() - 1)
        return backend.linear(patches, matrix).movedim(-1, 1)

    convolution.forward = forward


class _LazyWeight(Tensor):
    """Stands in for `weight`. Model code mostly asks it for a dtype or device, which costs
    nothing. The few layers that compute with it directly get it unpacked on first use."""

    unpack: Callable[[], Tensor]
    lookup: TiedLookup | None = None

    @classmethod
    def of(cls, matrix: Matrix, dtype: torch.dtype, device: torch.device) -> Self:
        shape = torch.zeros((), dtype=dtype, device=device).expand(matrix.outputs, matrix.inputs)
        weight = shape.as_subclass(cls)
        weight.unpack = functools.cache(lambda: matrix.unpacked().dequantized(dtype))
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if getattr(func, "__self__", None) in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args)
        if func is F.embedding and (lookup := getattr(args[1], "lookup", None)):
            return lookup(args[0])
        return func(
            *map(_unpack_weight, args), **{k: _unpack_weight(v) for k, v in (kwargs or {}).items()}
        )


_DESCRIPTIONS = (Tensor.dtype, Tensor.device, Tensor.shape, Tensor.ndim, Tensor.is_meta)


def _unpack_weight(value: object) -> object:
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(map(_unpack_weight, value))
    return value.unpack() if isinstance(value, _LazyWeight) else value
