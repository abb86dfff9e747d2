"""LoRA adapters that run beside their base, and are logged without it."""

import json
import shutil
from functools import partial
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file

import mlflow_stoker as stoker
from mlflow_stoker.backends.cpu.matrix import PanelMatrix
from mlflow_stoker.batch.description import describe_job
from mlflow_stoker.cli import main
from mlflow_stoker.deploy.targets import databricks
from mlflow_stoker.deploy.targets.container import write_container
from mlflow_stoker.errors import CheckpointError, InputError, SettingsError
from mlflow_stoker.llm_tasks import Completions
from mlflow_stoker.model_info.quantization.bitsandbytes import quantized_weight
from tests.support.adapters import EIGHT, PROMPT, pefts_text, trained, write_adapter
from tests.support.engine import report_of
from tests.support.internals import scorer_of
from tests.support.ranks import ForkedRanks
from tests.support.servers import server, stock_worker
from tests.support.tiny import byte_tokenizer, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RAW = {"raw": True, "max_tokens": 12}


@pytest.fixture(scope="module")
def eight(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    return {name: write_adapter(folder / name, tiny(), **own) for name, own in EIGHT.items()}


@pytest.fixture(scope="module")
def frame(tiny, eight):
    """Every adapter and the base on one prompt, which the prefix cache must tell apart."""
    rows = [(prompt, name) for prompt in (PROMPT, PROMPT + " and more") for name in (*eight, None)]
    texts = [pefts_text(tiny(), eight.get(name), prompt) for prompt, name in rows]
    assert len(set(texts)) == len(texts)
    return pd.DataFrame(rows, columns=["prompt", "adapter"]).assign(expected=texts)


@pytest.fixture
def ranks(monkeypatch, tmp_path):
    return ForkedRanks(monkeypatch, tmp_path)


def texts(model, frame):
    result = model.predict(frame[["prompt", "adapter"]], RAW)
    assert result.error.isna().all(), result.error.dropna().iloc[0]
    return list(result.text)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"backend": "reference"},
        {"tensor_parallel": 2},
        pytest.param({"tensor_parallel": 4, "backend": "reference"}, marks=pytest.mark.slow),
        {"max_batch_tokens": 7, "kv_cache_memory": "100KB", "max_context": 96},
    ],
    ids=str,
)
def test_rows_of_eight_adapters_and_the_base_give_pefts_tokens(
    tiny, saved, eight, frame, ranks, settings
):
    with stoker.load_model(saved(tiny()), adapters=eight, **settings) as model:
        for _ in range(2):  # the second time from the prefix cache
            assert texts(model, frame) == list(frame.expected)
        report = report_of(model)
        assert report.compiled == ("backend" not in settings)
        exchanges = report.compiled and "tensor_parallel" in settings
        assert report.in_torch == (("all-gather", "all-reduce") if exchanges else ())


@pytest.mark.parametrize(
    ("kind", "targets", "count"),
    [
        ("gpt2", ["c_attn", "c_proj"], 1),
        ("phi3", "all-linear", 2),  # joined projections
        ("gemma2", "all-linear", 1),
        ("mixtral", ["q_proj", "o_proj"], 1),
        ("lfm2", "all-linear", 1),  # a hybrid
        ("deepseek_v3", ["q_b_proj", "kv_a_proj_with_mqa"], 1),
    ],
)
def test_other_kinds_of_block(tiny, saved, ranks, tmp_path, kind, targets, count):
    folder = write_adapter(tmp_path, tiny(kind), target_modules=targets)
    frame = pd.DataFrame({"prompt": PROMPT, "adapter": ["one", None]})
    with stoker.load_model(
        saved(tiny(kind)), adapters={"one": folder}, tensor_parallel=count
    ) as model:
        assert texts(model, frame) == [pefts_text(tiny(kind), each) for each in (folder, None)]


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_over_quantized_weights(tiny, saved, eight, frame, ranks, tmp_path, quantization):
    """PEFT gets the same weights, written out in float32."""
    uri, base = saved(tiny(), quantization=quantization, dtype="float32"), tiny_model()
    read = transformers.AutoModelForCausalLM.from_pretrained(f"{uri}/artifacts/checkpoint")
    for name, module in read.named_modules():
        if weight := quantized_weight(module):
            base.get_submodule(name).weight.data = weight.dequantized(torch.float32)
    for part in (base, byte_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    rows = frame[frame.prompt == PROMPT]
    expected = [pefts_text(tmp_path / "base", eight.get(name)) for name in rows.adapter]
    for settings in ({}, {"backend": "reference"}, {"tensor_parallel": 2}):
        with stoker.load_model(uri, adapters=eight, **settings) as model:
            assert texts(model, rows) == expected, settings


def test_choices_beams_and_echo_are_those_of_the_merged_model(tiny, saved, eight):
    def answers(uri, settings, **adapter):
        with stoker.load_model(uri, **settings) as model:
            chosen = model.predict(PROMPT, adapter | {"choices": ["ab", "ac", "d"]}).scores[0]
            beam = model.predict(PROMPT, adapter | RAW | {"num_beams": 3}).text[0]
            scorer_of(model).task = Completions(scorer_of(model).task.services, "m")
            params = Completions.Params()
            echo = {"prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 0}
            ((_, reply),) = scorer_of(model).score([echo], params.override(adapter))
        return beam, [*np.log(chosen), *reply["choices"][0]["logprobs"]["token_logprobs"][1:]]

    beam, numbers = answers(saved(eight["all"]), {})
    actual = answers(saved(tiny()), {"adapters": eight}, adapter="all")
    assert actual == (beam, pytest.approx(numbers, abs=1e-3))


def test_a_wrong_kernel_gives_way_to_plain_torch(tiny, saved, eight, frame, monkeypatch):
    adapt = PanelMatrix.adapt
    monkeypatch.setattr(PanelMatrix, "adapt", lambda m, pairs, own: adapt(m, pairs[::-1], own))
    with stoker.load_model(saved(tiny()), adapters=eight) as model:
        assert "in its adapters" in model.plan.backend_note
        assert texts(model, frame) == list(frame.expected)


def test_the_plan_counts_them(tiny, eight):
    alone, beside = (stoker.plan(tiny(), adapters=own).devices[0].weights for own in (None, eight))
    tensors = (load_file(f"{folder}/adapter_model.safetensors") for folder in eight.values())
    assert beside - alone == sum(4 * each.numel() for own in tensors for each in own.values())


def test_a_call_names_an_adapter_or_is_told_the_names(tiny, saved, eight):
    expected = pefts_text(tiny(), eight["mlp"])
    with stoker.load_model(saved(tiny()), adapters=eight) as model:
        assert model.predict(PROMPT, RAW | {"adapter": "mlp"}).text[0] == expected
        with pytest.raises(InputError, match=r"'mpl'.*mlp"):
            model.predict(PROMPT, {"adapter": "mpl"})
        rows = pd.DataFrame({"prompt": PROMPT, "adapter": ["mpl", "mlp"]})
        assert list(model.predict(rows, RAW).error.isna()) == [False, True]
    with stoker.load_model(saved(tiny(), task="llm/v1/completions"), adapters=eight) as model:
        request = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0}
        for name, text in (("mlp", expected), ("whatever", pefts_text(tiny(), None))):
            reply = model.predict(request | {"model": name})
            assert (reply["choices"][0]["text"], reply["model"] == name) == (text, name in eight)
    with stoker.load_model(saved(tiny())) as model, pytest.raises(InputError, match="`adapters`"):
        model.predict(PROMPT, {"adapter": "mlp"})


def test_to_a_model_with_no_adapters_the_column_is_ordinary_data(tiny, saved, tmp_path):
    uri, expected = saved(tiny(), **RAW), pefts_text(tiny(), None)
    table = pd.DataFrame({"prompt": PROMPT, "adapter": ["USB-C", 7]})
    for load in (stoker.load_model, mlflow.pyfunc.load_model):
        assert list(load(uri).predict(table).text) == 2 * [expected]
    table.to_csv(tmp_path / "in.csv", index=False)
    assert scored(uri, tmp_path) == 2 * [expected]


def scored(uri, folder, *options):
    files = [str(folder / name) for name in ("in.csv", "out.jsonl")]
    result = CliRunner().invoke(main, ["score", uri, *files, *options])
    assert result.exit_code == 0, result.output
    return list(pd.read_json(files[1], lines=True, dtype=False).text)


def test_a_load_adds_adapters_to_pyfunc_and_to_a_file(tiny, saved, eight, frame, tmp_path):
    uri = saved(tiny(), **RAW)
    model = mlflow.pyfunc.load_model(uri, model_config={"adapters": eight})
    assert texts(model, frame) == list(frame.expected)
    frame[["prompt", "adapter"]].to_csv(tmp_path / "in.csv", index=False)
    assert scored(uri, tmp_path, "--adapters", json.dumps(eight)) == list(frame.expected)


def test_adapters_that_are_logged_with_the_base_travel_with_it(tiny, eight, frame, tmp_path):
    copies = {name: shutil.copytree(own, tmp_path / "gone" / name) for name, own in eight.items()}
    stoker.save_model(tiny(), tmp_path / "first", adapters=copies, adapter="mlp")
    shutil.rmtree(tmp_path / "gone")
    stoker.save_model(tmp_path / "first", tmp_path / "again")
    shutil.rmtree(tmp_path / "first")
    model, named = mlflow.pyfunc.load_model(tmp_path / "again"), frame.dropna()
    assert texts(model, named) == list(named.expected)
    assert model.predict({"prompt": [PROMPT]}, RAW).text[0] == pefts_text(tiny(), eight["mlp"])


def test_stored_adapters_stay_when_the_tokenizer_is_replaced(tiny, saved, eight, tmp_path):
    first = saved(tiny(), adapters={"mlp": eight["mlp"]}, adapter="mlp")
    stoker.save_model(first, tmp_path / "again", tokenizer=byte_tokenizer())
    with stoker.load_model(tmp_path / "again") as model:
        assert model.predict(PROMPT, RAW).text[0] == pefts_text(tiny(), eight["mlp"])


def test_a_merge_is_refused_if_it_would_change_a_stored_adapter(tiny, saved, eight, tmp_path):
    first = saved(eight["all"], merge=False, adapters={"mlp": eight["mlp"]})
    with pytest.raises(SettingsError, match=r"would change.*mlp.*adapters=\{\}"):
        stoker.save_model(first, tmp_path / "merged")
    stoker.save_model(first, tmp_path / "merged", adapters={})
    with stoker.load_model(tmp_path / "merged") as model:
        assert model.predict(PROMPT, RAW).text[0] == pefts_text(tiny(), eight["all"])


def test_logged_unmerged_it_is_small_and_loads_alone(tiny, eight, tracking, tmp_path):
    stoker.register_model(stoker.log_model(tiny()).model_uri, "base", alias="live")
    uri = stoker.log_model(eight["all"], base="models:/base@live", merge=False).model_uri
    stoker.register_model(stoker.log_model(tiny(seed=1)).model_uri, "base", alias="live")
    expected = pefts_text(tiny(), eight["all"])

    described = mlflow.models.Model.load(uri)
    assert described.flavors["stoker"]["source"]["base"] == "models:/base/1"
    own = sum(
        4 * w.numel() for w in load_file(f"{eight['all']}/adapter_model.safetensors").values()
    )
    assert own < described.model_size_bytes < own + 20_000
    assert stoker.plan(uri).devices[0].weights == stoker.plan(tiny()).devices[0].weights + own
    assert mlflow.pyfunc.load_model(uri).predict({"prompt": [PROMPT]}, RAW).text[0] == expected
    for model in (
        stoker.load_model("models:/base/1", adapters={"default": uri}),
        stoker.load_model(stoker.log_model(uri, merge=False, quantization="none").model_uri),
    ):
        with model:
            assert model.predict(PROMPT, RAW | {"adapter": "default"}).text[0] == expected
    with stoker.load_model(stoker.log_model(uri).model_uri) as merged:
        assert not scorer_of(merged).engine_config.adapters
        assert merged.predict(PROMPT, RAW).text[0] == expected
    with pytest.raises(CheckpointError, match="another base: models:/base/1"):
        stoker.load_model("models:/base/2", adapters={"one": uri})
    mlflow.MlflowClient().delete_model_version("base", "1")
    with pytest.raises(CheckpointError, match=r"adapter's base.*models:/base/1"):
        stoker.load_model(uri)


def test_the_command_logs_it_alone_and_the_stock_server_finds_its_base(tiny, eight, tracking):
    stoker.log_model(tiny(), registered_model_name="base")
    arguments = ["log", eight["mlp"], "--base", "models:/base/1", "--no-merge", "--register", "mlp"]
    assert CliRunner().invoke(main, arguments).stdout == "models:/mlp/1\n"
    with server(stock_worker, mlflow.artifacts.download_artifacts("models:/mlp/1")) as served:
        for name, adapter in ((None, eight["mlp"]), ("", None)):
            params = RAW | ({} if name is None else {"adapter": name})
            _, body = served.call("/invocations", {"inputs": {"prompt": PROMPT}, "params": params})
            assert body["predictions"][0]["text"] == pefts_text(tiny(), adapter)

    endpoint_request = partial(databricks.deploy, "databricks", dry_run=True)
    with pytest.raises(SettingsError, match=r"merge=False.*stoker log models:/mlp/1"):
        endpoint_request("web", "models:/mlp/1")
    with pytest.raises(SettingsError, match="merge=False"):
        write_container("models:/mlp/1", Path("context"), name="web", image=None, gpus=None)
    with pytest.raises(SettingsError, match="--adapters NAME=SOURCE"):
        endpoint_request("web", "models:/base/1", adapters={"mlp": "models:/mlp/1"})
    mlflow.MlflowClient().set_registered_model_alias("mlp", "live", "1")
    job = describe_job("models:/base/1", {}, {"adapters": {"mlp": "models:/mlp@live"}})
    assert job.adapters == {"adapters": {"mlp": "models:/mlp/1"}}
    stoker.log_model("models:/base/1", adapters="mlp=models:/mlp/1", registered_model_name="both")
    assert endpoint_request("web", "models:/both/1")["config"]["served_entities"]


def test_a_model_in_memory_and_a_pickle_are_logged_unmerged(tiny, tmp_path, logs):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    model = trained(peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"])))
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    for index, source in enumerate([(model, byte_tokenizer()), tmp_path / "pickled"]):
        stoker.save_model(source, tmp_path / str(index), merge=False)
        with stoker.load_model(tmp_path / str(index)) as loaded:
            assert loaded.predict(PROMPT, RAW).text[0] == pefts_text(tiny(), tmp_path / "pickled")
    assert any("every host" in line for line in logs)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
    ids=str,
)
def test_a_kind_that_cannot_run_unmerged_is_refused(tiny, tmp_path, config, cause):
    folder = write_adapter(tmp_path / "adapter", tiny(), **config)
    with pytest.raises(CheckpointError, match=f"cannot run unmerged.*{cause}.*merged into"):
        stoker.save_model(folder, tmp_path / "model", merge=False)


def test_other_refusals(tiny, saved, eight, tmp_path):
    def load(folder, base=None):
        stoker.load_model(saved(base or tiny()), adapters={"one": folder})

    with pytest.raises(CheckpointError, match="another base"):  # by its name
        load(eight["all"], tiny(seed=1))
    with pytest.raises(CheckpointError, match="another base"):  # by its shapes
        stoker.save_model(eight["all"], tmp_path / "m", base=tiny("qwen3"), merge=False)
    with pytest.raises(CheckpointError, match="whole model"):
        load(saved(tiny()))
    with pytest.raises(SettingsError, match="only to a LoRA adapter"):
        stoker.save_model(tiny(), tmp_path / "m", merge=False)
    with pytest.raises(SettingsError, match="`base` applies"):
        stoker.save_model(tiny(), tmp_path / "m", base=tiny())
    unpaged = write_adapter(tmp_path / "bloom", tiny("bloom"), target_modules=["dense"])
    with pytest.raises(SettingsError, match="batched continuously"):
        load(unpaged, tiny("bloom"))

    latent = write_adapter(tmp_path / "latent", tiny("deepseek_v3"), target_modules=["kv_b_proj"])
    with pytest.raises(CheckpointError, match=r"every token through .*kv_b_proj"):
        load(latent, tiny("deepseek_v3"))

    own = shutil.copytree(eight["all"], tmp_path / "own")
    byte_tokenizer("{{ messages[0].content }}").save_pretrained(own)
    with pytest.raises(CheckpointError, match="chat template"):
        load(own)
    byte_tokenizer().save_pretrained(own)
    config = json.loads((own / "adapter_config.json").read_text())
    (own / "adapter_config.json").write_text(json.dumps(config | {"use_next_years_lora": True}))
    with pytest.raises(CheckpointError, match="use_next_years_lora"):
        load(own)
    (own / "adapter_config.json").write_text(json.dumps(config))
    weights = own / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=r"adapter_model\.safetensors"):
        load(own)
