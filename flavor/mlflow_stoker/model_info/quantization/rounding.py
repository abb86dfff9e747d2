"""Mends where int8 with one scale for a row loses most, which the weights alone foretell."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ...backends.operands import MOST_OUTLIERS, Weight
from ..checkpoint import REMAINDERS

_PARTS = "outliers", "remainders"
_COARSE = 10  # a row's peak over its mean magnitude. That of normal numbers is about 5
_UNUSUAL = 4
_FEWEST_ROWS = 64  # that tell an unusual column from chance
_NUMBERS_AT_ONCE = 2**17  # so that they stay in the processor's cache


def refine(rounded: Weight, exact: Tensor) -> Weight:
    """Changes the codes of coarse rows in place, and adds the remainders of outlier columns."""
    assert rounded.scales is not None
    codes, units = rounded.values, rounded.scales.clamp(min=1e-30)
    peaks, squares, means = exact.new_zeros(()).float(), exact.new_zeros(()).float(), []
    for part in exact.split(max(1, _NUMBERS_AT_ONCE // rounded.inputs)):
        sizes = part.abs().float()
        means.append(sizes.mean(1))
        peaks, squares = peaks.maximum(sizes.amax(0)), squares + sizes.square_().sum(0)
    coarse = (127 * units[:, 0] > _COARSE * torch.cat(means)).nonzero()[:, 0]
    for rows in coarse.split(max(1, _NUMBERS_AT_ONCE // rounded.inputs)):
        codes[rows] = _balance(codes[rows].float(), exact[rows] / units[rows]).to(torch.int8)
    if rounded.outputs < _FEWEST_ROWS or not len(outliers := _find_outliers(peaks, squares)):
        return rounded
    remainders = exact[:, outliers] / units - codes[:, outliers]
    return replace(rounded, outliers=outliers, remainders=remainders.bfloat16())


def _balance(codes: Tensor, exact: Tensor) -> Tensor:
    """Rounds the closest calls the other way, until each row's errors add up to nothing. What its
    inputs have in common, as a GELU's do, then meets no error."""
    excess = (codes - exact).sum(1, keepdim=True).round()
    most = min(int(excess.abs().max()), codes.shape[1]) if len(excess) else 0
    places = ((codes - exact) * excess.sign()).topk(most).indices
    steps = excess.sign() * (torch.arange(most, device=codes.device) < excess.abs())
    return codes.scatter_add(1, places, -steps).clamp(-127, 127)


def _find_outliers(peaks: Tensor, squares: Tensor) -> Tensor:
    """The columns that large inputs are likely to meet. Training leaves either a huge weight in
    such a column, or only small ones. One with next to none is unused."""
    smallness = squares.median() / squares
    marks, columns = (
        (peaks / peaks.median()).maximum(smallness.where(smallness < 1000, 0)).nan_to_num(0, 0)
    ).sort(descending=True, stable=True)
    return columns[:MOST_OUTLIERS][marks[:MOST_OUTLIERS] > _UNUSUAL].sort().values


def keep_remainders(layer: nn.Module, weight: Weight) -> None:
    """Only a CPU multiplies by them."""
    if weight.outliers is not None and weight.values.is_cpu:
        vars(layer)["remainders"] = {part: getattr(weight, part) for part in _PARTS}


def write_remainders(model: nn.Module, folder: Path) -> None:
    tensors = {
        f"{key}.{part}": tensor.contiguous()
        for key, layer in _int8_layers(model)
        for part, tensor in vars(layer).get("remainders", {}).items()
    }
    if tensors:
        save_file(tensors, folder / REMAINDERS)


def read_remainders(model: nn.Module, folder: Path) -> None:
    tensors = load_file(path) if (path := folder / REMAINDERS).is_file() else {}
    for key, layer in _int8_layers(model) if tensors else ():
        if f"{key}.outliers" in tensors:
            vars(layer)["remainders"] = {part: tensors[f"{key}.{part}"].clone() for part in _PARTS}


def _int8_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each is known by its numbers, since transformers renames layers, and so that a file which
    was left beside other weights changes nothing."""
    for layer in model.modules():
        codes = getattr(layer, "weight", None)
        if (
            codes is not None
            and (peaks := getattr(codes, "SCB", None)) is not None
            and codes.is_cpu
        ):
            numbers = peaks.numpy().tobytes() + codes.data.diagonal().numpy().tobytes()
            yield hashlib.sha256(numbers).hexdigest()[:32], layer
