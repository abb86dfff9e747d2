"""Decoding on a CPU that reads the pool in place: no copy, no padding and no loop over rows.

Each query head is a row of a sparse matrix whose columns are the slots that it sees. Scores are a
sampled matrix product, and the weighted sum of values is an embedding bag.
"""

import warnings

import numpy as np
import torch
from torch import Tensor

from .layout import Layout
from .step import Options


class SparseDecode:
    def __init__(self, layout: Layout, window: int | None, query: Tensor, keys: Tensor) -> None:
        capacity, key_heads, _ = keys.shape
        heads = query.shape[1]
        visible = [layout.visible(row, window) for row in range(layout.decoding)]
        bases = (np.arange(heads) // (heads // key_heads) * capacity)[:, None]
        lengths = np.repeat([len(slots) for slots in visible], heads)
        self._rows = layout.decoding
        self._even = lengths.min() == lengths.max()
        self._columns = torch.from_numpy(np.concatenate([(bases + s).ravel() for s in visible]))
        self._offsets = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
        self._owners = torch.from_numpy(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths))
        with warnings.catch_warnings(action="ignore"):  # "sparse support is in beta"
            self._pattern = torch.sparse_csr_tensor(
                self._offsets,
                self._columns,
                torch.zeros(len(self._columns)),
                (len(lengths), key_heads * capacity),
                check_invariants=False,
            )

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, options: Options
    ) -> list[Tensor]:
        queries = query.narrow(0, 0, self._rows).flatten(0, 1)
        keys, values = keys.transpose(0, 1).flatten(0, 1), values.transpose(0, 1).flatten(0, 1)
        scores = torch.sparse.sampled_addmm(
            self._pattern, queries, keys.T, beta=0.0, alpha=options.scale
        ).values()
        if options.softcap:
            scores.div_(options.softcap).tanh_().mul_(options.softcap)
        if self._even and options.sinks is None:
            output = self._sum(values, scores.view(len(queries), -1).softmax(-1).view(-1))
        else:
            peaks = self._reduce(scores, "max")
            weights = scores.sub_(peaks.index_select(0, self._owners)).exp_()
            totals = self._reduce(weights, "sum")
            if options.sinks is not None:
                totals += (options.sinks.repeat(self._rows) - peaks).exp()
            output = self._sum(values, weights).div_(totals.unsqueeze(1))
        return [output.unflatten(0, (self._rows, -1))]

    def _reduce(self, scores: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(scores, how, offsets=self._offsets, unsafe=True)

    def _sum(self, values: Tensor, weights: Tensor) -> Tensor:
        return torch.embedding_bag(
            values, self._columns, self._offsets, False, 0, False, weights, True
        )[0]
