"""The CPU kernels' LoRA updates equal plain torch's, which equal each adapter's own product."""

import random

import pytest
import torch

from mlflow_stoker.backends.lora import LoraMapping, LoraUpdates
from mlflow_stoker.backends.reference import ReferenceBackend
from tests.backends.conftest import COMPILED
from tests.support.operands import weight

RANKS = [1, 0, 16, 7, 70]


def pairs_for(own, ranks=RANKS):
    return [(torch.randn(r, own.inputs) / 9, torch.randn(own.outputs, r) / 9) for r in ranks]


def runs(rows, choose):
    """Adapters in runs, as prompts have, and alone, as decoding rows have."""
    lengths = [choose.choice([1, 1, 3, 9]) for _ in range(rows)]
    adapters = torch.tensor([choose.randrange(-1, len(RANKS)) for _ in lengths])
    return adapters.repeat_interleave(torch.tensor(lengths))[:rows]


def test_plain_torch_gives_each_row_its_own_adapter():
    own, lora, x = weight(9, 5), LoraMapping(len(RANKS), 70), torch.randn(1, 6, 9)
    pairs = pairs_for(own)
    lora.choose(torch.tensor([-1, 0, 1, 2, 3, 4]))
    expected = [torch.zeros(5), *(up @ down @ x[0, 1 + i] for i, (down, up) in enumerate(pairs))]
    actual = LoraUpdates(pairs, lora, x.dtype).add_updates(x, torch.zeros(1, 6, 5))
    torch.testing.assert_close(actual[0], torch.stack(expected))


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
@pytest.mark.parametrize("backend", COMPILED, indirect=True)
def test_the_kernel_equals_plain_torch(backend, format):
    choose, reference = random.Random(format), ReferenceBackend()
    for rows, inputs, outputs in ((1, 3, 1), (5, 64, 65), (37, 131, 141), (140, 6, 64)):
        lora, x = LoraMapping(len(RANKS), 70), torch.randn(rows, inputs)
        lora.choose(runs(rows, choose))
        packed, expected = [], []
        for ranks in (RANKS, RANKS[::-1]):
            pairs = pairs_for(own := weight(inputs, outputs, format, bias=True), ranks)
            packed.append(backend.pack(own))
            packed[-1].adapt(pairs, lora)
            expected.append(
                LoraUpdates(pairs, lora, x.dtype).add_updates(x, reference.linear(x, own))
            )
        gated = backend.linear(x, packed[0], gate=packed[1], activation="relu")
        torch.testing.assert_close(gated, expected[0] * expected[1].relu(), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(backend.linear(x, packed[1]), expected[1], atol=2e-5, rtol=2e-5)


def test_a_row_is_batch_invariant(compiled):
    own, lora, x = weight(131, 141), LoraMapping(len(RANKS), 70), torch.randn(60, 131)
    matrix, chosen = compiled.pack(own), runs(60, random.Random(0))
    matrix.adapt(pairs_for(own), lora)
    lora.choose(chosen)
    together = compiled.linear(x, matrix)
    for row, adapter in enumerate(chosen):
        lora.choose(None if adapter < 0 else chosen[row : row + 1])
        assert torch.equal(compiled.linear(x[row], matrix), together[row])


def test_wrong_sizes_do_not_reach_the_kernel(compiled):
    own, lora = weight(8, 8), LoraMapping(len(RANKS), 70)
    matrix = compiled.pack(own)
    for pairs in (pairs_for(weight(9, 8)), pairs_for(own)[1:], pairs_for(own, [71] * 5)):
        with pytest.raises(ValueError, match="a pair"):
            matrix.adapt(pairs, lora)
    matrix.adapt(pairs_for(own), lora)
    for chosen, message in (([0], "for each row"), ([0, 5], "adapters that exist")):
        lora.choose(torch.tensor(chosen))
        with pytest.raises(ValueError, match=message):
            compiled.linear(torch.randn(2, 8), matrix)
