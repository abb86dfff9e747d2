"""The process that serves one release: it loads, tests itself, and accepts when it is told to."""

import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ...errors import StokerError, describe
from ...flavor.multi_model import load_all
from ...logs import logger, phase
from ...planning.multi_model import used
from ...server.defaults import TIMEOUT
from ...server.naming import settings_of
from ...server.shared_socket import LINGER, serve_shared
from .access import live_policy
from .capacity import Crowded, planned_beside
from .copies import lined_up
from .smoke import smoke_test
from .state import Folder, Release
from .succession import Succession


class _Supervisor:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._go = threading.Semaphore(0)
        self.connections: SimpleQueue[socket.socket] = SimpleQueue()  # that waited for a worker
        self.orders = json.loads(channel.recv_bytes())
        # A thread inside torch cannot be stopped, and before the switch there is nothing to drain.
        self.on_close: Callable[[], None] = lambda: os._exit(0)
        threading.Thread(target=self._listen, name="stoker-supervisor", daemon=True).start()

    def tell(self, event: str, **details: Any) -> None:
        self._channel.send_bytes(json.dumps({"event": event, **details}).encode())

    def ask(self, event: str, **details: Any) -> None:
        self.tell(event, **details)
        self._go.acquire()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while message := self._channel.recv_bytes():
                if "connection" in json.loads(message):
                    self.connections.put(socket.socket(fileno=recv_handle(self._channel)))
                else:
                    self._go.release()
        self.on_close()


def main(channel: Connection) -> int:
    supervisor = _Supervisor(channel)
    orders = supervisor.orders
    folder, release = Folder(Path(orders["folder"])), Release.parse(orders["release"])
    try:
        lineup, shared = lined_up(folder, release), settings_of(None, release.settings)
        succession = Succession(folder, release, lineup)
        try:
            lineup = planned_beside(orders["beside"], lineup, shared)
        except Crowded as error:
            supervisor.ask("crowded", message=str(error))
            lineup = planned_beside({}, lineup, shared)
        succession.probe_old()
        scorers = load_all(lineup)
        for scorer in scorers:
            with phase(f"Smoke test of {(model := scorer.task.model_name)}"):
                answer = smoke_test(scorer, model if len(scorers) > 1 else "It")
                succession.check_answer(model, answer)
                for name in scorer.adapters:
                    smoke_test(scorer.under(name), f"The adapter {name!r}")
    except Exception as error:
        ours = isinstance(error, StokerError)
        if not ours:
            logger.exception("The load failed.")
        supervisor.tell("failed", message=str(error) if ours else describe(error))
        return 1

    def ready(drain: Callable[[], None]) -> None:
        memory = used(scorer.plan for scorer in scorers)
        patience = max(scorer.settings.timeout or TIMEOUT for scorer in scorers) + LINGER + 30
        supervisor.ask("ready", memory=memory, patience=patience)
        supervisor.on_close = drain

    listener, waited = socket.socket(fileno=orders["fd"]), supervisor.connections
    if fault := serve_shared(scorers, listener, waited, policy=live_policy(folder), ready=ready):
        logger.error("%s", fault)
        os._exit(1)  # closing would wait for the stalled engine
    for scorer in scorers:
        scorer.close()
    return 0


if __name__ == "__main__":
    sys.exit(main(Connection(int(sys.argv[1]))))
