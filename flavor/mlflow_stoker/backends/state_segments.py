"""Groups a step's segments, for recurrences that torch computes a batch at a time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .metadata import AttentionMetadata


class Group(NamedTuple):
    """One segment, or several of one token that do not depend on each other."""

    first: int  # token
    size: int  # of each segment
    sources: Tensor
    targets: Tensor

    def of(self, tokens: Tensor) -> Tensor:
        """This group's part of [tokens, ...], as [segments, size, ...]."""
        own = tokens.narrow(0, self.first, len(self.sources) * self.size)
        return own.unflatten(0, (len(self.sources), self.size))


def groups_of(metadata: AttentionMetadata, states: Tensor) -> list[Group]:
    """In the order in which they must run. They are made once for all the layers on a device."""

    def build() -> list[Group]:
        sizes, sources, targets = metadata.state_segments.T.tolist()
        starts, written = [], set[int]()
        for index, (size, source, target) in enumerate(zip(sizes, sources, targets, strict=True)):
            if not index or size != 1 or sizes[index - 1] != 1 or {source, target} & written:
                starts.append(index)
                written = set()
            written.add(target)
        slots = torch.from_numpy(metadata.state_segments[:, 1:].T % len(states)).to(states.device)
        firsts, counts = np.cumsum([0, *sizes]).tolist(), np.diff([*starts, len(sizes)]).tolist()
        return [
            Group(firsts[start], sizes[start], *slots.narrow(1, start, count).unbind())
            for start, count in zip(starts, counts, strict=True)
        ]

    return metadata.derived((Group, states.device), build)
