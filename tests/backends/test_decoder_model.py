"""A whole decoder in one call, and the prefilter through which greedy rows read its head."""

from dataclasses import replace

import pytest
import torch

from mlflow_stoker.backends.kv_cache import LayerCache
from mlflow_stoker.backends.operands import DecoderModel, Weight
from mlflow_stoker.backends.reference import ReferenceBackend
from tests.support.operands import decoder_block, norm, packed, paged_step, weight

HIDDEN, WIDTH, VOCABULARY, POSITIONS = 37, 6, 709, 120
DECODE = [(1, 5), (1, 70), (1, 1), (1, POSITIONS)]


def random_model(format="float32", dtype=torch.float32, *, bias=False):
    angles = torch.randn(POSITIONS, WIDTH)
    return DecoderModel(
        torch.randn(VOCABULARY, HIDDEN).to(getattr(torch, format)),
        torch.stack([angles.cos(), angles.sin()], 1).to(dtype),
        (decoder_block(format, HIDDEN, WIDTH),),
        norm(HIDDEN),
        weight(HIDDEN, VOCABULARY, format, bias=bias),
        prefiltered=True,
    )


def step(spans, sampled=None, dtype=torch.float32):
    """A function that runs the same step on a fresh copy of the cache."""
    metadata, cache = paged_step(spans, 4, 2, WIDTH, WIDTH, dtype)
    tokens = torch.randint(VOCABULARY, (int(metadata.query_start_loc[-1]),)).tolist()
    sampled = [*range(len(spans))] if sampled is None else sampled

    def run(operator, model, **options):
        caches = (LayerCache(cache.keys.clone(), cache.values.clone()),)
        return operator(tokens, sampled, model, caches, metadata, **options)

    return run


@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16"])
def test_it_equals_the_reference(backend, format):
    model = random_model(format, bias=format == "float16")
    own = packed(backend, model)
    for run in (step(DECODE), step([(1, 9), (20, 20), (35, 99)], [0, 2]), step([(7, 7)], [])):
        expected = run(ReferenceBackend().decoder_model, model)
        torch.testing.assert_close(run(backend.decoder_model, own), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_has_the_bits_of_the_single_operators(backend, dtype):
    def one_by_one(*arguments):
        return ReferenceBackend.decoder_model(backend, *arguments)

    own, run = (
        packed(backend, random_model("bfloat16", dtype)),
        step([(1, 9), (110, 110)], None, dtype),
    )
    assert torch.equal(run(backend.decoder_model, own), run(one_by_one, own))


def crowded(head):
    """Rows that differ by less than int8 can tell, and some not at all."""
    values = head.values[:1].float() + head.values.float() * 3e-3
    values[::50] = values[1]
    return replace(head, values=values.to(head.values.dtype))


def with_outliers(head):
    values = head.values.clone()
    values[::3, 0] *= 300  # int8 then loses the rest of these rows
    return replace(head, values=values)


def negative(head):
    return replace(head, bias=torch.randn(VOCABULARY) - 500)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_screen_leaves_the_largest_logit_and_its_ties_as_they_are(backend, dtype):
    model, run = random_model("bfloat16", dtype), step(DECODE, None, dtype)
    for head in (
        model.head,
        *(change(model.head) for change in (crowded, with_outliers, negative)),
    ):
        own = packed(backend, replace(model, head=head))
        exact, rough = (run(backend.decoder_model, own, greedy=each) for each in (False, True))
        best = exact.amax(1, keepdim=True)
        assert torch.equal(rough >= best, exact == best)
        assert torch.equal(rough.amax(1, keepdim=True), best)


def test_the_screen_spares_most_of_the_head(compiled):
    own, run = packed(compiled, random_model()), step(DECODE[:1])
    exact, rough = (run(compiled.decoder_model, own, greedy=each) for each in (False, True))
    assert 0 < (exact == rough).sum() < VOCABULARY / 3


@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_the_screen_hides_no_damaged_weight(compiled, damage):
    model = random_model()
    model.head.values[300, 4], model.head.values[301, 4] = damage, -damage
    logits = step(DECODE)(compiled.decoder_model, packed(compiled, model), greedy=True)
    assert not logits.amax(1).isfinite().any()


def test_wrong_sizes_and_indexes_never_reach_c(compiled):
    model, (metadata, cache) = random_model(), paged_step([(2, 5)], 4, 2, WIDTH, WIDTH)
    for tokens, sampled, changes in (
        ([0, VOCABULARY], [0], {}),
        ([0, -1], [0], {}),
        ([0], [0], {}),
        ([0, 1], [1], {}),
        ([0, 1], [-1], {}),
        ([0, 1], [0, 0, 0], {}),
        ([0, 1], [0], {"angles": model.angles[:4]}),
        ([0, 1], [0], {"angles": model.angles[:, :, :4]}),
        ([0, 1], [0], {"table": model.table[:, :-1]}),
        ([0, 1], [0], {"table": model.table.double()}),
        ([0, 1], [0], {"norm": norm(HIDDEN - 1)}),
        ([0, 1], [0], {"head": Weight(torch.ones(9, HIDDEN + 1))}),
    ):
        own = packed(compiled, replace(model, **changes))
        with pytest.raises(ValueError, match="CPU kernels"):
            compiled.decoder_model(tokens, sampled, own, (cache,), metadata)
