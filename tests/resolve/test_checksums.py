"""Damage that keeps a file's size."""

import json
import re
import shutil
import sys
import threading
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest

import mlflow_stoker as stoker
from mlflow_stoker.deploy.local.staging import stage_model
from mlflow_stoker.deploy.local.state import Folder
from mlflow_stoker.flavor import spark_worker
from mlflow_stoker.packaging import entry
from mlflow_stoker.resolve import checksums
from mlflow_stoker.resolve.logged import LoggedModel
from mlflow_stoker.resolve.manifest import Manifest
from tests.support.internals import open_model
from tests.support.sources import answer, as_format

CHECKPOINT = "artifacts/checkpoint"
WEIGHTS = "model.safetensors"


@pytest.fixture
def model(saved, tiny, tmp_path):
    return Path(shutil.copytree(saved(tiny()), tmp_path / "model"))


def zero_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def edit_manifest(model, change):
    content = json.loads((path := model / CHECKPOINT / "stoker.json").read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_a_checksum_is_the_crc_of_each_piece(tmp_path):
    data = b"a" * checksums.PIECE + b"the rest"
    (tmp_path / "large").write_bytes(data)
    (tmp_path / "empty").touch()
    assert checksums.compute(tmp_path, ["large", "empty"]) == {
        "large": [f"{zlib.crc32(piece):08x}" for piece in (data[: 2**26], data[2**26 :])],
        "empty": [],
    }


def test_zeroed_weights_are_refused_at_every_door(model, tmp_path):
    zero_half(model / CHECKPOINT / WEIGHTS)
    threads = set(threading.enumerate())
    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(model)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    (adapter / "adapter_model.safetensors").touch()
    for attempt in (
        lambda: stoker.load_model(model),
        lambda: mlflow.pyfunc.load_model(str(model)),
        lambda: open_model(model),
        lambda: stoker.save_model(model, tmp_path / "again"),
        lambda: stoker.save_model(adapter, tmp_path / "again"),
    ):
        with pytest.raises(stoker.CheckpointError, match=r"model\.safetensors is damaged"):
            attempt()
    assert set(threading.enumerate()) <= threads


def test_one_changed_bit_in_any_file_is_named(model):
    paths = [path for path in (model / CHECKPOINT).rglob("*.*") if path.name != "stoker.json"]
    assert len(paths) > 4
    for path in paths:
        data = path.read_bytes()
        path.write_bytes(data[:-5] + bytes([data[-5] ^ 1]) + data[-4:])
        with pytest.raises(stoker.CheckpointError, match=f"{path.name} is damaged"):
            stoker.load_model(model)
        path.write_bytes(data)


def test_no_changed_bit_in_the_manifest_is_obeyed(saved, tiny, tmp_path):
    folder = Path(saved(tiny(), template="Rate from 1 to 5: {body}", max_context=64), CHECKPOINT)
    data, logged = (folder / "stoker.json").read_bytes(), Manifest.read(folder)
    for at in (*range(0, len(data), 3), *range(len(data) - 40, len(data))):
        changed = data[:at] + bytes([data[at] ^ (1 << at % 8)]) + data[at + 1 :]
        (tmp_path / "stoker.json").write_bytes(changed)
        with pytest.raises(stoker.CheckpointError):
            Manifest.read(tmp_path)
    (tmp_path / "stoker.json").write_bytes(data.replace(b"\n", b"\r\n"))
    assert Manifest.read(tmp_path) == logged


@pytest.mark.parametrize("version", [1, 4])
@pytest.mark.parametrize("name", ["added_tokens.json", "additional_chat_templates/default.jinja"])
def test_a_file_that_was_added_is_refused(model, name, version):
    if version < 4:
        as_format(model, version)
    (model / CHECKPOINT / name).parent.mkdir(exist_ok=True)
    (model / CHECKPOINT / name).write_text("{}")
    with pytest.raises(stoker.CheckpointError, match=f"{name} was added"):
        stoker.load_model(model)


def test_what_stores_and_tools_leave_behind_does_no_harm(model, monkeypatch):
    litter = [
        ".config.json.crc",
        "._a.py",
        "__pycache__/a.pyc",
        "registered_model_meta",
        "_SUCCESS",
    ]
    expected = answer(model)
    for folder in (model, model / CHECKPOINT, model / "code"):
        for name in litter:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("left")
    assert answer(model) == expected
    monkeypatch.setattr(entry, "FORMAT_VERSION", 3)  # so the copy runs
    assert mlflow.pyfunc.load_model(model).predict({"prompt": "a"}, {"max_tokens": 1}).text[0]


@pytest.mark.parametrize("pattern", ["stoker_model.py", "code/*.zip"])
def test_a_pyfunc_checks_the_code_that_it_carries(model, pattern):
    (path,) = model.glob(pattern)
    data = path.read_bytes()
    path.write_bytes(data[:9] + bytes([data[9] ^ 1]) + data[10:])
    with pytest.raises(stoker.CheckpointError, match=f"{path.name} is damaged"):
        mlflow.pyfunc.load_model(model)


def test_a_damaged_copy_of_the_package_is_never_imported(model, monkeypatch):
    (path,) = model.glob("code/*.zip")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__init__.py", "raise SystemExit")
    monkeypatch.setattr(entry, "FORMAT_VERSION", 3)
    monkeypatch.delitem(sys.modules, path.stem, raising=False)
    with pytest.raises(mlflow.MlflowException) as caught:
        mlflow.pyfunc.load_model(model)
    assert "is damaged or altered" in str(caught.value.__cause__)


def test_a_signature_that_is_set_on_purpose_is_obeyed(model):
    signature = mlflow.models.infer_signature({"prompt": "Hi"}, params={"max_tokens": 2})
    mlflow.models.set_signature(str(model), signature)
    assert mlflow.pyfunc.load_model(model).predict({"prompt": "Hi"}).completion_tokens[0] == 2


def test_a_default_that_changed_in_mlmodel_is_refused(saved, tiny, tmp_path):
    source = saved(tiny(), template="Rate from 1 to 5: {body}", max_context=64)
    described = shutil.copytree(source, tmp_path / "model") / Path("MLmodel")
    text, count = re.subn(r"(to\s+)5", r"\g<1>7", described.read_text())
    assert count == 1
    described.write_text(text)
    with pytest.raises(stoker.CheckpointError, match=r"MLmodel is damaged.*`template`"):
        mlflow.pyfunc.load_model(tmp_path / "model")


def test_a_cut_off_that_an_earlier_format_logged_alone_stays_greedy(model):
    expected = answer(model)
    as_format(model, 3, params={"top_p": 0.9})
    assert answer(model) == expected


def test_a_zero_shot_model_of_an_earlier_format_keeps_its_last_label(saved, tiny, tmp_path):
    source = tiny("bert", auto="AutoModelForSequenceClassification", num_labels=3)
    uri = saved(source, task="zero-shot-classification", entailment_id=2)
    as_format(model := shutil.copytree(uri, tmp_path / "model"), 3, params={})
    assert Manifest.read(model / CHECKPOINT).params == {"entailment_id": 2}


def test_damage_is_named_in_place_of_the_failure_that_it_causes(model):
    with (
        pytest.raises(stoker.CheckpointError, match="is damaged"),
        checksums.checking(model / CHECKPOINT, {WEIGHTS: ["00000000"]}),
    ):
        raise stoker.EngineError("NaN")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: content.pop("checksums"), r"stoker\.json"),
        (lambda content: content.update(checksums=None), r"stoker\.json"),
        (lambda content: content["checksums"].pop(WEIGHTS), "is damaged"),
    ],
)
def test_a_checksum_that_was_lost_is_not_a_pass(model, change, words):
    as_format(model, 3)
    edit_manifest(model, change)
    with pytest.raises(stoker.CheckpointError, match=words):
        stoker.load_model(model)


def test_a_spark_worker_checks_a_model_when_it_loads_and_not_for_each_task(model, monkeypatch):
    task = SimpleNamespace(resources=dict, stageId=lambda: 0)
    monkeypatch.setattr(spark_worker, "current_task", lambda: task)
    monkeypatch.setattr(spark_worker, "_loaded", {})
    held = spark_worker.make_lender(model / CHECKPOINT, {})()
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "_crc")
        assert spark_worker.make_lender(model / CHECKPOINT, {})() is held
    held.close()
    zero_half(model / CHECKPOINT / WEIGHTS)
    with pytest.raises(stoker.CheckpointError, match="is damaged"):
        spark_worker.make_lender(model / CHECKPOINT, {})()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("remote", [False, True])
def test_a_release_is_copied_again_if_its_bytes_would_change(
    model, tmp_path, monkeypatch, version, remote
):
    if version == 1:
        as_format(model, 1)
    fetched, fetch = [], LoggedModel.fetch
    monkeypatch.setattr(
        LoggedModel, "fetch", lambda *a, **k: (fetched.append(a[1]), fetch(*a, **k))[1]
    )
    if remote:
        monkeypatch.setattr("mlflow_stoker.resolve.logged._resolve", lambda uri: (uri, "s3://a"))
    folder, uri = Folder(tmp_path), model.as_uri()
    first = stage_model(folder, None, uri, None)
    fetched.clear()
    assert stage_model(folder, None, uri, first) == first
    assert (CHECKPOINT in fetched) == (version == 1 or not remote)

    zero_half(folder.releases / first.id / WEIGHTS)
    repaired = stage_model(folder, None, uri, first)
    assert repaired.id != first.id
    copy = folder.releases / repaired.id / WEIGHTS
    assert copy.read_bytes() == (model / CHECKPOINT / WEIGHTS).read_bytes()
