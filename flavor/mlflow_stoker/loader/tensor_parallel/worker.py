"""The life of one rank: it loads its part of the model, and computes the steps that it is sent."""

import gc
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

from ...devices.context import lost_context
from ...devices.peers import Peers
from ...errors import EngineError, StokerError, describe
from ...logs import logger
from ...model_info.engine_config import EngineConfig
from ...model_info.meta_model import build_meta_model
from ...model_info.tensor_parallel import groups_of
from ...planning.footprint import Sharding
from ..load import run_passes
from ..packing import pack_weights
from ..passes import Finding, Load, Replica
from ..stock import passes_for
from .group import PULSE, Note, Reply
from .sharding import layer_on_rank, shard_weights


def work(orders: Connection, pulse: Connection) -> None:
    with suppress(EOFError, ConnectionError):  # the parent has gone
        engine_config, rank, devices, threads, meeting_place = orders.recv()
        peers = Peers(rank, len(devices), devices[rank])
        threading.Thread(target=_beat, args=(pulse, peers), daemon=True).start()
        torch.set_num_threads(threads)
        _log_to(orders, rank)
        started: list[Replica] = []

        def start() -> object:
            peers.join(meeting_place)
            if isinstance(outcome := start_rank(engine_config, peers), Finding):
                return outcome
            started.append(outcome)
            peers.blocking = False
            gc.collect()
            gc.freeze()  # or the collector's long pauses in any rank would hold up all
            return replace(started[0], runner=None)  # type: ignore[arg-type]

        orders.send(_reply(start, peers))
        while True:  # a rank that failed to start waits too, lest its exit hide its error
            step = orders.recv()
            orders.send(_reply(partial(started[0].runner.execute, step), peers))


def start_rank(config: EngineConfig, peers: Peers) -> Replica | Finding:
    """A finding is about the whole model. If sharding caused it, it rules out only that."""
    spec, plan = config.spec, config.plan
    groups = groups_of(build_meta_model(config.checkpoint, config.head), spec.layers)
    sharded = {group.layer for group in groups.values()}
    layers = [layer_on_rank(each, peers.count) if each in sharded else each for each in spec.layers]
    own = replace(config, spec=spec.with_layers(layers))
    load = Load[Any](own, dict.fromkeys(plan.device_map, str(peers.device)))
    read = partial(shard_weights, groups=groups, peers=peers), pack_weights
    outcome = run_passes(load, read, passes_for(load)) or load.replica()
    if isinstance(outcome, Replica) or (found := outcome.spec) is None:
        return outcome
    if found == own.spec.without_float16() != own.spec:
        return replace(outcome, spec=spec.without_float16())
    if found.footprint == own.footprint:
        return replace(outcome, spec=replace(found, layers=spec.layers, footprint=spec.footprint))
    cause = found.obstacle or "its cache is not of the size that its config implies"
    footprint = replace(spec.footprint, sharding=Sharding(obstacle=f"once sharded, {cause}"))
    return Finding("tensor parallelism", cause, replace(spec, footprint=footprint))


def _reply(task: Callable[[], object], peers: Peers) -> Reply:
    """All the ranks get the same value, so the first alone sends it, unless it is a finding."""
    try:
        value = task()
    except (StokerError, MemoryError) as error:
        return Reply(None, lost_context() or error, peers.calls)
    except Exception as error:  # which the parent may be unable to rebuild
        logger.info("Rank %d has failed.", peers.rank, exc_info=error)
        return Reply(None, lost_context() or EngineError(describe(error)), peers.calls)
    return Reply(value if isinstance(value, Finding) or not peers.rank else None, None, peers.calls)


def _beat(pulse: Connection, peers: Peers) -> None:
    with suppress(OSError):
        while True:
            pulse.send((peers.calls, peers.waiting))
            time.sleep(PULSE)
    os._exit(1)  # the parent has gone


class _Forwarder(logging.Handler):
    def __init__(self, orders: Connection) -> None:
        super().__init__()
        self._orders = orders

    def emit(self, record: logging.LogRecord) -> None:
        self._orders.send(Note(record.levelno, self.format(record)))


def _log_to(orders: Connection, rank: int) -> None:
    """The first rank speaks for all, but for their failures."""
    transformers.logging.disable_progress_bar()
    handler = _Forwarder(orders)
    handler.addFilter(lambda record: not rank or bool(record.exc_info))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG)  # the parent's level decides what is shown
