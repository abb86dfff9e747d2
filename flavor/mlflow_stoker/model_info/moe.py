"""A layer's experts as linear layers.

transformers keeps each projection of all the experts as one 3-D parameter, which neither
bitsandbytes nor a backend's `pack` would see.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.operands import NF4_GROUP, Weight
from ..devices.memory import discard
from . import compat

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CHOSEN = ("num_experts_per_tok", "top_k_experts", "moe_topk")  # for each token, in a config
_PARTS = {"values": "codes", "scales": "scales", "zeros": "zeros", "order": "order"}  # as buffers
_FORMS = ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


class Expert(NamedTuple):
    gate: Weight | None
    up: Weight
    down: Weight


def expert_matrices(module: nn.Module) -> dict[str, Tensor]:
    """Its 3-D parameters, the first projection first. Empty unless it is a layer of experts."""
    tensors = dict(module.named_parameters(recurse=False))
    matrices = {name: tensor for name, tensor in tensors.items() if tensor.dim() == 3}
    known = type(module).__module__.startswith("transformers.") and set(matrices) in _FORMS
    if not known or tensors.keys() - {*matrices, *(f"{name}_bias" for name in matrices)}:
        return {}
    if not is_routed(module) and len(inspect.signature(type(module).forward).parameters) != 2:
        return {}
    return {name: matrices[name] for name in sorted(matrices, reverse=True)}


def is_routed(experts: nn.Module) -> bool:
    """Whether it has transformers' common interface, and is told the experts of each token.
    Otherwise each expert is given every token, times its weight for that token."""
    return hasattr(experts, "is_transposed")


def is_transposed(experts: nn.Module) -> bool:
    """Whether its matrices are [experts, inputs, outputs]."""
    return getattr(experts, "is_transposed", True)


def routed_width(model: PreTrainedModel) -> int:
    """The most inputs and inner outputs that one token has in a layer of experts."""
    config = model.config.get_text_config()
    chosen = next((n for key in _CHOSEN if isinstance(n := getattr(config, key, None), int)), 8)
    widths = [0]
    for module in model.modules():
        if matrices := expert_matrices(module):
            count, *sides = matrices["down_proj"].shape
            widths.append(sum(sides) * (min(chosen, count) if is_routed(module) else count))
    return max(widths)


class HeldExperts(nn.Module):
    """Takes the place of the stock module, until a backend's layer takes its own.

    Once its matrices are copied or quantized it has the buffers `up_codes`, `up_scales` and so on,
    and is stored as those.
    """

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        matrices = expert_matrices(stock)
        self.shapes = {name: tensor.shape for name, tensor in matrices.items()}
        self.count, self.dtype = len(matrices["down_proj"]), matrices["down_proj"].dtype
        self.gated = "gate_up_proj" in matrices
        self._roles = Expert._fields[not self.gated :]
        self.routed, self.transposed = is_routed(stock), is_transposed(stock)
        sides = self.shapes["down_proj"][1:]
        self.inner, self.hidden = sides if self.transposed else sides[::-1]
        self.interleaved = not getattr(stock, "is_concatenated", True)
        self.activate: Callable[[Tensor], Tensor] = compat.activation_of_experts(stock)
        self.post_norm = compat.norm_after_experts(stock)
        self.skipped = 0  # columns at the start of `down` that belong to another rank
        # For each matrix and expert, the tensors in which it is stored: one, or gate and up.
        self.sources: dict[str, Sequence[Sequence[Tensor]]] = {}
        # Or what reads an expert's quantized matrices onto a device. Gate and up may be one.
        self.read: Callable[[int, torch.device | str], list[Weight]] | None = None
        for name, tensor in matrices.items():
            self.sources[name] = [(one,) for one in tensor.data]
            delattr(stock, name)
        for name, child in stock.named_children():
            self.add_module(name, child)
        for name, bias in stock.named_parameters(recurse=False):
            self.register_parameter(name, bias)

    def expert(self, index: int) -> Expert:
        """Views, which read nothing yet."""
        first, last = (getattr(self, f"{name}_bias", None) for name in self.shapes)
        biases = (*self._halves(first), last)
        parts = zip(Expert._fields, biases, self._stored(index), strict=True)
        return Expert(*(self._weight(index, *part) for part in parts))  # type: ignore[arg-type]

    def _weight(
        self, index: int, role: str, bias: Tensor | None, values: Tensor | None
    ) -> Weight | None:
        if role == "gate" and not self.gated:
            return None
        bias = None if bias is None else bias[index]
        if values is not None:
            return Weight(values.to(self.dtype), bias)
        stacks = {field: getattr(self, f"{role}_{part}", None) for field, part in _PARTS.items()}
        parts = {field: stack[index] for field, stack in stacks.items() if stack is not None}
        return Weight(bias=bias, levels=getattr(self, "levels", None), **parts)

    def _stored(self, index: int) -> tuple[Tensor | None, ...]:
        """Gate, up and down, each [outputs, inputs]."""
        if not self.sources:
            return None, None, None
        first, (down,) = (
            [part.T if self.transposed else part for part in self.sources[name][index]]
            for name in self.shapes
        )
        return (*first, down) if len(first) == 2 else (*self._halves(first[0], 0), down)

    def _halves(self, joined: Tensor | None, dim: int = 1) -> tuple[Tensor | None, ...]:
        if joined is None or not self.gated:
            return None, joined
        if self.interleaved:
            return joined.unflatten(dim, (-1, 2)).unbind(dim + 1)
        return joined.chunk(2, dim)

    def release(self, index: int) -> None:
        """Gives back the memory of an expert that has been copied."""
        parts = [part for sources in self.sources.values() for part in sources[index]]
        codes = [each[index] for name, each in self.named_buffers() if name.endswith("_codes")]
        for part in parts or codes:
            if part.is_cpu:
                discard(part if part.is_contiguous() else part.T)

    def make_room(self, quantization: str, device: torch.device | str) -> None:
        """In nf4 the inputs are padded to whole groups."""
        inner, hidden = self.inner, self.hidden
        sizes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        for role in self._roles:
            outputs, inputs = sizes[role]
            groups, kind = 1, torch.int8
            if quantization == "nf4":
                groups, kind = -(-inputs // NF4_GROUP), torch.uint8
                inputs = groups * NF4_GROUP // 2
            for part, width, dtype in (("codes", inputs, kind), ("scales", groups, torch.float32)):
                empty = torch.empty(self.count, outputs, width, dtype=dtype, device=device)
                self.register_buffer(f"{role}_{part}", empty)
        if quantization == "nf4":
            self.register_buffer("levels", torch.empty(16, dtype=torch.float32, device=device))

    def _stack(self, matrices_of: Callable[[int], Sequence[Weight]]) -> None:
        """Makes its buffers one expert at a time, so that a device never holds them twice."""
        stacks: dict[str, Tensor] = {}
        for index in range(self.count):
            for role, weight in zip(self._roles, matrices_of(index), strict=True):
                for field, part in _PARTS.items():
                    if (tensor := getattr(weight, field)) is not None:
                        if not index:
                            stacks[f"{role}_{part}"] = tensor.new_empty(self.count, *tensor.shape)
                        stacks[f"{role}_{part}"][index] = tensor
                if weight.levels is not None:
                    stacks["levels"] = weight.levels
            self.release(index)
        self.sources, self.read = {}, None
        for name, stack in stacks.items():
            self.register_buffer(name, stack)

    def load(self, device: torch.device | str, dtype: torch.dtype) -> None:
        """Those that it can `read`. The type is for matrices that are expanded."""

        def matrices_of(index: int) -> list[Weight]:
            assert self.read
            *first, down = self.read(index, device)
            if self.gated and len(first) == 1:
                halves = (slice(self.inner), slice(self.inner, None))
                alternate = (slice(0, None, 2), slice(1, None, 2))
                first = [
                    first[0].rows(rows) for rows in (alternate if self.interleaved else halves)
                ]
            return [w.copied(device, dtype) if w.scales is None else w for w in (*first, down)]

        self._stack(matrices_of)

    def convert(self, weight_of: Callable[[Tensor], Weight]) -> None:
        self._stack(lambda index: [weight_of(x) for x in self._stored(index) if x is not None])

    def keep(
        self, inner: range, device: torch.device, dtype: torch.dtype, *, adds_bias: bool
    ) -> None:
        """Narrows the experts to one rank's part of their inner width."""
        rows, columns = slice(inner.start, inner.stop), self.expert(0).down.covering(inner)

        def matrices_of(index: int) -> list[Weight]:
            *first, down = filter(None, self.expert(index))
            parts = (*(weight.rows(rows) for weight in first), down.columns(columns))
            return [part.copied(device, dtype) for part in parts]

        self._stack(matrices_of)
        self.skipped = inner.start - columns.start
        for name, bias in self.named_parameters(recurse=False):
            if name == "down_proj_bias":
                bias.data = bias * adds_bias
            else:
                halves = [half[:, rows] for half in self._halves(bias) if half is not None]
                bias.data = torch.stack(halves, -1 if self.interleaved else -2).flatten(1)


def hold_experts(model: nn.Module) -> dict[str, HeldExperts]:
    """Replaces every stock layer of experts that is not offloaded. The result has those that were
    held before, too."""
    for name, module in list(model.named_modules()):
        if (matrices := expert_matrices(module)) and not matrices["down_proj"].is_meta:
            model.set_submodule(name, HeldExperts(module))
    return held_experts(model)


def held_experts(model: nn.Module) -> dict[str, HeldExperts]:
    return {name: each for name, each in model.named_modules() if isinstance(each, HeldExperts)}
