"""Checkpoints of images and text, used for text alone."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import mlflow_stoker as stoker
from mlflow_stoker.model_info.checkpoint import Checkpoint
from tests.support.engine import all_logits, random_prompts, report_of, running
from tests.support.tiny import TEMPLATE, byte_tokenizer, tiny_model

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SQUARE = {**_TOWER, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
FAMILIES = {
    "llava": ({"model_type": "llama"}, {**_SQUARE, "model_type": "clip_vision_model"}),
    "mistral3": ({"model_type": "mistral"}, {**_SQUARE, "model_type": "pixtral"}),
    "qwen2_5_vl": (
        {"model_type": "qwen2_5_vl_text", "rope_parameters": _MROPE},
        {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64},
    ),
}
# As a processor's templates are, it is written for lists of parts.
PARTS_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}{{ '' }}"
)


def write(folder, family, template=TEMPLATE):
    text, vision = FAMILIES[family]
    config = transformers.AutoConfig.for_model(
        family, text_config=tiny_model().config.to_diff_dict() | text, vision_config=vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    byte_tokenizer(template).save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_batched_continuously_and_its_tower_has_no_cache(tmp_path, family):
    model, (prompt,) = write(tmp_path, family), random_prompts([30])
    planned = stoker.plan(tmp_path)
    with running(tmp_path) as scorer, torch.inference_mode():
        assert report_of(scorer).path == "continuous"
        assert scorer.plan.devices[0].kv_cache == planned.devices[0].kv_cache
        expected = model(input_ids=torch.tensor([prompt])).logits[0]
        torch.testing.assert_close(all_logits(scorer, prompt), expected, atol=1e-4, rtol=0)


def test_a_processors_template_keeps_the_text_of_a_message(tmp_path, saved):
    write(tmp_path, "llava", template=None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_TEMPLATE}))
    stored = Checkpoint(Path(saved(tmp_path), "artifacts/checkpoint"))
    turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    prompt = stored.tokenizer.apply_chat_template(turns, tokenize=False)
    assert prompt == "<s>[system]Be brief\n[user]Hi\n"


def test_a_type_with_no_language_model_is_refused_as_that(tmp_path):
    transformers.VoxtralConfig(architectures=["VoxtralForConditionalGeneration"]).save_pretrained(
        tmp_path
    )
    with pytest.raises(stoker.CheckpointError, match="cannot generate from text"):
        stoker.plan(tmp_path, task="text-generation")
