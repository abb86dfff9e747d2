"""What is particular to the CPU kernels: terms of float32, bfloat16, and sums in one order."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from mlflow_stoker.backends import catalog
from mlflow_stoker.backends.kv_cache import LayerCache
from mlflow_stoker.backends.metadata import AttentionMetadata
from mlflow_stoker.backends.operands import AttentionOptions, Weight
from mlflow_stoker.backends.reference import ReferenceBackend
from tests.support.operands import FORMATS, paged_step, weight

REFERENCE = ReferenceBackend()
DTYPES = [torch.float32, torch.bfloat16]


def test_the_processors_best_instructions_are_used():
    flags = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
    sets = {"amx_bf16": "amx", "avx512_bf16": "avx512bf16", "avx512_vnni": "avx512vnni"}
    sets |= {"avx512bw": "avx512", "avx_vnni": "avxvnni", "avx2": "avx2"}
    sets |= {"i8mm": "neoni8mm", "asimddp": "neondot", "asimd": "neon"}
    expected = [name for flag, name in sets.items() if flag in flags]
    assert [each.description.split()[1] for each in catalog.variants("cpu")] == expected


def test_bfloat16_weights_lose_no_bit_of_a_float32_input(compiled):
    x = torch.randn(40, 70) * 10 ** torch.linspace(-20, 20, 70)
    assert torch.equal(compiled.linear(x, compiled.pack(Weight(torch.eye(70).bfloat16()))), x)


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
def test_rows_of_any_size_are_as_exact_as_float32(compiled, format):
    own = weight(900, 70, format)
    x = torch.randn(9, 900) * torch.tensor([1e-20, 1e-3, 1, 1, 1, 1e3, 1e20, 0, 1])[:, None]
    x[3, 5], x[4, 7], x[8, 899] = 1e4, -1e6, torch.nan
    actual = compiled.linear(x, compiled.pack(own)).double()
    expected = x.double() @ own.dequantized(torch.float64).T
    assert ((actual - expected).norm(dim=1) <= 1e-6 * expected.norm(dim=1))[:8].all()
    assert actual[8].isnan().all()


@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16"])
def test_linear_in_bfloat16(backend, format):
    """test_integers.py has the quantized formats."""
    for rows, inputs, outputs in ((1, 64, 65), (11, 192, 7), (17, 64, 130), (200, 128, 64)):
        own, x = weight(inputs, outputs, format, bias=True), torch.randn(rows, inputs).bfloat16()
        actual = backend.linear(x, backend.pack(own))
        assert actual.dtype == torch.bfloat16
        expected = REFERENCE.linear(x.float(), own)  # only the result is left to round
        torch.testing.assert_close(actual.float(), expected, atol=2e-5, rtol=2**-8)


@pytest.mark.parametrize("seed", range(6))
def test_attention_in_bfloat16(backend, seed):
    choose = random.Random(seed)
    group, widths = choose.choice([1, 3, 7]), [(64, 64), (21, 21), (40, 83)][seed % 3]
    lengths = [choose.choice([1, 2, 17, 64, 65, 150]) for _ in range(5)]
    spans = [(min(length, choose.choice([1, 1, 2, 9, 33, 70])), length) for length in lengths]
    metadata, cache = paged_step(spans, choose.choice([1, 4, 16]), 2, *widths, torch.bfloat16)
    queries = torch.randn(int(metadata.query_start_loc[-1]), 2 * group, widths[0]).bfloat16()
    exact = LayerCache(cache.keys.float(), cache.values.float())
    sinks = torch.randn(2 * group).bfloat16()
    for options in (AttentionOptions(0.15), AttentionOptions(0.2, 37, 2.5, sinks)):
        actual = backend.attention(queries, cache, metadata, options).float()
        expected = REFERENCE.attention(queries.float(), exact, metadata, options)
        assert ((actual - expected).norm(dim=-1) <= 0.01 * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_a_product_is_the_same_among_any_number_of_rows(compiled, format, dtype):
    matrix, x = compiled.pack(weight(832, 70, format)), torch.randn(200, 832).to(dtype)
    whole = compiled.linear(x, matrix)
    for rows in (1, 2, 5, 7, 16, 17, 25, 33, 97):
        assert torch.equal(compiled.linear(x[-rows:], matrix), whole[-rows:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [None, 45, 100])
def test_attention_is_the_same_in_decode_and_in_prefill(compiled, window, dtype):
    metadata, cache = paged_step([(150, 150)], 4, 2, 40, 72, dtype)
    queries, options = torch.randn(150, 6, 40).to(dtype), AttentionOptions(0.2, window)
    whole = compiled.attention(queries, cache, metadata, options)
    for size, end in ((1, 1), (1, 64), (1, 150), (2, 130), (5, 99), (30, 141)):
        part = AttentionMetadata(np.array([0, size]), np.array([end]), metadata.block_table, 4)
        actual = compiled.attention(queries[end - size : end], cache, part, options)
        assert torch.equal(actual, whole[end - size : end])
