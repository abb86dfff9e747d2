"""Token ids on their way into a stock model."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..model_info.units import token_table


def input_device(model: PreTrainedModel) -> torch.device:
    """Where token ids go. In an offloaded model, accelerate's hooks move them on."""
    table = token_table(model)
    device = (next(model.parameters()) if table is None else table).device
    return torch.device("cpu") if device.type == "meta" else device


def pad(
    tokens: np.ndarray, sizes: np.ndarray, value: int, device: torch.device, *, left: bool = False
) -> tuple[Tensor, Tensor]:
    """From rows that lie end to end: [rows, width] ids, and the mask of those that are real."""
    places = np.arange(sizes.max())
    mask = (places[::-1] if left else places) < sizes[:, None]
    ids = np.full(mask.shape, value, np.int64)
    ids[mask] = tokens
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).long().to(device)
