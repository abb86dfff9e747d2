"""Finds the spans of a step whose block tables begin alike. Attention reads those blocks once."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from ..metadata import AttentionMetadata
from .structs import KEYS_IN_CHUNK

_MOST_TOKENS = 8  # a longer span has enough queries of its own for each key that is read


class SharedPrefix(NamedTuple):
    length: int  # in whole chunks of keys, which all come before the spans' own tokens
    spans: list[int]


def find_shared_prefixes(metadata: AttentionMetadata) -> list[SharedPrefix]:
    """A span has at most one. Among nested prefixes, the depth that saves most reading wins."""
    table, cached = metadata.block_table, metadata.seq_lens - metadata.sizes
    spans = np.flatnonzero((metadata.sizes <= _MOST_TOKENS) & (cached >= KEYS_IN_CHUNK)).tolist()
    if len(set(table[spans, 0].tolist())) == len(spans):
        return []
    spans.sort(key=lambda span: table[span].tobytes())
    table, cached = table[spans], cached[spans]
    alike = np.logical_and.accumulate(table[1:] == table[:-1], axis=1).sum(1) * metadata.block_size
    chunks = np.minimum(alike, np.minimum(cached[1:], cached[:-1])) // KEYS_IN_CHUNK
    common = (chunks * KEYS_IN_CHUNK).tolist()  # of each span with the next

    def group_by(least: int) -> list[SharedPrefix]:
        runs = groupby(range(len(common)), lambda at: common[at] >= least)
        return [
            SharedPrefix(min(common[run[0] : run[-1] + 1]), spans[run[0] : run[-1] + 2])
            for run in (list(run) for shares, run in runs if shares)
        ]

    return max(
        map(group_by, set(common) - {0}),
        key=lambda found: sum(each.length * (len(each.spans) - 1) for each in found),
        default=[],
    )
