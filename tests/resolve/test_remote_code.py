"""A checkpoint's own code: what is stored with it, and whose consent runs it."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
from click.testing import CliRunner

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.deploy.local.releases import build_release
from mlflow_stoker.deploy.local.state import Folder
from mlflow_stoker.flavor import spark_worker
from mlflow_stoker.resolve.logged import LoggedModel
from mlflow_stoker.resolve.manifest import CHECKPOINT, Manifest
from tests.support.adapters import write_adapter
from tests.support.internals import open_model
from tests.support.sources import answer, as_format, edit, edit_stored
from tests.support.stored import read, unpack

CODE = """
import os
import transformers
from .parts import MARK

class Config(transformers.LlamaConfig):
    @classmethod
    def from_dict(cls, *arguments, **options):
        os.environ[MARK] = "yes"
        return transformers.LlamaConfig.from_dict(*arguments, **options)
"""
PRIVATE = ["patients.csv", "secrets.yaml", "account.json", "train.py", "2024_run/config.json"]
PRIVATE += ["vocab_of_patients.txt", "vocabulary_counts.json", "churn.model"]


def stored(model):
    return set(Manifest.read(Path(model, CHECKPOINT)).files)


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    """transformers has a class for it too, so it would run without its code."""
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("code") / "source")
    (folder / "net.py").write_text(CODE)
    (folder / "parts.py").write_text("MARK = 'OWN_CODE_RAN'\n")
    edit(folder / "config.json", auto_map={"AutoConfig": "net.Config"})
    for name in PRIVATE:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    return folder


@pytest.fixture
def ran(monkeypatch):
    """Whether the code has run since the last call."""
    import os

    monkeypatch.setenv("OWN_CODE_RAN", "")
    return lambda: bool(os.environ.pop("OWN_CODE_RAN", ""))


@pytest.fixture
def model(saved, source):
    return saved(source, trust_remote_code=True)


def test_only_the_modules_that_it_needs_are_stored(model, saved, tiny):
    assert stored(model) - stored(saved(tiny())) == {"net.py", "parts.py"}


def test_a_vocabulary_that_its_code_names_is_not_lost_unasked(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    (folder / "parts.py").write_text("MARK, WORDS = 'OWN_CODE_RAN', 'vocab_of_patients.txt'")
    with pytest.raises(stoker.SettingsError, match=r"include=\['vocab_of_patients.txt'\]"):
        stoker.save_model(folder, tmp_path / "model", trust_remote_code=True)


def test_named_files_are_stored_and_stay_when_it_is_logged_again(model, source, tmp_path):
    options = {"trust_remote_code": True, "pip_requirements": []}
    stoker.save_model(source, tmp_path / "one", include=["*.csv", Path("2024_run")], **options)
    stoker.save_model(tmp_path / "one", tmp_path / "two", **options)
    assert stored(tmp_path / "two") - stored(model) == {"patients.csv", "2024_run/config.json"}
    for name, words in (("absent.csv", "no visible file"), ("../other", "outside its folder")):
        with pytest.raises(stoker.StokerError, match=words):
            stoker.save_model(source, tmp_path / "three", include=name, **options)


@pytest.mark.parametrize("version", [3, 4])
def test_each_door_needs_the_callers_consent(model, tiny, tmp_path, ran, version):
    model = shutil.copytree(model, tmp_path / "model")
    if version == 3:
        as_format(model, 3, settings={"trust_remote_code": True})
    adapter, again = write_adapter(tmp_path / "adapter", tiny()), tmp_path / "again"
    ran()
    for attempt in (
        lambda: stoker.plan(model),
        lambda: stoker.load_model(model),
        lambda: open_model(model),
        lambda: stoker.RayPredictor(model),
        lambda: stoker.save_model(model, again),
        lambda: stoker.save_model(adapter, again, base=model),
        lambda: stoker.save_model(adapter, again, base=model, merge=False),
        lambda: stoker.plan(tiny(), draft_model=model),
    ):
        with pytest.raises(stoker.SettingsError, match="trust_remote_code=True"):
            attempt()
    assert not ran()
    assert stoker.plan(model, trust_remote_code=True).fits
    assert ran()


def test_a_deployment_copies_all_that_the_code_of_a_base_may_read(source, tiny, saved, tmp_path):
    base = shutil.copytree(source, tmp_path / "base")
    (base / "data" / "en").mkdir(parents=True)
    (base / "data" / "en" / "words.txt").write_text("kept")
    adapter = write_adapter(tmp_path / "adapter", tiny())
    logged = saved(adapter, base=base, merge=False, trust_remote_code=True)
    (folder := Folder(tmp_path / "web")).path.mkdir()
    build_release(folder, None, {None: str(logged)}, {}, {})
    assert [path.read_text() for path in folder.releases.glob("*/data/en/words.txt")] == ["kept"]


def test_mlmodel_cannot_give_consent(model, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    described = mlflow.models.Model.load(model)
    described.flavors["stoker"]["settings"]["trust_remote_code"] = True
    described.save(model / "MLmodel")
    assert LoggedModel(str(model), tmp_path).flavors["stoker"]["settings"] == {}
    result = CliRunner().invoke(main, ["container", str(model), str(tmp_path / "o"), "--name=a"])
    assert result.exit_code == 2 and "trust_remote_code" in result.output


def test_loading_a_pyfunc_is_consent_unless_it_says_otherwise(model, ran, monkeypatch):
    ran()
    with pytest.raises(stoker.SettingsError, match="trust_remote_code=True"):
        mlflow.pyfunc.load_model(model, model_config={"trust_remote_code": False})
    assert not ran()
    mlflow.pyfunc.load_model(model).unwrap_python_model().close()
    assert ran()
    task = SimpleNamespace(resources=dict, stageId=lambda: 0)
    monkeypatch.setattr(spark_worker, "current_task", lambda: task)
    monkeypatch.setattr(spark_worker, "_loaded", {})
    spark_worker.make_lender(Path(model, CHECKPOINT), {})().close()
    assert ran()


def test_a_model_that_was_logged_without_its_code_runs_without_it(saved, source, tiny, monkeypatch):
    assert answer(saved(tiny(), trust_remote_code=True))  # it has none, and needs no consent
    monkeypatch.setenv("STOKER_TRUST_REMOTE_CODE", "true")
    assert answer(saved(source)) == answer(saved(tiny()))


def test_registering_plans_it_only_with_consent(model, tracking, ran):
    ran()
    assert "--trust-remote-code" in stoker.register_model(model, "own").description
    assert not ran()
    assert "stoker_plan" in stoker.register_model(model, "own", trust_remote_code=True).tags


def test_one_stored_in_format_4_gives_its_answers(tmp_path):
    expected = read(unpack("format-4", tmp_path) / "expected.json")["own-code"]
    with stoker.load_model(tmp_path / "own-code", trust_remote_code=True) as model:
        assert model.predict("Hello").to_dict("records") == expected


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("config.json", {"attn_implementation": "org/kernel"}, "code from the Hub"),
        ("config.json", {"text_config": {"_attn_implementation": "a/b"}}, "code from the Hub"),
        ("tokenizer_config.json", {"vocab": "elsewhere.txt"}, "outside its folder"),
    ],
)
def test_a_config_cannot_name_a_kernel_or_a_file(saved, tiny, tmp_path, name, change, words):
    edit_stored(model := shutil.copytree(saved(tiny()), tmp_path / "model"), name, **change)
    for attempt in (stoker.load_model, stoker.plan, lambda _: stoker.plan(model / CHECKPOINT)):
        with pytest.raises(stoker.CheckpointError, match=words):
            attempt(model)


def test_an_adapter_cannot_name_a_module_to_import(tiny, tmp_path):
    config = {"peft_type": "LORA", "megatron_config": {"a": 1}, "megatron_core": "json"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(stoker.CheckpointError, match="megatron_config"):
        stoker.save_model(tmp_path, tmp_path / "model", base=tiny())
