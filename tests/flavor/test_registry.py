"""Registering, and the sources that are converted on the way in."""

import json
import shutil

import huggingface_hub
import mlflow
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.flavor.registry import register_model
from tests.support.tiny import byte_tokenizer

PROMPTS = ["Hello there", "1, 2, 3,"]


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def our_tokens(uri):
    """As bytes, which tell this tokenizer's tokens apart."""
    with stoker.load_model(uri) as model:
        requests = [
            {"messages": [{"role": "user", "content": prompt}], "logprobs": True}
            for prompt in PROMPTS
        ]
        responses = model.predict(requests, {"max_tokens": 16, "temperature": 0})
    return [[t["bytes"] for t in r["choices"][0]["logprobs"]["content"]] for r in responses]


def greedy_tokens(model):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer, found = byte_tokenizer(), []
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    for prompt in PROMPTS:
        turns = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**ids, max_new_tokens=16, do_sample=False)[0]
        tokens = tokenizer.convert_ids_to_tokens(output[ids["input_ids"].shape[1] :])
        if tokens[-1] == tokenizer.eos_token:  # a reply has no log-probability for its end
            tokens.pop()
        found.append([[byte_of[character] for character in token] for token in tokens])
    return found


def with_lora(folder, auto="AutoModelForCausalLM", base=None, **config):
    model = getattr(transformers, auto).from_pretrained(folder, dtype=torch.float32, **base or {})
    torch.manual_seed(5)
    config = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "r": 4} | config
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **config)).eval()


def test_a_version_carries_its_facts_and_its_plan(tracking, tiny):
    uri = run("log", tiny(), "--register", "m", "--alias", "a", "--quantization", "int8")
    assert uri.splitlines()[-1] == "models:/m/1"
    run("register", "models:/m@a", "--name", "n", "--alias", "b", "--gpus", "2x15GiB")
    client, size = mlflow.MlflowClient(), mlflow.models.Model.load("models:/m/1").model_size_bytes
    for name, alias, device in (("m", "a", "cpu"), ("n", "b", "cuda:0")):
        version = client.get_model_version_by_alias(name, alias)
        plan = json.loads(version.tags.pop("stoker_plan"))
        assert (plan["fits"], plan["max_context"]) == (True, 512)
        assert device in version.description
        assert version.tags == {
            "stoker_source": tiny().name,
            "stoker_task": "text-generation",
            "stoker_size_bytes": str(size),
            "stoker_quantization": "int8",
        }
    assert stoker.plan("models:/n@b").quantization == "int8"
    assert "cannot be an alias" in run("log", tiny(), "--register", "m", "--alias", "v2", status=2)
    assert len(client.search_model_versions("name='m'")) == 1


def test_a_hub_revision_is_tagged_and_a_model_for_other_devices_registers(tracking, tiny, tmp_path):
    snapshot = shutil.copytree(tiny(), tmp_path / "models--org--tiny/snapshots" / ("a" * 40))
    info = stoker.log_model(snapshot, device_map="cuda:7")
    version = register_model(info.model_uri, "m")
    assert (version.tags["stoker_source"], version.tags["stoker_revision"]) == (
        "org/tiny",
        "a" * 40,
    )
    assert "--gpus" in version.description
    assert "cuda:7" in register_model(info.model_uri, "m", gpus="8x15GiB").description


def test_two_versions_answer_side_by_side(tracking, tiny):
    expected = []
    for seed in (0, 1):
        stoker.log_model(tiny(seed=seed), registered_model_name="m", max_tokens=8)
        with stoker.load_model(f"models:/m/{seed + 1}") as alone:
            expected.append(alone.predict("Hello").text[0])
    assert expected[0] != expected[1]
    for load in (stoker.load_model, mlflow.pyfunc.load_model):
        models = [load("models:/m/1"), load("models:/m/2")]
        assert [m.predict({"prompt": "Hello"}).text[0] for m in models * 2] == expected * 2


def test_a_transformers_model_converts_without_the_hub(tracking, tiny, monkeypatch):
    pipeline = transformers.pipeline("text-generation", model=str(tiny()))
    old = mlflow.transformers.log_model(pipeline, name="old", pip_requirements=[]).model_uri
    assert "stoker log" in run("register", old, "--name", "new", status=2)
    monkeypatch.setattr(
        huggingface_hub, "get_hf_file_metadata", lambda *_, **__: pytest.fail("the Hub")
    )
    run("log", old, "--register", "new", "--task", "llm/v1/chat")
    assert our_tokens("models:/new/1") == greedy_tokens(mlflow.transformers.load_model(old).model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("form", "base", "config"),
    [
        ("folder", {}, {}),
        ("folder", {"dtype": "bfloat16"}, {"use_dora": True}),
        ("folder", {"tie_word_embeddings": True}, {"target_modules": ["q_proj", "lm_head"]}),
        ("folder", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
        ("folder", {"tie_word_embeddings": True}, {"target_modules": ".*(v_proj|lm_head)"}),
        ("folder", {"tie_word_embeddings": True}, {}),
        ("pair", {}, {}),
        ("transformers", {}, {}),
        ("transformers-reference", {}, {}),
    ],
)
def test_a_lora_models_tokens_are_pefts(tiny, tmp_path, form, base, config):
    model, source = with_lora(tiny(**base), **config), tmp_path / "source"
    expected = greedy_tokens(model)
    with model.disable_adapter():
        assert greedy_tokens(model) != expected
    if form == "folder":
        model.save_pretrained(source)
    elif form == "pair":
        source = (model, byte_tokenizer())
    else:
        parts = {"model": model, "tokenizer": byte_tokenizer()}
        options = {"pip_requirements": []}
        if form == "transformers-reference":
            options["base_model_path"] = str(tiny())
        mlflow.transformers.save_model(parts, source, task="text-generation", **options)
    stoker.save_model(source, tmp_path / "model", task="llm/v1/chat")
    assert our_tokens(tmp_path / "model") == expected == greedy_tokens(model)
    assert (
        stoker.plan(source).devices[0].weights == stoker.plan(tmp_path / "model").devices[0].weights
    )


def test_a_lora_classifier_keeps_its_trained_head(tiny, tmp_path):
    auto = "AutoModelForSequenceClassification"
    model = with_lora(tiny("bert"), auto, {"num_labels": 3}, task_type="SEQ_CLS")
    model.save_pretrained(tmp_path / "adapter")
    stoker.save_model(tmp_path / "adapter", tmp_path / "model", dtype="float32")
    expected = model(**byte_tokenizer()("Hello", return_tensors="pt")).logits[0].softmax(0)
    with stoker.load_model(tmp_path / "model") as ours:
        scores = ours.predict("Hello", {"top_k": 3}).scores[0]
    assert scores == pytest.approx(sorted(expected.tolist(), reverse=True), abs=1e-5)
    flavor = mlflow.models.Model.load(tmp_path / "model").flavors["stoker"]
    assert (flavor["source"]["name"], flavor["source"]["base"]) == ("adapter", tiny("bert").name)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "only LORA"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "./gone"}, "no folder ./gone"),
        ({"target_modules": ["q_proj"]}, "do not match.*k_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "do not match.*v_proj"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tiny, tmp_path, change, words):
    with_lora(tiny(), target_modules=["q_proj", "k_proj"]).save_pretrained(tmp_path / "adapter")
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(stoker.CheckpointError, match=words):
        stoker.save_model(tmp_path / "adapter", tmp_path / "model")
