"""Fetching from the Hub, from its mirrors, and from its cache."""

import hashlib
import shutil

import huggingface_hub
import mlflow
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import mlflow_stoker as stoker
from mlflow_stoker.resolve import hub
from tests.support.hub import COMMIT, mock_hub
from tests.support.internals import open_model
from tests.support.sources import TEXTS, answer, edit, vectors, write_embedder
from tests.support.tiny import byte_tokenizer, tiny_model

OTHER = "b" * 40
MIRRORS = {  # how each behaves, and the revision that can be known through it
    "the Hub": ({}, COMMIT),
    "info 401": ({"info": 401}, COMMIT),
    "info 403": ({"info": 403}, COMMIT),
    "info 404": ({"info": 404}, COMMIT),
    "no sha": ({"omits": "sha"}, COMMIT),
    "no siblings": ({"omits": "siblings"}, COMMIT),
    "no tree": ({"tree": 404}, COMMIT),
    "files only": ({"info": 404, "tree": 404, "bare_404": True, "main_only": True}, COMMIT),
    "another commit": ({"file_commit": lambda _: OTHER, "unlisted": ["modules.json"]}, OTHER),
    "a commit a file": (
        {"file_commit": lambda name: hashlib.sha1(name.encode()).hexdigest()},
        None,
    ),
    "no real commit": ({"file_commit": lambda _: "master"}, None),
}


@pytest.fixture(scope="module")
def embedder(tiny, tmp_path_factory):
    return write_embedder(tiny("bert", template=None), tmp_path_factory.mktemp("st") / "embedder")


@pytest.fixture(scope="module")
def expected(embedder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(embedder), device="cpu").encode(TEXTS)


@pytest.fixture
def mirror(monkeypatch, tmp_path, tiny, embedder):
    with mock_hub(monkeypatch, tmp_path / "cache") as mirror:
        mirror.repositories = {"decoder": tiny(), "embedder": embedder}
        yield mirror


@pytest.fixture
def fetched(tmp_path_factory):
    """fetched(name): the revision of a Hub id, and its files' contents."""

    def fetch(name, revision=None, **options):
        folder = tmp_path_factory.mktemp("fetched")
        options = {"config_only": False, "code": False} | options
        return hub.fetch(name, revision, folder, **options), contents(folder)

    return fetch


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}


def go_offline():
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # mock_hub puts it back


def pair(name, auto=transformers.AutoModel):
    return auto.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("kind", MIRRORS)
def test_a_model_is_fetched_logged_and_scored_through_each_mirror(
    mirror, tracking, fetched, tiny, expected, kind
):
    behaviour, revision = MIRRORS[kind]
    vars(mirror).update(behaviour)
    info = stoker.log_model("org/embedder")
    assert info.flavors["stoker"]["source"]["revision"] == revision
    np.testing.assert_allclose(vectors(info.model_uri), expected, atol=1e-5)
    assert fetched("org/decoder") == (revision, contents(tiny()))


@pytest.mark.parametrize("kind", ["the Hub", "files only", "another commit"])
def test_what_we_fetched_works_offline_and_in_an_outage(mirror, fetched, logs, kind):
    vars(mirror).update(MIRRORS[kind][0])
    names = ("org/decoder", "org/embedder")
    online = [fetched(name) for name in names]
    for status in (429, 503):
        mirror.refuses = {"*": status}
        assert [fetched(name) for name in names] == online
    go_offline()
    assert [fetched(name) for name in names] == online
    assert any("Using the cached org/decoder" in line for line in logs)
    assert pair("org/decoder", transformers.AutoModelForCausalLM)[0].config.model_type == "llama"


def test_offline_the_newest_commit_that_was_fetched_is_used(mirror, fetched, tiny):
    pair("org/decoder", transformers.AutoModelForCausalLM)
    mirror.commit, mirror.repositories["decoder"] = OTHER, tiny(seed=1)
    fetched("org/decoder")
    go_offline()
    assert fetched("org/decoder") == (OTHER, contents(tiny(seed=1)))
    assert fetched("org/decoder", COMMIT) == (COMMIT, contents(tiny()))


@pytest.mark.parametrize("outage", ["offline", 429])
def test_a_cache_that_transformers_half_filled_is_refused_by_the_missing_file(
    mirror, fetched, tiny, tmp_path, outage
):
    in_memory = pair("org/embedder")
    pair("org/decoder", transformers.AutoModelForCausalLM)
    go_offline() if outage == "offline" else mirror.refuses.update({"*": outage})
    for attempt in (
        lambda: stoker.save_model("org/embedder", tmp_path / "model"),
        lambda: stoker.save_model(in_memory, tmp_path / "model"),
        lambda: stoker.save_model("org/decoder", tmp_path / "model", task="feature-extraction"),
        lambda: stoker.plan("org/embedder"),
    ):
        with pytest.raises(stoker.CheckpointError, match=r"may have a modules\.json.*snapshots"):
            attempt()
    assert fetched("org/decoder") == (COMMIT, contents(tiny()))  # to generate, that is all it needs


def test_a_cache_that_a_plan_half_filled_is_refused(mirror, fetched):
    stoker.plan("org/decoder")
    assert not {"model.safetensors", "tokenizer.json"} & set(mirror.downloads)
    go_offline()
    with pytest.raises(stoker.CheckpointError, match=r"may have a tokenizer\.json"):
        fetched("org/decoder")


def test_a_whole_download_works_offline(mirror, fetched, tiny):
    mirror.repositories["plain"] = tiny("bert", template=None)
    huggingface_hub.snapshot_download("org/plain")
    go_offline()
    assert fetched("org/plain") == (COMMIT, contents(tiny("bert", template=None)))


@pytest.mark.parametrize("name", ["modules.json", "pool/config.json", "head/model.safetensors"])
@pytest.mark.parametrize("status", [403, 404])
def test_a_listed_file_that_a_mirror_withholds_is_named(mirror, fetched, name, status):
    mirror.refuses = {name: status}
    with pytest.raises(stoker.CheckpointError, match=name):
        fetched("org/embedder")


def test_a_pair_whose_pooling_fails_to_download_is_refused(mirror, tmp_path):
    in_memory = pair("org/embedder")
    mirror.refuses = {"pool/config.json": 400}
    with pytest.raises(stoker.CheckpointError, match=r"download of pool/config\.json"):
        stoker.save_model(in_memory, tmp_path / "model")


def test_a_commit_that_was_asked_for_is_never_replaced(mirror, fetched):
    mirror.file_commit = lambda _: OTHER
    with pytest.raises(stoker.CheckpointError, match=f"at revision {COMMIT}, the Hub sent {OTHER}"):
        fetched("org/decoder", COMMIT)


def test_a_pair_from_a_hub_id_keeps_its_dense_module(mirror, expected, tmp_path):
    stoker.save_model(pair("org/embedder"), tmp_path / "model")
    np.testing.assert_allclose(vectors(tmp_path / "model"), expected, atol=1e-5)
    source = mlflow.models.Model.load(tmp_path / "model").flavors["stoker"]["source"]
    assert source["name"] == "org/embedder"


@pytest.mark.parametrize("layout", ["stray adapter", "pickle", "shards", "named", "code"])
def test_each_layout_is_served_and_saved_without_a_listing(mirror, saved, tiny, tmp_path, layout):
    folder, settings = shutil.copytree(tiny(), tmp_path / "repository"), {}
    weights = folder / "model.safetensors"
    if layout == "stray adapter":
        (folder / "adapter_model.bin").write_bytes(b"left over")
    elif layout == "pickle":
        torch.save(load_file(weights), folder / "pytorch_model.bin")
        weights.unlink()
    elif layout == "shards":
        weights.unlink()
        tiny_model().save_pretrained(folder, max_shard_size="100KB")
    elif layout == "named":
        weights.rename(folder / "best.safetensors")
        shutil.copy(tiny(seed=1) / "model.safetensors", weights)
        edit(folder / "config.json", transformers_weights="best.safetensors")
    else:
        (folder / "parts.py").write_text("from transformers import LlamaForCausalLM as Base\n")
        (folder / "net.py").write_text("from .parts import Base\nclass Net(Base): pass\n")
        edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "net.Net"})
        settings = {"trust_remote_code": True}
    if layout != "stray adapter":
        vars(mirror).update(MIRRORS["files only"][0])
    mirror.repositories["odd"] = folder
    stoker.save_model("org/odd", tmp_path / "model", **settings)
    with open_model("org/odd", **settings) as served:
        text = served.predict("Hello", {"max_tokens": 8, "ignore_eos": True}).text[0]
    assert text == answer(tmp_path / "model", **settings) == answer(saved(tiny()))
    assert "adapter_model.bin" not in mirror.downloads


def test_an_adapter_and_its_base_are_both_fetched(mirror, tmp_path):
    import peft

    base, _ = pair("org/decoder", transformers.AutoModelForCausalLM)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    (tuned := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "adapter")
    mirror.repositories["adapter"] = tmp_path / "adapter"
    vars(mirror).update(MIRRORS["files only"][0])
    stoker.save_model("org/adapter", tmp_path / "fetched")
    stoker.save_model((tuned, byte_tokenizer()), tmp_path / "given")
    assert answer(tmp_path / "fetched") == answer(tmp_path / "given")
    source = mlflow.models.Model.load(tmp_path / "fetched").flavors["stoker"]["source"]
    assert source["base"] == f"org/decoder@{COMMIT}"
