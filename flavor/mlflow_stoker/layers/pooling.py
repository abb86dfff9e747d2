"""From an encoder's token states to one vector for each row."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from ..model_info.checkpoint import WEIGHTS, Checkpoint
from ..model_info.sentence_config import Layer, PoolingSpec, activation


class Pooler(nn.Module):
    def __init__(self, checkpoint: Checkpoint, spec: PoolingSpec) -> None:
        super().__init__()
        self._modes = spec.modes
        self._layers = nn.Sequential(*(_build(checkpoint, layer) for layer in spec.layers))

    def forward(
        self, hidden_states: Tensor, query_start_loc: np.ndarray, unpooled: np.ndarray
    ) -> Tensor:
        """`hidden_states` is [tokens, width], with a row from each of `query_start_loc`. The first
        `unpooled` tokens of a row are left out."""
        hidden_states, sizes = hidden_states.float(), np.diff(query_start_loc)
        skipped = np.minimum(unpooled, sizes)
        pooled = torch.cat(
            [_pool(mode, hidden_states, query_start_loc, skipped) for mode in self._modes], dim=-1
        )
        return self._layers.to(pooled.device)(pooled)


def _pool(
    mode: str, hidden_states: Tensor, query_start_loc: np.ndarray, skipped: np.ndarray
) -> Tensor:
    """A bag adds up each row's tokens in order, so the sum does not depend on its neighbours."""
    starts, ends = query_start_loc[:-1] + skipped, query_start_loc[1:]
    if mode in ("cls", "lasttoken"):
        chosen = np.minimum(starts, ends - 1) if mode == "cls" else ends - 1
        return hidden_states[torch.from_numpy(chosen).to(hidden_states.device)]
    counts = ends - starts
    bags = counts.cumsum() - counts
    tokens = np.arange(counts.sum()) + (starts - bags).repeat(counts)
    indices, bag_starts = (
        torch.from_numpy(array).to(hidden_states.device) for array in (tokens, bags)
    )
    if mode == "max":
        return F.embedding_bag(indices, hidden_states, bag_starts, mode="max")
    weights, totals = np.ones(len(tokens)), counts
    if mode == "weightedmean":  # by a token's place in its row, from 1
        weights = tokens - query_start_loc[:-1].repeat(counts) + 1
        totals = counts * (2 * skipped + counts + 1) // 2
    each, divisor = (
        torch.from_numpy(a).to(hidden_states) for a in (weights, np.maximum(totals, 1))
    )
    sums = F.embedding_bag(indices, hidden_states, bag_starts, mode="sum", per_sample_weights=each)
    return sums / (divisor.sqrt() if mode == "mean_sqrt_len_tokens" else divisor).unsqueeze(1)


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1)


def _build(checkpoint: Checkpoint, layer: Layer) -> nn.Module:
    if layer.kind == "Normalize":
        return _Normalize()
    config, name = layer.config, f"{layer.folder}/{WEIGHTS}"
    with checkpoint.reading(name):
        stored = load_file(checkpoint.path(name))
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        linear.load_state_dict(
            {key.removeprefix("linear."): value for key, value in stored.items()}
        )
    return nn.Sequential(linear, activation(config.get("activation_function", "torch.nn.Tanh")))
