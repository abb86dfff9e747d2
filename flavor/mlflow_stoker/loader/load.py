"""Starts the copies of a model that a engine config plans. Whenever a check at load rules out the
planned backend or path, the plan is made again for the one that is taken."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from transformers import PreTrainedModel

from ..backends.backend import Backend
from ..devices.memory import memory_errors, release_unused
from ..devices.threads import retire_openmp_threads
from ..engine.kv_cache.manager import CacheManager, CacheSize
from ..engine.scheduler import TokenScheduler
from ..errors import DoesNotFitError, EngineError, SettingsError, StokerError, describe
from ..layers.moe import pack_experts
from ..logs import logger, phase
from ..model_info.engine_config import EngineConfig, naming_the_draft
from ..model_info.quantization import bitsandbytes
from ..planning.backends import BACKENDS
from ..planning.plan import Plan
from ..runners.draft_model import DraftModelProposer
from .backend_check import BackendFailure, check_linears, check_updates, first_that_passes
from .packing import copy_the_rest, pack_linears
from .passes import NotAsPlanned, Replica, assemble
from .tensor_parallel.group import start_ranks
from .weights import read_model, undo_rounding


def start_replicas(engine_config: EngineConfig) -> tuple[EngineConfig, list[Replica]]:
    """The replicas, and the engine config that they follow. The caller closes their runners."""
    models: list[PreTrainedModel] = []
    while True:
        try:
            shared = engine_config.plan.tensor_parallel > 1
            replicas = (
                start_ranks(engine_config) if shared else start_here(engine_config, models, _read)
            )
            _add_proposers(engine_config, replicas)
            break
        except NotAsPlanned as finding:
            revised = engine_config.replanned(spec=finding.spec)
        except BackendFailure as failure:
            revised = engine_config.without_backend(str(failure))
        if not revised.plan.fits:
            raise DoesNotFitError(
                f"The check at load changed how the model must run, and then:\n{revised.plan}"
            )
        logger.info("After the check at load, the plan is made again. %s", revised.plan)
        if _weights(revised.plan) != _weights(engine_config.plan):
            models.clear()
            release_unused()
        engine_config = revised
    if engine_config.plan.backend_note:
        logger.warning("%s", engine_config.plan.backend_note)
    release_unused(collect=False)
    retire_openmp_threads()
    return engine_config, replicas


def _add_proposers(engine_config: EngineConfig, replicas: list[Replica]) -> None:
    """A draft model is read and checked like any other, but may not change how the model runs."""
    if (draft := engine_config.draft) is None:
        return
    try:
        with naming_the_draft(), phase("Starting the draft model"):
            copies = start_here(draft, [], _read)
    except NotAsPlanned as finding:
        raise NotAsPlanned(engine_config.spec.with_draft(finding.spec)) from None
    except BackendFailure as failure:
        raise SettingsError(f"The `draft_model` cannot be used: {failure}.") from None
    block = BACKENDS[draft.plan.backend].block_size
    size = CacheSize(draft.plan.kv_tokens // block, block)
    vocabulary = min(each.spec.inputs.vocabulary for each in (engine_config, draft))
    for replica, copy in zip(replicas, copies, strict=True):
        assert isinstance(replica.scheduler, TokenScheduler)
        cache = CacheManager(size, prefix_cache=engine_config.settings.prefix_cache)
        replica.scheduler.proposer = DraftModelProposer(copy.runner, cache, draft.plan, vocabulary)


def _weights(plan: Plan) -> object:
    """Equal for plans that hold the same weights in the same places."""
    return plan.replicas, plan.ranks, plan.weight_dtype, plan.backend


def start_here(
    engine_config: EngineConfig,
    models: list[PreTrainedModel],
    read: Callable[[EngineConfig, dict[str, str]], PreTrainedModel],
) -> list[Replica]:
    """In this process. `models` keeps those that have been read, for the next attempt."""
    plan, replicas = engine_config.plan, []
    traits = BACKENDS[plan.backend]
    try:
        with ExitStack() as on_failure, memory_errors():
            backend = first_that_passes(plan.backend, partial(check_linears, plan=plan))
            if engine_config.adapters and traits.repacks:
                first_that_passes(plan.backend, check_updates)
            for index, device_map in enumerate(plan.replicas):
                if index == len(models):
                    models.append(read(engine_config, device_map))
                _pack(models[index], backend, plan)
                with torch.inference_mode():
                    devices = set(device_map.values())
                    replicas.append(assemble(engine_config, models[index], backend, devices))
                on_failure.callback(replicas[-1].runner.close)
            on_failure.pop_all()
    except MemoryError as error:
        raise DoesNotFitError(
            f"Memory ran out while starting, although the plan fitted ({describe(error)}). Another "
            "process may have taken it. Lower `max_memory`, `max_batch_tokens` or "
            f"`kv_cache_memory`.\n{plan}"
        ) from None
    except (StokerError, NotAsPlanned, BackendFailure):
        raise
    except Exception as error:
        if traits.fuses:  # the model's own code may need its layers as they were
            raise BackendFailure(f"the model failed while starting ({describe(error)})") from error
        raise EngineError(f"The model failed while starting: {describe(error)}") from error
    return replicas


def _read(engine_config: EngineConfig, device_map: dict[str, str]) -> PreTrainedModel:
    plan = engine_config.plan
    with phase("Reading weights"):
        model = read_model(
            engine_config.checkpoint,
            engine_config.head,
            device_map,
            plan.weight_dtype,
            plan.quantization,
            for_packing=plan.prepacked,
        )
        if plan.prepacked and plan.dtype == "float32":
            undo_rounding(model, engine_config.checkpoint)
    if plan.quantization in ("int8", "nf4", "fp4"):
        bitsandbytes.configure(
            model, getattr(torch, plan.dtype), engine_config.settings.int8_threshold
        )
    return model


def _pack(model: PreTrainedModel, backend: Backend, plan: Plan) -> None:
    traits = BACKENDS[plan.backend]
    if traits.repacks or plan.quantization != "none" or plan.ranks:
        with phase("Packing weights"):
            pack_experts(model, backend, repacks=traits.repacks)
            if traits.repacks or plan.quantization in traits.formats:
                pack_linears(model, backend, traits, getattr(torch, plan.dtype))
            if traits.repacks:
                copy_the_rest(model, getattr(torch, plan.dtype))
