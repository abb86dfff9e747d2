"""A worker's part of a host that it shares with others: its GPUs, and its part of the memory."""

import os
from collections.abc import Sequence
from contextlib import suppress

import psutil
import torch

from ..devices.host import inspect_host
from ..errors import SettingsError
from ..settings import Settings

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_CUDA_CONTEXT = 768 * 2**20  # what a process takes on a GPU before its first tensor


def confine_to_gpus(ids: Sequence[str], remedy: str) -> None:
    """Make these GPUs `cuda:0` and up, and hide the rest."""
    wanted = ",".join(ids)
    if os.environ.get(_VISIBLE) == wanted:
        return
    if torch.cuda.is_initialized():
        raise SettingsError(
            f"This worker was assigned the GPUs [{wanted}], but it has already started CUDA on "
            f"[{os.environ.get(_VISIBLE, 'all')}], and a process cannot change its GPUs. {remedy}"
        )
    os.environ[_VISIBLE] = wanted


def memory_share(settings: Settings, *, per_host: int, per_gpu: int) -> dict[str, int] | None:
    """The `max_memory` of one of several workers. It does not depend on which loads first."""
    caps = {}
    if per_host > 1:
        pool = inspect_host(with_gpus=False).cpu_free + _held_by_siblings()
        caps["cpu"] = pool // per_host
    if per_gpu > 1 and settings.device_map != "cpu":
        for index, total in enumerate(_gpu_sizes()):
            caps[f"cuda:{index}"] = max(0, total // per_gpu - _CUDA_CONTEXT)
    return caps or None


def _gpu_sizes() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_properties(index).total_memory for index in range(count)]


def _held_by_siblings() -> int:
    held = 0
    for worker in psutil.Process(os.getppid()).children():
        with suppress(psutil.Error):  # it has just ended
            memory = worker.memory_info()
            held += memory.rss - getattr(memory, "shared", 0)
    return held
