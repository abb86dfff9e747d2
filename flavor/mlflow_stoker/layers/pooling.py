"""From an encoder's token states to one vector for each row."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from ..model_info.checkpoint import WEIGHTS, Checkpoint
from ..model_info.pooling_spec import Layer, PoolingSpec, activation


class Pooler(nn.Module):
    def __init__(self, checkpoint: Checkpoint, spec: PoolingSpec) -> None:
        super().__init__()
        self._modes = spec.modes
        self._layers = nn.Sequential(*(_build(checkpoint, layer) for layer in spec.layers))

    def forward(self, states: Tensor, offsets: np.ndarray, unpooled: np.ndarray) -> Tensor:
        """`states` is [tokens, width], with a row from each of `offsets`. The first `unpooled`
        tokens of a row are left out."""
        states, sizes = states.float(), np.diff(offsets)
        skipped = np.minimum(unpooled, sizes)
        pooled = torch.cat([_pool(mode, states, offsets, skipped) for mode in self._modes], dim=-1)
        return self._layers.to(pooled.device)(pooled)


def _pool(mode: str, states: Tensor, offsets: np.ndarray, skipped: np.ndarray) -> Tensor:
    """A bag adds up each row's tokens in order, so the sum does not depend on its neighbours."""
    starts, ends = offsets[:-1] + skipped, offsets[1:]
    if mode in ("cls", "lasttoken"):
        chosen = np.minimum(starts, ends - 1) if mode == "cls" else ends - 1
        return states[torch.from_numpy(chosen).to(states.device)]
    counts = ends - starts
    bags = counts.cumsum() - counts
    tokens = np.arange(counts.sum()) + (starts - bags).repeat(counts)
    indices, bag_starts = (torch.from_numpy(array).to(states.device) for array in (tokens, bags))
    if mode == "max":
        return F.embedding_bag(indices, states, bag_starts, mode="max")
    weights, totals = np.ones(len(tokens)), counts
    if mode == "weightedmean":  # by a token's place in its row, from 1
        weights = tokens - offsets[:-1].repeat(counts) + 1
        totals = counts * (2 * skipped + counts + 1) // 2
    each, divisor = (torch.from_numpy(a).to(states) for a in (weights, np.maximum(totals, 1)))
    sums = F.embedding_bag(indices, states, bag_starts, mode="sum", per_sample_weights=each)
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
