"""Models that are corrupt, that carry code, or that point outside their folder."""

import json
import shutil
from pathlib import Path

import mlflow
import pytest
import torch
import yaml

import mlflow_stoker as stoker
from mlflow_stoker.resolve.manifest import FORMAT_VERSION
from tests.support.sources import edit, edit_stored

CHECKPOINT = "artifacts/checkpoint"


@pytest.fixture
def model(saved, tiny, tmp_path):
    return Path(shutil.copytree(saved(tiny()), tmp_path / "model"))


@pytest.fixture
def source(tiny, tmp_path):
    return Path(shutil.copytree(tiny(), tmp_path / "source"))


def answer(uri):
    with stoker.load_model(uri) as loaded:
        return loaded.predict("Hello", {"max_tokens": 6}).text[0]


@pytest.mark.parametrize("filler", [b"\xff", b" ", b"1", b"["])
@pytest.mark.parametrize(
    "name",
    [
        "MLmodel",
        *(f"{CHECKPOINT}/{n}.json" for n in ("stoker", "config", "tokenizer", "tokenizer_config")),
        f"{CHECKPOINT}/generation_config.json",
        f"{CHECKPOINT}/model.safetensors",
    ],
)
def test_a_file_of_the_right_size_and_the_wrong_content_is_refused(model, name, filler):
    (model / name).write_bytes(filler * (model / name).stat().st_size)
    with pytest.raises(stoker.CheckpointError):
        stoker.load_model(model)


@pytest.mark.parametrize(
    "change", [{"files": []}, {"settings": None}, {"task": 3}, {"format_version": "1"}, {"new": 1}]
)
def test_a_manifest_of_the_wrong_shape_is_named(model, change):
    edit(model / CHECKPOINT / "stoker.json", **change)
    with pytest.raises(stoker.CheckpointError, match=r"stoker\.json"):
        stoker.load_model(model)


def test_a_newer_format_is_refused_at_every_door(model, tmp_path):
    edit(model / CHECKPOINT / "stoker.json", format_version=FORMAT_VERSION + 1, added={"a": 1})
    for attempt in (stoker.load_model, stoker.plan, stoker.RayPredictor):
        with pytest.raises(stoker.CheckpointError, match=rf"version {FORMAT_VERSION + 1}.*Upgrade"):
            attempt(model)
    with pytest.raises(stoker.CheckpointError, match=f"format version {FORMAT_VERSION + 1}"):
        stoker.save_model(model, tmp_path / "again")


class Payload:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


@pytest.mark.parametrize("where", ["config", "tokenizer", "generate", "modules", "pickle"])
def test_no_code_runs_without_trust(source, tmp_path, where):
    """Where transformers has a class of its own it uses that, and otherwise we refuse."""
    code = f"open({str(mark := tmp_path / 'ran')!r}, 'w').close()\n"
    (source / "custom.py").write_text(code)
    if where == "config":
        classes = dict.fromkeys(["AutoConfig", "AutoModel", "AutoModelForCausalLM"], "custom.Net")
        edit(source / "config.json", auto_map=classes)
    elif where == "tokenizer":
        classes = {"AutoTokenizer": ["custom.Slow", "custom.Fast"]}
        edit(source / "tokenizer_config.json", auto_map=classes, tokenizer_class="Fast")
    elif where == "generate":
        (source / "custom_generate").mkdir()
        (source / "custom_generate/generate.py").write_text(code)
    elif where == "modules":
        (source / "modules.json").write_text('[{"path": "", "type": "custom.Module"}]')
    else:
        torch.save({"weight": Payload(mark)}, source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
    if where in ("modules", "pickle"):
        with pytest.raises(stoker.CheckpointError):
            stoker.save_model(source, tmp_path / "model")
    else:
        try:
            stoker.save_model(source, tmp_path / "model")
        except stoker.SettingsError as error:
            assert "trust_remote_code=True" in str(error)
        else:
            assert not list((tmp_path / "model" / CHECKPOINT).rglob("*.py"))
            shutil.copytree(source, tmp_path / "model" / CHECKPOINT, dirs_exist_ok=True)
            edit_stored(tmp_path / "model")
            assert answer(tmp_path / "model")
    assert not mark.exists()


def test_our_loader_runs_none_of_the_code_that_a_model_carries(model, tmp_path):
    for path in model.rglob("*.py"):
        path.write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    assert stoker.plan(model).fits
    assert answer(model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [CHECKPOINT, f"{CHECKPOINT}/chat_template.jinja"])
def test_a_link_that_leads_outside_is_refused(model, tmp_path, name):
    (model / name).rename(tmp_path / "outside")
    (model / name).symlink_to(tmp_path / "outside")
    for attempt in (
        lambda: stoker.load_model(model),
        lambda: mlflow.pyfunc.load_model(str(model)),
        lambda: stoker.save_model(model, tmp_path / "again"),
    ):
        with pytest.raises(stoker.CheckpointError, match="outside its folder"):
            attempt()


def test_a_link_to_a_whole_model_is_followed(saved, tiny, tmp_path):
    (link := tmp_path / "current").symlink_to(saved(tiny()))
    assert answer(link) == answer(saved(tiny()))


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("where", ["shard", "module", "tokenizer", "weights", "flavor"])
def test_a_name_that_leads_outside_is_refused(model, source, tmp_path, where, absolute):
    outside, folder = str(source) if absolute else "../../../source", model / CHECKPOINT
    if where == "shard":
        index = {"metadata": {}, "weight_map": {"lm_head.weight": f"{outside}/model.safetensors"}}
        (folder / "model.safetensors").rename(folder / "unused")
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        edit_stored(model)
    elif where == "module":
        kinds = {"": "Transformer", outside: "Pooling"}
        listed = [
            {"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()
        ]
        (folder / "modules.json").write_text(json.dumps(listed))
        edit_stored(model, task="feature-extraction")
    elif where == "tokenizer":
        shutil.copy(source / "tokenizer.json", source / "tokenizer.1.0.json")
        names = [f"{outside}/tokenizer.1.0.json"]
        edit_stored(model, "tokenizer_config.json", fast_tokenizer_files=names)
    elif where == "weights":
        edit_stored(model, "config.json", transformers_weights=f"{outside}/model.safetensors")
    else:
        flavor = {"task": "text-generation", "model_binary": outside.replace("../../", "", 1)}
        (model / "MLmodel").write_text(yaml.safe_dump({"flavors": {"transformers": flavor}}))
    with pytest.raises(stoker.CheckpointError, match=r"outside its folder|inside the model"):
        stoker.save_model(model, tmp_path / "again") if where == "flavor" else answer(model)
