"""Checkpoints that come quantized: planned as they will be held, read exactly, or refused."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mlflow_stoker as stoker
from mlflow_stoker.model_info.checkpoint import Checkpoint, Head
from mlflow_stoker.model_info.engine_config import create_engine_config
from mlflow_stoker.planning.hardware import Gpu, Hardware
from mlflow_stoker.settings import Settings
from tests.support.engine import all_logits, random_prompts, report_of, runner_of, running

(PROMPT,) = random_prompts([30])
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def compressed(format="pack-quantized", activations=None, **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64} | weights
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }


# Each gives a matrix's stored tensors, by the endings of their names, and the values they mean.
def in_fp8(weight):
    blocks = weight.float().unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    parts = {"": codes.view(weight.shape), "_scale_inv": scales[:, 0, :, 0]}
    return parts, (codes.float() * scales).view(weight.shape)


def in_mxfp4(weight):
    experts, inputs, outputs = weight.shape
    codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, codes.shape[:3], dtype=torch.uint8)
    values = _E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(3).int()]
    values *= 2 ** (scales.unsqueeze(-1) - 127.0)
    return {"_blocks": codes, "_scales": scales}, values.flatten(2).mT


def in_int4(weight, dtype=torch.bfloat16):
    groups = weight.float().unflatten(1, (-1, 64))
    scales = (groups.abs().amax(2, keepdim=True) / 7).to(dtype)
    codes = (groups / scales).round().clamp(-8, 7)
    words = ((codes.view(len(weight), -1, 8).long() + 8) << torch.arange(0, 32, 4)).sum(2).int()
    parts = {"_packed": words, "_scale": scales[..., 0], "_shape": torch.tensor(weight.shape)}
    return parts, (codes * scales).view(weight.shape)


def in_int8(weight):
    scales = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
    codes = (weight.float() / scales).round().clamp(-127, 127)
    return {"": codes.to(torch.int8), "_scale": scales}, codes * scales


_BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
W8A8 = compressed("int-quantized", _BY_TOKEN, num_bits=8, strategy="channel", group_size=None)
CASES = {
    "fp8": ("llama", in_fp8, FP8),
    "fp8-experts": ("mixtral", in_fp8, FP8),
    "mxfp4": ("gpt_oss", in_mxfp4, MXFP4),
    "w4a16": ("llama", in_int4, compressed()),
    # transformers expands experts in the type of their scales.
    "w4a16-experts": ("mixtral", partial(in_int4, dtype=torch.float32), compressed()),
    "w8a8": ("llama", in_int8, W8A8),
}


def described(source, folder, config):
    shutil.copytree(source, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return folder


def write(tiny, tmp_path, case):
    """The quantized checkpoint, and a plain one with the values that it means."""
    kind, convert, config = CASES[case]
    source, stored, meant = tiny(kind, dtype="bfloat16"), {}, {}
    endings = (
        ("_proj",) if convert is in_mxfp4 else ("_proj.weight", *(f"w{n}.weight" for n in "123"))
    )
    for key, tensor in load_file(source / "model.safetensors").items():
        parts, meant[key] = convert(tensor) if key.endswith(endings) else ({"": tensor}, tensor)
        stored |= {key + ending: part for ending, part in parts.items()}
    folders = (
        described(source, tmp_path / case, config),
        shutil.copytree(source, tmp_path / "plain"),
    )
    for folder, tensors in zip(folders, (stored, meant), strict=True):
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folders


@pytest.mark.parametrize(
    ("case", "backend"), [*((case, "cpu") for case in CASES), ("w4a16", "reference")]
)
def test_it_computes_with_the_stored_values_in_the_planned_memory(tiny, tmp_path, case, backend):
    folder, plain = write(tiny, tmp_path, case)
    stock = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    with running(folder, backend=backend) as scorer, torch.inference_mode():
        assert report_of(scorer).path == "continuous"
        expected = stock(torch.tensor([PROMPT])).logits[0]
        torch.testing.assert_close(all_logits(scorer, PROMPT), expected, atol=2e-4, rtol=0)
        if backend == "reference":  # as on a GPU, they are still packed after a step
            model = runner_of(scorer).model
            held = sum(tensor.nbytes for tensor in model.parameters())
            assert scorer.plan.devices[0].weights == pytest.approx(held, rel=0.02)
            assert scorer.plan.quantization == "compressed-tensors"


@pytest.mark.parametrize("case", ["fp8-experts", "mxfp4", "w4a16"])
def test_a_gpu_is_planned_from_the_tensors(tiny, tmp_path, case):
    folder, plain = write(tiny, tmp_path, case)
    stored = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert stoker.plan(folder, gpus="1x80GiB").devices[0].weights == pytest.approx(stored, rel=0.01)
    expanded = stoker.plan(folder, gpus="1x80GiB", quantization="none").devices[0].weights
    assert expanded == stoker.plan(plain, gpus="1x80GiB", dtype="float16").devices[0].weights


def test_a_gpu_without_the_kernels_is_planned_for_expanded_weights(tiny, tmp_path):
    checkpoint, gpu = Checkpoint(write(tiny, tmp_path, "fp8")[0]), Gpu("cuda:0", 2**34, True)
    plans = [
        create_engine_config(
            checkpoint, Head.GENERATE, Settings.of({}), Hardware(2**34, (each,))
        ).plan
        for each in (gpu, replace(gpu, expands=frozenset({"fp8"})))
    ]
    assert [plan.quantization for plan in plans] == ["fp8", "none"]
    assert "compute capability 8.9" in str(plans[1])


@pytest.mark.parametrize(("case", "package"), [("fp8", "kernels"), ("w4a16", "compressed-tensors")])
def test_it_is_logged_as_it_is_with_its_package(tiny, tmp_path, saved, case, package):
    folder, _ = write(tiny, tmp_path, case)
    logged = Path(saved(folder))
    names = [line.partition("==")[0] for line in (logged / "requirements.txt").read_text().split()]
    assert package in names
    assert f"quantization: {CASES[case][2]['quant_method']}" in (logged / "MLmodel").read_text()
    kept = (logged / "artifacts/checkpoint/model.safetensors").read_bytes()
    assert kept == (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPTQ, "pip install gptqmodel optimum.*nf4"),
        (AWQ, "pip install gptqmodel.*nf4"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed("dense"), "without compressing"),
    ],
)
def test_what_cannot_be_read_is_refused_when_it_is_logged(tiny, tmp_path, config, message):
    with pytest.raises(stoker.CheckpointError, match=message):
        stoker.save_model(described(tiny(), tmp_path / "source", config), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_experts_with_zero_points_are_refused(tiny, tmp_path):
    folder = described(tiny("mixtral"), tmp_path / "source", compressed(symmetric=False))
    with pytest.raises(stoker.CheckpointError, match="symmetric"):
        stoker.plan(folder / "config.json")


def test_gguf_is_refused_by_its_name(tmp_path):
    (file := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for source in (file, tmp_path):
        with pytest.raises(stoker.CheckpointError, match=r"Q4_K_M\.gguf is a GGUF file"):
            stoker.plan(source)


def _qwen(kind, hidden, heads, key_heads, layers, **more):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    more |= {"num_hidden_layers": layers, "head_dim": 128, "vocab_size": 151936}
    return {"model_type": kind, **sizes, **more}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
DENSE = _qwen("qwen3", 5120, 64, 8, 64, intermediate_size=25600)  # Qwen3-32B
SPARSE = _qwen("qwen3_moe", 2048, 32, 4, 48, **_EXPERTS)  # Qwen3-30B-A3B
GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}  # of 20B


@pytest.mark.parametrize(
    ("config", "stored", "asked", "billions", "packed", "bits"),
    [
        (DENSE, AWQ, None, 32.76, 31.2, 4.16),
        (DENSE, FP8, None, 32.76, 31.2, 8),
        (DENSE, compressed(group_size=128), None, 32.76, 31.2, 4.125),
        (SPARSE, GPTQ, None, 30.53, 29.9, 4.16),
        (SPARSE, FP8, None, 30.53, 29.9, 8),
        (SPARSE, None, "int8", 30.53, 29.9, 8),
        (SPARSE, None, "nf4", 30.53, 29.9, 4.5),
        (GPT_OSS, MXFP4, None, 20.91, 19.11, 4.25),
    ],
)
def test_published_models_from_their_configs(
    tmp_path, config, stored, asked, billions, packed, bits
):
    config = config | {"dtype": "bfloat16"} | ({"quantization_config": stored} if stored else {})
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = stoker.plan(tmp_path, gpus="1x80GiB", task="text-generation", quantization=asked)
    expected = ((billions - packed) * 16 + packed * bits) * 1e9 / 8
    assert plan.devices[0].weights == pytest.approx(expected, rel=0.03)
