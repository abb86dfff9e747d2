"""Stores a model's graphs as it is logged. They are those that a load on a CPU records and checks.

A model that this host cannot load, or whose graph is not plain data, is logged without.
"""

import json
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ..devices.host import inspect_host
from ..devices.memory import release_unused
from ..devices.threads import retire_openmp_threads, within_cpu_limit
from ..errors import StokerError, describe
from ..graph.storage import GraphWriter, NotStorable
from ..graph.views import ViewFinder
from ..logs import logger, phase
from ..model_info import compat
from ..model_info.checkpoint import Checkpoint, Head, Kind
from ..model_info.engine_config import EngineConfig, create_engine_config
from ..planning.planner import for_context
from ..settings import Settings
from . import cache_passes as cache
from . import decoder_probes as probes
from . import stock
from .load import run_passes
from .micro_batch_passes import made_up_rows
from .passes import Load
from .probes import failure_of, random_rows, require_close, tolerance_for, unrounded_logits
from .stored import (
    CONSTANTS,
    Contents,
    conditions_of,
    file_for,
    find_obstacle,
    run_probe,
    thin_logits,
)

# They are about the host, and each load runs them for itself.
_LEFT_TO_THE_LOAD = cache.check_attention_kernels, cache.check_cache_size, *stock.SERVE
# Larger weights take longer to read than the modelling code does to import, and are meant for GPUs.
_LARGEST = 10 * 2**30
# The constants may take this many bytes, and this share of the weights' besides.
_CONSTANT_BYTES, _CONSTANT_SHARE = 2**24, 0.05


@within_cpu_limit()
def write_graphs(checkpoint: Checkpoint, head: Head, logged: Settings) -> None:
    """For the type in which a CPU runs the model as it is logged, and for bfloat16."""
    constants: dict[str, Tensor] = {}
    own = {**logged.given(), "draft_model": "none"}
    for dtype in (logged.dtype, "bfloat16")[: 1 + (logged.dtype == "auto")]:
        try:
            settings = Settings.of(own | {"dtype": dtype})
            host = inspect_host(settings, with_gpus=False)
            config = create_engine_config(checkpoint, head, settings, host)
            if (path := checkpoint.path(file_for(config.plan.dtype))).exists():
                break
            with phase(f"Compiling for {config.plan.dtype}"):
                data, constants = _compile(config, constants)
        except Exception as error:  # a load does without, and reports whatever is the model's fault
            cause = error if isinstance(error, NotStorable | StokerError) else describe(error)
            logger.debug("No graph is stored, so a load records one: %s", cause)
            break
        finally:
            release_unused()
            retire_openmp_threads()
        path.write_text(json.dumps(data, separators=(",", ":")), encoding="utf-8")
    if constants:
        checkpoint.path(CONSTANTS).write_bytes(save(constants))


def _compile(
    config: EngineConfig, constants: dict[str, Tensor]
) -> tuple[dict[str, object], dict[str, Tensor]]:
    """Its file's contents, and the constants with its own among them."""
    if obstacle := find_obstacle(config) or (not config.plan.fits and "it does not fit this host"):
        raise NotStorable(obstacle)
    if (size := sum(each.nbytes for each in config.checkpoint.tensors().values())) > _LARGEST:
        raise NotStorable(f"its weights take over {_LARGEST >> 30} GiB")
    if config.checkpoint.kind(config.head) is Kind.DECODER:  # another host may have more room
        context = for_context(config.footprint, config.settings).context
        longest = max(context, config.plan.max_context)
        config = replace(config, plan=replace(config.plan, max_context=longest))
    load = Load[Any](config, config.plan.device_map)
    passes = [each for each in stock.passes_for(load) if each not in _LEFT_TO_THE_LOAD]
    if finding := run_passes(load, stock.READ, passes):
        raise NotStorable(finding.cause)
    with torch.inference_mode():
        contents = _probe(load)
    finder, constants = ViewFinder(config.checkpoint.tensors()), dict(constants)
    room = _CONSTANT_BYTES + int(_CONSTANT_SHARE * size)
    data = GraphWriter(finder, constants, room).write(contents._asdict())
    header = {"conditions": conditions_of(config), "max_context": config.plan.max_context}
    return header | data, constants


def _probe(load: Load[Any]) -> Contents:
    if not load.report.compiled:
        raise NotStorable(next(iter(load.rejected.values()), "it has no graph"))
    model, runner, inputs, context = (
        load.model,
        load.runner,
        load.spec.inputs,
        load.plan.max_context,
    )
    kind, rows = load.report.kind, list[list[int]]()
    if kind is Kind.ENCODER_DECODER:
        sizes = [min(size, runner.sources.longest) for size in probes.SOURCES]
        rows = random_rows(inputs, sizes, avoid=[inputs.pad_token or 0])
        graphs, outputs = load.recorded, _stock_logits(load, rows)
    else:
        rows = made_up_rows(load) if kind is Kind.ENCODER else rows
        graphs, graph, runner.graph = load.recorded[:1], runner.graph, None
        with unrounded_logits(model) if kind is Kind.DECODER else nullcontext():
            outputs = run_probe(load, rows, context)
        runner.graph = graph
    tolerance = tolerance_for(model, load.arithmetic, in_float32=1e-3)
    if cause := failure_of(
        lambda: require_close(run_probe(load, rows, context), outputs, tolerance)
    ):
        raise NotStorable(cause)
    layers, states = (
        ((), ()) if kind is Kind.ENCODER else (runner.survey.layers, runner.survey.states)
    )
    return Contents(graphs, layers, states, rows, outputs, tolerance)


def _stock_logits(load: Load[Any], sources: list[list[int]]) -> Tensor:
    """An encoder-decoder's, for each row alone."""
    rows, steps = probes.rows_and_steps(load.spec.inputs, load.plan.max_context)
    with unrounded_logits(load.model), compat.attending_with(load.model, "eager"):
        alone = [
            load.model(
                torch.tensor([source]), decoder_input_ids=torch.tensor([row]), use_cache=False
            ).logits[0]
            for source, row in zip(sources, rows, strict=True)
        ]
    return thin_logits(probes.pick_span_ends(alone, steps))
