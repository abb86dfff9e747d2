"""Reads experts without `from_pretrained`, which would join each layer's in a copy on its device.

Here they stay views of the mapped checkpoint, until each is packed or quantized.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from ..model_info import compat
from ..model_info.checkpoint import FLOATS
from ..model_info.moe import HeldExperts, expert_matrices, held_experts


@contextmanager
def experts_set_aside(stored_as: str) -> Iterator[None]:
    """A model that this thread builds meanwhile has no place for its experts' matrices, or has
    places for them in the quantization that they are `stored_as`."""
    builder = threading.current_thread()

    def replace(_: nn.Module, name: str, module: nn.Module | None) -> nn.Module | None:
        if threading.current_thread() is not builder or module is None:
            return None
        if not expert_matrices(module):
            return None
        held = HeldExperts(module)
        held.sources = {}
        if stored_as != "none":
            held.make_room(stored_as, "meta")
        return held

    with register_module_module_registration_hook(replace):  # type: ignore[arg-type]
        yield


def find_sources(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> set[str] | None:
    """Shows the experts that were set aside where they are among the checkpoint's `tensors`.
    Returns the names that those would have had, or None if some are not stored in a plain way."""
    held = held_experts(model)
    wanted = {f"{name}.{own}": (each, own) for name, each in held.items() for own in each.shapes}
    if not wanted:
        return set()
    found: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    steps = {}
    for key, place in compat.destinations(model, tensors, wanted):
        found[place.name][place.part].append(tensors[key])
        steps[place.name] = place.steps
    for name, (each, own) in wanted.items():
        parts = [found[name][part] for part in sorted(found[name])]
        if not parts or not (sources := _by_expert(parts, steps[name], each, each.shapes[own])):
            return None
        each.sources[own] = sources
    return set(wanted)


def _by_expert(
    parts: list[list[Tensor]], steps: tuple[str, ...], held: HeldExperts, shape: torch.Size
) -> list[tuple[Tensor, ...]]:
    count, rows, columns = shape
    shapes = {tensor.shape for part in parts for tensor in part}
    if any(tensor.dtype not in FLOATS for part in parts for tensor in part):
        return []
    if steps == ("stack", "join")[: len(parts)] and not (held.transposed or held.interleaved):
        apart = shapes == {(rows / len(parts), columns)} and {*map(len, parts)} == {count}
        return list(zip(*parts, strict=True)) if apart else []
    if steps == () and shapes == {shape}:
        return [(one,) for one in parts[0][0]]
    if steps == ("orient",) and shapes in ({shape}, {(count, columns, rows)}):
        return [(one if shapes == {shape} else one.T,) for one in parts[0][0]]
    return []
