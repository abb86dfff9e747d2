"""Experts on a backend's linears: in each way that they are stored, in full and quantized."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mlflow_stoker as stoker
from mlflow_stoker.backends.reference import ReferenceBackend
from mlflow_stoker.layers.moe import RoutedExperts, RoutedLinear, ScaledExperts, pack_experts
from mlflow_stoker.loader.weights import from_pretrained
from mlflow_stoker.model_info.checkpoint import Checkpoint, Head
from mlflow_stoker.model_info.moe import HeldExperts, held_experts, hold_experts, is_routed
from tests.support.engine import all_logits, random_prompts, report_of, runner_of, running
from tests.support.tiny import byte_tokenizer, tiny_model

(PROMPT,) = random_prompts([40])
# Stored one by one; interleaved, transposed and with biases; given every token.
KINDS = ["mixtral", "gpt_oss", "llama4_text"]


def logits_of(folder, **settings):
    with running(folder, **settings) as scorer:
        report = report_of(scorer)
        # bitsandbytes keeps a dense layer whose inputs are not whole groups of nf4.
        odd = any(type(m).__name__ == "Linear4bit" for m in runner_of(scorer).model.modules())
        assert (report.path, report.in_torch) == (
            "continuous",
            ("Linear4bit",) * (odd and report.compiled),
        )
        assert report.compiled == ("backend" not in settings), report.rejected
        model = runner_of(scorer).model
        assert sum(isinstance(m, RoutedExperts | ScaledExperts) for m in model.modules()) == 2
        return all_logits(scorer, PROMPT)


def stock_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([PROMPT])).logits[0].detach()


def stored(uri):
    return Path(uri, "artifacts/checkpoint")


@pytest.mark.parametrize("kind", KINDS)
def test_they_equal_the_stock_layer(tiny, kind):
    folder = tiny(kind, dtype="bfloat16")
    torch.testing.assert_close(logits_of(folder), stock_logits(folder), atol=1e-4, rtol=0)


@pytest.mark.parametrize("limit", [None, 0.5])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_biases_and_a_gate_of_the_models_own_are_kept(kind, limit):
    block = tiny_model(kind).model.layers[0].mlp.requires_grad_(False)
    for weight in block.parameters():
        weight.normal_(0, 0.2)
    if limit:  # the usual activation, but with `up` clipped
        gate, bounds = block.experts._apply_gate, torch.tensor([torch.inf, 100 * limit])
        bounds = bounds.repeat_interleave(128)
        block.experts._apply_gate = lambda joined: gate(joined.clamp(-bounds, bounds))
    inputs = 40 * torch.randn(9, 64), torch.rand(9, 4).argsort()[:, :2], torch.rand(9, 2)
    expected = block.experts(*inputs)
    pack_experts(block, ReferenceBackend(), repacks=False)
    assert not isinstance(block.experts, RoutedExperts), "in full, they are left to transformers"
    block.experts = RoutedExperts(ReferenceBackend(), HeldExperts(block.experts), repacks=False)
    torch.testing.assert_close(block.experts(*inputs), expected, atol=1e-3, rtol=1e-4)


def test_experts_that_are_stored_apart_are_not_joined_in_a_copy(tiny):
    model = from_pretrained(
        Checkpoint(tiny("mixtral")), Head.GENERATE, {"": "cpu"}, "float32", "none", for_packing=True
    )
    sources = [held.sources["gate_up_proj"] for held in held_experts(model).values()]
    assert [[len(parts) for parts in layer] for layer in sources] == [[2] * 4] * 2


def test_a_missing_expert_is_refused(tiny, tmp_path):
    source, name = tiny("mixtral"), "model.safetensors"
    for path in source.glob("*.j*"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    tensors = {k: t for k, t in load_file(source / name).items() if ".experts.3." not in k}
    save_file(tensors, tmp_path / name, {"format": "pt"})
    with pytest.raises(stoker.CheckpointError, match="experts"), running(tmp_path):
        pass


@pytest.mark.parametrize(("quantization", "error"), [("int8", 0.03), ("nf4", 0.3)])
@pytest.mark.parametrize("kind", KINDS)
def test_quantized_when_logged_or_when_loaded(tiny, saved, kind, quantization, error):
    folder = tiny(kind, dtype="bfloat16", intermediate_size=96, initializer_range=0.05)
    logged = stored(saved(folder, quantization=quantization))
    ours, exact = logits_of(logged), stock_logits(folder)
    assert 0 < ((ours - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < error
    assert torch.equal(ours, logits_of(folder, quantization=quantization))
    unrounded, expected = logits_of(logged, dtype="float32"), logits_of(logged, backend="reference")
    torch.testing.assert_close(unrounded, expected, atol=1e-3, rtol=0)


def test_int8_takes_at_most_55_percent_on_disk_and_in_the_plan(tiny, saved):
    folder = tiny("mixtral", dtype="bfloat16", hidden_size=256, intermediate_size=256)
    logged = stored(saved(folder, quantization="int8"))
    full, small = ((each / "model.safetensors").stat().st_size for each in (folder, logged))
    assert small <= 0.55 * full
    for plan in (stoker.plan(logged), stoker.plan(folder, quantization="int8")):
        assert plan.devices[0].weights == pytest.approx(small, rel=0.01)


def test_experts_that_bitsandbytes_alone_passed_over_stay_in_full(tiny, tmp_path):
    """As in models that earlier releases logged."""
    config = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny("mixtral"), quantization_config=config
    )
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    plan = stoker.plan(tmp_path, dtype="float32")
    assert plan.devices[0].weights == pytest.approx(size, rel=0.02)
    with running(tmp_path, backend="reference") as scorer:
        expected = all_logits(scorer, PROMPT)
    torch.testing.assert_close(logits_of(tmp_path, dtype="float32"), expected, atol=1e-3, rtol=0)


def test_a_few_wider_tensors_neither_widen_the_model_nor_are_rounded(tiny, tmp_path):
    source, name = tiny("mixtral", dtype="bfloat16"), "model.safetensors"
    for path in source.glob("*.j*"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    tensors = load_file(source / name) | {"model.norm.weight": 1 + torch.rand(64)}
    save_file(tensors, tmp_path / name, {"format": "pt"})
    for gpus in (None, "1x80GiB"):
        assert stoker.plan(tmp_path, gpus=gpus).devices[0].weights == (
            stoker.plan(source, gpus=gpus).devices[0].weights
        )
    torch.testing.assert_close(logits_of(tmp_path), stock_logits(tmp_path), atol=1e-4, rtol=0)


def test_a_backend_that_does_not_repack_computes_with_the_stock_tensors():
    model = tiny_model("mixtral").requires_grad_(False)
    stock, offloaded = (layer.mlp.experts for layer in model.model.layers)
    storage = stock.down_proj.untyped_storage()
    offloaded.to("meta")
    hold_experts(model)
    pack_experts(model, ReferenceBackend(), repacks=False)
    ours = next(m for m in model.modules() if isinstance(m, RoutedLinear)).grouped.matrices
    assert {each.values.untyped_storage().data_ptr() for each in ours} == {storage.data_ptr()}
    assert is_routed(offloaded) and model.model.layers[1].mlp.experts is offloaded
    assert not any(map(is_routed, model.model.layers[0].modules()))
