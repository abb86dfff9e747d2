"""Split, replicated and CUDA-style execution, as far as a CPU can show them."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import mlflow_stoker as stoker
from mlflow_stoker import DoesNotFitError, SettingsError
from mlflow_stoker.backends import kv_cache
from mlflow_stoker.backends.metadata import AttentionMetadata
from mlflow_stoker.backends.operands import AttentionOptions
from mlflow_stoker.backends.reference import ReferenceBackend
from mlflow_stoker.engine.kv_cache.groups import CacheConfig
from mlflow_stoker.layers.attention import ForwardContext
from mlflow_stoker.loader import weights
from tests.support.engine import Reference, engines_of, greedy, random_prompts, runner_of, running

PROMPTS = random_prompts([1, 3, 9, 17, 5], shared=14)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_split_between_cpu_and_disk_gives_the_same_tokens(tiny, dtype):
    folder = tiny("llama", dtype=dtype)
    with running(folder) as whole:
        expected = greedy(whole, PROMPTS, 12)
    with running(
        folder, device_map={"": "cpu", "model.layers.1": "disk", "lm_head": "disk"}
    ) as split:
        assert split.report.path == "continuous"
        assert runner_of(split).model.model.layers[1].mlp.up_proj.weight.is_meta
        assert greedy(split, PROMPTS, 12) == expected


def test_offload_is_planned_only_on_request(tiny, monkeypatch):
    folder = tiny("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=6)
    small = {"max_context": 64, "max_sequences": 1, "max_batch_tokens": 16, "backend": "reference"}
    with running(folder, **small) as whole:
        expected, need = greedy(whole, PROMPTS, 6), whole.plan.devices[0].total
    with running(folder, **small, max_memory=need - 2**23, offload="disk") as split:
        assert set(split.plan.device_map.values()) == {"cpu", "disk"}
        assert greedy(split, PROMPTS, 6) == expected
    monkeypatch.setattr(weights, "from_pretrained", lambda *_: pytest.fail("it read weights"))
    with (
        pytest.raises(DoesNotFitError, match="offload='disk'"),
        running(folder, **small, max_memory=need - 2**23),
    ):
        pass


def test_replicas_serve_one_model_object(tiny):
    with running(tiny(), replicas=2) as scorer:
        Reference(tiny()).check(PROMPTS, greedy(scorer, PROMPTS, 12))
        assert all(engine.usage()["steps"] for engine in engines_of(scorer))


def test_memory_that_runs_out_in_the_warm_up_fails_the_load(tiny, monkeypatch):
    monkeypatch.setattr(kv_cache, "_allocate", lambda *_: torch.empty(2**60))
    with pytest.raises(DoesNotFitError, match="while starting"), running(tiny()):
        pass


def test_each_layers_cache_and_indices_follow_its_device():
    """Fake tensors raise if two devices meet in one operation."""
    devices, modules = ["cuda:0", "cuda:1", "cpu"], [torch.nn.Identity() for _ in range(3)]
    metadata = AttentionMetadata(
        np.array([0, 1, 4]), np.array([6, 3]), np.array([[0, 1], [2, 0]]), 4
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        shapes = [kv_cache.CacheShape(2, 8, 8, torch.float32, torch.device(d)) for d in devices]
        cache, ids = (
            kv_cache.PagedCache(shapes, CacheConfig.of(3, 4)),
            {m: [id] for id, m in enumerate(modules)},
        )
        step = ForwardContext(ReferenceBackend(), cache, metadata, ids)
        for device, module in reversed(list(zip(devices, modules, strict=True))):
            query, key = (torch.empty(4, heads, 8, device=device) for heads in (4, 2))
            output = step(module, query, key, key, AttentionOptions(1.0, softcap=30.0))
            assert (str(output.device), output.shape) == (device, query.shape)
    assert [str(layer.keys.device) for layer in cache.layers] == devices


@pytest.mark.parametrize(
    ("settings", "backend", "note"),
    [
        ({}, "cpu", None),
        ({"backend": "reference"}, "reference", None),
        ({"dtype": "bfloat16"}, "cpu", None),
        ({"dtype": "float16"}, "reference", "no float16 arithmetic"),
        ({"gpus": "24GiB"}, "cuda", None),
        ({"gpus": "24GiB", "backend": "cpu"}, "cpu", None),
        ({"gpus": "24GiB", "dtype": "float32"}, "cuda", None),
        ({"device_map": "mps"}, "reference", None),
    ],
)
def test_the_plan_names_its_backend_and_costs_it(tiny, settings, backend, note):
    plan = stoker.plan(tiny(dtype="float16"), **settings)
    assert plan.backend == plan.to_dict()["backend"] == backend
    assert note in plan.backend_note if note else plan.backend_note is None
    widened = backend != "cpu" and plan.dtype == "float32"
    assert (plan.weight_dtype == "float32") == widened


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backend": "cuda"}, "placed on cpu"),
        ({"backend": "cpu", "dtype": "float16"}, "no float16 arithmetic"),
        ({"backend": "cpu", "gpus": "24GiB", "device_map": 0}, "placed on cuda"),
        ({"backend": "cpu", "device_map": {"": "cpu", "lm_head": "disk"}}, "offloaded"),
    ],
)
def test_a_named_backend_that_cannot_run_is_refused(tiny, settings, cause):
    with pytest.raises(SettingsError, match=f"backend=.* cannot run: .*{cause}"):
        stoker.plan(tiny(), **settings)


def test_mps_is_planned_in_the_memory_of_the_host(tiny, tmp_path):
    plan = stoker.plan(tiny(), device_map="mps", max_memory={"cpu": "3GiB", "mps": "8GiB"})
    assert [(device.name, device.budget) for device in plan.devices] == [("mps", 3 * 2**30)]
    assert plan.devices[0].overhead == stoker.plan(tiny(), backend="reference").devices[0].overhead
    assert not stoker.plan(tiny(), device_map="mps", max_memory={"cpu": "1MiB"}).fits
    with pytest.raises(SettingsError, match="shares the host's memory"):
        stoker.plan(tiny(), device_map="mps", offload="cpu")
    stoker.save_model(tiny(), tmp_path / "model", device_map="mps")
    if not torch.backends.mps.is_available():
        with pytest.raises(SettingsError, match="names mps, but the devices at hand"):
            stoker.load_model(tmp_path / "model")
