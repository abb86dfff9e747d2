"""Products in integers: every instruction set gives the bits of their twin, which loses little."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from mlflow_stoker.backends import catalog
from mlflow_stoker.backends.cpu.integers import multiply_integers, round_rows
from mlflow_stoker.backends.metadata import AttentionMetadata
from mlflow_stoker.backends.operands import GroupedLinear, Weight
from mlflow_stoker.backends.reference import ReferenceBackend
from mlflow_stoker.graph import ops
from mlflow_stoker.graph.executor import compile_graph
from mlflow_stoker.loader.backend_check import check_products
from mlflow_stoker.loader.probes import Disagreement
from tests.support.engine import runner_of, running
from tests.support.graphs import Builder
from tests.support.names import SMOL
from tests.support.operands import weight

each_format = pytest.mark.parametrize("format", ["int8", "nf4"])

TEXT = (
    "The harbour froze early that winter, and the ferries stopped running in the second week of "
    "November. Supplies for the island came by sledge instead, along a route that the pilots "
    "marked with spruce branches. A committee of merchants met to fix the price of flour, but "
    "could not agree whether the extra cost should fall on bakers or on their customers. In the "
    "meantime the school stayed open, although half of its pupils lived across the sound. Their "
    "teacher, who had studied geology in Uppsala, took them out to measure the ice each morning "
    "and kept the figures in a ledger that is now in the county museum. It shows a thickness of "
    "41 centimetres on 3 February, which has not been equalled since. When the thaw came, it "
    "carried away the old wooden pier, two boathouses and most of the customs office."
)


def in_a_graph(backend, x, *weights):
    """Layers with a ReLU between them. A graph's rows stay float32, so no bit is hidden."""
    own = Builder(torch.bfloat16, place=backend.pack)
    y = own.linear(own.input(x.shape[1]), weights[0])
    for each in weights[1:]:
        y = own.linear(own.apply("relu", y), each)
    step = ops.Step(AttentionMetadata(np.array([0, len(x)]), np.array([len(x)])))
    return compile_graph(own.graph(y), backend)([x], step)


def same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@each_format
def test_a_product_has_the_bits_of_its_twin(backend, format):
    shapes = [(rows, 64 * rows + 1, 65) for rows in range(1, 14)]
    for rows, inputs, outputs in (*shapes, (2, 1, 1), (3, 15, 7), (2, 4200, 64), (200, 70, 130)):
        inputs = -(-inputs // 64) * 64 if format == "nf4" else inputs
        own, x = weight(inputs, outputs, format, bias=rows % 2), torch.randn(rows, inputs) ** 3
        same_bits(in_a_graph(backend, x, own), multiply_integers(x, own))


@pytest.mark.parametrize("backend", ["neoni8mm-emulated"], indirect=True)
@each_format
def test_i8mm_has_those_bits_for_even_and_odd_rows(backend, format):
    for rows in range(1, 8):
        own, x = weight(576, 70, format), torch.randn(rows, 576) ** 3
        same_bits(in_a_graph(backend, x, own), multiply_integers(x, own))


def test_remainders_are_added_in_either_arithmetic(backend):
    for rows, inputs, outputs, count in ((1, 9, 1, 1), (7, 2100, 70, 8), (200, 70, 130, 3)):
        remainders, x = torch.randn(outputs, count).bfloat16(), torch.randn(rows, inputs) ** 3
        outliers = inputs - 1 - torch.arange(count) * 2
        own = replace(weight(inputs, outputs, "int8"), outliers=outliers, remainders=remainders)
        same_bits(in_a_graph(backend, x, own), multiply_integers(x, own))
        exact = ReferenceBackend().linear(x, (matrix := backend.pack(own)).unpacked())
        torch.testing.assert_close(backend.linear(x, matrix), exact, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="cannot take"):
        backend.pack(replace(own, outliers=outliers + 1))


def test_a_gelu_errs_far_less_than_its_result_is_rounded(backend):
    inputs = torch.cat([torch.linspace(-9, 9, 997), torch.tensor([-1e30, 1e30, torch.nan])])
    own = replace(weight(4, 1000, "int8"), bias=inputs)
    builder = Builder(torch.bfloat16, place=backend.pack)
    y = builder.add(
        ops.Linear((backend.pack(own),), activation="gelu"), builder.input(4), width=1000
    )
    step = ops.Step(AttentionMetadata(np.array([0, 1]), np.array([1])))
    actual = compile_graph(builder.graph(y), backend)([torch.zeros(1, 4)], step)[0]
    expected = torch.nn.functional.gelu(inputs.double()).float()
    torch.testing.assert_close(actual, expected, atol=2e-6, rtol=2e-7, equal_nan=True)


@each_format
def test_one_layer_feeds_another(backend, format):
    up, down, x = weight(64, 576, format), weight(576, 70, format), torch.randn(70, 64)
    expected = multiply_integers(multiply_integers(x, up).relu(), down)
    same_bits(in_a_graph(backend, x, up, down), expected)


@each_format
def test_experts_multiply_in_integers(backend, format):
    weights, x = [weight(576, 70, format) for _ in range(3)], torch.randn(20, 1, 576).bfloat16()
    choices, grouped = torch.randint(3, (20, 2)), GroupedLinear(tuple(map(backend.pack, weights)))
    every = torch.stack([multiply_integers(x[:, 0].float(), each) for each in weights], 1)
    expected = every[torch.arange(20)[:, None], choices].bfloat16()
    same_bits(backend.routed_linear(x, grouped, choices), expected)


@each_format
def test_unusual_rows_leave_their_neighbours_alone(backend, format):
    sizes = torch.tensor([1e-30, 1e30, 1, 1, 1, 0, 1e-44, 1, 1, 1])
    own, x = weight(1088, 70, format), torch.randn(10, 1088) * sizes[:, None]
    x[2, 5], x[3, 1087], x[4, 1::2] = 1e3, -1e9, 0
    x[7, 1087], x[8, 0], x[9, 600] = torch.nan, torch.inf, -torch.inf
    actual = in_a_graph(backend, x, own)
    same_bits(actual, multiply_integers(x, own))
    assert not actual[5:7].any() and actual[7:].isnan().all()
    exact = x[:5].double() @ own.dequantized(torch.float64).T
    assert ((actual[:5] - exact).norm(dim=1) < 0.015 * exact.norm(dim=1)).all()


def test_the_largest_sums_do_not_overflow(backend):
    x = torch.ones(2, 4096) * (torch.arange(4096) % 16 > 0) * torch.tensor([[1], [-1]])
    assert round_rows(x)[0].abs().max() == 128 * 128 - 1  # every word has second digits
    codes = torch.tensor([[127], [-128]], dtype=torch.int8).repeat(1, 4096)
    own = Weight(codes, None, torch.ones(2, 1))
    torch.testing.assert_close(in_a_graph(backend, x, own), x @ codes.float().T)


def test_a_huge_number_costs_the_others_few_bits():
    torch.manual_seed(0)
    x = torch.randn(50, 960)
    x[:, 7] = 300
    whole, unit = round_rows(x)
    assert (whole * unit - x).abs().max() < 0.025  # one scale for the row would make it 1.2
    assert (whole.abs() > 127).float().mean() < 0.01


def test_a_damaged_scale_of_nf4_shows(compiled):
    own = weight(192, 3, "nf4")
    own.scales[1, 1] = torch.nan
    y = compiled.linear(torch.randn(1, 192).bfloat16(), compiled.pack(own))
    assert y.isnan().tolist() == [[False, True, False]]


@each_format
def test_the_check_at_load_finds_one_wrong_weight(monkeypatch, format):
    backend, arguments = catalog.variants("cpu")[0], ([format], torch.device("cpu"), torch.bfloat16)
    check_products(backend, *arguments)

    def pack(own, pack=backend.pack):
        values = own.values.clone()
        values[3, 100] ^= 1
        return pack(replace(own, values=values))

    monkeypatch.setattr(backend, "pack", pack)
    with pytest.raises(Disagreement, match="other sums of integers"):
        check_products(backend, *arguments)


@each_format
def test_the_twin_is_near_the_exact_product(format):
    torch.manual_seed(0)
    own, x = weight(1088, 70, format, bias=True), torch.randn(9, 1088)
    exact = ReferenceBackend().linear(x, own)
    assert (multiply_integers(x, own) - exact).norm() < 0.012 * exact.norm()


@torch.inference_mode()
def test_a_real_model_loses_about_as_much_as_in_q8_0(saved):
    """llama.cpp's format rounds both weights and activations in groups of 32."""

    def round_groups(x):
        groups = x.unflatten(-1, (-1, 32))
        unit = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return ((groups / unit).round() * unit).flatten(-2)

    folder = f"{saved(SMOL)}/artifacts/checkpoint"
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    exact, count = stock(ids).logits[0].log_softmax(-1), ids.numel()

    def divergence(logits):
        return (exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean()

    for layer in stock.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(round_groups(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: round_groups(inputs[0]))
    metadata = AttentionMetadata(np.array([0, count]), np.array([count]), np.arange(64)[None], 4)
    with running(folder, quantization="int8", max_context=256) as model:
        assert model.report.compiled and "to integers" in str(model.plan)
        inputs = torch.stack([ids[0], torch.arange(count)])
        ours = runner_of(model).forward(inputs, None, metadata)
    assert divergence(ours) < 1.5 * divergence(stock(ids).logits[0])
