"""A step's layout as the kernels read it, on their device."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...devices.transfer import upload
from ..metadata import Layout


class Indices(NamedTuple):
    slot_mapping: Tensor  # [tokens]
    offsets: Tensor  # [spans + 1]
    lengths: Tensor  # [spans]
    block_table: Tensor  # [blocks, spans]


def arrays_of(layout: Layout) -> dict[str, np.ndarray]:
    """The block tables come last, with blocks as their first axis. So when a row gains a block
    nothing moves, and a CUDA graph finds every step's arrays where it found the first's."""
    pools = _pools(layout)
    widest = max(pool.block_table.shape[1] for pool in pools)
    tables = np.zeros((widest, len(pools), len(layout.lengths)), np.int32)
    for index, pool in enumerate(pools):
        tables[: pool.block_table.shape[1], index] = pool.block_table.T
    return {
        "slot_mappings": np.stack([pool.slot_mapping for pool in pools]),
        "offsets": layout.offsets.astype(np.int32),
        "lengths": layout.lengths.astype(np.int32),
        "block_tables": tables,
    }


def bind(layout: Layout, tensors: Mapping[str, Tensor]) -> None:
    """The layout's arrays are already on a device, as these tensors."""
    for index, pool in enumerate(_pools(layout)):
        slots, table = tensors["slot_mappings"].select(0, index), tensors["block_tables"]
        own = Indices(slots, tensors["offsets"], tensors["lengths"], table.select(1, index))
        pool.keep((Indices, slots.device), own)
        pool.keep(slots.device, slots)


def send(layout: Layout, device: torch.device, **others: np.ndarray) -> dict[str, Tensor]:
    """Uploads `others`. To a GPU the layout's arrays go too, in the same copy."""
    if device.type != "cuda":
        return upload(others, device)
    bind(layout, tensors := upload(others | arrays_of(layout), device))
    return tensors


def indices_on(layout: Layout, device: torch.device) -> Indices:
    def build() -> Indices:
        bind(layout, upload(arrays_of(layout), device))
        return indices_on(layout, device)

    return layout.derived((Indices, device), build)


def _pools(layout: Layout) -> list[Layout]:
    return [layout, layout.windowed] if layout.windowed else [layout]
