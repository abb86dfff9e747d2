"""What a decoding step of a 14B model launches and copies, on a fake GPU."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import transformers

from mlflow_stoker.backends.cuda.capture import NeedsTheHost
from mlflow_stoker.engine.request import Bias, Sampling
from mlflow_stoker.loader.probes import step_of
from tests.support.families import tiny_config
from tests.support.names import QWEN_14B_SHAPE

LAYERS = 48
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
        forced=(7,) * 200,
        watched=((3, 4),) * 200,
    ),
}


def measure():
    from tests.support.fake_gpu import FakeGpu, decoding

    gpu, found = FakeGpu(), {}
    for weights in ("int8", "float16"):
        runner = gpu.runner(transformers.Qwen2Config(**QWEN_14B_SHAPE), int8=weights == "int8")
        for rows in (1, 256):
            step = step_of(decoding(rows, RULES["greedy"]))
            found[f"{weights} {rows}"] = gpu.count(partial(runner.execute, step))

    gpu.can_record(gpu.add_graph(runner))
    with pytest.raises(NeedsTheHost, match="copies between devices"):
        gpu.can_record(partial(runner.logits, step))
    for name, sampling in RULES.items():
        for rows in (2, 256):
            found[f"{name} {rows}"] = gpu.count(
                partial(runner.execute, step_of(decoding(rows, sampling)))
            )

    step = step_of(decoding(2, RULES["greedy"]))
    for kind in FAMILIES:
        runner = gpu.runner(tiny_config(kind))
        found[kind] = gpu.count(partial(runner.execute, step))
        gpu.can_record(gpu.add_graph(runner))
    for layers in (3, 5):
        second = [*(f"model.layers.{at}" for at in range(1, layers)), "model.norm", "lm_head"]
        runner = gpu.runner(tiny_config("llama", num_hidden_layers=layers), second=second)
        found[f"two cards {layers}"] = gpu.count(partial(runner.execute, step))
    return found


@pytest.fixture(scope="module")
def counts():
    command = [sys.executable, "-m", "tests.runners.test_step_costs"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("case", ["int8 1", "int8 256", "float16 1", "float16 256"])
def test_at_most_15_launches_a_layer_and_one_copy_each_way(counts, case):
    assert 9 * LAYERS < counts[case]["launches"] <= 15 * LAYERS
    assert counts[case]["queued copies"] == counts[case]["blocking copies"] == 1


@pytest.mark.parametrize("name", RULES)
def test_beside_a_graph_the_rules_go_in_one_copy_and_only_the_results_are_waited_for(counts, name):
    few, many = counts[f"{name} 2"], counts[f"{name} 256"]
    assert few["blocking copies"] == many["blocking copies"] == 1
    assert few["queued copies"] == many["queued copies"] == (1 if name == "greedy" else 2)
    # Only a sort of whole rows is done a few rows at a time.
    assert many["launches"] - few["launches"] <= (100 if name == "every rule" else 0)


@pytest.mark.parametrize("kind", FAMILIES)
def test_no_constant_or_index_is_copied_in_a_step(counts, kind):
    assert counts[kind]["queued copies"] == counts[kind]["blocking copies"] == 1


def test_a_value_goes_to_the_second_card_once_for_all_its_layers(counts):
    few, many = counts["two cards 3"], counts["two cards 5"]
    assert 0 < few["copies between cards"] == many["copies between cards"]
    assert (many["queued copies"], many["blocking copies"]) == (2, 1)


if __name__ == "__main__":
    print(json.dumps(measure()))
