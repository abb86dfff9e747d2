"""What a source says beside its weights is carried over, or refused with what settles it."""

import json
import shutil
import sys
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import mlflow
import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from packaging.requirements import Requirement

import mlflow_stoker as stoker
from mlflow_stoker.api.prompt_registry import with_prompt_text
from mlflow_stoker.cli import main
from mlflow_stoker.flavor import save
from mlflow_stoker.flavor.environment import default_requirements
from mlflow_stoker.flavor.save_spec import SourceOptions, prepare
from tests.support.sources import TEXTS, vectors, write_embedder

CLASSIFIER = {"auto": "AutoModelForSequenceClassification", "num_labels": 3}
TAGGER = {"auto": "AutoModelForTokenClassification", "num_labels": 3}


@pytest.fixture
def save_spec():
    """What would be logged, with nothing written."""

    def make(source, params=None, **options):
        return stack.enter_context(prepare(source, SourceOptions(**options), params or {}))

    with ExitStack() as stack:
        yield make


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(tiny("bert"), id2label={0: "neg", 1: "pos"})
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"])
    peft.get_peft_model(model, config).save_pretrained(folder := tmp_path_factory.mktemp("lora"))
    return folder


def test_an_adapters_labels_are_given_or_missed(adapter, save_spec, tracking, logs):
    save_spec(adapter)
    assert sum("no label names, so its classes are called LABEL_0" in line for line in logs) == 1
    result = CliRunner().invoke(main, ["log", str(adapter), "--label", "neg", "--label", "pos"])
    with stoker.load_model(result.stdout.split()[-1]) as model:
        assert set(model.predict("Hello", {"top_k": 2}).labels[0]) == {"neg", "pos"}
    assert sum("no label names" in line for line in logs) == 1


def test_labels_rename_any_classifier_and_leave_its_folder_alone(tiny, save_spec):
    before = (config := tiny("bert", **CLASSIFIER) / "config.json").read_text()
    found = save_spec(config.parent, labels={2: "c", 0: "a", 1: "b"}).model.checkpoint.config
    assert (found.id2label, found.label2id) == (dict(enumerate("abc")), {"a": 0, "b": 1, "c": 2})
    assert config.read_text() == before
    unordered, from_one = {"a", "b", "c"}, {1: "a", 2: "b", 3: "c"}
    for labels in (["a", "b"], ["a", "a", "b"], "abc", ["a", "b", " "], from_one, unordered):
        with pytest.raises(stoker.SettingsError, match="3 different names"):
            save_spec(config.parent, labels=labels)
    with pytest.raises(stoker.SettingsError, match="only to a classifier"):
        save_spec(tiny(), labels=["a", "b"])


def test_an_embedder_whose_origin_is_gone_needs_its_pooling(tiny, save_spec, tmp_path):
    origin = write_embedder(tiny("bert", template=None), tmp_path / "origin")
    model = transformers.AutoModel.from_pretrained(origin)
    pair = model, transformers.AutoTokenizer.from_pretrained(origin)
    kept = save_spec(origin, pooling="max").model.checkpoint
    assert kept.json("pool/config.json")["pooling_mode"] == "max"
    assert len(kept.json("modules.json")) == 4
    shutil.rmtree(origin)
    with pytest.raises(stoker.CheckpointError, match=r"pooling is unknown.*`pooling`"):
        save_spec(pair)
    assert stoker.plan(pair).fits
    stoker.save_model(pair, tmp_path / "model", pooling="cls", pip_requirements=[])
    with torch.no_grad():
        first = [model(**pair[1](text, return_tensors="pt"))[0][0, 0] for text in TEXTS]
    np.testing.assert_allclose(vectors(tmp_path / "model"), np.stack(first), atol=1e-4)
    with pytest.raises(stoker.SettingsError, match="Unknown `pooling`"):
        save_spec(pair, pooling="first")
    with pytest.raises(stoker.SettingsError, match="only to an embedder"):
        stoker.save_model(tiny(), tmp_path / "other", task="text-generation", pooling="cls")


def test_a_pipeline_answers_as_its_arguments_say(tiny, tmp_path):
    options = {"max_new_tokens": 7, "do_sample": False, "no_repeat_ngram_size": 1}
    options |= {"prefix": "Say {this}: ", "return_full_text": False}
    pipeline = transformers.pipeline("text-generation", str(tiny(template=None)), **options)
    ids = pipeline("Hello", return_full_text=None, return_tensors=True)[0]["generated_token_ids"]
    stoker.save_model(pipeline, tmp_path / "model", pip_requirements=[])
    with stoker.load_model(tmp_path / "model") as model:
        assert model.predict("Hello").text[0] == pipeline.tokenizer.decode(ids[-7:])


@pytest.mark.parametrize(
    ("task", "kind", "arguments", "params"),
    [
        ("text-generation", {}, {}, {}),
        ("text-generation", {}, {"top_p": 0.5}, {"top_p": 0.5, "temperature": 0.7}),
        ("sentiment-analysis", CLASSIFIER, {"top_k": None, "batch_size": 4}, {"top_k": 3}),
        (
            "ner",
            TAGGER,
            {"aggregation_strategy": "max", "stride": 3},
            {"aggregation_strategy": "max", "stride": 3},
        ),
    ],
)
def test_a_pipelines_arguments_become_defaults(tiny, save_spec, task, kind, arguments, params):
    folder = tiny("bert", **kind) if kind else tiny()
    assert save_spec(transformers.pipeline(task, str(folder), **arguments)).params.given() == params


@pytest.mark.parametrize(
    ("task", "kind", "name", "value"),
    [
        ("text-generation", {}, "typical_p", 0.3),
        ("text-classification", CLASSIFIER, "function_to_apply", "none"),
    ],
)
def test_an_argument_that_has_no_place_must_be_dropped(tiny, save_spec, task, kind, name, value):
    folder = tiny("bert", **kind) if kind else tiny()
    pipeline = transformers.pipeline(task, str(folder), **{name: value})
    with pytest.raises(stoker.SettingsError, match=rf"{name}={value!r}.*drop=\['{name}'\]"):
        save_spec(pipeline)
    with pytest.raises(stoker.SettingsError, match="merge=False cannot carry"):
        save_spec(pipeline, merge=False)
    assert save_spec(pipeline, drop=[name]).params.given() == {}
    assert stoker.plan(pipeline).fits


def test_a_registered_prompts_config_and_format_are_defaults(tiny, save_spec, tracking):
    schema = {"type": "object", "properties": {"good": {"type": "boolean"}}}
    wrapped = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": schema}}
    config = {"model_name": "other", "max_tokens": 30, "temperature": 0.5}
    for form in (schema, wrapped):
        uri = mlflow.genai.register_prompt(
            "rate", "Rate {{body}}", response_format=form, model_config=config
        ).uri
        found = save_spec(tiny(), {"template": uri, "temperature": 0}).params
        assert (found.max_tokens, found.temperature) == (30, 0)
        assert json.loads(found.json_schema) == schema
    assert "json_schema" not in with_prompt_text({"template": uri, "choices": ["a", "b"]})

    config = {"stop_sequences": ["."], "reasoning_effort": "low"}
    uri = mlflow.genai.register_prompt("rate", "Rate {{body}}", model_config=config).uri
    with pytest.raises(stoker.SettingsError, match=r"drop=\['reasoning_effort'\]"):
        save_spec(tiny(), {"template": uri})
    assert save_spec(tiny(), {"template": uri}, drop=["reasoning_effort"]).params.stop == ["."]


def test_a_prompts_config_yields_to_a_constraint_that_is_given(tiny, save_spec, tracking):
    config = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 1, "stop_sequences": ["."]}
    uri = mlflow.genai.register_prompt("mood", "Rate {{body}}", model_config=config).uri
    found = save_spec(tiny(), {"template": uri, "choices": ["a", "b"]}).params
    assert found.given() == {"template": "Rate {body}", "choices": ["a", "b"]}
    found = save_spec(tiny(), {"template": uri, "regex": "[1-5]"}).params
    assert (found.temperature, found.stop) == (0.7, None)


def test_a_logged_default_can_be_dropped(saved, tiny, save_spec):
    source = saved(tiny(), template="Rate from 1 to 5: {body}", max_context=64)
    assert save_spec(source).params.template
    assert save_spec(source, drop=["template"]).params.template is None


def test_beside_mlflow_skinny_nothing_that_the_whole_of_mlflow_caps_is_pinned(monkeypatch):
    def needs(name):
        return {each.name for each in map(Requirement, metadata.requires(name)) if not each.marker}

    monkeypatch.setattr(mlflow, "__version__", "3.8.1")
    lines = {each.name: str(each.specifier) for each in map(Requirement, default_requirements())}
    loose = {name for name, specifier in lines.items() if specifier.startswith("<=")}
    assert loose == lines.keys() & needs("mlflow") - needs("mlflow-skinny")
    assert lines["mlflow"] == "==3.8.1"


@pytest.mark.parametrize("name", ["", " ", "org/model", "a:b", "..", "x" * 300, 3])
def test_a_bad_registered_name_is_refused_first(name):
    with pytest.raises(stoker.SettingsError, match="cannot name a registered model"):
        stoker.log_model("./absent", registered_model_name=name)
    with pytest.raises(stoker.SettingsError, match="cannot name a registered model"):
        stoker.register_model("./absent", name)


@pytest.mark.parametrize(
    ("location", "module", "package"),
    [
        ("s3://bucket/a", "boto3", "boto3"),
        ("gs://bucket/a", "google.cloud.storage", "google-cloud-storage"),
        ("wasbs://c@a.invalid/a", "azure.storage.blob", "azure-storage-blob"),
        ("abfss://c@a.invalid/a", "azure.storage.filedatalake", "azure-storage-file-datalake"),
    ],
)
def test_a_store_without_its_client_is_refused_first(
    tracking, monkeypatch, location, module, package
):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delattr(save, "prepare")
    client = mlflow.MlflowClient()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client.create_experiment("far", location))
    client.create_registered_model("far")
    client.create_model_version("far", location)
    for attempt in (
        lambda: stoker.log_model(Path("absent")),
        lambda: stoker.load_model(location),
        lambda: stoker.plan("models:/far/1"),
    ):
        with pytest.raises(stoker.CheckpointError, match=f"pip install {package}"):
            attempt()
