"""The CPU's kernels run each operator, and random graphs, as plain torch specifies them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mlflow_stoker.backends.cpu import arguments, structs
from mlflow_stoker.backends.kv_cache import LayerCache
from mlflow_stoker.backends.lora import LoraMapping, LoraUpdates
from mlflow_stoker.backends.metadata import AttentionMetadata
from mlflow_stoker.backends.operands import AttentionOptions, GroupedLinear, Weight
from mlflow_stoker.backends.reference import ReferenceBackend
from mlflow_stoker.graph import ops, program
from mlflow_stoker.graph.executor import Interpreter, compile_graph
from mlflow_stoker.graph.fuse import select_tokens
from mlflow_stoker.graph.program import Program
from mlflow_stoker.graph.trace import Unknown
from tests.backends import conftest
from tests.support.graphs import BOTH_WAYS, Builder, cache_of, random_graph, whole_sequences
from tests.support.operands import norm, paged_step, weight

backend, compiled = conftest.backend, conftest.compiled
REFERENCE, CPU = ReferenceBackend(), torch.device("cpu")
NAN, INF = torch.nan, torch.inf


def close(actual, expected, tolerance=2e-5):
    assert actual.dtype == torch.float32
    options = {"atol": tolerance, "rtol": tolerance, "equal_nan": True}
    torch.testing.assert_close(actual, expected.float(), **options)


def compare(backend, graph, inputs, step=None, tolerance=2e-5):
    step = step or whole_sequences([len(inputs[0])])
    actual = Program(graph, backend)(inputs, step)
    close(actual, Interpreter(graph, REFERENCE)(inputs, step), tolerance)
    return actual


def single(op, widths, made):
    """The graph of one node."""
    own = Builder()
    return own.graph(own.add(op, *map(own.input, widths), width=made))


def compare_op(backend, op, inputs, made, step=None):
    return compare(backend, single(op, [x.shape[1] for x in inputs], made), inputs, step)


def test_the_kernels_and_torch_have_the_same_functions():
    assert sorted(structs.FUNCTIONS) == sorted(ops.FUNCTIONS)


def test_functions(backend):
    """Each special number meets each other, in a whole row, as one number, and as a constant."""
    special = torch.tensor([NAN, INF, -INF, 0, 1, -1, 0.5, -2.5, 1e-3, 30, -30])
    first = torch.cat([special.repeat(11, 1), 3 * torch.randn(11, 8)], 1)
    own = Builder()
    x, y, z, one = map(own.input, (19, 19, 19, 1))
    row, number, results = own.constant(torch.randn(19)), own.constant(2.0), {}
    for name in ops.FUNCTIONS:
        forms = [(x, y, z), (x, one, number), (one, row, one), (number, x, row)]
        forms = {form[: structs.arity(name)] for form in forms} - {(number,)}
        results[name] = [own.apply(name, *form) for form in forms]
    graph = own.graph(own.join(*(value for each in results.values() for value in each)))
    inputs = first, special[:, None].repeat(1, 19), torch.randn(11, 19), special[:, None]
    widths = [sum(value.width for value in each) for each in results.values()]
    actual, expected = (
        executor(inputs, whole_sequences([11])).split(widths, 1)
        for executor in (Program(graph, backend), Interpreter(graph, REFERENCE))
    )
    for name, ours, theirs in zip(results, actual, expected, strict=True):
        if name == "gelu":  # torch's own versions differ on whether that of infinity is NaN
            ours = torch.where(ours == INF, theirs, ours)
        assert torch.isclose(ours, theirs, 3e-6, 1e-6, equal_nan=True).all(), name


def test_gather(backend):
    inputs = [torch.randn(3, width) for width in (37, 1, 20)]
    for columns in (
        np.arange(58),
        np.arange(5, 30),  # two of its inputs give nothing
        np.arange(58)[::-1].copy(),
        np.arange(0, 58, 3),
        np.arange(35, 40).repeat(19),
        np.tile(np.arange(30, 49), 3),
        np.arange(56).reshape(2, -1).T.ravel(),
        torch.randint(58, (90,)).numpy(),
        np.array([57]),
    ):
        compare_op(backend, ops.Gather(columns, CPU), inputs, len(columns))


def test_sums_of_groups(backend):
    for groups, size, inner in ((1, 1, 1), (1, 37, 1), (3, 16, 1), (2, 5, 17), (1, 3, 32)):
        x = torch.randn(2, groups * size * inner)
        compare_op(backend, ops.Sum(groups, size), [x], groups * inner)


def test_the_largest_numbers_with_ties_and_nan(backend):
    for groups, size, k in ((1, 1, 1), (3, 5, 2), (2, 19, 19), (1, 70, 8)):
        x = torch.randn(20, groups * size).round(decimals=1)
        x[1], x[2], x[3] = -INF, NAN, 0
        x[4:9, ::3], x[range(9, 20), torch.randint(groups * size, (11,))] = NAN, NAN
        assert compare_op(backend, ops.Maximum(groups), [x], groups)[4:].isnan().any(1).all()
        compare_op(backend, ops.TopK(groups, k), [x], groups * k)


def test_take_and_scatter(backend):
    for groups, size, count in ((1, 1, 1), (3, 7, 2), (2, 33, 33)):
        x, new = torch.randn(4, groups * size), torch.randn(4, groups * count)
        indices = torch.rand(4, groups, size).argsort()[..., :count].flatten(1)
        compare_op(backend, ops.Take(groups), [x, indices], groups * count)
        compare_op(backend, ops.Scatter(groups), [x, indices, new], groups * size)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64"])
def test_embedding(backend, dtype):
    for width, count in ((1, 1), (16, 2), (37, 3)):
        table = (9 * torch.randn(width, 11)).to(getattr(torch, dtype)).T  # it is not contiguous
        ids = torch.arange(11).repeat(count).view(11, count)
        compare_op(backend, ops.Embedding(table), [ids], count * width)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_tied_embedding_reads_the_rows_of_its_packed_head(backend, dtype):
    for tokens, width, count in ((1, 1, 1), (64, 16, 2), (131, 37, 3)):
        table = (9 * torch.randn(tokens, width)).to(dtype)
        head = backend.pack(Weight(table, torch.randn(tokens)))
        ids = torch.arange(tokens).repeat(count).view(tokens, count)
        graph = single(ops.TiedEmbedding(head), [count], count * width)
        actual = Program(graph, backend)([ids], whole_sequences([tokens]))
        assert torch.equal(actual, table[ids].flatten(1).float())
        assert torch.equal(head.take_rows(ids), table[ids])


def test_a_tied_embedding_needs_a_head_of_floats_and_of_its_width(backend):
    codes = Weight(torch.ones(5, 4, dtype=torch.int8), None, torch.ones(5, 1))
    for head, made in ((codes, 4), (Weight(torch.ones(5, 4)), 5)):
        with pytest.raises(ValueError, match="The CPU kernels need"):
            Program(single(ops.TiedEmbedding(backend.pack(head)), [1], made), backend)


def test_an_index_out_of_range_gives_nan_to_its_own_token(backend):
    indices = torch.tensor([[4, 0], [5, 0], [-1, 0], [NAN, 0], [INF, 0], [1e30, 0]])
    x, step = torch.randn(6, 5), whole_sequences([6])
    for op, inputs, made in (
        (ops.Take(1), [x, indices], 2),
        (ops.Scatter(1), [x, indices, x[:, :2]], 5),
        (ops.Embedding(torch.randn(5, 3)), [indices], 6),
        (ops.TiedEmbedding(backend.pack(Weight(torch.randn(5, 3)))), [indices], 6),
    ):
        actual = Program(single(op, [own.shape[1] for own in inputs], made), backend)(inputs, step)
        assert actual[0].isfinite().all() and actual[1:, 0].isnan().all()


def test_routed_linear(backend):
    """Choices that are computed, that are constant, and that are of no matrix."""
    for format, gated in (("bfloat16", True), ("int8", False)):
        up, gate, down = (
            tuple(weight(*shape, format, bias=True) for _ in range(5))
            for shape in ((37, 70), (37, 70), (70, 9))
        )
        own = Builder()
        x, scores, given = map(own.input, (37, 5, 2))
        choices = own.add(ops.TopK(1, 2), scores, width=2, dtype=torch.int64)
        first = ops.RoutedLinear(GroupedLinear(up, gate if gated else None, "silu"))
        inner, second = own.add(first, x, choices, width=140), ops.RoutedLinear(GroupedLinear(down))
        every = choices, own.constant([4, 0]), given
        graph = own.graph(own.join(*(own.add(second, inner, each, width=18) for each in every)))
        for rows in (1, 19):
            inputs = torch.randn(rows, 37), torch.randn(rows, 5), torch.randint(-1, 5, (rows, 2))
            compare(backend, graph, inputs)


def test_sums_over_sequences(backend):
    step = whole_sequences([2, 19, 3])
    for kind in ("running", "total", "mean"):
        for skipped, width in ((0, 1), (1, 37)):
            x = torch.randn(24, width)
            x[:skipped] = NAN
            compare_op(backend, ops.SpanSum(kind, skipped), [x], width, step)


@pytest.mark.parametrize("biased", [False, True])
def test_attention_within_whole_sequences(backend, monkeypatch, biased):
    """Biases are the query's and the key's, as DeBERTa's, or the same for all, as MPNet's."""
    monkeypatch.setattr(program, "_GROUP_TOKENS", 20)
    step, own = whole_sequences([1, 70, 13, 2]), Builder()
    *given, tables = map(own.input, (4 * 7, 2 * 7, 2 * 5, 4 * 9))
    others, fixed = own.apply("neg", tables), own.constant(torch.randn(4 * 9))
    by_query, by_key = (ops.BiasColumns(torch.randint(9, (139,)), each) for each in (False, True))
    biases = [{by_query: tables, by_key: others}, {by_query: fixed}, {by_key: tables}]
    capped = AttentionOptions(0.4, 9, 2.5, torch.randn(4))
    options = BOTH_WAYS, replace(BOTH_WAYS, window=5), capped
    outputs = [
        own.add(ops.Attention(4, 2, each, None, (*added,)), *given, *added.values(), width=20)
        for each, added in zip(options, biases if biased else [{}] * 3, strict=True)
    ]
    inputs = [torch.randn(86, value.width) for value in own.inputs]
    compare(backend, own.graph(own.join(*outputs)), inputs, step)


def compare_with_cache(backend, graph, metadata, cache):
    """Twice with one program, which must then read and write the cache of each step."""
    executors = Program(graph, backend), Interpreter(graph, REFERENCE)
    inputs = [torch.randn(len(metadata.positions), value.width) for value in graph.inputs]
    for _ in range(2):
        caches, results = [cache_of(*cache.layers, states=cache.states) for _ in executors], []
        for executor, own in zip(executors, caches, strict=True):
            held = [*(x for layer in own.layers for x in (layer.keys, layer.values)), *own.states]
            results.append([executor(inputs, ops.Step(metadata, own)), *held])
        for actual, expected in zip(*results, strict=True):
            close(actual, expected, 1e-4)


def test_layers_with_a_window_have_blocks_of_their_own(backend):
    spans, own = [(1, 30), (18, 18), (3, 21)], Builder()
    (full, first), (sliding, second) = (paged_step(spans, 4, 2, 7, 5) for _ in range(2))
    sizes = full.query_start_loc, full.seq_lens, full.block_table, 4
    metadata = AttentionMetadata(*sizes, block_tables={"sliding": sliding.block_table})
    queries, keys, values, outputs = *map(own.input, (4 * 7, 2 * 7, 2 * 5)), []
    for layer, window in enumerate([None, 6]):
        own.store(layer, window, keys, values)
        op = ops.Attention(4, 2, AttentionOptions(0.4, window), layer)
        outputs.append(own.add(op, queries, width=20))
    compare_with_cache(backend, own.graph(own.join(*outputs)), metadata, cache_of(first, second))


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_width", "value_width", "decays", "extra"),
    [
        (2, 4, 5, 19, 1, "strength"),
        (1, 1, 7, 3, 7, "strength"),
        (1, 3, 4, 16, 1, None),
        (1, 67, 18, 1, 1, "rates"),
    ],
)
def test_a_convolution_and_a_scan(backend, key_heads, heads, key_width, value_width, decays, extra):
    segments = np.array([(1, 0, 0), (9, -1, 1), (2, 1, 2), (0, 1, 0)])
    starts, table, own = np.array([0, 1, 10, 12]), np.zeros((3, 9), int), Builder()
    metadata = AttentionMetadata(starts, np.diff(starts), table, state_segments=segments)
    channels = heads * value_width
    queries, keys, x, decay = map(
        own.input, (*[key_heads * key_width] * 2, channels, heads * decays)
    )
    keys = own.apply("mul", own.apply("tanh", keys), own.constant(0.4))
    values = own.add(ops.Convolution(0, torch.randn(4, channels)), x)
    decay = own.apply("neg", share := own.apply("sigmoid", decay))
    strength = [own.gather(np.arange(heads), share)] if extra == "strength" else []
    op = ops.Scan(1, heads, key_heads, torch.rand(heads, key_width) if extra == "rates" else None)
    graph = own.graph(own.add(op, queries, keys, values, decay, *strength, width=channels))
    states = torch.randn(4, 3, channels), torch.randn(4, heads, key_width, value_width)
    compare_with_cache(backend, graph, metadata, cache_of(states=states))


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(backend, monkeypatch, seed):
    """Fused, with all tokens and with some, in one group of spans and in several. One program
    takes steps of several sizes, and starts each with NaN in its scratch memory."""
    monkeypatch.setattr(program, "_GROUP_TOKENS", 8)
    graph = random_graph(seed)
    reference, selects = Interpreter(graph, REFERENCE), seed % 2 == 1
    executor = compile_graph(graph, backend, selects=selects)
    for sizes, kept in (([3], []), ([1, 17, 2, 30, 5], [0, 7, 54]), ([1, 20], None)):
        inputs = [torch.randn(sum(sizes), value.width) for value in graph.inputs]
        step = whole_sequences(sizes)._replace(selected=kept if kept is None else np.array(kept))
        expected = reference(inputs, step)
        expected = expected[kept] if selects and kept is not None else expected
        executor._scratch.fill_(NAN)
        close(executor(inputs, step), expected, 2e-4)


@pytest.mark.parametrize("format", ["float32", "int8"])
def test_groups_that_are_left_to_one_thread_keep_their_bits(backend, monkeypatch, format):
    """Some groups are empty, and some have no selected token."""
    monkeypatch.setattr(program, "usable_threads", lambda: 3)
    own = Builder(torch.bfloat16 if format == "int8" else torch.float32)
    graph = own.graph(own.encoder_block(own.input(48), format, "gelu"))
    executor, x = compile_graph(graph, backend, selects=True), torch.randn(60, 48)
    step = whole_sequences([20, 3, 8, 9, 1, 19])._replace(selected=np.array([0, 20, 22, 59]))
    together = executor([x], step)
    monkeypatch.setattr(program, "_GROUP_TOKENS", 7)
    assert executor._groups(step, [], 3)[2]
    assert torch.equal(executor([x], step), together)


def test_a_bias_by_distance_with_a_key_head_for_each_head(backend):
    own, bias = Builder(), ops.BiasColumns(torch.randint(9, (139,)), False)
    given, fixed = [own.input(3 * 7) for _ in range(3)], own.constant(torch.randn(3 * 9))
    outputs = [
        own.add(ops.Attention(3, 3, options, None, (bias,)), *given, fixed, width=21)
        for options in (BOTH_WAYS, replace(BOTH_WAYS, window=5), AttentionOptions(0.4))
    ]
    inputs = [torch.randn(86, 21) for _ in given]
    compare(backend, own.graph(own.join(*outputs)), inputs, whole_sequences([1, 70, 13, 2]))


def test_both_executors_give_constants_the_rows_of_the_selected_tokens(compiled):
    own = Builder()
    x = own.add(ops.SpanSum("total"), own.input(3))
    fixed = own.gather(np.array([2, 0, 1]), own.constant(torch.randn(3)))
    graph = select_tokens(own.graph(own.join(x, own.apply("exp", fixed), own.constant([1.0]))))
    for kept in ([], [1, 4], range(5)):
        step = whole_sequences([2, 3])._replace(selected=np.array(kept, int))
        assert len(compare(compiled, graph, [torch.randn(5, 3)], step)) == len(kept)


def test_memory_does_not_grow_with_the_number_of_layers(compiled):
    def widths(layers):
        own = Builder()
        x = own.input(48)
        for _ in range(layers):
            x = own.encoder_block(x, "float32", "gelu")
        buffers = compile_graph(own.graph(x), compiled)._buffers
        return buffers.scratch_width, buffers.local_width

    assert widths(2) == widths(6) and widths(2)[0] <= 5 * 48 + 16


def test_each_token_gets_its_adapter_among_many_sequences(backend, monkeypatch):
    monkeypatch.setattr(program, "_GROUP_TOKENS", 4)
    lora = LoraMapping(2, 5)

    def adapted(own):
        pairs = [(torch.randn(r, own.inputs) / 9, torch.randn(own.outputs, r) / 9) for r in (5, 2)]
        (matrix := backend.pack(own)).adapt(pairs, lora)
        updates = LoraUpdates(pairs, lora, torch.float32)
        layers[matrix] = lambda x: updates.add_updates(x, REFERENCE.linear(x, own))
        return matrix

    own, layers = Builder(place=lambda x: adapted(x) if hasattr(x, "values") else x), {}
    graph = own.graph(own.encoder_block(own.input(39), "bfloat16", "gelu"))
    nodes = (
        node._replace(op=ops.Torch("a layer", layers[node.op.matrices[0]]))
        if isinstance(node.op, ops.Linear)
        else node
        for node in graph.nodes
    )
    executors = compile_graph(graph, backend), Interpreter(graph.with_nodes(nodes), REFERENCE)
    given = [torch.randn(30, 39)], whole_sequences([9, 1, 14, 6])
    for adapters in (torch.randint(-1, 2, (30,)), None):
        with lora.chosen(adapters):
            close(*(executor(*given) for executor in executors))
    with pytest.raises(ValueError, match="every token"):
        compile_graph(graph, backend, selects=True)


def test_a_layer_that_torch_calls_may_replace_the_kernels_scratch_memory(compiled, monkeypatch):
    """As a layer that ranks share does, if it is wider than the graph's own."""
    monkeypatch.setattr(arguments._threads, "packed", None, raising=False)
    run, wide, own = compiled.run, weight(900, 900, "int8"), Builder()

    def checked(name, call, **options):
        assert name != "graph" or call.arithmetic.packed == arguments._threads.packed.data_ptr()
        run(name, call, **options)

    monkeypatch.setattr(compiled, "run", checked)
    packed, gate, x = compiled.pack(wide), weight(900, 900), own.input(900)
    op = ops.Linear((lambda x: compiled.linear(x, packed),), compiled.pack(gate), "silu")
    last = ops.Linear((weight(9, 5, "int8"),))
    graph = own.graph(own.add(last, own.gather(np.arange(9), own.add(op, x, x)), width=5))
    given = torch.randn(3, 900)
    inner = REFERENCE.linear(given, wide, gate=gate, activation="silu", residual=given)
    actual = Program(graph, compiled)([given], whole_sequences([3]))
    close(actual, REFERENCE.linear(inner[:, :9], *last.matrices))


@pytest.mark.parametrize(
    ("steps", "spared"),
    [
        ([("div", 30.0), ("tanh",), ("mul", 30.0)], True),
        ([("mul", -2.0)], False),
        ([("sin",)], False),
        ([("mul", torch.rand(700))], False),
    ],
)
def test_a_head_is_prefiltered_only_if_its_logits_keep_their_order(compiled, steps, spared):
    own = Builder()
    logits = own.linear(own.input(37), weight(37, 700))
    for function, *numbers in steps:
        logits = own.apply(function, logits, *map(own.constant, numbers))
    executor, x = Program(own.graph(logits), compiled, prefiltered=True), torch.randn(2, 37)
    step = whole_sequences([2])
    exact, rough = (executor([x], step._replace(greedy=each)) for each in (False, True))
    assert all(map(torch.equal, exact.max(1), rough.max(1)))
    assert torch.equal(exact, rough) != spared
    banned = np.stack([np.repeat([0, 1], 40), exact.topk(40).indices.flatten()])
    rough = executor([x], step._replace(greedy=True, banned=np.c_[banned, [0, 700], [2, 0]]))
    exact[*banned] = rough[*banned] = -torch.inf
    assert all(map(torch.equal, exact.max(1), rough.max(1)))


def attention(heads=2, key_heads=2, *columns):
    biases = tuple(ops.BiasColumns(torch.tensor(own), False) for own in columns)
    return ops.Attention(heads, key_heads, BOTH_WAYS, None, biases)


MATRIX, NARROW, INT8 = weight(4, 6), weight(4, 5), weight(4, 6, "int8")
WRONG = [  # an operator, the widths of its inputs, and that of its output
    (ops.Pointwise("add"), [4, 3], 4),
    (ops.Pointwise("add"), [4], 4),
    (ops.Pointwise("neg"), [3], 4),
    (ops.Pointwise("neg"), [1], 4),
    (ops.Gather(np.array([0, 4]), CPU), [4], 2),
    (ops.Gather(np.array([0, -1]), CPU), [4], 2),
    (ops.Gather(np.array([0, 1]), CPU), [4], 1),
    (ops.Select(), [4], 3),
    (ops.Sum(1, 3), [4], 1),
    (ops.Sum(2, 2), [6], 3),
    (ops.Sum(0, 2), [6], 3),
    (ops.Maximum(3), [4], 3),
    (ops.Maximum(2), [4], 4),
    (ops.TopK(1, 5), [4], 5),
    (ops.TopK(2, 1), [4], 3),
    (ops.Take(2), [4, 3], 3),
    (ops.Take(1), [4, 2], 3),
    (ops.Scatter(1), [4, 2, 1], 4),
    (ops.Scatter(1), [4, 2, 2], 3),
    (ops.Embedding(torch.ones(5, 3)), [2], 3),
    (ops.Embedding(torch.ones(0, 3)), [1], 3),
    (ops.Normalize(norm(3)), [4], 4),
    (ops.Normalize(norm(4)), [4], 8),
    (ops.Normalize(replace(norm(4), bias=torch.ones(3))), [4], 4),
    (ops.Rotary(), [6, 3, 3], 6),
    (ops.Rotary(), [6, 4, 4], 6),
    (ops.Rotary(), [8, 4, 2], 8),
    (ops.Rotary(), [4, 4, 4], 8),
    (ops.Linear((MATRIX,)), [3], 6),
    (ops.Linear((MATRIX,)), [4], 5),
    (ops.Linear((MATRIX,)), [4, 5], 6),
    (ops.Linear((MATRIX,)), [4, 6, 6], 6),
    (ops.Linear((MATRIX,), NARROW), [4], 6),
    (ops.Linear((MATRIX, MATRIX)), [4], 6),
    (ops.RoutedLinear(GroupedLinear((MATRIX,))), [8, 3], 18),
    (ops.RoutedLinear(GroupedLinear((MATRIX,))), [4, 3], 12),
    (ops.RoutedLinear(GroupedLinear((MATRIX, NARROW))), [4, 1], 6),
    (ops.RoutedLinear(GroupedLinear((MATRIX, INT8))), [4, 1], 6),
    (ops.RoutedLinear(GroupedLinear((INT8,), (MATRIX,))), [4, 1], 6),
    (ops.RoutedLinear(GroupedLinear((MATRIX, MATRIX), (MATRIX,))), [4, 1], 6),
    (attention(), [4, 4], 4),
    (attention(), [6, 4, 4], 4),
    (attention(), [4, 4, 4], 6),
    (attention(), [4, 5, 4], 4),
    (attention(3, 2), [6, 4, 4], 6),
    (attention(1, 1), [577, 577, 4], 4),
    (attention(2, 2, [0, 0, 0]), [4, 4, 4], 4),
    (attention(2, 2, [0, 0, 0]), [4, 4, 4, 3], 4),
    (attention(2, 2, [0, 2, 0]), [4, 4, 4, 4], 4),
    (attention(2, 2, [0, -1, 0]), [4, 4, 4, 4], 4),
    (attention(2, 2, [0, 0]), [4, 4, 4, 4], 4),
    (ops.Convolution(0, torch.ones(2, 4)), [4], 3),
    (ops.Convolution(0, torch.ones(2, 3)), [4], 4),
    (ops.Scan(0, 3, 2, None), [4, 4, 6, 3], 6),
    (ops.Scan(0, 2, 1, None), [3, 4, 6, 2], 6),
    (ops.Scan(0, 2, 1, None), [4, 4, 5, 2], 5),
    (ops.Scan(0, 2, 1, None), [4, 4, 6, 2], 4),
    (ops.Scan(0, 2, 1, None), [4, 4, 6, 3], 6),
    (ops.Scan(0, 2, 1, None), [4, 4, 6, 2, 1], 6),
    (ops.Scan(0, 2, 1, torch.ones(2, 4)), [4, 4, 6, 2], 6),
    (ops.Scan(0, 2, 1, torch.ones(2, 3)), [4, 4, 2, 2], 2),
    (ops.SpanSum("mean"), [4], 3),
    (Unknown("no kernel has it"), [4, 4], 4),
]


@pytest.fixture
def refusing(compiled, monkeypatch):
    """Asserts that making a program, or running a step, is refused before any kernel runs."""
    monkeypatch.setattr(compiled, "run", lambda *_, **__: pytest.fail("it reached a kernel"))

    def check(graph, step=None, inputs=None, words=""):
        with pytest.raises(ValueError, match=f"CPU kernels need.*{words}"):
            executor = Program(graph, compiled)
            assert step, graph.nodes
            executor(inputs or [torch.ones(3, value.width) for value in graph.inputs], step)

    return check


def test_nodes_of_wrong_sizes_are_refused(refusing):
    for op, widths, made in WRONG:
        own = Builder()
        x = own.input(1)
        inputs = (own.gather(np.zeros(width, int), x) for width in widths)
        refusing(own.graph(own.add(op, *inputs, width=made)))


def test_wrong_graphs_are_refused(refusing):
    def refuse(words, build):
        own = Builder()
        refusing(own.graph(build(own, own.input(4))), words=words)

    def select(own, x):
        return own.add(ops.Select(), x)

    def joined(own, x, count, **options):
        outputs = tuple(own.value(6) for _ in range(count))
        own.nodes.append(ops.Node(ops.Linear((MATRIX,) * count, **options), (x,), outputs))
        return outputs[0]

    def mixed(own, x):
        own.store(0, None, x, x)
        return own.add(attention(), x, x, x)

    refuse("computes", lambda own, x: (own.apply("neg", x), x)[1])
    refuse("computes", lambda own, x: own.constant([1.0]))
    refuse("computes", lambda own, x: (own.apply("neg", x), select(own, x))[0])
    refuse("made earlier", lambda own, x: own.apply("neg", own.value(4)))
    refuse("same tokens", lambda own, x: own.apply("add", select(own, x), x))
    refuse("same tokens", lambda own, x: select(own, select(own, x)))
    refuse("every token", lambda own, x: own.add(ops.SpanSum("mean"), select(own, x)))
    refuse("every token", lambda own, x: own.add(attention(), *[select(own, x)] * 3))
    refuse("fewer inputs", lambda own, x: own.join(*map(own.input, [1] * 4)))
    refuse("fewer matrices", lambda own, x: joined(own, x, 4))
    refuse("fewer matrices", lambda own, x: joined(own, x, 2, activation="relu"))
    refuse("not constants", lambda own, x: own.linear(own.constant(torch.ones(4)), MATRIX))
    refuse("constants of", lambda own, x: own.join(own.add(ops.Constant(torch.ones(3)), width=4)))
    refuse("cache for all", mixed)


def test_wrong_steps_are_refused(refusing):
    whole, (metadata, layer) = whole_sequences([3]), paged_step([(3, 7)], 4, 2, 2, 2)
    paged, plain = ops.Step(metadata, cache_of(layer)), single(ops.Pointwise("neg"), [4], 4)
    refusing(plain, whole, [torch.ones(2, 4)], "shape")
    refusing(plain, whole, [torch.ones(3, 5)], "shape")
    refusing(plain, paged, words="a cache if")
    refusing(single(attention(2, 2, [0, 0, 0]), [4] * 4, 4), whole, words="each distance")
    for kept in ([3], [-1], [1, 0], [1, 1]):
        step = whole._replace(selected=np.array(kept))
        refusing(single(ops.Select(), [4], 4), step, words="selected tokens")

    def decoder(queries=4, keys=4, window=None):
        own = Builder()
        own.store(0, window, *map(own.input, (keys, 4)))
        op = ops.Attention(2, 2, AttentionOptions(1.0, window), 0)
        return own.graph(own.add(op, own.input(queries), width=4))

    short = paged._replace(cache=cache_of(LayerCache(layer.keys[:7], layer.values[:7])))
    refusing(decoder(), whole, words="a cache if")
    refusing(decoder(), paged._replace(cache=None), words="a cache if")
    refusing(decoder(queries=6), paged, words="cache's widths")
    refusing(decoder(keys=6), paged, words="cache's widths")
    for window in (None, 2):
        refusing(decoder(window=window), short, words="blocks that exist")
    convolution = single(ops.Convolution(0, torch.ones(2, 4)), [4], 4)
    for shape, words in (((2, 2, 4), "shape"), ((2, 1, 4), "a segment for each token")):
        step = paged._replace(cache=cache_of(states=[torch.ones(shape)]))
        refusing(convolution, step, words=words)
