import json
import subprocess
import sys

import mlflow
import pytest
import transformers
from click.testing import CliRunner

import mlflow_stoker as stoker
from mlflow_stoker.cli import main

GIB = 2**30


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def qwen_14b(tmp_path):
    transformers.Qwen2Config(
        hidden_size=5120,
        num_hidden_layers=48,
        num_attention_heads=40,
        num_key_value_heads=8,
        intermediate_size=13824,
        vocab_size=152064,
        dtype="bfloat16",
    ).save_pretrained(tmp_path)
    return tmp_path


def test_a_14b_model_fits_four_small_gpus_with_cache_on_each(qwen_14b):
    result = run("plan", qwen_14b, "--gpus", "4x15GiB", "--max-context", 8192, "--json")
    plan = json.loads(result.stdout)
    assert (result.exit_code, plan["fits"], plan["dtype"]) == (0, True, "float16")
    assert plan["kv_tokens"] >= 8192
    assert sum(device["weights"] for device in plan["devices"]) / 2 == pytest.approx(
        14.77e9, rel=1e-3
    )
    assert [(d["budget"], d["kv_cache"] > GIB) for d in plan["devices"]] == [(15 * GIB, True)] * 4
    assert all(f"model.layers.{n}" in plan["device_map"] for n in range(48))


def test_on_two_it_is_refused_and_int8_fits(qwen_14b):
    arguments = ("plan", qwen_14b / "config.json", "--gpus", "2x12GiB", "--max-context", 8192)
    refused = run(*arguments)
    assert refused.exit_code == 1
    assert "Does not fit, by" in refused.stdout
    assert "quantization='int8'" in refused.stdout
    assert run(*arguments, "--quantization", "int8").exit_code == 0


@pytest.mark.parametrize(
    "hardware", [{"gpus": "1x24GiB"}, {"max_memory": {0: "24GiB"}}, {"device_map": "cpu"}]
)
def test_a_1b_model_with_one_long_row_plans_under_4_gib(hardware):
    config = transformers.LlamaConfig(
        hidden_size=2048,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        intermediate_size=8192,
        vocab_size=128256,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
        dtype="bfloat16",
    )
    (device,) = stoker.plan(config, max_context=6000, max_sequences=1, **hardware).devices
    assert 2.3 * GIB < device.total < 4 * GIB


def test_log_registers_with_an_alias_settings_and_params(tracking, tiny):
    flags = "--register m --alias live --max-context 99 --no-prefix-cache --param max_tokens=3"
    assert run("log", tiny(), *flags.split()).stdout.splitlines()[-1] == "models:/m/1"
    model = mlflow.pyfunc.load_model("models:/m@live")
    assert model.metadata.flavors["stoker"]["settings"] == {
        "max_context": 99,
        "prefix_cache": False,
    }
    assert model.predict({"prompt": "a"}, {"ignore_eos": True}).completion_tokens[0] == 3


def test_an_error_is_one_message_and_status_2(tiny):
    result = run("plan", tiny(), "--dtype", "float61")
    assert result.exit_code == 2
    assert "Did you mean 'float16'" in result.stderr


def test_doctor_reports_and_gives_remedies(monkeypatch):
    result = run("doctor")
    assert result.exit_code == 0, result.stdout
    assert all(word in result.stdout for word in ("torch", "free", "compiled", "java"))
    monkeypatch.setenv("STOKER_DTYPE", "half")
    monkeypatch.setenv("JAVA_HOME", "/nowhere")
    result = run("doctor")
    assert result.exit_code == 1
    assert all(words in result.stdout for words in ("unset that variable", "install a JDK"))


def test_help_imports_neither_torch_nor_mlflow():
    script = (
        "import sys; from mlflow_stoker.cli import main;"
        "main(['score', '--help'], standalone_mode=False);"
        "assert not {'torch', 'mlflow'} & set(sys.modules)"
    )
    assert b"--template" in subprocess.check_output([sys.executable, "-c", script])
