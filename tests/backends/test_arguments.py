"""A wrong size or index is refused in Python, and never reaches C."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mlflow_stoker.backends.kv_cache import LayerCache
from mlflow_stoker.backends.metadata import AttentionMetadata
from mlflow_stoker.backends.operands import AttentionOptions, GroupedLinear, Weight
from mlflow_stoker.backends.reference import ReferenceBackend
from tests.support.operands import norm, paged_step, weight


def refused():
    return pytest.raises(ValueError, match="CPU kernels")


def test_linears_and_norms(compiled):
    matrix, x = compiled.pack(weight(8, 5)), torch.randn(3, 8)
    pair, choices = GroupedLinear((matrix, matrix)), torch.zeros(3, 2, dtype=torch.int64)
    narrow, int8 = compiled.pack(weight(8, 4)), compiled.pack(weight(8, 5, "int8"))
    for wrong in (
        lambda: compiled.linear(x[:, :7], matrix),
        lambda: compiled.linear(x.half(), matrix),
        lambda: compiled.linear(x.to("meta"), matrix),
        lambda: compiled.linear(x, weight(8, 5)),
        lambda: compiled.linear(x, matrix, gate=compiled.pack(weight(8, 4))),
        lambda: compiled.linear(x, matrix, residual=torch.randn(2, 5)),
        lambda: compiled.pack(replace(weight(8, 5), bias=torch.zeros(4))),
        lambda: compiled.pack(replace(weight(8, 5, "int8"), scales=None)),
        lambda: compiled.pack(replace(weight(128, 5, "nf4"), scales=torch.ones(5, 1))),
        lambda: compiled.pack(Weight(torch.ones(2, 2, dtype=torch.float64))),
        lambda: compiled.routed_linear(x[:, None], pair, choices[:2]),
        lambda: compiled.routed_linear(x[:, None, :7], pair, choices),
        lambda: compiled.routed_linear(x[:, None].expand(3, 3, 8), pair, choices),
        lambda: compiled.routed_linear(x[:, None], replace(pair, gates=(matrix,)), choices),
        lambda: compiled.routed_linear(x[:, None], GroupedLinear((matrix, narrow)), choices),
        lambda: compiled.routed_linear(x[:, None], GroupedLinear((matrix, int8)), choices),
        lambda: compiled.routed_linear(x[:, None], replace(pair, gates=(int8, int8)), choices),
        lambda: compiled.norm(x, norm(7)),
    ):
        with refused():
            wrong()
    assert compiled.linear(x[:0], matrix).shape == (0, 5)


@pytest.mark.parametrize(
    ("query_start_loc", "seq_lens", "table"),
    [
        ([0, 2], [9], [[0, 1]]),  # longer than its blocks
        ([0, 2], [1], [[0, 1]]),  # a span that is longer than its sequence
        ([0, 2], [5], [[0, 2]]),
        ([0, 2], [5], [[0, -1]]),
        ([1, 2], [5], [[0, 1]]),
        ([0, 2, 2], [5, 5], [[0, 1], [0, 1]]),
        ([0, 1, 2], [5, 5], [[0, 1]]),
        ([0, 3], [5], [[0, 1]]),  # more tokens than there are queries
        ([0, 2], [5], None),
    ],
)
def test_spans(compiled, query_start_loc, seq_lens, table):
    metadata = AttentionMetadata(
        np.array(query_start_loc), np.array(seq_lens), table and np.array(table), 4
    )
    cache = LayerCache(*torch.randn(2, 8, 1, 4))
    with refused():
        compiled.attention(torch.randn(2, 1, 4), cache, metadata, AttentionOptions(1.0))


def test_heads(compiled):
    metadata, cache = paged_step([(2, 5)], 4, 2, 4, 4)
    for queries, own, options in (
        (torch.randn(2, 3, 4), cache, AttentionOptions(1.0)),
        (torch.randn(2, 2, 5), cache, AttentionOptions(1.0)),
        (torch.randn(2, 2, 4), LayerCache(cache.keys, cache.values[:3]), AttentionOptions(1.0)),
        (torch.randn(2, 2, 4), cache, AttentionOptions(1.0, sinks=torch.zeros(1))),
        (torch.randn(2, 2, 4), cache, AttentionOptions(1.0, window=-1)),
    ):
        with refused():
            compiled.attention(queries, own, metadata, options)


@pytest.mark.parametrize("width", [576, 577])
def test_the_widest_heads_and_those_that_are_left_to_torch(compiled, width):
    metadata, cache = paged_step([(50, 55)], 4, 1, width, width)
    given = torch.randn(50, 1, width), cache, metadata, AttentionOptions(0.05)
    torch.testing.assert_close(compiled.attention(*given), ReferenceBackend().attention(*given))
