"""LoRA adapters that train more than linear layers, in each form that they come in."""

import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import mlflow_stoker as stoker
from mlflow_stoker.resolve.resolver import Resolver
from tests.support.adapters import trained
from tests.support.sources import TEXTS, vectors, write_embedder
from tests.support.tiny import VOCABULARY, byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NEW = [VOCABULARY, VOCABULARY + 1]
ENDS = ["embed_tokens", "lm_head"]


def tuned(folder, *, added=False, auto=transformers.AutoModelForCausalLM, **config):
    model, tokenizer = auto.from_pretrained(folder), byte_tokenizer()
    if added:
        tokenizer.add_tokens(["<sku>", "<qty>"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ["v_proj"]} | config)
    return trained(peft.get_peft_model(model, config)), tokenizer


def merged(source, scratch, auto=transformers.AutoModelForCausalLM):
    scratch.mkdir()
    resolver = Resolver(parent=scratch)
    folder = resolver.resolve(source).base.folder
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def logits(model, tokenizer):
    ids = tokenizer("a <sku> and <qty>!", return_tensors="pt").input_ids
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **more).logits


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"added": True},
        {"added": True, "trainable_token_indices": NEW},
        {"added": True, "modules_to_save": ENDS},
        {"added": True, "target_modules": ENDS},
        {"trainable_token_indices": [1, 70]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "norm"]},
    ],
    ids=str,
)
def test_trained_embeddings_merge_to_pefts_logits(tiny, tmp_path, config, tied):
    pair = tuned(tiny(tie_word_embeddings=tied), **config)
    expected = logits(*pair)
    for part in pair:
        part.save_pretrained(tmp_path / "adapter")
    for name, source in (("folder", tmp_path / "adapter"), ("pair", pair)):
        found = logits(*merged(source, tmp_path / name))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert torch.equal(logits(*pair), expected)


@pytest.mark.parametrize("config", [{}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_encoder_decoders_adapter_merges_to_pefts_logits(tiny, tmp_path, config):
    auto = transformers.AutoModelForSeq2SeqLM
    pair = tuned(tiny("t5"), auto=auto, task_type="SEQ_2_SEQ_LM", target_modules=["v"], **config)
    pair[0].save_pretrained(tmp_path / "adapter")
    found = logits(*merged(tmp_path / "adapter", tmp_path / "merged", auto))
    torch.testing.assert_close(found, logits(*pair), atol=1e-3, rtol=0)


def test_added_tokens_whose_rows_were_not_saved_start_as_in_peft(tiny, tmp_path, logs):
    model, tokenizer = tuned(tiny(), added=True, trainable_token_indices=NEW)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path / "adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    found = logits(*merged(tmp_path / "adapter", tmp_path / "merged"))
    torch.testing.assert_close(found, logits(theirs, tokenizer), atol=1e-3, rtol=0)
    assert any("adds 2 tokens" in line for line in logs)


@pytest.mark.parametrize("config", [{}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_a_pipeline_opened_on_an_adapter_answers_as_it_does(tiny, tmp_path, config):
    for part in tuned(tiny(), **config):
        part.save_pretrained(tmp_path / "adapter")
    pipeline = transformers.pipeline("text-generation", str(tmp_path / "adapter"))
    expected = logits(pipeline.model, pipeline.tokenizer)
    found = logits(*merged(pipeline, tmp_path / "merged"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert torch.equal(logits(pipeline.model, pipeline.tokenizer), expected)
    assert stoker.plan(pipeline).fits


@pytest.mark.parametrize("task", ["FEATURE_EXTRACTION", None])
def test_a_sentence_transformers_adapter_keeps_its_modules(tiny, tmp_path, task):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(tiny("bert", template=None)))
    layers = [modules.Pooling(64, "cls"), modules.Dense(64, 16), modules.Normalize()]
    model = SentenceTransformer(modules=[encoder, *layers], device="cpu")
    model.add_adapter(peft.LoraConfig(task_type=task, target_modules=["query", "value"]))
    trained(model).save(str(tmp_path / "adapter"), create_model_card=False)
    stoker.save_model(tmp_path / "adapter", tmp_path / "model")
    np.testing.assert_allclose(vectors(tmp_path / "model"), model.encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize("form", ["pipeline", "adapter"])
def test_a_classifier_tuned_from_an_embedder_leaves_its_pooling_behind(tiny, tmp_path, form):
    base, tokenizer = write_embedder(tiny("bert"), tmp_path / "base"), byte_tokenizer()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    if form == "pipeline":
        source = transformers.pipeline("text-classification", trained(model), tokenizer=tokenizer)
    else:
        model = trained(peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")))
        model.save_pretrained(source := tmp_path / "adapter")
    stoker.save_model(source, tmp_path / "model")
    shutil.rmtree(base)
    expected = model(**tokenizer("Hello", return_tensors="pt")).logits.softmax(-1).max().item()
    with stoker.load_model(tmp_path / "model") as ours:
        assert ours.predict("Hello").score[0] == pytest.approx(expected, abs=1e-4)
