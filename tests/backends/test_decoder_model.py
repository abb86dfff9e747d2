"""A whole decoder in one call, and the prefilter through which greedy rows read its head."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from mlflow_stoker.backends.operands import Norm, Weight
from mlflow_stoker.backends.reference import ReferenceBackend
from mlflow_stoker.graph import ops
from mlflow_stoker.graph.executor import Interpreter, compile_graph
from mlflow_stoker.graph.fuse import select_tokens
from mlflow_stoker.graph.program import Program
from tests.support.graphs import Builder, cache_of
from tests.support.operands import norm, paged_step, weight

HIDDEN, WIDTH, VOCABULARY, POSITIONS = 37, 6, 709, 120
DECODE = [(1, 5), (1, 70), (1, 1), (1, POSITIONS)]


class Model(NamedTuple):
    table: torch.Tensor
    angles: torch.Tensor
    norm: Norm
    head: Weight
    format: str
    dtype: torch.dtype

    def graph(self):
        own = Builder(self.dtype)
        ids, positions = own.input(1, torch.int64), own.input(1, torch.int64)
        cos, sin = (own.embed(positions, x) for x in (self.angles.cos(), self.angles.sin()))
        x = own.embed(ids, self.table)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            x = own.decoder_block(x, cos, sin, 0, self.format, "silu")
        return own.graph(own.linear(own.norm(x, self.norm), self.head))

    def compiled(self, backend):
        return compile_graph(self.graph(), backend, selects=True, prefiltered=True)


def random_model(format="float32", dtype=torch.float32, *, bias=False):
    table = torch.randn(VOCABULARY, HIDDEN).to(getattr(torch, format))
    head = weight(HIDDEN, VOCABULARY, format, bias=bias)
    return Model(table, torch.randn(POSITIONS, WIDTH), norm(HIDDEN), head, format, dtype)


def step(spans, sampled=None, dtype=torch.float32):
    """A function that runs the same step on a fresh copy of the cache."""
    metadata, cache = paged_step(spans, 4, 2, WIDTH, WIDTH, dtype)
    ids = torch.randint(VOCABULARY, (int(metadata.query_start_loc[-1]), 1))
    last = metadata.query_start_loc[1:][slice(None) if sampled is None else sampled] - 1

    def run(executor, *, ids=ids, selected=last, greedy=False):
        inputs = torch.as_tensor(ids), torch.from_numpy(metadata.positions)[:, None]
        return executor(inputs, ops.Step(metadata, cache_of(cache), np.array(selected), greedy))

    return run


@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16"])
def test_it_equals_the_reference(backend, format):
    model = random_model(format, bias=format == "float16")
    own = model.compiled(backend)
    exact = model._replace(table=model.table.float()).graph()
    reference = Interpreter(select_tokens(exact, head_only=True), ReferenceBackend())
    for run in (step(DECODE), step([(1, 9), (20, 20), (35, 99)], [0, 2]), step([(7, 7)], [])):
        torch.testing.assert_close(run(own), run(reference), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_has_the_bits_of_the_single_operators(backend, dtype):
    own = random_model("bfloat16", dtype).compiled(backend)
    run, nodes = step([(1, 9), (110, 110)], None, dtype), []
    for node in own.graph.nodes:  # a node of torch's ends the call, and all that it had packed
        copies = {value: replace(value) for value in node.outputs}
        nodes.append(node._replace(outputs=tuple(copies.values())))
        nodes += [ops.Node(ops.Torch("copy", torch.clone), (copies[v],), (v,)) for v in copies]
    one_by_one = Program(replace(own.graph, nodes=tuple(nodes)), backend)
    assert torch.equal(run(own), run(one_by_one))


def test_it_has_the_bits_of_the_backends_own_operators(compiled):
    model = random_model("bfloat16")
    own = model._replace(table=model.table.float()).compiled(compiled)
    nodes = []
    for op, inputs, outputs in own.graph.nodes:
        if isinstance(op, ops.Linear):
            gate = op.gate and compiled.pack(op.gate)
            op = replace(op, matrices=tuple(map(compiled.pack, op.matrices)), gate=gate)
        nodes.append(ops.Node(op, inputs, outputs))
    run = step([(1, 9), (110, 110)])
    assert torch.equal(run(own), run(Interpreter(own.graph.with_nodes(nodes), compiled)))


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
def test_the_prefilter_leaves_the_largest_logit_and_its_ties_as_they_are(backend, dtype):
    model, run = random_model("bfloat16", dtype), step(DECODE, None, dtype)
    for head in (
        model.head,
        *(change(model.head) for change in (crowded, with_outliers, negative)),
    ):
        own = model._replace(head=head).compiled(backend)
        exact, rough = (run(own, greedy=each) for each in (False, True))
        best = exact.amax(1, keepdim=True)
        assert torch.equal(rough >= best, exact == best)
        assert torch.equal(rough.amax(1, keepdim=True), best)


def test_the_prefilter_spares_most_of_the_head(compiled):
    own, run = random_model().compiled(compiled), step(DECODE[:1])
    exact, rough = (run(own, greedy=each) for each in (False, True))
    assert 0 < (exact == rough).sum() < VOCABULARY / 3


@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_the_prefilter_hides_no_damaged_weight(compiled, damage):
    model = random_model()
    model.head.values[300, 4], model.head.values[301, 4] = damage, -damage
    logits = step(DECODE)(model.compiled(compiled), greedy=True)
    assert not logits.amax(1).isfinite().any()


def test_wrong_sizes_and_indexes_never_reach_c(compiled):
    model, run = random_model(), step([(2, 5)])
    for given, changes in (
        ({"ids": [[0]]}, {}),
        ({"selected": [2]}, {}),
        ({"selected": [-1]}, {}),
        ({"selected": [0, 0, 0]}, {}),
        ({}, {"angles": model.angles[:, :4]}),
        ({}, {"table": model.table[:, :-1]}),
        ({}, {"table": model.table.to("meta")}),
        ({}, {"norm": norm(HIDDEN - 1)}),
        ({}, {"head": Weight(torch.ones(9, HIDDEN + 1))}),
    ):
        with pytest.raises(ValueError, match="CPU kernels"):
            run(model._replace(**changes).compiled(compiled), **given)


def test_a_row_that_a_table_lacks_gives_nan(backend):
    model, run = random_model(), step([(2, 5)])
    own = model.compiled(backend)
    for ids in ([[0], [VOCABULARY]], [[0], [-1]]):
        assert run(own, ids=ids).isnan().all()
    assert run(model._replace(angles=model.angles[:4]).compiled(backend)).isnan().all()
    assert torch.equal(run(model._replace(table=model.table.double()).compiled(backend)), run(own))
