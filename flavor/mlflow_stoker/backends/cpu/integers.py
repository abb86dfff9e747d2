"""Products in integers, in plain torch. This specifies csrc/integers.h, to the last bit."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..operands import NF4_GROUP, Weight

_CHUNK = 512  # inputs whose products are summed as integers
_MOST_UNITS = 128 * 128 - 1


def multiply_integers(x: Tensor, weight: Weight) -> Tensor:
    """A linear layer with int8 or nf4 weights, on [rows, inputs] in float32."""
    assert weight.scales is not None
    whole, unit = round_rows(x)
    y = x.new_zeros(len(x), weight.outputs)
    for start in range(0, weight.inputs, size := segment_length(weight)):
        part = torch.zeros_like(y)
        for first in range(start, min(start + size, weight.inputs), _CHUNK):
            codes, scales = _round_chunk(weight, first)
            exact = whole[:, first : first + _CHUNK].double() @ codes.double().T
            part += exact.float() * scales * unit
        y += part
    if weight.outliers is not None and weight.remainders is not None:
        for column, remainders in zip(weight.outliers, weight.remainders.T, strict=True):
            y += x[:, column, None] * remainders.float()
    y = y * weight.scales.float().T if weight.levels is None else y
    return y if weight.bias is None else y + weight.bias.float()


def segment_length(weight: Weight) -> int:
    """The inputs that are summed by themselves, in any format. A matrix with few outputs and many
    inputs has up to eight segments of whole chunks, which several threads can take."""
    if weight.inputs < max(weight.outputs, 3 * _CHUNK):
        return weight.inputs
    return _CHUNK if weight.inputs <= 4 * _CHUNK else 2 * _CHUNK * -(-weight.inputs // 16 // _CHUNK)


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, of which few are beyond 127, and each row's unit."""
    classes = 16 * -(-x.shape[1] // 2048)
    peaks = F.pad(x.abs(), (0, -x.shape[1] % classes)).unflatten(1, (-1, classes)).amax(1)
    bits = (peaks.view(torch.int32) >> 16).sum(1, keepdim=True, dtype=torch.int32) // classes
    typical, peak = (bits << 16).view(torch.float32), peaks.amax(1, keepdim=True)
    unit = torch.maximum(typical * (1.25 / 127), peak * (1 / _MOST_UNITS)).clamp(min=1e-37)
    unit = unit.where(peak.isfinite(), torch.nan)
    return (x * unit.reciprocal()).round(), unit


def round_levels(levels: Tensor) -> tuple[Tensor, Tensor]:
    """nf4's levels as whole numbers up to 127, and their unit."""
    unit = levels.float().abs().max().clamp(min=1e-30) / 127
    return (levels / unit).round(), unit


def _round_chunk(weight: Weight, first: int) -> tuple[Tensor, Tensor | float]:
    """Its weights in int8, and each output's scale if that is the chunk's own."""
    if weight.levels is None or weight.scales is None:
        return weight.values[:, first : first + _CHUNK], 1.0
    levels, unit = round_levels(weight.levels)
    groups = weight.scales[:, first // NF4_GROUP : (first + _CHUNK) // NF4_GROUP].float()
    peak = groups.abs().amax(1, keepdim=True).clamp(min=1e-30)
    ratios = (groups * (256 / peak)).round() / 256
    own = Weight(weight.values[:, first // 2 : (first + _CHUNK) // 2], None, ratios, levels)
    return (own.dequantized(torch.float32) + 0.5).floor(), peak.T * unit
