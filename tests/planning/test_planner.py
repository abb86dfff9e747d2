"""The planner as a pure function."""

from dataclasses import replace

import pytest
import transformers
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from mlflow_stoker import SettingsError
from mlflow_stoker.backends.cpu.build import INSTRUCTION_SETS
from mlflow_stoker.model_info.checkpoint import Checkpoint, Head
from mlflow_stoker.model_info.meta_model import read_spec
from mlflow_stoker.planning.advice import make_plan
from mlflow_stoker.settings import Settings
from tests.support.names import QWEN_14B_SHAPE
from tests.support.planning import GIB, host, model, plan


@settings(max_examples=250)
@given(
    st.builds(model, st.integers(1, 24), st.sampled_from([512, 2048, 4096]), st.booleans()),
    st.lists(st.floats(0.1, 12), max_size=4),
    st.floats(0.1, 16),
    st.fixed_dictionaries(
        {},
        optional={
            "device_map": st.sampled_from(["auto", "balanced", "sequential", "cpu", "cuda:0"]),
            "offload": st.sampled_from(["cpu", "disk"]),
            "quantization": st.sampled_from(["none", "none", "int8", "nf4"]),
            "replicas": st.integers(1, 2),
            "max_context": st.integers(16, 8192),
            "max_memory": st.integers(GIB, 8 * GIB),
        },
    ),
)
def test_no_plan_exceeds_a_budget_drops_a_module_or_splits_a_tie(footprint, sizes, cpu, values):
    hardware = host(*sizes, cpu=cpu)
    try:
        result = plan(footprint, hardware, **values)
    except SettingsError:
        reject()
    assert len(result.replicas) == values.get("replicas", len(result.replicas))
    for device_map in result.replicas:
        assert list(device_map) == [unit.name for unit in footprint.units]
        assert not footprint.units[-1].tied or device_map["head"] == device_map["embed"]
        assert "disk" not in device_map.values() or values["offload"] == "disk"
        if sizes and "offload" not in values and values.get("device_map") != "cpu":
            assert "cpu" not in device_map.values()
    assert result.kv_tokens >= result.max_context == values.get("max_context", result.max_context)
    per_token = footprint.kv * (4 if result.dtype == "float32" else 2) * len(result.replicas)
    assert sum(device.kv_cache for device in result.devices) == per_token * result.kv_tokens
    if result.fits:
        for device in result.devices:
            if device.name != "disk":
                assert device.total <= min(
                    hardware.budget(device.name), values.get("max_memory", 2**60)
                )
    else:
        assert result.shortfall > 0
    for suggestion in result.suggestions:
        changed = Settings.of(values | suggestion.settings)
        assert make_plan(footprint, hardware.described_by(suggestion.gpus, changed), changed).fits


@pytest.mark.parametrize(("strategy", "used"), [("auto", 1), ("sequential", 1), ("balanced", 4)])
def test_strategies(strategy, used):
    result = plan(model(), host(40, 40, 40, 40), device_map=strategy)
    assert len(result.devices) == used


def test_replicas_get_groups_of_their_own():
    result = plan(model(24, 4096), host(10, 10, 10, 10), replicas=2)
    assert result.fits
    assert [set(m.values()) for m in result.replicas] == [
        {"cuda:0", "cuda:1"},
        {"cuda:2", "cuda:3"},
    ]


def test_bfloat16_is_never_picked_for_a_gpu_without_it():
    assert plan(model(), host(16)).dtype == "bfloat16"
    assert plan(model(), host(16, bfloat16=False)).dtype == "float16"
    with pytest.raises(SettingsError, match="cuda:0 has no bfloat16"):
        plan(model(), host(16, bfloat16=False), dtype="bfloat16")


def test_offload_happens_only_on_request_and_keeps_the_cache_on_the_gpu():
    large, small = model(24, 4096), host(6)
    refused = plan(large, small)
    assert not refused.fits
    assert {"offload": "cpu"} in [suggestion.settings for suggestion in refused.suggestions]
    gpu, cpu = plan(large, small, offload="cpu").devices
    assert (gpu.name, cpu.name, cpu.kv_cache) == ("cuda:0", "cpu", 0)
    assert gpu.weights and cpu.weights


def test_an_explicit_map_does_not_confuse_layer_1_with_layer_10():
    placed = plan(model(), host(16, 16), device_map={"": 0, "layers.1": 1}).device_map
    assert [name for name, device in placed.items() if device == "cuda:1"] == ["layers.1"]


@pytest.mark.parametrize(
    ("device_map", "words"),
    [
        ({"embed": 0, "layers.1": 0, "head": 0}, "leaves out layers.0, layers.2"),
        ({"": 0, "layer.3": 1}, "does not have. Did you mean 'layers.3'"),
        ({"": 0, "layers.3.mlp": 1}, "cannot be split"),
        ({"": 0, "head": 1}, "splits tied weights"),
        ({"": 0, "layers.3": 2}, "names cuda:2"),
        ("cuda:5", "names cuda:5"),
    ],
)
def test_a_faulty_map_is_refused(device_map, words):
    with pytest.raises(SettingsError, match=words):
        plan(model(tied=True), host(16, 16), device_map=device_map)


def test_a_plan_draws_a_bar_for_each_device():
    result = plan(model(24, 4096), host(4, 4))
    assert "Does not fit, by" in str(result)
    assert str(result).count("[#") == result._repr_html_().count("display:flex") == 2


def test_logits_are_charged_to_the_first_card_where_they_land():
    whole = plan(model(), host(16)).devices[0].activations
    first, last = plan(model(), host(16, 16), device_map={"": 0, "head": 1}).devices
    copy = 32_000 * 256 * 4
    assert (first.activations, last.activations) == (whole, whole - 2 * copy)


@pytest.mark.parametrize("backend", ["reference", "cuda"])
def test_no_memory_is_reserved_for_a_copy_of_the_cache(backend):
    small, large = (
        plan(model(), host(80), backend=backend, kv_cache_memory=size) for size in ("1GiB", "60GiB")
    )
    assert large.devices[0].activations == small.devices[0].activations


@pytest.fixture(scope="module")
def fourteen(tmp_path_factory):
    """The shape of Qwen2.5-14B."""
    folder = tmp_path_factory.mktemp("14b")
    transformers.Qwen2Config(**QWEN_14B_SHAPE, dtype="bfloat16").save_pretrained(folder)
    return read_spec(Checkpoint(folder), Head.GENERATE).footprint


def test_a_14b_model_on_four_t4s_has_four_ranks(fourteen):
    result = plan(fourteen, host(15, 15, 15, 15, bfloat16=False))
    assert result.fits and result.kv_tokens >= 100_000
    assert result.ranks == [[device.name for device in result.devices]]
    assert result.tensor_parallel == result.to_dict()["tensor_parallel"] == 4
    for device in result.devices:
        assert device.weights == pytest.approx(14.77e9 * 2 / 4, rel=0.001)
        assert device.kv_cache == result.kv_tokens * 48 * 2 * 128 * 2 * 2
    assert "rank 3 of 4" in str(result)


@pytest.mark.parametrize(
    ("sizes", "values", "shape", "why"),
    [
        ((78, 78), {}, (1, 1, 1), "One GPU holds the model"),
        ((15, 78, 15), {}, (1, 1, 1), "One GPU holds the model"),
        ((39, 39), {}, (2, 1, 2), "2 replicas"),
        ((39, 39), {"replicas": 1}, (1, 1, 1), "One GPU holds the model"),
        ((21, 21, 21), {}, (1, 2, 2), "2 share every layer"),
        ((21,) * 8, {}, (1, 4, 4), "4 share every layer"),
        ((21,) * 4, {"replicas": 2}, (2, 2, 4), "2 share every layer"),
        ((31, 31), {}, (1, 2, 2), "and a long row"),
        ((15, 15, 15), {}, (1, 1, 3), "no number of ranks up to 3"),
        ((15,) * 4, {"tensor_parallel": 1}, (1, 1, 4), "tensor_parallel is 1"),
        ((15,) * 4, {"device_map": "balanced"}, (1, 1, 4), "A step takes"),
        ((78, 78), {"tensor_parallel": 2}, (1, 2, 2), "as tensor_parallel asks"),
    ],
)
def test_auto_prefers_one_card_then_replicas_then_shared_layers_then_split_ones(
    fourteen, sizes, values, shape, why
):
    result = plan(fourteen, host(*sizes), **values)
    assert (len(result.replicas), result.tensor_parallel, len(result.devices)) == shape
    assert result.fits and why in result.reasons[0]


@pytest.mark.parametrize(
    ("values", "path", "instruction_set", "dtype"),
    [
        ({"quantization": "int8"}, "continuous", "avx2", "bfloat16"),
        ({"quantization": "nf4"}, "continuous", None, "bfloat16"),
        ({"quantization": "int8"}, "generate", "avx512bf16", "bfloat16"),
        ({"quantization": "int8"}, "generate", "avx2", "float32"),
        ({"quantization": "int8", "dtype": "float32"}, "continuous", "amx", "float32"),
        ({"quantization": "int8", "int8_threshold": 6}, "continuous", "amx", "float32"),
        ({"quantization": "int8", "backend": "reference"}, "continuous", "amx", "float32"),
        ({}, "continuous", "amx", "float32"),
    ],
)
def test_quantized_weights_on_a_cpu_are_multiplied_in_integers(
    values, path, instruction_set, dtype
):
    hardware = replace(host(cpu=16), instruction_set=instruction_set)
    result = plan(replace(model(2, 512, False), path=path), hardware, **values)
    assert result.dtype == dtype
    assert ("to integers" in str(result)) == (dtype == "bfloat16")


@pytest.mark.parametrize("name", [name for each in INSTRUCTION_SETS.values() for name in each])
def test_a_plan_in_float32_says_what_narrower_numbers_would_gain(name):
    hardware = replace(host(cpu=16), instruction_set=name)
    (line,) = (r for r in plan(model(2, 512, False), hardware).reasons if "would multiply" in r)
    assert ("'bfloat16' would multiply no faster" in line) != (name in ("amx", "avx512bf16"))
    assert "would multiply" not in str(plan(model(2, 512, False), hardware, dtype="bfloat16"))
