"""What `log_model` takes beside a source's name: objects, a tokenizer, and MLflow's records."""

import shutil

import mlflow
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import mlflow_stoker as stoker
from tests.support.sources import TEXTS, answer, vectors, write_embedder
from tests.support.tiny import byte_tokenizer


def test_a_model_is_logged_with_its_tokenizer_alias_and_records(tiny, saved, tracking, logs):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    prompt = mlflow.genai.register_prompt("greeting", "Hello {{name}}")
    with pytest.raises(stoker.SettingsError, match="Give `tokenizer`"):
        stoker.log_model(model)
    with pytest.raises(stoker.SettingsError, match="registered_model_name"):
        stoker.log_model(tiny(), alias="champion")
    with mlflow.start_run() as run:
        info = stoker.log_model(
            model,
            tokenizer=byte_tokenizer(),
            registered_model_name="triage",
            alias="champion",
            params={"rate": 0.1, "max_tokens": 3},
            step=7,
            prompts=[prompt.uri],
        )
    assert answer("models:/triage@champion") == answer(saved(tiny()))
    assert mlflow.get_logged_model(info.model_id).params == {"rate": "0.1", "max_tokens": "3"}
    assert mlflow.get_run(run.info.run_id).outputs.model_outputs[0].step == 7
    assert info.prompts == [prompt.uri]
    assert any("To make max_tokens the model's defaults" in message for message in logs)


def test_a_folder_is_given_a_tokenizer_and_left_as_it_is(tiny, saved, tmp_path):
    without = shutil.ignore_patterns("tokenizer*", "chat_template*")
    bare = shutil.copytree(tiny(), tmp_path / "bare", ignore=without)
    before = sorted(bare.iterdir())
    assert answer(saved(bare, tokenizer=str(tiny()))) == answer(saved(tiny()))
    assert sorted(bare.iterdir()) == before
    stoker.save_model(tiny(), tmp_path / "model", tokenizer=byte_tokenizer(template=None))
    assert answer(tmp_path / "model") == answer(saved(tiny(template=None)))
    with pytest.raises(stoker.SettingsError, match="`tokenizer` should be"):
        stoker.save_model(tiny(), tmp_path / "other", tokenizer=3)


@pytest.mark.parametrize(
    ("auto", "override"),
    [
        ("AutoModel", {"tokenizer": byte_tokenizer()}),
        ("AutoModel", {"pooling": "cls"}),
        ("AutoModelForSequenceClassification", {"labels": ["no", "yes"]}),
    ],
)
def test_an_override_keeps_included_files_at_any_depth(tiny, tmp_path, auto, override):
    source = shutil.copytree(tiny("bert", auto=auto, num_labels=2), tmp_path / "source")
    for folder in (source / "data", tmp_path / "elsewhere"):
        (folder / "a" / "b").mkdir(parents=True)
        (folder / "a" / "b" / "words.txt").write_text("kept")
    (source / "linked").symlink_to(tmp_path / "elsewhere")
    include = ["data/**/*.txt", "linked"]
    stoker.save_model(source, tmp_path / "model", include=include, **override)
    for name in ("data", "linked"):
        assert (tmp_path / f"model/artifacts/checkpoint/{name}/a/b/words.txt").read_text() == "kept"


def test_a_sentence_transformer_is_saved_as_it_is_now(tiny, tmp_path):
    folder = write_embedder(tiny("bert"), tmp_path / "source")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    model = SentenceTransformer(str(folder), prompts={"a": "Say "}, default_prompt_name="a")
    model.max_seq_length = 20
    del model[-1]
    stoker.save_model(model, tmp_path / "model")
    np.testing.assert_allclose(vectors(tmp_path / "model"), model.encode(TEXTS), atol=1e-4)
    assert (
        mlflow.models.Model.load(tmp_path / "model").flavors["stoker"]["source"]["license"] == "mit"
    )
    with stoker.load_model(tmp_path / "model") as ours:
        found = np.stack(ours.predict(TEXTS, {"normalize": True}).embedding)
    np.testing.assert_allclose(found, model.encode(TEXTS, normalize_embeddings=True), atol=1e-4)


def test_a_cross_encoder_is_a_ranker(tiny, tmp_path):
    folder = tiny("bert", auto="AutoModelForSequenceClassification", num_labels=1)
    model = CrossEncoder(str(folder), activation_fn=torch.nn.Tanh())
    stoker.save_model(model, tmp_path / "model")
    with stoker.load_model(tmp_path / "model") as ours:
        scores = ours.predict({"query": ["a", "a"], "text": TEXTS}).score.tolist()
    assert scores == pytest.approx(model.predict([("a", text) for text in TEXTS]), abs=1e-4)
