"""Every backend's operators equal the reference's, on seeded random shapes."""

import random

import numpy as np
import pytest
import torch

from mlflow_stoker.backends.operands import AttentionOptions, GroupedLinear, Weight
from mlflow_stoker.backends.reference import ACTIVATIONS, ReferenceBackend
from mlflow_stoker.graph import ops
from mlflow_stoker.graph.executor import Interpreter, compile_graph
from tests.support.graphs import Builder, cache_of, whole_sequences
from tests.support.operands import FORMATS, norm, paged_step, weight

REFERENCE = ReferenceBackend()


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("format", FORMATS)
def test_linear(backend, format):
    choose = random.Random(format)
    for rows in (*range(1, 15), 47, 48, 133, 270):
        inputs = choose.choice([1, 2, 63, 64, 195, 385, 801] if rows < 100 else [3, 130])
        inputs = -(-inputs // 64) * 64 if format == "nf4" else inputs
        outputs, bias = choose.choice([1, 7, 64, 65, 141]), choose.random() < 0.5
        own, gate = (weight(inputs, outputs, format, bias=bias) for _ in range(2))
        x, activation = torch.randn(rows, inputs), choose.choice(list(ACTIVATIONS))
        gated, residual = choose.random() < 0.5, choose.choice([None, torch.randn(rows, outputs)])
        actual, expected = (
            each.linear(
                x,
                each.pack(own),
                gate=each.pack(gate) if gated else None,
                activation=activation,
                residual=residual,
            )
            for each in (backend, REFERENCE)
        )
        close(actual, expected)
        assert torch.equal(*(w.dequantized(x.dtype) for w in (backend.pack(own).unpacked(), own)))


@pytest.mark.parametrize(("format", "gated"), [("bfloat16", True), ("int8", False), ("nf4", True)])
def test_routed_linear(backend, format, gated):
    sizes = torch.tensor([3, 0, 1, 0, 0, 7, 135, 2, 0])  # the first choose no matrix
    choices = (torch.repeat_interleave(sizes) - 1)[torch.randperm(sizes.sum())].view(-1, 2)
    weights = [weight(64, 70, format, bias=gated) for _ in range(16)]
    for rows in (1, 2):  # for each token
        x, results = torch.randn(len(choices), rows, 64), []
        for each in (backend, REFERENCE):
            matrices = tuple(map(each.pack, weights))
            grouped = GroupedLinear(matrices[::2], matrices[1::2] if gated else None, "silu")
            results.append(each.routed_linear(x, grouped, choices))
        close(*results)
        own, gate = x.expand(-1, 2, -1)[choices == 4], weights[9] if gated else None
        expected = REFERENCE.linear(own, weights[8], gate=gate, activation="silu")
        close(results[0][choices == 4], expected)
        assert not results[0][choices < 0].any()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(backend, activation):
    x = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-1e30, -200, 200, 1e9, torch.nan])])
    actual = backend.linear(
        x[:, None], backend.pack(Weight(torch.ones(1, 1))), activation=activation
    )
    expected = ACTIVATIONS[activation](x.double()).float()
    torch.testing.assert_close(actual[:, 0], expected, atol=1e-6, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("centred", [False, True])
def test_norm(backend, centred):
    for rows, width in ((1, 3), (2, 16), (17, 67), (40, 384)):
        x, own = 3 + torch.randn(1, rows, width), norm(width, centred=centred)
        close(backend.norm(x, own), REFERENCE.norm(x, own))


def test_rotary(backend):
    for tokens, heads, width in ((1, 1, 2), (19, 3, 22), (40, 2, 64)):
        x, cos, sin = torch.randn(tokens, heads, width), *torch.randn(2, tokens, width)
        own = Builder()
        graph = own.graph(own.add(ops.Rotary(), *map(own.input, (heads * width, width, width))))
        actual = compile_graph(graph, backend)([x.flatten(1), cos, sin], whole_sequences([tokens]))
        close(actual, REFERENCE.rotary(x, cos, sin).flatten(1))


@pytest.mark.parametrize("seed", range(8))
def test_attention(backend, seed):
    choose = random.Random(seed)
    key_heads, group = choose.randint(1, 3), choose.choice([1, 2, 3, 7])
    widths = choose.choice([(16, 16), (21, 21), (24, 13), (1, 2)])
    lengths = [choose.choice([1, 2, 17, 64, 65, 150, 530]) for _ in range(5)]
    spans = [(min(length, choose.choice([1, 1, 2, 9, 33, 70])), length) for length in lengths]
    metadata, cache = paged_step(spans, choose.choice([1, 4, 16]), key_heads, *widths)
    queries = torch.randn(int(metadata.query_start_loc[-1]), key_heads * group, widths[0])
    options = [AttentionOptions(0.4), AttentionOptions(0.7, choose.choice([1, 5, 64, 100]))]
    sinks = torch.randn(key_heads * group)
    options += [AttentionOptions(1.0, 70, 2.5, sinks), AttentionOptions(0.3, softcap=50.0)]
    for own in options:
        close(*(each.attention(queries, cache, metadata, own) for each in (backend, REFERENCE)))


def test_the_references_attention_is_the_textbooks():
    torch.manual_seed(0)
    metadata, cache = paged_step([(1, 9), (1, 300), (270, 280), (1, 1)], 4, 2, 8, 5)
    queries, sinks = torch.randn(273, 6, 8), torch.randn(6)
    for options in (AttentionOptions(0.5), AttentionOptions(0.5, 20, 3.0, sinks)):
        actual = REFERENCE.attention(queries, cache, metadata, options)
        for token, span in enumerate(np.arange(4).repeat(metadata.sizes)):
            seen = metadata.slots(span, np.arange(metadata.positions[token] + 1))[
                -(options.window or 0) :
            ]
            keys, values = (p[seen].repeat_interleave(3, 1) for p in (cache.keys, cache.values))
            scores = torch.einsum("hw,khw->hk", queries[token], keys) * 0.5
            weights = (3 * (scores / 3).tanh() if options.softcap else scores).exp()
            mass = weights.sum(1) + (0 if options.sinks is None else sinks.exp())
            close(actual[token], torch.einsum("hk,khw->hw", weights, values) / mass[:, None])


@pytest.mark.parametrize(
    ("format", "hidden", "width", "head_norms"),
    [
        ("float32", 37, 6, True),
        ("bfloat16", 72, 22, False),
        ("int8", 64, 16, True),
        ("nf4", 64, 16, False),
    ],
)
def test_decoder_blocks(backend, format, hidden, width, head_norms):
    own = Builder()
    x, cos, sin = map(own.input, (hidden, width, width))
    for layer, activation in enumerate(["silu", "gelu"]):
        x = own.decoder_block(x, cos, sin, layer, format, activation, head_norms=head_norms)
    program, reference = compile_graph(own.graph(x), backend), Interpreter(own.graph(x), REFERENCE)
    for spans in ([(1, 5)], [(1, 70), (20, 20), (35, 99), (1, 1)]):
        metadata, cache = paged_step(spans, 4, 2, width, width)
        step, twin = (ops.Step(metadata, cache_of(cache, cache)) for _ in range(2))
        states, angles = (torch.randn(len(metadata.positions), n) for n in (hidden, width))
        inputs = states, angles.cos(), angles.sin()
        close(program(inputs, step), reference(inputs, twin))
        for ours, theirs in zip(step.cache.layers, twin.cache.layers, strict=True):
            close(ours.keys.nan_to_num(), theirs.keys.nan_to_num())
            close(ours.values.nan_to_num(), theirs.values.nan_to_num())


@pytest.mark.parametrize(("format", "hidden"), [("float32", 39), ("float16", 96)])
def test_encoder_blocks(backend, format, hidden):
    own = Builder()
    x = own.encoder_block(own.encoder_block(own.input(hidden), format, "gelu"), format, "relu")
    program, reference = compile_graph(own.graph(x), backend), Interpreter(own.graph(x), REFERENCE)
    for sizes in ([1, 1, 13, 70, 2, 49], [3, 30, 1] * 19):  # the second go in several groups
        given = [torch.randn(sum(sizes), hidden)], whole_sequences(sizes)
        close(program(*given), reference(*given))
