"""The models of one Spark Python worker. MLflow loads a model anew for each task, and a worker
runs many tasks, so the weights are kept here."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlflow

from ..api.scorer import Scorer
from ..resolve.manifest import Manifest
from ..settings import Settings
from .load import start_pyfunc
from .worker_memory import confine_to_gpus, memory_share

# How `spark_udf` tells a worker how many others run beside it. The models' own copies of this
# package read it too, so its form can never change.
SLOTS_VARIABLE = "_STOKER_SPARK_SLOTS"

_EXECUTOR_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
_loaded: dict[str, tuple[Scorer, int]] = {}  # each with the last stage that used it


def current_task() -> Any:
    """Spark's TaskContext, or None outside a task."""
    module = sys.modules.get("pyspark.taskcontext")
    return module.TaskContext.get() if module else None


def make_lender(folder: Path, arguments: Mapping[str, Any]) -> Callable[[], Scorer]:
    """A function that returns the model, and loads it if this worker does not hold it."""
    settings = Settings.resolve(Manifest.read(folder).settings, arguments)
    # Not the folder: each call of `spark_udf` makes another copy of the model.
    identity = mlflow.models.Model.load(folder.parents[1] / "MLmodel").model_uuid
    # An adapter's folder may have been saved again since this worker read it.
    adapters = (Path(source) for source in (settings.adapters or {}).values())
    saved = [file.stat().st_mtime_ns for at in adapters for file in sorted(at.glob("adapter_*"))]
    key = json.dumps([identity, settings.given(), saved], sort_keys=True)

    def borrow() -> Scorer:
        task = current_task()
        if "gpu" in task.resources():
            confine_to_gpus(
                gpu_ids(task.resources()["gpu"].addresses, _EXECUTOR_GPUS),
                "Give each executor only the GPUs of one task "
                "(spark.executor.resource.gpu.amount), or set spark.python.worker.reuse=false.",
            )
        if key in _loaded and _loaded[key][0].close.alive:
            scorer = _loaded[key][0]
        else:
            # A query may use several models, so those of the current stage stay.
            for idle in [each for each, (_, used) in _loaded.items() if used != task.stageId()]:
                _loaded.pop(idle)[0].close()
            scorer = start_pyfunc(folder, arguments, _limit_memory(settings, task))
        _loaded[key] = scorer, task.stageId()
        return scorer

    return borrow


def gpu_ids(addresses: list[str], visible: str | None) -> list[str]:
    """Spark's addresses are ids or, where the executor sees only some GPUs, places among those."""
    ids = visible.split(",") if visible else []
    places = [str(place) for place in range(len(ids))]
    if set(addresses) <= set(ids) or not set(addresses) <= set(places):
        return addresses
    return [ids[int(address)] for address in addresses]


def _limit_memory(settings: Settings, task: Any) -> dict[str, Any]:
    if SLOTS_VARIABLE not in os.environ:
        return {}
    slots = json.loads(os.environ[SLOTS_VARIABLE])
    per_host = slots["per_host"] or max(1, (os.cpu_count() or 1) // max(1, task.cpus()))
    per_gpu = slots["per_gpu"] or per_host
    return {"max_memory": memory_share(settings, per_host=per_host, per_gpu=per_gpu)}
