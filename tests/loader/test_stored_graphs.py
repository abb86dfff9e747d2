"""A graph that logging stored gives the bits of one that a load records, and is only data."""

import gc
import json
import random
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import mlflow_stoker as stoker
from mlflow_stoker.api.scorer import Scorer
from mlflow_stoker.catalog import task_named
from mlflow_stoker.engine.step import EncodeBatch
from mlflow_stoker.loader import compiling
from mlflow_stoker.loader.compiling import write_graphs
from mlflow_stoker.model_info.checkpoint import Checkpoint
from mlflow_stoker.model_info.compiled import write_spec
from mlflow_stoker.model_info.engine_config import create_engine_config
from mlflow_stoker.settings import Settings
from tests.support.engine import logprobs, random_prompts, report_of, runner_of, running, scorer_in
from tests.support.families import CONTINUOUS, ENCODER, FAMILIES, write_family
from tests.support.tiny import write_tiny

PROMPTS = random_prompts([3, 19, 40], shared=5)
GRAPH, CONSTANTS = "compiled/graph-float32.json", "compiled/constants.safetensors"
QUICK = "llama", "gpt2", "gpt_oss", "deepseek_v3", "jamba", "t5", "bert", "deberta-v2"
COMPILED = [kind for kind, family in FAMILIES.items() if family.path in (CONTINUOUS, ENCODER)]


def task_of(kind):
    return "text-classification" if FAMILIES[kind].path == ENCODER else "text-generation"


def compile_in_place(folder, task="text-generation", **settings):
    checkpoint, head = Checkpoint(folder), task_named(task).head
    write_spec(checkpoint, head)
    write_graphs(checkpoint, head, Settings.of(settings))
    return folder


def stored(folder, task="text-generation", **settings):
    """Below the checksums."""
    kind, checkpoint = task_named(task), Checkpoint(folder, compiled=folder / "compiled")
    config = create_engine_config(checkpoint, kind.head, Settings.of(settings))
    return closing(Scorer.start(config, kind, kind.Params(), "test"))


def bits(scorer):
    if report_of(scorer).path == "encode":
        return runner_of(scorer).execute(EncodeBatch.of(PROMPTS)).values.tobytes()
    return logprobs(scorer_in(scorer), PROMPTS, 6)


def assert_same_bits(folder, task="text-generation", **settings):
    with stored(folder, task, **settings) as scorer, running(folder, task, **settings) as recorded:
        assert report_of(scorer).stored
        assert (report_of(recorded).compiled, report_of(recorded).stored) == (True, False)
        assert bits(scorer) == bits(recorded)


@pytest.mark.parametrize(
    "kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in COMPILED]
)
def test_each_family(tmp_path, kind, logs):
    write_family(tmp_path, kind)
    compile_in_place(tmp_path, task_of(kind))
    assert not [line for line in logs if "No graph is stored" in line]
    for dtype in ("float32", "bfloat16"):
        assert_same_bits(tmp_path, task_of(kind), dtype=dtype)
    # Matrices are views of the checkpoint's, but for those that absorb a latent.
    copies = [t.shape for t in load_file(tmp_path / CONSTANTS).values() if t.dim() == 2]
    assert (64, 64) not in copies


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"quantization": "int8"}),
        ("mixtral", {"quantization": "nf4"}),
        ("bert", {"task": "feature-extraction"}),
    ],
)
def test_a_logged_model_runs_its_stored_graph(tiny, saved, kind, settings):
    path = Path(saved(tiny(kind), **settings))
    task, folder = settings.get("task", "text-generation"), path / "artifacts/checkpoint"
    with stoker.load_model(path) as model, running(folder, task) as recorded:
        assert report_of(model).stored
        assert bits(model) == bits(recorded)


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("mixtral"), tmp_path_factory.mktemp("stored") / "model")
    return compile_in_place(folder, dtype="float32")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit(folder, change):
    data = json.loads((folder / GRAPH).read_text())
    change(data)
    (folder / GRAPH).write_text(json.dumps(data))


def first(data, kind):
    nodes = data["contents"]["graphs"][0]["graph"]["nodes"]
    return next(node for node in nodes if kind in node[0])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dtype": "bfloat16"}, "none was stored for bfloat16"),
        ({"backend": "reference"}, "the backend is reference"),
    ],
)
def test_other_settings_record_a_graph(original, logs, settings, cause):
    with stored(original, **settings) as scorer:
        assert not report_of(scorer).stored
    assert f"Not using a stored graph: {cause}" in logs


def test_a_longer_context_than_was_checked_records_a_graph(folder):
    edit(folder, lambda data: data.update(max_context=20))
    with stored(folder, max_context=21) as scorer:
        assert (report_of(scorer).stored, report_of(scorer).compiled) == (False, True)


def test_a_graph_that_misses_its_probe_is_recorded_again(folder, logs):
    edit(
        folder,
        lambda d: first(d, "Attention")[0]["Attention"]["options"]["AttentionOptions"].update(
            scale=9.0
        ),
    )
    with stored(folder) as scorer, running(folder) as recorded:
        assert not report_of(scorer).stored
        assert bits(scorer) == bits(recorded)
    assert any("stored graph is recorded again" in line for line in logs)


DAMAGE = {
    "code": lambda d: first(d, "Pointwise").__setitem__(0, {"Torch": {"name": "eval"}}),
    "function": lambda d: first(d, "Pointwise")[0]["Pointwise"].update(function="__import__"),
    "a later value": lambda d: first(d, "Linear")[1].__setitem__(0, 200),
    "negative layer": lambda d: first(d, "Store")[0]["Store"].update(layer=-1),
    "missing layer": lambda d: first(d, "Store")[0]["Store"].update(layer=2),
    "wrapped count": lambda d: first(d, "TopK")[0]["TopK"].update(groups=2**32 + 1),
    "view past the end": lambda d: d["matrices"][0]["values"].__setitem__(4, 1),
    "view before the start": lambda d: d["matrices"][0]["values"].__setitem__(4, -1),
    "width": lambda d: d["contents"]["graphs"][0]["graph"]["values"][5].__setitem__(0, 4096),
    "cache": lambda d: d["contents"]["layers"][0]["AttentionLayer"].update(heads=2**20),
    "no probe": lambda d: d["contents"].pop("outputs"),
    "no header": lambda d: d.pop("conditions"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_graph_that_is_out_of_range_is_refused(folder, damage):
    edit(folder, DAMAGE[damage])
    with pytest.raises(stoker.CheckpointError, match="json is damaged or out of range"):
        stored(folder)


def test_columns_that_do_not_exist_are_refused(folder):
    constants = {key: own.clone() for key, own in load_file(folder / CONSTANTS).items()}
    save_file(
        {k: t + 999 if t.dtype == torch.int64 else t for k, t in constants.items()},
        folder / CONSTANTS,
    )
    with pytest.raises(stoker.CheckpointError, match="damaged or out of range"):
        stored(folder)


def places_of_numbers(data):
    for key, each in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(each, dict | list):
            yield from places_of_numbers(each)
        elif type(each) is int:
            yield data, key


@pytest.mark.parametrize("count", [20, pytest.param(1500, marks=pytest.mark.slow)])
def test_any_changed_number_is_refused_or_harmless(original, folder, count):
    """A crash in a kernel would end this process."""
    choose, text, refused = random.Random(count), (original / GRAPH).read_text(), 0
    for _ in range(count):
        own, key = choose.choice([*places_of_numbers(data := json.loads(text))])
        own[key] = choose.choice(
            [0, -1, own[key] + 1, own[key] - 1, 2 * own[key], 2**20, 0.5, None]
        )
        (folder / GRAPH).write_text(json.dumps(data))
        try:
            with stored(folder) as scorer:
                assert len(bits(scorer)) == len(PROMPTS)
        except stoker.CheckpointError:
            refused += 1
    assert refused > count / 2


@pytest.mark.parametrize("name", [GRAPH, CONSTANTS])
def test_the_checksums_cover_it(tiny, saved, tmp_path, name):
    path = shutil.copytree(saved(tiny()), tmp_path / "model") / "artifacts/checkpoint" / name
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    with pytest.raises(stoker.CheckpointError, match=f"{name} is damaged or altered"):
        stoker.load_model(tmp_path / "model")


def test_a_model_that_does_not_fit_this_host_is_logged_without(tiny, saved):
    path = Path(saved(tiny(), max_memory="1MiB"))
    assert not [*path.rglob("graph-*")]
    with stoker.load_model(path, max_memory="8GiB") as model:
        assert (report_of(model).stored, report_of(model).compiled) == (False, True)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("_CONSTANT_BYTES", -(10**6), "converted as they are read"),
        ("_LARGEST", 1, "its weights take over"),
        ("run_probe", None, "TypeError"),
    ],
)
def test_logging_does_without_a_graph_that_it_cannot_store(
    tiny, tmp_path, monkeypatch, logs, name, value, cause
):
    monkeypatch.setattr(compiling, name, value)
    folder = compile_in_place(shutil.copytree(tiny(), tmp_path / "model"))
    assert not [*folder.glob("compiled/graph-*"), *folder.glob(CONSTANTS)]
    assert any("No graph is stored" in line and cause in line for line in logs)


def tensor_bytes():
    """Of the matrices and tables that this process holds."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter))
    return Counter({each.data_ptr(): each.nbytes for each in tensors if each.is_cpu})


@pytest.mark.parametrize("start", [running, stored])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("llama", {"quantization": "int8"}), ("gemma2", {"dtype": "bfloat16"})],
)
def test_a_tied_table_is_held_once_as_planned(tmp_path, start, kind, settings):
    write_tiny(tmp_path, kind, dtype="bfloat16", tie_word_embeddings=True, vocab_size=2**15)
    folder = tmp_path / "model/artifacts/checkpoint"
    stoker.save_model(tmp_path, tmp_path / "model", **settings)
    before, table = tensor_bytes(), 2**15 * 64 * 2
    with start(folder, **settings) as scorer:
        bits(scorer)
        held = [size for at, size in tensor_bytes().items() if at not in before]
        assert report_of(scorer).compiled and held.count(table) == 1
        assert 1.5 * table < scorer.plan.devices[0].weights < 1.7 * table  # with its prefilter
