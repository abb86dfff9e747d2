"""A tensor or a quantization that the model would ignore is refused, unless it is harmless."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import mlflow_stoker as stoker
from tests.support.engine import answers, running

ROW = [{"prompt": "Hi", "text": "Hi", "max_tokens": 3}]


def altered(source, folder, tensors=(), **config):
    shutil.copytree(source, folder := folder / "altered")
    weights = load_file(source / "model.safetensors") | {name: torch.ones(2) for name in tensors}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    declared = json.loads((source / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(declared))
    return folder


@pytest.mark.parametrize(
    ("kind", "tensors", "config", "named"),
    [
        ("llama", ["model.layers.0.mlp.up_proj.weight_scale"], {}, "up_proj.weight_scale"),
        ("llama", ["model.layers.1.self_attn.q_proj.bias"], {}, "q_proj.bias"),
        ("llama", ["model.embed_norm.weight"], {}, "embed_norm"),
        ("llama", ["lm_head.bias"], {}, "lm_head.bias"),
        ("llama", [], {"num_hidden_layers": 1}, r"model\.layers\.1\."),
        ("bert", [], {"num_hidden_layers": 1}, r"encoder\.layer\.1\."),
        ("bert", ["linear.weight"], {}, "linear.weight"),
    ],
)
def test_it_is_refused_when_saving_and_when_loading(tiny, tmp_path, kind, tensors, config, named):
    folder, message = altered(tiny(kind), tmp_path, tensors, **config), f"does not use: .*{named}"
    with pytest.raises(stoker.CheckpointError, match=message):
        stoker.save_model(folder, tmp_path / "model")
    task = "text-generation" if kind == "llama" else "feature-extraction"
    with pytest.raises(stoker.CheckpointError, match=message), running(folder, task):
        pass


@pytest.mark.parametrize(
    ("kind", "tensors", "config"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"], {}),
        ("llama", ["mtp.fc.weight", "vision_tower.patch.weight"], {}),
        ("llama", ["model.layers.2.eh_proj.weight"], {"num_nextn_predict_layers": 1}),
        ("gpt2", ["transformer.h.0.attn.masked_bias"], {}),
        ("bert", ["embeddings.position_ids", "cls.predictions.bias"], {}),
        ("bert", ["qa_outputs.weight"], {"architectures": ["BertForQuestionAnswering"]}),
    ],
)
def test_harmless_ones_change_nothing(tiny, tmp_path, kind, tensors, config):
    task, results = "feature-extraction" if kind == "bert" else "text-generation", []
    for folder in (tiny(kind), altered(tiny(kind), tmp_path, tensors, **config)):
        with running(folder, task) as scorer:
            results.append(repr(answers(scorer, ROW)))
    assert results[0] == results[1]


def test_an_unknown_quantization_is_refused_by_name(tiny, tmp_path):
    folder = altered(tiny(), tmp_path, quantization_config={"quant_method": "homemade"})
    with pytest.raises(stoker.CheckpointError, match="quantized with 'homemade'"):
        stoker.plan(folder)
    shutil.copy(tiny() / "config.json", folder)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(stoker.CheckpointError, match=r"hf_quant_config\.json says"):
        stoker.save_model(folder, tmp_path / "model")
