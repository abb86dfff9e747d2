"""int8's rounding of rows and columns with outliers, and the file that keeps their remainders."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mlflow_stoker as stoker
from mlflow_stoker.backends.operands import Weight
from mlflow_stoker.model_info.quantization.rounding import refine
from tests.support.engine import all_logits, random_prompts, running
from tests.support.internals import scorer_of


def plainly_rounded(exact):
    scales = exact.abs().amax(1, keepdim=True) / 127
    return Weight((exact / scales).nan_to_num().round().to(torch.int8), None, scales)


def errors(exact, x):
    """Of plain rounding, and of ours."""
    weights = plainly_rounded(exact), refine(plainly_rounded(exact), exact)
    return [(x @ (own.dequantized(torch.float32) - exact).T).norm() for own in weights]


def test_ordinary_weights_are_rounded_as_bitsandbytes_rounds_them():
    exact = torch.randn(64, 700)
    exact[3], exact[:, 5] = 0, 0
    ours = refine(plainly_rounded(exact), exact)
    assert ours.outliers is None and torch.equal(ours.values, plainly_rounded(exact).values)


def test_columns_with_a_huge_weight_or_only_small_ones_keep_their_remainders():
    exact, x = torch.randn(200, 700), torch.randn(10, 700)
    exact[9, 40], exact[:, 600], x[:, [40, 600]] = 60, exact[:, 600] / 5, 2000
    assert refine(plainly_rounded(exact), exact).outliers.tolist() == [40, 600]
    plain, ours = errors(exact, x)
    assert ours < plain / 30


def test_a_coarse_row_does_not_err_on_what_its_inputs_share():
    exact = torch.randn(30, 3000)
    exact[:, 0] = 200
    plain, ours = errors(exact, 1 + torch.randn(10, 3000) / 20)
    assert ours < plain / 8


@pytest.fixture
def with_outliers(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "source")
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            tensor[1, 2], tensor[:, 7] = 30 * tensor.std(), tensor[:, 7] / 6
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_remainders_are_logged_beside_a_checkpoint_that_transformers_loads(with_outliers, saved):
    uri, (prompt,) = saved(with_outliers, quantization="int8"), random_prompts([30])
    stored = Path(uri, "artifacts/checkpoint")
    _, report = transformers.AutoModelForCausalLM.from_pretrained(stored, output_loading_info=True)
    assert not any(report.values())
    with stoker.load_model(uri) as model:
        logged = all_logits(scorer_of(model), prompt)
    assert Path(saved(stored), "artifacts/checkpoint/remainders.safetensors").is_file()
    bare = shutil.copytree(
        stored,
        with_outliers.with_name("bare"),
        ignore=lambda *_: ["remainders.safetensors", "compiled"],
    )
    for source, same in ((with_outliers, True), (stored, True), (bare, False)):
        with running(source, quantization="int8") as scorer:
            assert torch.equal(all_logits(scorer, prompt), logged) == same
