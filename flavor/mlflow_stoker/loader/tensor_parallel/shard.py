"""Reads one rank's share of a model, and shows that the shares together compute the whole."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...devices.peers import Peers
from ...logs import phase
from ...model_info.engine_config import EngineConfig
from ...model_info.meta_model import build_meta_model
from ...model_info.moe import held_experts
from ...model_info.quantization import bitsandbytes
from ...model_info.tensor_parallel import Group, groups_of
from ...planning.footprint import Sharing
from ..load import start_here
from ..packing import restore_buffers
from ..passes import NotAsPlanned, Replica
from ..sharding import Sharder, layer_on_rank
from ..verify import failure_of, random_rows, require_close, tolerance_for
from ..weights import read_model, undo_rounding

_CHECKED_TOKENS = 12


def start_share(engine_config: EngineConfig, peers: Peers) -> Replica:
    """If the shared model fails a check, it raises NotAsPlanned for one that is not shared."""
    spec, plan = engine_config.spec, engine_config.plan
    groups = groups_of(build_meta_model(engine_config.checkpoint, engine_config.head), spec.layers)
    cut = {group.layer for group in groups.values()}
    layers = [layer_on_rank(each, peers.count) if each in cut else each for each in spec.layers]
    own = replace(
        engine_config,
        spec=spec.with_layers(layers),
        plan=replace(plan, replicas=[dict.fromkeys(plan.device_map, str(peers.device))]),
    )
    try:
        return start_here(own, [], lambda *_: _read(own, groups, peers))[0]
    except NotAsPlanned as finding:
        if finding.spec.footprint == own.footprint:  # the finding is not about the cut
            whole = replace(finding.spec, layers=spec.layers, footprint=spec.footprint)
            raise NotAsPlanned(whole) from None
        cause = finding.spec.obstacle or "its cache is not of the size that its config implies"
        footprint = replace(spec.footprint, sharing=Sharing(obstacle=f"once cut, {cause}"))
        raise NotAsPlanned(replace(spec, footprint=footprint)) from None


def _read(
    engine_config: EngineConfig, groups: Mapping[str, Group], peers: Peers
) -> PreTrainedModel:
    plan, checkpoint = engine_config.plan, engine_config.checkpoint
    sharder = Sharder(peers, getattr(torch, plan.weight_dtype), plan.quantization)
    small_experts = plan.quantization != "none" and bitsandbytes.quantizes_experts(checkpoint)

    def configure(module: nn.Module, threshold: float) -> None:
        if plan.quantization != "none":
            bitsandbytes.configure(module, getattr(torch, plan.dtype), threshold)

    with phase("Reading weights"):
        model = read_model(
            checkpoint, engine_config.head, {"": "cpu"}, checkpoint.dtype, "none", for_packing=True
        )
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
            configure(module, engine_config.settings.int8_threshold)
    with phase("Checking the shared layers"), torch.inference_mode():
        tokens = random_rows(engine_config.spec.inputs, [_CHECKED_TOKENS])
        check = partial(_compare, model, twins, torch.tensor(tokens, device=peers.device))
        if failure := failure_of(check):
            cause = f"its layers failed the check at load ({failure})"
            raise NotAsPlanned(engine_config.spec.in_micro_batches(cause))
    return model


def _kind(model: nn.Module, name: str) -> object:
    module = model.get_submodule(name)
    return type(module), tuple(tensor.shape for tensor in module.parameters())


class _AllCompared(Exception):
    """The rest of the forward pass is not needed."""


def _compare(model: PreTrainedModel, twins: Mapping[str, nn.Module | None], tokens: Tensor) -> None:
    """Each cut group with its whole twin, on the inputs that it gets in the model."""
    left = set(twins)
    for experts in held_experts(model).values():  # they cannot run until they are replaced
        experts.forward = lambda states, *_: torch.zeros_like(states)

    def compare(
        name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any], result: Tensor | tuple
    ) -> None:
        if (twin := twins[name]) is not None:
            actual, expected = (
                (each[0] if isinstance(each, tuple) else each).flatten(0, -2)
                for each in (result, twin(*args, **kwargs))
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
