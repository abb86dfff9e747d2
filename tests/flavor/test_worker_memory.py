"""How workers that share a host divide it."""

import os

import pytest
import torch

from mlflow_stoker.batch.spark import count_slots
from mlflow_stoker.errors import SettingsError
from mlflow_stoker.flavor import worker_memory
from mlflow_stoker.flavor.spark_worker import gpu_ids
from mlflow_stoker.settings import Settings

GIB = 2**30


def gpus(executor, task):
    return {"executor.resource.gpu.amount": executor, "task.resource.gpu.amount": task}


@pytest.mark.parametrize(
    ("master", "conf", "per_host", "per_gpu"),
    [
        ("local", {}, 1, None),
        ("local[8, 3]", {"task.cpus": 2}, 4, None),
        ("local[*]", {}, None, None),
        ("local-cluster[2,3,1024]", {}, 6, None),
        ("yarn", {}, None, None),
        ("yarn", {"executor.cores": 16, **gpus(1, 1)}, 1, 1),
        ("yarn", {"executor.cores": 16, **gpus(2, 0.25)}, 8, 4),
        ("yarn", {"executor.cores": 16, "task.cpus": 8, **gpus(1, 0.25)}, 2, 2),
        ("yarn", gpus(4, 2), 2, 1),
    ],
)
def test_tasks_that_run_at_once(master, conf, per_host, per_gpu):
    values = {f"spark.{name}": str(value) for name, value in {"master": master, **conf}.items()}
    assert count_slots(values.get) == {"per_host": per_host, "per_gpu": per_gpu}


@pytest.mark.parametrize(
    ("addresses", "visible", "ids"),
    [(["2"], None, ["2"]), (["1"], "4,5", ["5"]), (["5"], "4,5", ["5"])],
)
def test_sparks_addresses(addresses, visible, ids):
    assert gpu_ids(addresses, visible) == ids


def test_a_worker_cannot_move_to_another_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    worker_memory.confine_to_gpus(["1"], "")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    worker_memory.confine_to_gpus(["1"], "")
    with pytest.raises(SettingsError, match=r"assigned the GPUs \[0\].* Do this"):
        worker_memory.confine_to_gpus(["0"], "Do this.")


def test_workers_on_one_gpu_each_get_a_part(monkeypatch):
    monkeypatch.setattr(worker_memory, "_gpu_sizes", lambda: [16 * GIB])
    assert worker_memory.memory_share(Settings(), per_host=1, per_gpu=2) == {"cuda:0": 7.25 * GIB}
    assert worker_memory.memory_share(Settings(), per_host=1, per_gpu=1) is None
    assert worker_memory.memory_share(Settings(device_map="cpu"), per_host=1, per_gpu=2) is None
