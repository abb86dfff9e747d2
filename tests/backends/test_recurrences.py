"""Convolutions and scans over a step's segments equal their definitions, token by token."""

import numpy as np
import pytest
import torch

from mlflow_stoker.backends.metadata import AttentionMetadata
from mlflow_stoker.backends.operands import Recurrence
from mlflow_stoker.backends.reference import ReferenceBackend

# Decoding rows; a prompt that leaves a snapshot in slot 3; rows that start from it in the same
# step; an empty segment, which only copies; and a row that then overwrites the snapshot.
SEGMENTS = np.array(
    [(1, 0, 0), (1, 1, 1), (70, -1, 3), (2, 3, 2), (1, 3, 4), (1, 4, 5), (0, 3, 6), (1, -1, 3)]
)
TOKENS = int(SEGMENTS[:, 0].sum())
SCANS = {  # key heads, heads, key width, value width, the width of a decay, and the other parts
    "delta rule": (2, 4, 5, 83, 1, "strength"),
    "delta rule with a decay for each number": (1, 1, 7, 3, 7, "strength"),
    "Mamba-2": (1, 3, 4, 16, 1, None),
    "Mamba": (1, 19, 4, 1, 1, "rates"),
}


def assert_as_defined(operator, advance, shape):
    """`advance` takes a state past one token, and returns the new state and the output."""
    states = torch.cat([torch.randn(7, *shape), torch.zeros(1, *shape)])
    wanted, outputs, tokens = states.clone(), [], iter(range(TOKENS))
    for size, source, target in SEGMENTS.tolist():
        state = wanted[source]
        for _ in range(size):
            state, output = advance(state, next(tokens))
            outputs.append(output)
        wanted[target] = state
    query_start_loc = np.array([0, TOKENS])
    actual = operator(
        states, AttentionMetadata(query_start_loc, query_start_loc[1:], state_segments=SEGMENTS)
    )
    torch.testing.assert_close(actual, torch.stack(outputs), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(states, wanted, atol=1e-4, rtol=1e-4)


def check_convolution(backend, count, channels):
    x, taps = torch.randn(TOKENS, channels), torch.randn(count, channels)

    def advance(state, token):
        seen = torch.cat([state, x[token, None]])
        return seen[1:], (seen * taps).sum(0)

    assert_as_defined(
        lambda *rest: backend.convolution(x, taps, *rest), advance, (count - 1, channels)
    )


def check_scan(backend, key_heads, heads, key_width, value_width, decay_width, extra):
    own = Recurrence(
        torch.randn(TOKENS, key_heads, key_width),
        torch.nn.functional.normalize(torch.randn(TOKENS, key_heads, key_width), dim=-1),
        torch.randn(TOKENS, heads, value_width),
        -torch.rand(TOKENS, heads, decay_width),
        torch.rand(TOKENS, heads, 1) if extra == "strength" else None,
        torch.rand(heads, key_width) if extra == "rates" else None,
    )

    def advance(state, token):
        query, key = (x[token].repeat_interleave(heads // key_heads, 0)[..., None] for x in own[:2])
        rates, value = 1 if own.rates is None else own.rates, own.values[token]
        state = state * (own.decay[token] * rates).exp()[..., None]
        if own.strength is not None:
            value = own.strength[token] * (value - (key * state).sum(1))
        state = state + key * value[:, None]
        return state, (query * state).sum(1)

    assert_as_defined(
        lambda *rest: backend.scan(own, *rest), advance, (heads, key_width, value_width)
    )


def check(backend):
    for count, channels in ((2, 3), (4, 277)):
        check_convolution(backend, count, channels)
    for sizes in SCANS.values():
        check_scan(backend, *sizes)


def test_the_reference():
    torch.manual_seed(0)
    check(ReferenceBackend())


def test_a_backend(backend):
    check(backend)


@pytest.mark.parametrize(
    ("state_segments", "words"),
    [
        ([(2, 0, 0)], "a segment for each token"),
        ([(3, 0, 2)], "states that exist"),
        ([(4, 0, 0), (-1, 0, 0)], "whole segments"),
    ],
)
def test_no_kernel_is_given_state_segments_out_of_bounds(compiled, state_segments, words):
    metadata = AttentionMetadata(
        np.array([0, 3]), np.array([3]), state_segments=np.array(state_segments)
    )
    with pytest.raises(ValueError, match=words):
        compiled.convolution(torch.ones(3, 4), torch.ones(2, 4), torch.ones(2, 1, 4), metadata)
