"""torch's dense attention for a CPU, in the form that lets two sets of keys be merged."""

import functools

import torch
from torch import Tensor

from ..kernel_checks import computes


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, *, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """The output, and the log of the sum of each query's exp(scores)."""
    return torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, is_causal=causal, scale=scale
    )


@functools.cache
def dense_kernel_works() -> bool:
    query, key, value = torch.randn(3, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    scores = query @ key.mT * 0.3
    masked = scores + torch.full((5, 5), -torch.inf).triu(1)
    return computes(
        lambda: [attend(query, key, value, 0.3, causal=causal) for causal in (False, True)],
        [(each.softmax(-1) @ value, each.logsumexp(-1)) for each in (scores, masked)],
        1e-4,
    )
