"""Latent attention, with only the latent in the cache.

The stock layer expands each token's latent into a key and a value for every head. That expansion
is linear, so it can be applied to the query and to the output instead. All heads then attend to
the latent itself.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..model_info import compat

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Absorbed:
    """Takes the place of a layer's `expand_kv`."""

    def __init__(self, stock: _Expand, is_active: Callable[[], bool]) -> None:
        self._stock, self._is_active = stock, is_active
        self._matrices: tuple[Tensor, Tensor] | None = None

    def __call__(self, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [1, 1, tokens, their width]."""
        if not self._is_active():
            return self._stock(latent, rotated)
        if self._matrices is None:  # found by expanding, in whatever form the weights are held
            rank, width = latent.shape[-1], rotated.shape[-1]
            basis = torch.eye(rank, dtype=latent.dtype, device=latent.device)[None, None]
            keys, values = self._stock(basis, basis.new_zeros(1, 1, rank, width))
            self._matrices = keys[0, ..., : keys.shape[-1] - width].clone(), values[0].clone()
        return torch.cat([latent, rotated], -1), latent

    def around(self, attend: Callable[[Tensor], Tensor], queries: Tensor) -> Tensor:
        """`queries` and the result are [tokens, heads, width], as in the stock layer."""
        assert self._matrices is not None
        to_keys, to_values = self._matrices  # [heads, rank, width]
        plain, rotated = queries.split([to_keys.shape[2], queries.shape[2] - to_keys.shape[2]], -1)
        output = attend(torch.cat([torch.einsum("thw,hrw->thr", plain, to_keys), rotated], -1))
        return torch.einsum("thr,hrw->thw", output, to_values)


def find_absorbed(module: nn.Module) -> Absorbed | None:
    expand = compat.latent_expansion(module)
    return expand if isinstance(expand, Absorbed) else None


def absorb_expansions(model: PreTrainedModel, implementation: str) -> None:
    """It holds while the model's attention is this implementation."""
    is_active = partial(compat.is_attention, model.config.get_text_config(), implementation)
    for layer in model.modules():
        if (stock := compat.latent_expansion(layer)) and not find_absorbed(layer):
            compat.replace_latent_expansion(layer, Absorbed(stock, is_active))
