"""The weight-only linear equals the reference in Triton's interpreter."""

from unittest.mock import Mock

import pytest
import torch

from mlflow_stoker.backends.cuda import linear
from mlflow_stoker.backends.cuda.backend import CudaBackend
from mlflow_stoker.loader.backend_check import check_products
from mlflow_stoker.loader.probes import Disagreement
from mlflow_stoker.loader.tensor_parallel.sharding import _lay_end_to_end
from mlflow_stoker.model_info.units import plain_weight
from tests.support.linear_cases import WEIGHTS, LinearCases
from tests.support.triton import A10, T4, interpret


@pytest.fixture(
    params=[(A10, torch.float16), (T4, torch.float32)], ids=["tensor cores", "no tensor cores"]
)
def cases(request, monkeypatch):
    interpret(monkeypatch, request.param[0])
    return LinearCases(CudaBackend(packs_prompts=True), request.param[1])


@pytest.mark.parametrize("name", WEIGHTS)
def test_every_format(cases, name):
    cases.linears(name, 1, 640, [20, 3, 9], bias=True)
    cases.gated(name, 17, 128, 21)
    cases.linears(name, 260, 128, [5, 3])


@pytest.mark.parametrize(("order", "products"), [((0, 1, 2), 1), ((1, 0, 2), 3)])
def test_layers_that_lie_end_to_end_share_one_product(cases, monkeypatch, order, products):
    layers = [torch.nn.Linear(32, size, dtype=cases.dtype) for size in (20, 3, 9)]
    x = torch.randn(40, 32, dtype=cases.dtype)
    expected = [layers[at](x) for at in order]
    _lay_end_to_end(layers)
    monkeypatch.setattr(linear.F, "linear", product := Mock(wraps=linear.F.linear))
    actual = cases.backend.linears(x, [plain_weight(layers[at]) for at in order])
    torch.testing.assert_close(actual, expected)
    assert product.call_count == products


@pytest.mark.parametrize("name", ["plain", "nf4", "int4 in act-order"])
def test_experts(cases, name):
    cases.routed(name, 1, 128, 20, gated=True)
    cases.routed(name, 9, 128, 7, gated=False)


def test_the_check_at_load_passes_every_format_and_sees_a_wrong_expert(cases, monkeypatch):
    given = cases.backend, ["fp8", "nf4"], torch.device("cpu"), cases.dtype
    check_products(*given, experts=True)
    multiply = linear.Experts.multiply
    monkeypatch.setattr(
        linear.Experts,
        "multiply",
        lambda own, x, choices, name: multiply(own, x, choices.abs(), name),
    )
    with pytest.raises(Disagreement, match="experts"):
        check_products(*given, experts=True)
