"""Saving, logging, and what is stored."""

import json
import shutil
import socket
from pathlib import Path

import mlflow
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

import mlflow_stoker as stoker
from mlflow_stoker.resolve import files, store
from tests.support.internals import open_model
from tests.support.names import SMOL
from tests.support.sources import as_format
from tests.support.tiny import byte_tokenizer, tiny_model

CHECKPOINT = "artifacts/checkpoint"


def answer(uri, **settings):
    with stoker.load_model(uri, **settings) as model:
        return model.predict("Hello", {"max_tokens": 8, "ignore_eos": True}).text[0]


def copy_of(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / "copy"))


def test_a_hub_model_is_an_ordinary_mlflow_model_made_without_loading(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_rewrite", lambda *_: pytest.fail("it rewrote the weights"))
    stoker.save_model(SMOL, path := tmp_path / "model", input_example="Hi", metadata={"team": "a"})
    model = mlflow.models.Model.load(path)
    flavor = model.flavors["stoker"]
    assert (flavor["format_version"], flavor["task"]) == (4, "text-generation")
    assert (flavor["source"]["name"], flavor["source"]["license"]) == (SMOL, "apache-2.0")
    assert len(flavor["source"]["revision"]) == 40
    assert model.signature.inputs.required_input_names() == ["prompt"]
    assert model.metadata == {"team": "a"}
    assert model.load_input_example(str(path)).prompt[0] == "Hi"
    requirements = (path / "requirements.txt").read_text().split()
    assert all("==" in line and "+" not in line and "stoker" not in line for line in requirements)
    assert (
        yaml.safe_load((path / "conda.yaml").read_text())["dependencies"][-1]["pip"] == requirements
    )
    assert not [p for p in path.rglob("*") if p.is_symlink() or p.suffix in (".pkl", ".bin")]


def test_only_the_needed_files_are_chosen(tmp_path):
    needed = ["config.json", "tokenizer.json", "README.md", "model.safetensors"]
    others = [
        "pytorch_model.bin",
        "onnx/config.json",
        "onnx/model.onnx",
        "train.py",
        "consolidated.safetensors",
    ]
    chosen = files.list_small_files(needed + others, config_only=False, code=False)
    for name in ("model.safetensors", "pytorch_model.bin", "consolidated.safetensors"):
        (tmp_path / name).touch()
    assert chosen + files.list_weights(store.Checkpoint(tmp_path)) == needed


@pytest.mark.parametrize("kind", ["pair", "pipeline", "shards", "pickle", "stoker", "transformers"])
def test_every_kind_of_source_gives_the_same_model(saved, tiny, tmp_path, kind):
    model, tokenizer, source = tiny_model(), byte_tokenizer(), tmp_path / "source"
    if kind == "pair":
        source = (model, tokenizer)
    elif kind == "pipeline":
        source = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    elif kind == "stoker":
        source = saved(tiny())
    elif kind == "transformers":
        pipeline = transformers.pipeline("text-generation", model=str(tiny()))
        mlflow.transformers.save_model(pipeline, source, pip_requirements=[])
    else:
        model.save_pretrained(source, max_shard_size="100KB" if kind == "shards" else "1GB")
        tokenizer.save_pretrained(source)
        if kind == "pickle":
            torch.save(model.state_dict(), source / "pytorch_model.bin")
            (source / "model.safetensors").unlink()
    assert stoker.plan(source).fits
    stoker.save_model(source, tmp_path / "model")
    assert answer(tmp_path / "model") == answer(saved(tiny()))
    assert not list((tmp_path / "model").rglob("*.bin"))


def test_log_register_and_load_by_alias(tracking, saved, tiny):
    with mlflow.start_run() as run:
        info = stoker.log_model(
            tiny(),
            registered_model_name="m",
            tags={"a": "b"},
            extra_pip_requirements=["six==1.17.0"],
        )
    client = mlflow.MlflowClient()
    client.set_registered_model_alias("m", "live", info.registered_model_version)
    assert client.get_logged_model(info.model_id).tags["a"] == "b"
    for uri in (
        "models:/m@live",
        "models:/m/1",
        "models:/m/latest",
        info.model_uri,
        f"runs:/{run.info.run_id}/model",
    ):
        assert answer(uri) == answer(saved(tiny())), uri
    assert stoker.plan("models:/m@live").fits
    requirements = Path(mlflow.pyfunc.get_model_dependencies(info.model_uri)).read_text()
    assert "six==1.17.0" in requirements
    assert "torch==" in requirements
    with pytest.raises(stoker.CheckpointError, match="m@nope"):
        stoker.load_model("models:/m@nope")


def test_a_logged_model_needs_no_network(saved, tiny, monkeypatch):
    uri, attempts = saved(tiny()), []
    monkeypatch.setattr(socket.socket, "connect", lambda *a: attempts.append(a))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **_: attempts.append(a))
    result = mlflow.pyfunc.load_model(uri).predict(
        {"prompt": "a"}, {"stop": ["x"], "max_tokens": 2}
    )
    assert result.error[0] is None
    assert not attempts


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_weight_file_is_named_at_save_and_at_load(saved, tiny, tmp_path, damage):
    model = copy_of(saved(tiny()), tmp_path)
    weights = model / CHECKPOINT / "model.safetensors"
    weights.unlink() if damage == "missing" else weights.write_bytes(weights.read_bytes()[:-999])
    for attempt in (
        lambda: stoker.load_model(model),
        lambda: mlflow.pyfunc.load_model(str(model)),
        lambda: stoker.save_model(model / CHECKPOINT, tmp_path / "again"),
    ):
        with pytest.raises(stoker.CheckpointError, match=rf"model\.safetensors is {damage}"):
            attempt()
    assert not (tmp_path / "again").exists()


@pytest.mark.parametrize("fault", ["are missing", "have the wrong shape"])
def test_no_weight_is_ever_randomly_initialised(tiny, tmp_path, fault):
    source, name = copy_of(tiny(), tmp_path), "model.layers.1.mlp.up_proj.weight"
    tensors = {key: value.clone() for key, value in load_file(source / "model.safetensors").items()}
    cut = tensors.pop(name)[:5]
    save_file(tensors | ({name: cut} if "shape" in fault else {}), source / "model.safetensors")
    for attempt in (
        lambda: stoker.save_model(source, tmp_path / "model"),
        lambda: open_model(source),
    ):
        with pytest.raises(stoker.CheckpointError, match=f"{fault}.*{name}"):
            attempt()
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 5}, "format version 5"),
        ({"files": {"../../MLmodel": 1}}, "outside its folder"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(saved, tiny, tmp_path, change, words):
    model = copy_of(saved(tiny()), tmp_path)
    as_format(model, 3)  # which has no checksum of its own to fail first
    manifest = model / CHECKPOINT / "stoker.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(stoker.CheckpointError, match=words):
        stoker.load_model(model)


def test_a_full_disk_leaves_no_half_written_model(tiny, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files, "copy_files", full)
    with pytest.raises(stoker.CheckpointError, match="No space left"):
        stoker.save_model(tiny(), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_checkpoints_code_runs_only_when_trusted(tiny, tmp_path):
    source, mark = copy_of(tiny(), tmp_path), tmp_path / "ran"
    (source / "custom.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'custom'\n"
        "class Net(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((source / "config.json").read_text())
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Net"}
    (source / "config.json").write_text(
        json.dumps(config | {"model_type": "custom", "auto_map": auto_map})
    )
    with pytest.raises(stoker.SettingsError, match="trust_remote_code=True"):
        stoker.save_model(source, tmp_path / "model")
    assert not mark.exists()
    stoker.save_model(source, tmp_path / "model", trust_remote_code=True)
    stoker.load_model(tmp_path / "model", trust_remote_code=True).close()
    with pytest.raises(stoker.SettingsError, match="trust_remote_code=True"):
        stoker.load_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"task": "text-generaton"}, "Did you mean 'text-generation'"),
        ({"task": "text-classification"}, "no trained classification head"),
        ({"max_token": 3}, "Did you mean 'max_tokens'"),
        ({"max_tokens": 0}, "max_tokens=0"),
        ({"max_context": 64, "max_tokens": 100}, "does not fit"),
        ({"json_schema": {"name": "str"}}, "would constrain nothing"),
        ({"max_context": 9999}, "512 positions"),
        ({"device_map": {"model.layer.0": "cpu"}}, "does not have"),
        ({"revision": "v2"}, "only to a Hub id"),
        ({"dimensions": 3}, "Unknown param 'dimensions'"),
    ],
)
def test_mistakes_are_refused_when_saving(tiny, tmp_path, arguments, words):
    with pytest.raises(stoker.StokerError, match=words):
        stoker.save_model(tiny(), tmp_path / "model", **arguments)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "source")
    with pytest.raises(stoker.CheckpointError, match="tokenizer"):
        stoker.save_model(tmp_path / "source", tmp_path / "model")
