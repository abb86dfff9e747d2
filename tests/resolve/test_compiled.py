"""What logging stores of a model's spec, config and tokenizer, so that a start need not read them
with transformers' modelling code."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download

import mlflow_stoker as stoker
from mlflow_stoker.model_info.checkpoint import FOLDER, SPEC, Checkpoint, Head
from mlflow_stoker.model_info.compiled import spec_of, write_spec
from mlflow_stoker.model_info.engine_config import create_engine_config
from mlflow_stoker.model_info.meta_model import read_spec
from mlflow_stoker.model_info.stored_tokenizer import store_tokenizer
from mlflow_stoker.preprocess.tokenizer import copy_backend
from mlflow_stoker.resolve import checksums, files
from mlflow_stoker.resolve.manifest import CHECKPOINT, Manifest
from mlflow_stoker.resolve.resolver import Resolver
from tests.support.families import CONTINUOUS, ENCODER, FAMILIES, GENERATE, tiny_config
from tests.support.tiny import byte_tokenizer

USUAL = ("llama", "gemma4_text", "jamba", "deepseek_v3", "t5", "bert")
TEXTS = [
    " Ünï  côde ﬁ①, it's 12345!\n\t日本語 😀 ",
    "a <mask> [MASK] <extra_id_0></s><|im_end|> b",
    *(start + mark * count for start in ("", "1") for mark in "a.0-=*" for count in range(1, 30)),
]


@pytest.fixture
def model(saved, tiny, tmp_path):
    return Path(shutil.copytree(saved(tiny()), tmp_path / "model"))


def edit_spec(model, change):
    """With new checksums, as another release might have written it."""
    folder = model / CHECKPOINT
    content = json.loads((folder / SPEC).read_text())
    change(content)
    (folder / SPEC).write_text(json.dumps(content))
    manifest = Manifest.read(folder)
    sizes = manifest.files | {SPEC: (folder / SPEC).stat().st_size}
    replace(manifest, files=sizes, checksums=checksums.compute(folder, sizes)).write(folder)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in USUAL else pytest.mark.slow)
        for kind, family in FAMILIES.items()
        if family.path in (CONTINUOUS, GENERATE, ENCODER)
    ],
)
def test_the_stored_spec_and_config_are_those_that_are_read(kind, tmp_path):
    head = Head.CLASSIFY if FAMILIES[kind].path == ENCODER else Head.GENERATE
    tiny_config(kind).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    plain = Checkpoint(tmp_path)
    stored = Checkpoint(tmp_path, compiled=write_spec(plain, head))
    assert spec_of(stored, head) == read_spec(plain, head)
    for name in ("model_type", "is_encoder_decoder", "id2label", "vision_config", "is_causal"):
        assert getattr(stored.config, name, "absent") == getattr(plain.config, name, "absent")
    assert stored.config.get_text_config().vocab_size == plain.config.get_text_config().vocab_size
    assert "stock_config" not in vars(stored)
    assert stored.config.return_dict == plain.config.return_dict  # which is not stored


def assert_same_tokenizer(ours, theirs):
    options = {"return_offsets_mapping": True, "return_special_tokens_mask": True}
    for inputs in ([TEXTS], [TEXTS, TEXTS[::-1]]):
        assert ours(*inputs, **options) == theirs(*inputs, **options)
    ids = theirs(TEXTS).input_ids
    assert [each.ids for each in copy_backend(ours).encode_batch(TEXTS)] == ids
    assert copy_backend(ours).get_added_tokens_decoder() == theirs.added_tokens_decoder
    for skip in (False, True):
        assert ours.decode(ids, skip) == theirs.decode(ids, skip)
    for name in ("special_tokens_map", "all_special_ids", "model_input_names", "padding_side"):
        assert getattr(ours, name) == getattr(theirs, name)
    if theirs.chat_template:
        turns = [{"role": "user", "content": TEXTS[0]}]
        assert ours.apply_chat_template(turns) == theirs.apply_chat_template(turns)


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",  # its class builds another pipeline than its file's
        "sentence-transformers/all-MiniLM-L6-v2",
        "google-t5/t5-small",  # whose scores tie in a run of one character
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "distilbert/distilgpt2",
                "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
                "facebook/bart-large-cnn",
                "google/flan-t5-small",
                "sentence-transformers/all-mpnet-base-v2",
            )
        ),
    ],
)
def test_the_stored_tokenizer_is_the_one_that_its_class_builds(name, tmp_path):
    patterns = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.txt"]
    source = Path(snapshot_download(name, allow_patterns=patterns))
    for file in files.select(files.list_files(source), patterns):
        shutil.copy(source / file, tmp_path)
    (tmp_path / FOLDER).mkdir()
    facts = store_tokenizer(Checkpoint(tmp_path).tokenizer, tmp_path)
    assert [*(tmp_path / FOLDER).iterdir()] == [tmp_path / facts.file] * (FOLDER in facts.file)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert_same_tokenizer(facts.open(tmp_path), theirs)
    bare = facts.open_bare(tmp_path)
    assert [each.ids for each in copy_backend(bare).encode_batch(TEXTS)] == theirs(TEXTS).input_ids
    assert bare[1:] == tuple(getattr(theirs, name) for name in bare._fields[1:])


def test_a_tokenizers_options_and_own_special_tokens_are_kept(tmp_path):
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().backend_tokenizer,
        eos_token="</s>",
        turn_token="<turn>",
        extra_special_tokens=["<mask>"],
        padding_side="left",
        chat_template={"default": "{{ turn_token + messages[0].content }}", "tool_use": "tools"},
    )
    (tmp_path / FOLDER).mkdir()
    assert_same_tokenizer(store_tokenizer(theirs, tmp_path).open(tmp_path), theirs)


@pytest.mark.parametrize("kind", ["CodeGenTokenizer", "CLIPTokenizer", "ByT5Tokenizer"])
def test_a_tokenizer_with_behaviour_of_its_own_is_left_to_its_class(kind, tmp_path):
    (tmp_path / FOLDER).mkdir()
    assert store_tokenizer(getattr(transformers, kind)(), tmp_path) is None
    assert not [*(tmp_path / FOLDER).iterdir()]


def test_only_a_logged_model_as_it_lies_is_compiled(saved, tiny):
    path = saved(tiny("bert"))
    with Resolver() as resolver:
        assert resolver.resolve(path).checkpoint.compiled == Path(path, CHECKPOINT, FOLDER)
        assert resolver.resolve(Path(path, CHECKPOINT)).checkpoint.compiled is None
        assert resolver.resolve(path, pooling="cls").checkpoint.compiled is None
        assert resolver.resolve(path, tokenizer=byte_tokenizer()).checkpoint.compiled is None


def test_another_head_is_read_from_the_model(saved, tiny):
    with Resolver() as resolver:
        checkpoint = resolver.resolve(saved(tiny())).checkpoint
        assert spec_of(checkpoint, Head.EMBED) == read_spec(Checkpoint(tiny()), Head.EMBED)


def test_a_draft_model_is_compiled_with_its_model(saved, tiny):
    with Resolver(config_only=True) as resolver:
        model = resolver.resolve(saved(tiny(), draft_model=str(tiny())))
        config = create_engine_config(model.checkpoint, Head.GENERATE, model.settings)
    assert config.draft.checkpoint.compiled
    assert "stock_config" not in vars(model.checkpoint)


def test_logging_again_copies_nothing_that_was_compiled(model):
    assert not files.select(
        files.list_included(Checkpoint(model / CHECKPOINT), ["**/*"]), ["compiled/*"]
    )


def test_a_folder_of_another_version_is_ignored(model):
    expected = stoker.plan(model).max_context
    edit_spec(model, lambda content: content.update(version=2, spec=None, facts=None))
    with Resolver() as resolver:
        assert resolver.resolve(model).checkpoint.compiled is None
    assert stoker.plan(model).max_context == expected


@pytest.mark.parametrize("name", [SPEC, "config.json"])
def test_a_plan_refuses_an_edit_that_the_spec_would_hide(model, name):
    path = model / CHECKPOINT / name
    path.write_text(path.read_text().replace("llama", "gemma"))
    with pytest.raises(stoker.CheckpointError, match=f"{name} is damaged or altered"):
        stoker.plan(model)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("spec", None),
        ("spec.footprint.hidden", 0),
        ("spec.footprint.units", []),
        ("spec.footprint.dtype", "float8"),
        ("spec.footprint.path", "other"),
        ("spec.layers.0.key_heads", -1),
        ("spec.inputs.vocabulary", 2**70),
        ("facts.config.values.vocab_size", "many"),
        ("facts.tokenizer.file", "../tokenizer.json"),
        ("facts.tokenizer.options.gguf_file", "model.gguf"),
    ],
)
def test_a_bad_value_is_refused(model, place, value):
    def change(content):
        *outer, last = (int(key) if key.isdigit() else key for key in place.split("."))
        for key in outer:
            content = content[key]
        content[last] = value

    edit_spec(model, change)
    with pytest.raises(stoker.CheckpointError, match=SPEC):
        stoker.plan(model)
