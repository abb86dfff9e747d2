"""What a step launches, copies and moves, on fake GPUs."""

import json
import subprocess
import sys
from dataclasses import astuple

import numpy as np
import pytest
import torch

from benchmarks import counts as benchmark
from benchmarks.gpu_models import Model
from benchmarks.gpu_timing import spans_of
from benchmarks.harness import Verdict
from mlflow_stoker.backends.cuda.capture import NeedsTheHost, OnTheDevice
from mlflow_stoker.engine.request import Bias, Rules, Sampling, Timestamps
from mlflow_stoker.loader.probes import step_of
from tests.support.families import tiny_config

CASES = [
    benchmark.Case(Model("Qwen2.5-14B", "float16"), "T4"),
    benchmark.Case(Model("Qwen2.5-14B", "int8"), "4xT4", 4),
    benchmark.Case(Model("Qwen3-30B-A3B"), "A100-80GB"),
    benchmark.Case(Model("Qwen3-30B-A3B", "nf4"), "H100"),
    benchmark.Case(Model("Qwen3.5-9B", "fp8"), "H100"),
    benchmark.Case(Model("Llama-3.1-8B", "w4a16"), "A10G"),
    benchmark.Case(Model("BERT-base"), "A10G"),
]
FAMILIES = ["gemma3_text", "gpt2", "olmo2", "phi3", "ministral3"]
RULES = {
    "greedy": Sampling(),
    "Qwen's": Sampling(0.7, top_p=0.8, top_k=20, repetition_penalty=1.05),
    "every rule": Sampling(
        1.0,
        top_p=0.9,
        min_p=0.01,
        repetition_penalty=1.1,
        frequency_penalty=0.1,
        logit_bias=Bias.of({5: 1.0}),
        constraint=lambda generated: np.ones(100, np.uint8),
        logprobs=2,
        rules=Rules(no_repeat_ngram=1, source_penalty=1.2, timestamps=Timestamps(50, 40)),
        forced=(7,) * 200,
        watched=((3, 4),) * 200,
    ),
}


def measure():
    from tests.support.fake_gpu import FakeGpu, decoding

    gpu, found = FakeGpu(), {"cuDNN": [torch.backends.cuda.cudnn_sdp_enabled()]}
    for case in CASES:
        steps = benchmark.count(gpu, case)
        found[str(case)] = {name: astuple(step) for name, step in steps.items()}

    runner = gpu.load(Model("Qwen2.5-14B", layers=1).config())[1].runner
    step = step_of(decoding(2, RULES["greedy"]))
    with pytest.raises(NeedsTheHost, match="copies between devices"), gpu.active(), OnTheDevice():
        runner.logits(step)
    for name, sampling in RULES.items():
        for rows in (2, 256):
            found[f"{name} {rows}"] = gpu.count(runner, step_of(decoding(rows, sampling)))
    for kind in FAMILIES:
        own = gpu.load(tiny_config(kind))[1].runner
        found[kind] = gpu.count(own, step_of(spans_of(own.cache.config, [(19, [5] * 20)] * 2)))
    for layers in (3, 5):
        second = [*(f"model.layers.{at}" for at in range(1, layers)), "model.norm", "lm_head"]
        config = tiny_config("llama", num_hidden_layers=layers)
        _, replica = gpu.load(config, "2xT4", device_map={"": 0} | dict.fromkeys(second, 1))
        found[f"two cards {layers}"] = gpu.count(replica.runner, step)
    prompt = step_of(spans_of(replica.runner.cache.config, [(0, [5] * 40)]))
    found["a prompt on two cards"] = gpu.count(replica.runner, prompt)
    own = gpu.load(tiny_config("qwen2", vocab_size=512), "2xT4", tensor_parallel=2)[1].runner
    found["a rank"] = gpu.count(own, step_of(spans_of(own.cache.config, [(19, [5] * 20)] * 2)))
    found["cuDNN"].append(torch.backends.cuda.cudnn_sdp_enabled())
    return found


@pytest.fixture(scope="module")
def counts():
    command = [sys.executable, "-m", "tests.runners.test_step_costs"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_real_shapes_meet_the_benchmarks_targets(counts, case):
    steps = {name: benchmark.Step(*step) for name, step in counts[str(case)].items()}
    benchmark.judge(verdict := Verdict(), {case: steps})
    # Triton has no tensor cores on a T4, so for many rows it widens quantized weights for cuBLAS.
    widened = ["decode 64", "decode 256"] * ("T4" in case.gpus and case.model.format == "int8")
    assert verdict.missed == [f"times the bytes needed, for {case}, {name}" for name in widened]
    assert all(steps[name].bytes <= 4 * steps[name].needed for name in widened)
    for step in steps.values():  # or something has gone uncounted
        assert step.launches >= 6 * case.model.depth and step.bytes >= step.needed
        assert step.reads == 1
        assert not step.needed or step.launches <= 18 * case.model.depth
        assert step.replayed or not step.needed or case.ranks > 1


@pytest.mark.parametrize("name", RULES)
def test_beside_a_graph_the_rules_go_in_one_copy_and_only_the_results_are_waited_for(counts, name):
    few, many = counts[f"{name} 2"], counts[f"{name} 256"]
    assert few["replayed"] and many["replayed"]
    assert few["host reads"] == many["host reads"] == 1
    assert "blocking copies" not in few | many
    assert few["queued copies"] == many["queued copies"] == (1 if name == "greedy" else 2)
    # Only a sort of whole rows is done a few rows at a time.
    more = (many["launches"] - many["replayed"]) - (few["launches"] - few["replayed"])
    assert more <= (100 if name == "every rule" else 0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_no_constant_or_index_is_copied_in_a_step(counts, kind):
    assert counts[kind]["queued copies"] == counts[kind]["host reads"] == 1
    assert counts[kind]["replayed"] and "blocking copies" not in counts[kind]


def test_a_value_goes_to_the_second_card_once_for_all_its_layers(counts):
    few, many = counts["two cards 3"], counts["two cards 5"]
    assert 0 < few["copies between cards"] == many["copies between cards"]
    assert (many["queued copies"], many["host reads"]) == (2, 1) and "blocking copies" not in many


def test_a_prompt_on_two_cards_waits_only_for_its_result(counts):
    seen = counts["a prompt on two cards"]
    assert seen["host reads"] == 1 and "blocking copies" not in seen


def test_a_rank_has_four_products_a_layer_and_pads_no_even_share_of_the_logits(counts):
    seen, layers = counts["a rank"], tiny_config("qwen2").num_hidden_layers
    assert (seen["launches of addmm"], seen["launches of mm"]) == (layers, 3 * layers + 1)
    assert "launches of constant_pad_nd" not in seen


def test_a_load_turns_off_the_attention_that_plans_each_shape(counts):
    assert counts["cuDNN"] == [True, False]


if __name__ == "__main__":
    print(json.dumps(measure()))
