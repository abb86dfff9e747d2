"""Finds a model's recurrent and convolutional layers, and the size of their states."""

import inspect
from math import prod

from torch import nn

# The attributes whose product is the size of a scan's state, for each way to spell them.
_SCANS = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("intermediate_size", "ssm_state_size"),
    ("num_heads", "head_dim", "head_dim"),
)


def _convolutions(module: nn.Module) -> list[nn.Conv1d]:
    children = (child for child in module.children() if isinstance(child, nn.Conv1d))
    return [child for child in children if child.groups == child.in_channels]


def mixers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Those that take a cache, and convolve each channel over time."""
    return {
        name: module
        for name, module in model.named_modules()
        if _convolutions(module)
        and {"cache", "cache_params", "past_key_values"}
        & inspect.signature(type(module).forward).parameters.keys()
    }


def state_size(mixer: nn.Module) -> int:
    """Numbers for each row. The check at load corrects it by what the mixer does."""
    scans = (names for names in _SCANS if all(hasattr(mixer, name) for name in names))
    scanned = prod(getattr(mixer, name) for name in names) if (names := next(scans, ())) else 0
    return scanned + sum(c.in_channels * (c.kernel_size[0] - 1) for c in _convolutions(mixer))
