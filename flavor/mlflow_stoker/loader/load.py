"""Starts the replicas that an engine config plans, each through the passes for its kind of model.

A pass that rules out the planned backend or path returns that finding, and the plan is made again.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch

from ..devices.context import require_context
from ..devices.memory import memory_errors, release_unused
from ..devices.threads import retire_openmp_threads, within_cpu_limit
from ..engine.kv_cache.groups import CacheConfig
from ..engine.kv_cache.manager import CacheManager
from ..engine.scheduler import TokenScheduler
from ..engine.step import Runner
from ..errors import (
    CheckpointError,
    DoesNotFitError,
    EngineError,
    SettingsError,
    StokerError,
    describe,
)
from ..imports import importing
from ..logs import logger, phase
from ..model_info.engine_config import EngineConfig, naming_the_draft
from ..planning.backends import BACKENDS
from ..planning.plan import Plan
from ..runners.draft_model import DraftModelProposer
from .backend_check import choose_kernels
from .passes import Finding, Load, Pass, Replica
from .probes import Overflow
from .stored import StoredGraphs, WrongAnswers
from .tensor_parallel.group import start_ranks

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@within_cpu_limit()
def start_replicas(config: EngineConfig) -> tuple[EngineConfig, list[Replica]]:
    """The replicas, and the engine config that they follow. The caller closes their runners."""
    kept: list[PreTrainedModel] = []  # the first replica's, from the attempt before
    rejected: dict[str, str] = {}
    while isinstance(outcome := _start(config, kept), Finding):
        rejected[outcome.rejected], before = outcome.cause, config.plan
        spec = outcome.spec
        config = config.replan(spec=spec) if spec else config.without_backend(outcome.cause)
        if not config.plan.fits:
            raise DoesNotFitError(
                f"The check at load ruled out {outcome.rejected}, as {outcome.cause}. Without "
                f"that:\n{config.plan}"
            )
        logger.debug("After the check at load, the plan is made again. %s", config.plan)
        if _weights(config.plan) != _weights(before):
            kept.clear()
        release_unused()
    if config.plan.backend_note:
        logger.warning("%s", config.plan.backend_note)
    release_unused()  # or the first large request would stop every thread for that collection
    retire_openmp_threads()
    report = replace(outcome[0].report, rejected={**rejected, **outcome[0].report.rejected})
    return config, [replace(replica, report=report) for replica in outcome]


def run_passes(load: Load[Any], read: Sequence[Pass], then: Sequence[Pass]) -> Finding | None:
    """`read` gives the load its weights."""

    def run(passes: Sequence[Pass]) -> Finding | None:
        return next(filter(None, (each(load) for each in passes)), None)

    if load.on_gpu:  # it would plan each new shape, for tenths of a second
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with load.on_failure, memory_errors():
            if finding := run((choose_kernels, *read)):
                return finding
            with torch.inference_mode(), phase("Checking and warming up the model"):
                if finding := run(then):
                    return finding
            load.on_failure.pop_all()
            return None
    except MemoryError as error:
        raise DoesNotFitError(
            f"Memory ran out while starting, although the plan fitted ({describe(error)}). Another "
            "process may have taken it. Lower `max_memory`, `max_batch_tokens` or "
            f"`kv_cache_memory`.\n{load.plan}"
        ) from None
    except Overflow as error:
        if load.dtype == torch.float16:
            return Finding("float16", str(error), load.spec.without_float16())
        raise CheckpointError(
            f"The model's weights may be damaged: in {load.plan.dtype}, as in float16, {error}."
        ) from None
    except StokerError:
        raise
    except Exception as error:
        require_context()
        if load.plan.backend == "reference":
            raise EngineError(f"The model failed while starting: {describe(error)}") from error
        # The model's own code may need its layers as they were.
        cause = f"the model failed while starting ({describe(error)})"
        return Finding(f"the {load.plan.backend} backend", cause)


def _start(config: EngineConfig, kept: list[PreTrainedModel]) -> list[Replica] | Finding:
    """One attempt. A finding about the model leaves it in `kept`, so that it is read only once."""
    if config.plan.tensor_parallel > 1:
        return start_ranks(config)
    replicas: list[Replica] = []
    with ExitStack() as on_failure:
        for device_map in config.plan.replicas:
            if isinstance(outcome := _start_replica(config, device_map, kept), Finding):
                if replicas:  # it is on another replica's devices
                    kept.clear()
                return outcome
            replicas.append(outcome)
            on_failure.callback(outcome.runner.close)
        if finding := _add_draft_model(config, replicas):
            return finding
        on_failure.pop_all()
    return replicas


def _start_replica(
    config: EngineConfig, device_map: dict[str, str], kept: list[PreTrainedModel]
) -> Replica | Finding:
    """From its stored graph if it has one of use, and otherwise from its class."""
    load = Load[Any](config, device_map)
    if isinstance(stored := StoredGraphs.find(config), StoredGraphs):
        try:
            return run_passes(load, [stored.read], stored.passes_for(load)) or load.replica()
        except WrongAnswers as error:
            logger.warning("The stored graph is recorded again, since on this host %s.", error)
        load = Load[Any](config, device_map)
        release_unused()
    elif stored:
        logger.debug("Not using a stored graph: %s", stored)
    _import_stock()
    from . import stock

    read = () if kept else stock.READ
    if kept:
        load.model = kept.pop()
    if (finding := run_passes(load, read, stock.passes_for(load))) and finding.spec:
        kept.append(load.model)
    return finding or load.replica()


def import_needed_code(config: EngineConfig) -> bool:
    """Whether its start needs more than a stored graph does. That takes about 100 MiB, so a plan
    that was made before it counts on memory which is no longer free."""
    if needed := not isinstance(StoredGraphs.find(config), StoredGraphs):
        _import_stock()
    return needed


@functools.cache
def _import_stock() -> None:
    with phase("Importing transformers' modelling code"), importing():
        from . import stock  # noqa: F401


def _add_draft_model(config: EngineConfig, replicas: list[Replica]) -> Finding | None:
    """It is read and checked like any other, but may not change how the model runs."""
    if (draft := config.draft) is None:
        return None
    with naming_the_draft(), phase("Starting the draft model"):
        copies = _start(draft, [])
    if isinstance(copies, Finding):
        if copies.spec is None or copies.spec.footprint.overflows:
            raise SettingsError(f"The `draft_model` cannot be used: {copies.cause}.")
        return replace(copies, spec=config.spec.with_draft(copies.spec))
    block = BACKENDS[draft.plan.backend].block_size
    size = CacheConfig.of(draft.plan.kv_tokens // block, block)
    vocabulary = min(each.spec.inputs.vocabulary for each in (config, draft))
    for replica, copy in zip(replicas, copies, strict=True):
        assert isinstance(replica.scheduler, TokenScheduler)
        cache = CacheManager(size, prefix_cache=config.settings.prefix_cache)
        runner = cast(Runner, copy.runner)
        replica.scheduler.proposer = DraftModelProposer(runner, cache, draft.plan, vocabulary)
    return None


def _weights(plan: Plan) -> object:
    """Equal for plans that hold the same weights in the same places."""
    return plan.replicas, plan.ranks, plan.weight_dtype, plan.backend
