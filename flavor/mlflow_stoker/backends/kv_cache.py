"""The tensors of the cache. The cache manager decides whose blocks and states they are."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.kv_cache.groups import CacheConfig
from .metadata import AttentionMetadata


@dataclass(frozen=True)
class CacheShape:
    """What one layer caches for a token, and where."""

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    device: torch.device
    sliding: bool = False
    latent: bool = False  # a value is the start of its key
    owner: int | None = None  # the earlier layer whose keys and values it is given


@dataclass(frozen=True)
class StateShape:
    """What one convolution or scan keeps for a row, in float32."""

    shape: tuple[int, ...]
    device: torch.device


@dataclass(frozen=True, eq=False)
class LayerCache:
    keys: Tensor  # [slots, heads, width]
    values: Tensor

    @classmethod
    def allocate(cls, shape: CacheShape, slots: int) -> "LayerCache":
        keys = _allocate(shape, slots, shape.key_width)
        if shape.latent:
            return cls(keys, keys.narrow(2, 0, shape.value_width))
        return cls(keys, _allocate(shape, slots, shape.value_width))

    def store(self, metadata: AttentionMetadata, keys: Tensor, values: Tensor) -> None:
        """Write a step's [tokens, heads, width] keys and values."""
        slots = metadata.slot_mapping_on(self.keys.device)
        self.keys.index_put_((slots,), keys)
        self.values.index_put_((slots,), values)


def _allocate(shape: CacheShape, slots: int, width: int) -> Tensor:
    if shape.device.type == "cpu":
        # Left unwritten, so that memory is taken as it is used. No slot is read before it is
        # written. A head's slots lie together, as attention reads them.
        return torch.empty(shape.heads, slots, width, dtype=shape.dtype).transpose(0, 1)
    return torch.zeros(slots, shape.heads, width, dtype=shape.dtype, device=shape.device)


def _allocate_states(state: StateShape, slots: int) -> Tensor:
    """A slot is written before it is read, but for one more, of zeros, from which rows start."""
    states = torch.empty(slots + 1, *state.shape, dtype=torch.float32, device=state.device)
    states.select(0, slots).zero_()
    return states


class PagedCache:
    def __init__(
        self, shapes: Sequence[CacheShape], config: CacheConfig, states: Sequence[StateShape] = ()
    ) -> None:
        self.config, self.block_size = config, config.block_size
        layers: list[LayerCache] = []
        for shape in shapes:
            blocks = config.blocks("sliding" if shape.sliding else "full") or config.blocks()
            # The last block is never scheduled: rows that pad a CUDA graph write there.
            slots, owner = (blocks + 1) * config.block_size, shape.owner
            layers.append(LayerCache.allocate(shape, slots) if owner is None else layers[owner])
        self.layers = tuple(layers)
        self.states = tuple(_allocate_states(state, config.blocks("state")) for state in states)
