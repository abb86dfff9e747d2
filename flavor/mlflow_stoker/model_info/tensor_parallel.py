"""Where a model's weights are sharded among its ranks.

The config's `base_model_tp_plan` names the linear layers. Column-parallel ones feed one that is
row-parallel, and whose results the ranks add up. Such a group is read from shapes alone, so it is
only a candidate: the check at load decides.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from torch import nn

from ..backends.operands import NF4_GROUP
from ..planning.footprint import Divisible, Sharding, Unit, is_within
from . import compat
from .moe import expert_matrices
from .spec import LayerSpec
from .units import is_linear, is_lookup, outputs_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A plan gathers the outputs of a linear layer that it cannot shard evenly, such as a joined one.
_JOINED = "colwise_gather_output"
# For the modules that a config's plan leaves out.
_USUAL_PLAN = {
    "*.self_attn.[qkv]_proj": "colwise",
    "*.self_attn.o*_proj": "rowwise",
    **{
        f"*.{mlp}.{name}_proj": style
        for mlp in ("mlp", "shared_expert*")
        for name, style in (("gate", "colwise"), ("up", "colwise"), ("down", "rowwise"))
    },
    "*.attn.c_attn": _JOINED,
    "*.mlp.c_fc": "colwise",
    "*.c_proj": "rowwise",
    "*.fc1": "colwise",
    "*.fc2": "rowwise",
}


@dataclass(frozen=True)
class Section:
    """A range of one dimension, in pieces that stay whole."""

    pieces: int
    width: int = 1
    keyed: bool = False  # its pieces are key heads, of which there may be fewer than ranks

    def shard(self, rank: int, ranks: int) -> range:
        first = self.pieces * rank // ranks
        last = max(first + 1, self.pieces * (rank + 1) // ranks)
        return range(first * self.width, last * self.width)

    def __len__(self) -> int:
        return self.pieces * self.width


Axis = tuple[Section, ...]  # a joined projection has several


def shard_indices(axis: Axis, rank: int, ranks: int) -> list[int]:
    """The indices along the axis that a rank holds."""
    indices, start = list[int](), 0
    for section in axis:
        indices += (start + index for index in section.shard(rank, ranks))
        start += len(section)
    return indices


@dataclass(frozen=True)
class Group:
    """An attention module or an MLP. All names are within that module."""

    outputs: Mapping[str, Axis]  # linear layers that are sharded by their outputs
    summed: str  # the one that is sharded by its inputs
    inputs: Section
    norms: Mapping[str, Section]  # that run across all the pieces
    tensors: Mapping[str, Section]  # with an entry for each head, such as attention's sinks
    layer: LayerSpec | None  # if it is attention


def groups_of(model: PreTrainedModel, layers: Sequence[LayerSpec]) -> dict[str, Group]:
    """By module name. What is in no group stays whole on every rank."""
    declared = model.config.get_text_config().base_model_tp_plan or {}
    plan = {f"*.{pattern}": style for pattern, style in declared.items()}
    found = {}
    for name, styles in (_styles(model, _USUAL_PLAN) | _styles(model, plan)).items():
        module = model.get_submodule(name)
        layer = next((each for each in layers if is_within(name, each.name)), None)
        attends = hasattr(module, "is_causal")
        if layer and (group := _group(module, styles, layer if attends else None)):
            found[name] = group
    return found


def _styles(model: nn.Module, plan: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """For each module, the style of each of its linear layers that the plan names."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name, module in model.named_modules():
        for pattern, style in plan.items() if is_linear(module) else ():
            if fnmatchcase(name, pattern):
                parent, _, child = name.rpartition(".")
                found[parent][child] = style
    return found


def _group(module: nn.Module, styles: Mapping[str, str], layer: LayerSpec | None) -> Group | None:
    summed = [name for name, style in styles.items() if "rowwise" in style]
    if len(summed) != 1 or not (width := _inputs_of(module.get_submodule(summed[0]))):
        return None
    inputs = Section(layer.heads, width // layer.heads) if layer else Section(width)
    outputs = {
        name: _axis(outputs_of(module.get_submodule(name)), style, inputs, layer)
        for name, style in styles.items()
        if "colwise" in style
    }
    if len(inputs) != width or not outputs or not all(outputs.values()):
        return None
    sections = [inputs, *(section for axis in outputs.values() for section in axis)]
    several = [section for section in sections if section.pieces > 1]
    norms, tensors = {}, {}
    for name, tensor in module.named_parameters():
        owner, _, own = name.rpartition(".")
        if owner and is_linear(module.get_submodule(owner)):
            continue
        for section in several:
            if owner and own == "weight" and tensor.shape == (len(section),):
                norms[owner] = section
            elif layer and tensor.shape == (section.pieces, section.width)[: 2 if owner else 1]:
                tensors[name] = Section(section.pieces, keyed=section.keyed)
    return Group(outputs, summed[0], inputs, norms, tensors, layer)


def _axis(size: int, style: str, inputs: Section, layer: LayerSpec | None) -> Axis:
    """Of a linear layer with so many outputs. Empty if they cannot be sharded."""
    candidates: list[Axis] = [(inputs, inputs)] if style == _JOINED else []
    if layer:
        keys, values = (
            Section(layer.key_heads, width, keyed=True)
            for width in (layer.key_width, layer.value_width)
        )
        joined = (Section(layer.heads, layer.key_width), keys, values)
        candidates = [(keys,), (values,), *[joined] * (style == _JOINED)]
    candidates.append((Section(inputs.pieces, size // inputs.pieces),))
    return next((axis for axis in candidates if sum(map(len, axis)) == size), ())


def _inputs_of(linear: nn.Module) -> int:
    return linear.get_parameter("weight").shape[isinstance(linear, nn.Linear)]


def vocabulary_of(model: PreTrainedModel) -> dict[str, Section]:
    """The table of tokens and the head, which are sharded by token, and both alike."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not (is_lookup(table) and type(head) is nn.Linear):
        return {}
    return {
        name: Section(len(module.weight))
        for name, module in model.named_modules()
        if module in (table, head)
    }


def read_sharding(
    model: PreTrainedModel, layers: Sequence[LayerSpec], units: Sequence[Unit]
) -> Sharding:
    """What the planner needs to know of the shards. `model` may be on the meta device."""
    groups = groups_of(model, layers)
    if not (attention := {name: group.layer for name, group in groups.items() if group.layer}):
        return Sharding(obstacle="its config's `base_model_tp_plan` does not divide its attention")

    def unit_of(name: str) -> str:
        return next((unit.name for unit in units if is_within(name, unit.name)), "")

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, tensor in model.named_parameters(remove_duplicate=False):
        counts[unit_of(name)]["all"] += tensor.numel()
    for name, axis in _shard_tensors(model, groups):
        each = model.get_parameter(name).numel() // sum(map(len, axis))
        for section in axis:
            counts[unit_of(name)]["keyed" if section.keyed else "even"] += each * len(section)
    heads = {unit_of(name): (layer.heads, layer.key_heads) for name, layer in attention.items()}
    unquantized = compat.unquantized_modules(model)
    linears = (m for name, m in model.named_modules() if is_linear(m) and name not in unquantized)
    return Sharding(
        tuple(
            Divisible(name, own["even"] / total, own["keyed"] / total, *heads.get(name, (0, 0)))
            for name, own in counts.items()
            if (total := own["all"])
        ),
        whole_nf4_groups=all(_inputs_of(linear) % NF4_GROUP == 0 for linear in linears),
    )


def _shard_tensors(
    model: PreTrainedModel, groups: Mapping[str, Group]
) -> Iterator[tuple[str, Axis]]:
    """The large ones."""
    for name, group in groups.items():
        for child, axis in {**group.outputs, group.summed: (group.inputs,)}.items():
            yield f"{name}.{child}.weight", axis
    for name, section in vocabulary_of(model).items():
        yield f"{name}.weight", (section,)
    for name, module in model.named_modules():
        for own in () if compat.norm_after_experts(module) else expert_matrices(module):
            yield f"{name}.{own}", (Section(1),)
