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

import torch
import transformers

from ...devices.peers import Peers
from ...errors import EngineError, StokerError, describe
from ...logs import logger
from ..backend_check import BackendFailure
from ..passes import NotAsPlanned, Replica
from .messages import PULSE, Note, Reply
from .shard import start_share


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
            started.append(start_share(engine_config, peers))
            gc.collect()
            gc.freeze()  # or the collector's long pauses in any rank would hold up all
            return replace(started[0], runner=None)  # type: ignore[arg-type]

        orders.send(_reply(start, peers))
        while True:  # a rank that failed to start waits too, lest its exit hide its error
            step = orders.recv()
            orders.send(_reply(partial(started[0].runner.execute, step), peers))


def _reply(task: Callable[[], object], peers: Peers) -> Reply:
    """All the ranks get the same value, so the first alone sends it."""
    try:
        value = task()
    except (StokerError, MemoryError, BackendFailure, NotAsPlanned) as error:
        return Reply(None, error, peers.calls)
    except Exception as error:  # which the parent may be unable to rebuild
        logger.info("Rank %d has failed.", peers.rank, exc_info=error)
        return Reply(None, EngineError(describe(error)), peers.calls)
    return Reply(None if peers.rank else value, None, peers.calls)


def _beat(pulse: Connection, peers: Peers) -> None:
    with suppress(OSError):
        while True:
            pulse.send(peers.calls)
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
    logger.setLevel(logging.INFO)
