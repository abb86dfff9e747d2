"""Attention in which each image's tokens see one another both ways, inside a causal prompt."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..backends.backend import Backend
from ..backends.kv_cache import LayerCache
from ..backends.metadata import AttentionMetadata
from ..backends.operands import AttentionOptions
from ..engine.request import runs_of


class WithBidirectionalRuns:
    """Stands in for a backend during one step. Each run of an image's tokens attends again, as a
    span that ends where the run does."""

    def __init__(self, backend: Backend, images: Sequence[np.ndarray]) -> None:
        """`images` holds each image's tokens, by their indices in the step."""
        self._backend, self._tokens = backend, np.concatenate(images)
        self._runs = [run for own in images for run in runs_of(own) if len(run)]

    def __getattr__(self, name: str) -> object:
        return getattr(self._backend, name)

    def attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        metadata: AttentionMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        output = self._backend.attention(queries, cache, metadata, options)
        runs = metadata.derived(WithBidirectionalRuns, lambda: self._metadata(metadata))
        tokens = torch.from_numpy(self._tokens).to(queries.device)
        again = self._backend.attention(
            queries[tokens], cache, runs, replace(options, causal=False)
        )
        return output.index_copy(0, tokens, again)

    def _metadata(self, whole: AttentionMetadata) -> AttentionMetadata:
        last = np.array([run[-1] for run in self._runs])
        spans = whole.query_start_loc.searchsorted(last, "right") - 1
        query_start_loc = np.cumsum([0, *map(len, self._runs)])
        return AttentionMetadata(
            query_start_loc, whole.positions[last] + 1, whole.block_table[spans], whole.block_size
        )
