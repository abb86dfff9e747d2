"""Where a checkpoint's quantized matrices belong in its model, for the methods that we read."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from ...backends.operands import Weight
from ...devices.memory import discard
from ...errors import CheckpointError, describe
from .. import compat
from ..checkpoint import FLOATS, Checkpoint
from ..moe import HeldExperts, is_transposed
from .decoding import CODES, INDICES, PARTS, decode
from .schemes import Scheme, read_scheme

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_OF_ACTIVATIONS = re.compile(r"(input|output|activation)_(global_)?(scale|zero_point)|qscale_act")
_JOINED = re.compile(r"(.*_proj)(?:_(blocks|scales|scale_inv|activation_scale))?")  # all experts'
_APART = re.compile(r"(.*)\.(\d+)\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class StoredMatrix:
    key: str  # that it would have in a plain checkpoint
    parts: Mapping[str, Tensor]  # views of the mapped file
    scheme: Scheme
    expands: bool  # into float32, as it is read

    @property
    def codes(self) -> Tensor:
        return next(self.parts[name] for name in CODES if name in self.parts)

    @property
    def form(self) -> tuple:
        return tuple(sorted((name, t.dtype, t.shape) for name, t in self.parts.items()))

    def read(self, device: torch.device | str) -> Weight:
        if self.codes.dtype in FLOATS and len(self.parts) == 1:
            return Weight(self.codes.to(device, copy=True))
        try:
            weight = decode(self.parts, self.scheme, device)
        except (CheckpointError, KeyError, IndexError, AssertionError) as error:
            cause = error if isinstance(error, CheckpointError) else describe(error)
            raise CheckpointError(f"Cannot read the quantized {self.key}: {cause}.") from None
        return Weight(weight.dequantized(torch.float32)) if self.expands else weight

    def take(self, device: torch.device | str) -> Weight:
        """Reads it for the last time."""
        weight = self.read(device)
        for part in self.parts.values():
            discard(part if part.is_contiguous() else part.mT)
        return weight

    def each_expert(self, *, transposed: bool) -> list[StoredMatrix]:
        """Of one that holds them all. One number for an expert stays a matrix."""
        parts = {n: t.mT if transposed and t.dim() == 3 else t for n, t in self.parts.items()}
        count = range(len(self.codes))
        return [replace(self, parts={n: t[index] for n, t in parts.items()}) for index in count]


class StoredLinear(nn.Module):
    """Takes the place of the stock module, until its matrix is read."""

    def __init__(self, stock: nn.Module, matrix: StoredMatrix) -> None:
        super().__init__()
        self.matrix, self.bias = matrix, cast(Tensor | None, stock.bias)
        self.weight = torch.empty_like(stock.get_parameter("weight"), device="meta")

    def take(self, device: torch.device | str) -> Weight:
        return replace(self.matrix.take(device), bias=self.bias)


class StoredWeights:
    """Sorts a checkpoint's tensors, reading next to none. `matrices` are those of the model, on the
    meta device, that a backend can multiply by."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: PreTrainedModel,
        matrices: Mapping[str, Tensor],
        *,
        expands: bool = False,
    ) -> None:
        self._model, self._tensors = model, checkpoint.tensors()
        self._keys: dict[str, dict[str, str]] = defaultdict(dict)  # of each matrix's parts
        for key in self._tensors:
            prefix, _, part = key.rpartition(".")
            if joined := _JOINED.fullmatch(key):
                self._keys[joined[1]][joined[2] or "weight"] = key
            elif part in PARTS or _OF_ACTIVATIONS.fullmatch(part):
                self._keys[f"{prefix}.weight"][part] = key
        scheme, self._all = read_scheme(checkpoint.quantization_config), {}
        for key, own in self._keys.items():
            parts = {part: self._tensors[name] for part, name in own.items() if part in PARTS}
            if any(name in parts and parts[name].dim() > 1 for name in CODES):
                self._all[key] = StoredMatrix(key, parts, scheme, expands)
        self._meta: dict[tuple, Weight] = {}
        # By the model's name for it, a linear layer's one matrix, or for each expert one or two.
        self.places: dict[str, list[list[StoredMatrix]]] = {}
        self._place(matrices)

    def _place(self, matrices: Mapping[str, Tensor]) -> None:
        found: dict[str, dict[int, list[StoredMatrix]]] = defaultdict(lambda: defaultdict(list))
        steps, model = {}, self._model
        for key, place in compat.destinations(model, self._all, matrices):
            found[place.name][place.part].append(self._all[key])
            steps[place.name] = place.steps
        # Quantizers also take apart experts that a model's plain checkpoints keep together.
        apart: dict[str, list[re.Match]] = defaultdict(list)
        for own in filter(None, map(_APART.fullmatch, self._all)):
            apart[f"{own[1]}.{'down' if own[3] == 'down' else 'gate_up'}_proj"].append(own)
        for key, place in compat.destinations(model, apart, matrices.keys() - found.keys()):
            for own in sorted(apart[key], key=lambda own: int(own[2])):
                found[place.name][own[3] == "up"].append(self._all[own[0]])
            steps[place.name] = ("stack", "join")[: len(found[place.name])]
        owners = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
        for name, parts in found.items():
            module, wanted = model.get_submodule(name.rpartition(".")[0]), matrices[name]
            if owners[id(wanted)] == 1 and module is not model.get_output_embeddings():
                columns = [parts[part] for part in sorted(parts)]
                if rows := self._arrange(columns, steps[name], module, wanted.shape):
                    self.places[name] = rows
        for name in list(self.places):  # a layer of experts is taken whole, and of one kind
            owner = name.rpartition(".")[0]
            names = (f"{owner}.{own}" for own, _ in model.get_submodule(owner).named_parameters())
            placed = [self.places.get(own, []) for own in names if own in matrices]
            if not all(placed) or len({own[0][0].codes.dtype for own in placed}) > 1:
                del self.places[name]

    def _arrange(
        self,
        columns: list[list[StoredMatrix]],
        steps: tuple[str, ...],
        module: nn.Module,
        shape: torch.Size,
    ) -> list[list[StoredMatrix]]:
        """Empty unless they make up that shape in a plain way."""
        from transformers.pytorch_utils import Conv1D

        first, experts = columns[0][0], len(shape) == 3
        transposed = is_transposed(module) if experts else isinstance(module, Conv1D)
        if steps in ((), ("orient",)) and first.codes.dtype in FLOATS:
            return []
        if experts and steps in ((), ("orient",)):
            turned = bool(steps) and first.codes.shape != shape
            columns = [
                first.each_expert(transposed=transposed != turned and "weight" in first.parts)
            ]
        elif steps != ("stack", "join")[: len(columns) * experts]:
            return []
        if len({matrix.form for column in columns for matrix in column}) > 1:
            return []
        weight, count = self._on_meta(columns[0][0]), shape[0] if experts else 1
        sides = (weight.outputs * len(columns), weight.inputs)[:: -1 if transposed else 1]
        if sides != shape[-2:] or {*map(len, columns)} != {count}:
            return []
        return [list(row) for row in zip(*columns, strict=True)]

    def _on_meta(self, matrix: StoredMatrix) -> Weight:
        indices = (matrix.parts[name].numpy().tobytes() for name in INDICES if name in matrix.parts)
        if (key := (matrix.form, *map(hash, indices))) not in self._meta:
            self._meta[key] = matrix.read("meta")
        return self._meta[key]

    def sizes(self) -> dict[str, int]:
        """The bytes of the model's matrices that stay quantized."""
        return {
            name: self._on_meta(rows[0][0]).nbytes * len(rows) * len(rows[0])
            for name, rows in self.places.items()
            if rows[0][0].codes.dtype not in FLOATS
        }

    def stand_in(self, name: str, stock: nn.Module) -> nn.Module | None:
        """For a module of the model as it is being built, if its matrices are placed."""
        own = {
            key: self.places[f"{name}.{key}"]
            for key, _ in stock.named_parameters(recurse=False)
            if f"{name}.{key}" in self.places
        }
        if not own or "weight" in own:
            return StoredLinear(stock, own["weight"][0][0]) if own else None
        held = HeldExperts(stock)
        first, last = (own[key] for key in held.shapes)
        held.sources, held.read = {}, partial(_read_expert, first, last)
        return held

    def the_rest(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """What is left for transformers to read, as a plain checkpoint would have it."""
        placed = {matrix.key for rows in self.places.values() for row in rows for matrix in row}
        narrow = {key for key, matrix in self._all.items() if matrix.codes.dtype not in FLOATS}
        taken = {name for key in placed | narrow for name in self._keys[key].values()}
        # Some quantizers give every layer a bias, of zeros if it had none.
        biases = {f"{key.rpartition('.')[0]}.bias" for key in narrow} & self._tensors.keys()
        left = narrow - placed
        used = dict(compat.destinations(self._model, biases | left, self._model.state_dict()))
        taken |= {key for key in biases - used.keys() if not self._tensors[key].any()}
        rest = {key: tensor for key, tensor in self._tensors.items() if key not in taken}
        rest |= dict.fromkeys(left, torch.empty(0))  # so that those with no use are reported
        for key in left & used.keys():
            joined = (matrix := self._all[key]).codes.dim() > 2
            each = matrix.each_expert(transposed=False) if joined else [matrix]
            whole = torch.stack([own.read("cpu").dequantized(dtype) for own in each])
            rest[key] = whole if joined else whole[0]
        return rest


def _read_expert(
    first: list[list[StoredMatrix]],
    last: list[list[StoredMatrix]],
    index: int,
    device: torch.device | str,
) -> list[Weight]:
    return [matrix.take(device) for matrix in (*first[index], *last[index])]
