"""Token ids, images and audio on their way into a stock model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..model_info.units import token_table

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Arrays = Mapping[str, np.ndarray]


def input_device(model: PreTrainedModel | None) -> torch.device:
    """Where token ids go. In an offloaded model, accelerate's hooks move them on."""
    if model is None:  # a stored graph runs
        return torch.device("cpu")
    table = token_table(model)
    device = (next(model.parameters()) if table is None else table).device
    return torch.device("cpu") if device.type == "meta" else device


def as_tensors(
    items: Sequence[Arrays], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Prepared images or clips of one shape, as a model's arguments."""
    joined = {name: np.concatenate([item[name] for item in items]) for name in items[0]}
    return {
        name: torch.from_numpy(array).to(device, dtype if array.dtype.kind == "f" else None)
        for name, array in joined.items()
    }


def pad(
    tokens: np.ndarray,
    sizes: np.ndarray,
    value: int,
    device: torch.device,
    *,
    left: bool = False,
    least: int = 0,
) -> tuple[Tensor, Tensor]:
    """From rows that lie end to end: [rows, width] ids, and the mask of those that are real."""
    places = np.arange(sizes.max(initial=least))
    mask = (places[::-1] if left else places) < sizes[:, None]
    ids = np.full(mask.shape, value, np.int64)
    ids[mask] = tokens
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).long().to(device)
