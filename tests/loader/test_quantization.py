import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
import torch
import transformers
from safetensors import safe_open
from torch.nn.functional import cross_entropy

import mlflow_stoker as stoker
from mlflow_stoker.loader import load
from tests.support.engine import all_logits, greedy, random_prompts, report_of, running
from tests.support.internals import scorer_of
from tests.support.names import FLAN_T5, SMOL
from tests.support.processes import Forked
from tests.support.tiny import byte_tokenizer


def linear_bytes(uri):
    with safe_open(f"{uri}/artifacts/checkpoint/model.safetensors", "pt") as file:
        names = [name for name in file.keys() if name.endswith("_proj.weight")]  # noqa: SIM118
        return sum(file.get_tensor(name).nbytes for name in names)


def test_bitsandbytes_does_not_ask_for_a_kernel_from_the_hub(tiny):
    script = f"""
import kernels, os, sys
kernels.get_kernel = lambda *_, **__: os._exit(3)
from tests.support.engine import running
with running({str(tiny())!r}, quantization="int8"):
    assert sys.modules["kernels"] is kernels and "bitsandbytes" in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
    )
    assert done.returncode == 0 and "gemm_4bit_forward" not in done.stderr, done.stderr


def test_int8_halves_the_linear_weights(saved):
    assert linear_bytes(saved(SMOL, quantization="int8")) * 2 == linear_bytes(saved(SMOL))


def test_int8_perplexity_is_within_half_a_percent(saved, reference_data):
    text = (reference_data / "wikitext-2-test.txt").read_text()[:20_000]
    windows = torch.tensor(transformers.AutoTokenizer.from_pretrained(SMOL)(text).input_ids[:2048])
    with stoker.load_model(saved(SMOL, quantization="int8"), max_context=512) as model:
        losses = [
            cross_entropy(all_logits(scorer_of(model), ids.tolist())[:-1], ids[1:])
            for ids in windows.view(4, 512)
        ]
    perplexity = float(torch.stack(losses).mean().exp())
    print(f"int8 perplexity: {perplexity:.2f}")
    assert perplexity == pytest.approx(19.35, rel=0.005)


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_the_compiled_kernels_equal_the_reference_on_the_same_weights(tiny, saved, quantization):
    uri = saved(tiny(), quantization=quantization, dtype="float32")
    (prompt,), logits = random_prompts([70]), []
    for backend in ("cpu", "reference"):
        with stoker.load_model(uri, backend=backend) as model:
            assert report_of(model).compiled == (backend == "cpu")
            logits.append(all_logits(scorer_of(model), prompt))
    torch.testing.assert_close(*logits, atol=0.001, rtol=0)


def reload(uris, prompt, params, output):
    models = (mlflow.pyfunc.load_model(uri, model_config={"max_context": 256}) for uri in uris)
    output.write_text(json.dumps([m.predict({"prompt": prompt}, params).text[0] for m in models]))


def test_real_int8_models_give_the_same_text_in_a_new_process(saved, tmp_path):
    prompt, params, expected = "What is the capital of France?", {"max_tokens": 8}, []
    for name in (SMOL, FLAN_T5):
        with stoker.load_model(saved(name), quantization="int8", max_context=256) as model:
            expected.append(model.predict(prompt, params).text[0])
    uris = [saved(name, quantization="int8") for name in (SMOL, FLAN_T5)]
    status = Forked(reload, uris, prompt, params, tmp_path / "texts", log=tmp_path / "log").wait()
    assert status == 0, (tmp_path / "log").read_text()
    assert json.loads((tmp_path / "texts").read_text()) == expected
    assert "Paris" in expected[0]


@pytest.mark.parametrize(
    "stored",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True},
    ],
)
def test_a_quantized_checkpoint_loads_and_rows_ignore_their_neighbours(tiny, tmp_path, stored):
    """bitsandbytes' default for int8 is an outlier threshold of 6, which couples rows."""
    config = transformers.BitsAndBytesConfig(**stored)
    transformers.AutoModelForCausalLM.from_pretrained(
        tiny(), quantization_config=config
    ).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    prompts = random_prompts([3, 40, 11, 25])
    with running(tmp_path, prefix_cache=False) as scorer:
        assert report_of(scorer).path == "continuous"
        assert greedy(scorer, prompts, 10) == [
            greedy(scorer, [prompt], 10)[0] for prompt in prompts
        ]
    with running(tmp_path, dtype="float32") as scorer:
        ours = all_logits(scorer, prompts[1])
    with running(tmp_path, backend="reference") as scorer:
        torch.testing.assert_close(ours, all_logits(scorer, prompts[1]), atol=0.001, rtol=0)
    with (
        pytest.raises(stoker.SettingsError, match="already"),
        running(tmp_path, quantization="none"),
    ):
        pass


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weights_are_quantized_at_load_from_their_stored_type(tiny, saved, dtype):
    folder, (prompt,), logits = tiny(dtype=dtype), random_prompts([30]), []
    for source in (folder, f"{saved(folder, quantization='int8')}/artifacts/checkpoint"):
        with running(source, quantization="int8") as scorer:
            assert scorer.plan.dtype == "bfloat16" and report_of(scorer).compiled
            logits.append(all_logits(scorer, prompt))
    assert torch.equal(*logits)


_PEAK = """
import sys, threading, time, psutil
import mlflow_stoker as stoker
from mlflow_stoker.loader import stock
from transformers import LlamaForCausalLM

def private():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared

def watch():
    while not time.sleep(0.005):
        seen.append(private())

seen = [private()]
threading.Thread(target=watch, daemon=True).start()
stoker.load_model(sys.argv[1], quantization=sys.argv[2], max_memory=f"{sys.argv[3]}MiB")
print((max(seen) - seen[0]) / 2**20)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "cap"), [("int8", 400), ("nf4", 350)])
def test_quantizing_at_load_stays_within_max_memory(saved, quantization, cap):
    command = [sys.executable, "-c", _PEAK, saved(SMOL), quantization, str(cap)]
    assert cap / 2 < float(subprocess.check_output(command)) <= cap


def test_a_load_plans_with_the_memory_that_its_imports_leave(saved, tiny, monkeypatch):
    uri, host = saved(tiny()), SimpleNamespace(available=2**30)
    monkeypatch.setattr("psutil.virtual_memory", lambda: host)
    monkeypatch.setattr(load, "_import_stock", lambda: setattr(host, "available", 2**20))
    stoker.load_model(uri).close()
    with pytest.raises(stoker.DoesNotFitError):
        stoker.load_model(uri, quantization="int8")
