"""The pass that leaves a rank with its own part of a model, on its device.

The model arrives as views of the mapped checkpoint, in the type in which it is stored, so only
what is copied out of it is read. Copies are converted, and quantized, one matrix at a time.
"""

import copy
from collections.abc import Mapping, MutableMapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...backends.backend import Backend
from ...backends.operands import NF4_GROUP
from ...devices.memory import discard
from ...devices.peers import Peers
from ...layers.linear import make_linear
from ...layers.tensor_parallel import (
    WHOLE,
    ColumnParallelLinear,
    ParallelLMHead,
    ParallelMoE,
    ParallelNorm,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from ...logs import phase
from ...model_info.moe import held_experts, hold_experts
from ...model_info.quantization import bitsandbytes
from ...model_info.quantization.bitsandbytes import BITSANDBYTES
from ...model_info.quantization.stored import StoredLinear
from ...model_info.spec import LayerSpec
from ...model_info.tensor_parallel import Axis, Group, Section, shard_indices, vocabulary_of
from ...model_info.units import WeightFormats
from ...planning.precision import EXPANDABLE
from ..arithmetic import watching
from ..packing import restore_buffers, weight_of
from ..passes import Finding, Load
from ..probes import failure_of, random_rows, require_close, tolerance_for
from ..weights import from_pretrained, undo_rounding

_CHECKED_TOKENS = 12
# What attention modules, and their configs, call the numbers that sharding changes.
_HEADS = ("num_heads", "num_attention_heads", "n_head", "n_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")


def shard_weights(load: Load[Any], groups: Mapping[str, Group], peers: Peers) -> Finding | None:
    """Reads this rank's part, and shows that the parts together compute the whole."""
    config, plan, checkpoint = load.config, load.plan, load.config.checkpoint
    ours = plan.quantization if plan.quantization in BITSANDBYTES else "none"
    sharder = Sharder(peers, load.backend, getattr(torch, plan.weight_dtype), ours)
    small_experts = ours != "none" and bitsandbytes.quantizes_experts(checkpoint)

    def configure(module: nn.Module, threshold: float) -> None:
        if ours != "none":
            bitsandbytes.configure_layers(module, load.dtype, threshold)

    with phase("Reading weights"):
        kept = plan.quantization if plan.quantization in EXPANDABLE else "none"
        form = checkpoint, config.head, {"": "cpu"}, checkpoint.dtype, kept
        load.model = model = from_pretrained(*form, for_packing=True, safetensors_only=True)
        if plan.dtype == "float32":
            restore_buffers(model)
            undo_rounding(model, checkpoint)
        configure(model, 0)
        # One group of each kind. The first rank alone reads them whole.
        samples = {_kind(model, name): name for name in reversed(list(groups))}.values()
        twins = {n: None if peers.rank else sharder.whole_copy(model, n) for n in samples}
        sharder.shard(model, groups, quantizes_experts=small_experts)
        model.is_quantized = plan.quantization != "none"
        for module in filter(None, (model, *twins.values())):
            configure(module, config.settings.int8_threshold)
    watch = watching(load, *filter(None, twins.values()))
    with phase("Checking the sharded layers"), torch.inference_mode(), watch:
        tokens = random_rows(config.spec.inputs, [_CHECKED_TOKENS])
        check = partial(_compare, model, twins, torch.tensor(tokens, device=peers.device))
        if failure := failure_of(check):
            cause = f"its layers failed the check at load ({failure})"
            return Finding("tensor parallelism", cause, load.spec.in_micro_batches(cause))
    return None


def _kind(model: nn.Module, name: str) -> object:
    """Its flags tell, say, a layer that leaves its keys for later ones from one that does not."""
    module = model.get_submodule(name)
    stored = (each.matrix.form for each in module.modules() if isinstance(each, StoredLinear))
    flags = tuple(value for value in vars(module).values() if isinstance(value, bool))
    return type(module), flags, *(tensor.shape for tensor in module.parameters()), *stored


class _AllCompared(Exception):
    """The rest of the forward pass is not needed."""


def _compare(model: PreTrainedModel, twins: Mapping[str, nn.Module | None], tokens: Tensor) -> None:
    """Each sharded group with its whole twin, on the inputs that it gets in the model."""
    left, copies = set(twins), dict[int, object]()

    def unshared(value: object) -> object:
        """Layers may hand on their keys in a mapping. The twins hand on whole ones, in a copy."""
        shared = isinstance(value, MutableMapping)
        return copies.setdefault(id(value), copy.copy(value)) if shared else value

    for experts in held_experts(model).values():  # they cannot run until they are replaced
        experts.forward = lambda states, *_: torch.zeros_like(states)

    def compare(
        name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any], result: Tensor | tuple
    ) -> None:
        if (twin := twins[name]) is not None:
            whole = twin(*map(unshared, args), **{k: unshared(v) for k, v in kwargs.items()})
            actual, expected = (
                (each[0] if isinstance(each, tuple) else each).flatten(0, -2)
                for each in (result, whole)
            )
            require_close(actual, expected, tolerance_for(model, actual.dtype, in_float32=1e-4))
        left.discard(name)
        if not left:
            raise _AllCompared

    with ExitStack() as hooks, suppress(_AllCompared):
        for name in twins:
            module, hook = model.get_submodule(name), partial(compare, name)
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        model(tokens, use_cache=False)


class Sharder:
    """`quantization` is one of bitsandbytes', or none."""

    def __init__(
        self, peers: Peers, backend: Backend, dtype: torch.dtype, quantization: str
    ) -> None:
        self._peers, self._dtype, self._quantization = peers, dtype, quantization
        self._backend = backend
        self._placed: set[nn.Module] = set()

    def whole_copy(self, model: PreTrainedModel, name: str) -> nn.Module:
        """Of one module, unsharded, in the form that `shard` gives to its parts."""
        module, config = model.get_submodule(name), model.config.get_text_config()
        twin = copy.deepcopy(module, {id(config): config})
        self._place(twin, name, WeightFormats(model))
        self._placed -= set(twin.modules())
        return twin

    def shard(
        self, model: PreTrainedModel, groups: Mapping[str, Group], *, quantizes_experts: bool
    ) -> None:
        formats = WeightFormats(model)
        self._shard_vocabulary(model)
        for name, group in groups.items():
            self._shard_group(model.get_submodule(name), name, group, formats)
        for name, experts in hold_experts(model).items():
            if experts.read:
                experts.load(self._peers.device, self._dtype)
            elif quantizes_experts and experts.sources:
                bitsandbytes.quantize_experts(experts, self._quantization, self._peers.device)
            own = range(experts.inner)
            if not experts.post_norm:  # a part of every expert, so that the routing favours no rank
                own = self._own_part(Section(experts.inner))
                model.set_submodule(name, ParallelMoE(experts, self._peers))
            adds_bias = bool(experts.post_norm) or not self._peers.rank
            experts.keep(own, self._peers.device, self._dtype, adds_bias=adds_bias)
        self._place(model, "", formats)
        self._placed.clear()

    def _own_part(self, section: Section) -> range:
        return section.shard(self._peers.rank, self._peers.count)

    def _own_indices(self, axis: Axis) -> list[int]:
        return shard_indices(axis, self._peers.rank, self._peers.count)

    def _shard_vocabulary(self, model: PreTrainedModel) -> None:
        parts: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay tied
        for name, tokens in vocabulary_of(model).items():
            module, own = model.get_submodule(name), self._own_part(tokens)
            for key, whole in list(module.named_parameters()):
                if whole not in parts:
                    part = whole.data[own.start : own.stop]
                    parts[whole] = _freeze(part.to(self._peers.device, self._dtype, copy=True))
                setattr(module, key, parts[whole])
            if isinstance(module, nn.Embedding):
                module.num_embeddings, module.padding_idx = len(own), None
                model.set_submodule(name, VocabParallelEmbedding(module, own, self._peers))
            else:
                model.set_submodule(name, ParallelLMHead(module, tokens, self._peers))
            _move_buffers(module, self._peers.device)
            self._placed.add(module)

    def _shard_group(
        self, module: nn.Module, name: str, group: Group, formats: WeightFormats
    ) -> None:
        for child, axis in group.outputs.items():
            rows, whole = self._own_indices(axis), module.get_submodule(child)
            inner, _ = self._linear(whole, f"{name}.{child}", formats, rows=rows)
            module.set_submodule(child, ColumnParallelLinear(inner, rows))
        if "take_layers" in self._backend.passes:
            _lay_end_to_end([module.get_submodule(f"{child}.inner") for child in group.outputs])
        own, path = self._own_part(group.inputs), f"{name}.{group.summed}"
        inner, columns = self._linear(module.get_submodule(group.summed), path, formats, inputs=own)
        module.set_submodule(group.summed, RowParallelLinear(inner, columns, own, self._peers))
        for child, section in group.tensors.items():
            tensor = module.get_parameter(child)
            tensor.data = tensor.data[self._own_indices((section,))]
        for child, section in group.norms.items():
            module.set_submodule(
                child, ParallelNorm(module.get_submodule(child), section, self._peers)
            )
        if group.layer:
            _set_heads(module, layer_on_rank(group.layer, self._peers.count))

    def _linear(
        self,
        module: nn.Module,
        name: str,
        formats: WeightFormats,
        rows: list[int] | slice = WHOLE,
        inputs: range | None = None,
    ) -> tuple[nn.Module, slice]:
        """A part of a linear layer, with the values that it has in the whole one, and the columns
        that it holds, which may be more than those of `inputs`."""
        device, stored = self._peers.device, isinstance(module, StoredLinear)
        whole = module.take(device) if isinstance(module, StoredLinear) else weight_of(module)
        assert whole is not None, name
        weight, dtype = whole.rows(rows), formats.dtype(name, self._dtype)
        wanted = self._quantization if weight.scales is None and formats.quantizes(name) else "none"
        columns = (
            WHOLE
            if inputs is None
            else weight.covering(inputs, NF4_GROUP if wanted == "nf4" else 1)
        )
        if inputs and self._peers.rank:  # it is added once
            weight = replace(weight, bias=None)
        if wanted == "int8":  # a row's scale depends on all its columns
            weight = bitsandbytes.quantize_weight(weight.copied(device, dtype), wanted)
        weight = weight.columns(columns).copied(device, dtype)
        if wanted == "nf4":
            weight = bitsandbytes.quantize_weight(weight, wanted)
        if stored or weight.scales is None:
            part = make_linear(self._backend, weight, dtype)
        else:
            part = bitsandbytes.make_layer(weight)
        if not stored:
            discard(module.get_parameter("weight").data)
        self._placed.add(part)
        return part, columns

    def _place(self, root: nn.Module, prefix: str, formats: WeightFormats) -> None:
        """Brings what stays whole to the device."""
        for own, module in list(root.named_modules()):
            name = f"{prefix}.{own}".strip(".")
            if module in self._placed:
                continue
            quantizes = self._quantization != "none" and formats.quantizes(name)
            if isinstance(module, StoredLinear) or (quantizes and weight_of(module)):
                root.set_submodule(own, self._linear(module, name, formats)[0])
                continue
            for tensor in module.parameters(recurse=False):
                converts = tensor.dtype == formats.stored
                dtype = formats.dtype(name, self._dtype) if converts else tensor.dtype
                tensor.data = tensor.data.to(self._peers.device, dtype, copy=True)
            _move_buffers(module, self._peers.device)


def _lay_end_to_end(layers: list[nn.Module]) -> None:
    """So that one product serves those with the same input. A rank's keys and values alone have
    too few outputs to fill a GPU."""
    for name in ("weight", "bias"):
        parts = [getattr(each, name) for each in layers if type(each) is nn.Linear]
        parts = [part for part in parts if part is not None]
        if len(parts) > 1 and len({(part.shape[1:], part.dtype) for part in parts}) == 1:
            joined = torch.cat(parts).split([len(part) for part in parts])
            for part, view in zip(parts, joined, strict=True):
                part.data = view


def _freeze(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        setattr(module, name, buffer.to(device, copy=True))


def layer_on_rank(layer: LayerSpec, ranks: int) -> LayerSpec:
    key_heads = len(Section(layer.key_heads).shard(0, ranks))
    return replace(layer, heads=layer.heads // ranks, key_heads=key_heads)


def _set_heads(attention: nn.Module, own: LayerSpec) -> None:
    if own.latent:  # the stock layer expands it for every head
        own = replace(own, key_heads=own.heads)
    heads = dict.fromkeys(_HEADS, own.heads) | dict.fromkeys(_KEY_HEADS, own.key_heads)
    derived = {
        "num_key_value_groups": own.heads // own.key_heads,
        **dict.fromkeys(["split_size", "embed_dim"], own.heads * own.key_width),
        "kv_dim": own.key_heads * own.key_width,
    }
    for name, value in (heads | derived).items():
        if hasattr(attention, name):
            setattr(attention, name, value)
    if hasattr(attention, "config"):
        attention.config = _ConfigView(attention.config, heads)  # type: ignore[assignment]


class _ConfigView:
    """Not a copy, since the model's choice of an attention function must still reach it."""

    def __init__(self, config: object, changes: Mapping[str, int]) -> None:
        self._config = config
        vars(self).update({key: value for key, value in changes.items() if hasattr(config, key)})

    def __getattr__(self, name: str) -> object:
        return getattr(self._config, name)
