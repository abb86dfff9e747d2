"""The process that serves one release: it loads, tests itself, and accepts when it is told to."""

import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import psutil

from ...api.scorer import Scorer
from ...errors import DoesNotFitError, StokerError, describe
from ...flavor.multi_model import (
    Lineup,
    collect_plans,
    divide_memory,
    inspect_hardware,
    load_all,
    read_memory_cap,
)
from ...logs import logger, phase, verbose
from ...planning.multi_model import budgets, sum_memory, with_budgets
from ...planning.placement import is_offloaded
from ...planning.plan import Plan
from ...server.app import App
from ...server.auth import Keys, Policy
from ...server.options import STALLED_AFTER, TIMEOUT, select_settings
from ...server.run import LINGER, SharedSocketServer
from .checks import CompatibilityCheck, smoke_test
from .gate import open_gates
from .staging import plan_release
from .state import Access, Folder, Release


class NoSurgeCapacity(DoesNotFitError):
    """It fits, but only once the old version has gone."""


def plan_surge(held: Mapping[str, int], lineup: Lineup, shared: Mapping[str, Any]) -> Lineup:
    """`held` is the old release's bytes on each device. `max_memory` caps the two together.

    A plan lasts as long as its process, so one that squeezes in with a smaller cache is no answer.
    """
    now, limit = inspect_hardware(lineup), read_memory_cap(lineup, shared)
    if not held:
        return divide_memory(lineup, now.capped(limit))
    now = replace(now, cpu_free=max(0, now.cpu_free - _uncommitted_bytes(held.get("cpu", 0))))
    freed = {device: free + held.get(device, 0) for device, free in budgets(now).items()}
    allowed = with_budgets(now, freed).capped(limit)
    alone = divide_memory(lineup, allowed)
    best = collect_plans(alone).values()
    if not all(plan.fits for plan in best):
        return alone
    left = with_budgets(allowed, {d: size - held.get(d, 0) for d, size in budgets(allowed).items()})
    with suppress(DoesNotFitError):
        beside = divide_memory(lineup, left)
        if all(map(_is_as_good, collect_plans(beside).values(), best)):
            return beside
    needs = ", ".join(
        f"{size / 2**20:,.0f} MiB on {device}, where {left.budget(device) / 2**20:,.0f} are left"
        for device, size in sum_memory(best).items()
    )
    raise NoSurgeCapacity(
        f"The old and new versions cannot be in memory at once: the new one needs {needs}. Pass "
        "--allow-gap (-C allow_gap=true) to stop the old one first; requests then wait while the "
        "new one loads. A smaller `kv_cache_memory` may also make room."
    )


def _uncommitted_bytes(planned: int) -> int:
    """What the old worker may yet take: its cache counts as free until it is used. This process
    has the same imports and no model, so the difference is what that one has taken."""
    own, sizes = psutil.Process(), [0]
    for worker in psutil.Process(os.getppid()).children():
        with suppress(psutil.Error):  # it has just ended
            sizes.append(worker.memory_info().rss - own.memory_info().rss)
    return max(0, planned - max(sizes))


def _is_as_good(plan: Plan, best: Plan) -> bool:
    spills = [any(map(is_offloaded, each.replicas)) for each in (plan, best)]
    return plan.fits and plan.kv_tokens >= best.kv_tokens and spills[0] <= spills[1]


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


def live_policy(folder: Folder) -> Callable[[], Policy]:
    host, keys, access = folder.read().host, Keys(file=folder.api_key), Access.read(folder)
    build = lru_cache(1)(Policy.for_host)  # it may look the host's name up

    def policy() -> Policy:
        nonlocal access
        access = Access.read(folder, access)
        return build(host, keys if access.keyed else None, (*access.hosts,), (*access.origins,))

    return policy


def _load_release(folder: Folder, supervisor: _Supervisor) -> list[Scorer]:
    orders = supervisor.orders
    release = Release.parse(orders["release"])
    lineup, shared = plan_release(folder, release), select_settings(None, release.settings)
    check = CompatibilityCheck(folder, release, lineup, allow_breaking=orders["allow_breaking"])
    gates = {} if orders["skip_check"] else open_gates(folder, release, lineup)

    def find_room(lineup: Lineup, why: str = "") -> Lineup:
        try:
            return plan_surge(orders["held"], lineup, shared)
        except NoSurgeCapacity as error:
            supervisor.ask("needs_gap", message=why + str(error))
            orders["held"] = {}
            return plan_surge({}, lineup, shared)

    for gate in gates.values():
        gate.score_live(partial(find_room, why="Its check loads the live version once more. "))
    lineup = find_room(lineup)
    check.probe_old()
    scorers = load_all(lineup)
    for scorer in scorers:
        with phase(f"Smoke test of {(model := scorer.task.model_name)}", shown=True):
            check.check_answer(model, smoke_test(scorer, model if len(scorers) > 1 else "It"))
            for name in scorer.adapters:
                smoke_test(scorer.for_adapter(name), f"The adapter {name!r}")
        if model in gates:
            gates[model].judge(scorer)
    return scorers


def main(channel: Connection) -> int:
    supervisor = _Supervisor(channel)
    folder = Folder(Path(supervisor.orders["folder"]))
    try:
        with verbose():  # its log is a file, which is read when something is wrong
            scorers = _load_release(folder, supervisor)
    except Exception as error:
        if not (ours := isinstance(error, StokerError)):
            logger.exception("The load failed.")
        supervisor.tell("failed", message=str(error) if ours else describe(error))
        return 1
    app = App(live_policy(folder), STALLED_AFTER, several=len(scorers) > 1)
    server = SharedSocketServer(app, supervisor.connections)
    server.attach(scorers)
    grace_period = (app.service.timeout or TIMEOUT) + LINGER + 30
    supervisor.ask(
        "ready", memory=sum_memory(each.plan for each in scorers), grace_period=grace_period
    )
    supervisor.on_close = server.drain
    server.run_on(socket.socket(fileno=supervisor.orders["fd"]))
    if server.fault:
        logger.error("%s", server.fault)
        os._exit(1)  # closing would wait for the stalled engine
    for scorer in scorers:
        scorer.close()
    return 0


if __name__ == "__main__":
    sys.exit(main(Connection(int(sys.argv[1]))))
