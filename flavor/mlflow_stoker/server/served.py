"""One model of a server, and the names by which requests reach it."""

import threading
from copy import copy
from dataclasses import dataclass
from typing import Any, Self, cast

from ..api.scorer import Scorer
from ..cancellation import current_scope
from ..catalog import routes
from ..errors import CheckpointError, OverloadedError
from ..identity import Identity
from ..params import Params
from ..protocols.generating import Translation
from ..protocols.openai.chat import Chat
from ..tasks.task import Task

QUEUE_FULL = "The queue is full (`max_queue`). Retry soon."


class Served:
    """Every route that the checkpoint can serve is served, whichever task was logged."""

    parent: str | None = None  # for an adapter, the name of its base

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.name = scorer, scorer.task.model_name
        plan = scorer.plan
        # Requests in progress: a full step on each replica, and a full queue.
        self.capacity = plan.max_sequences * len(plan.replicas) + scorer.settings.max_queue
        self._places = threading.Semaphore(self.capacity)
        self._tasks: dict[type[Task], tuple[Task, Params] | str] = {}  # or why it cannot work
        for kind in dict.fromkeys(routes().values()):
            try:
                self._tasks[kind] = self._start(kind)
            except CheckpointError as error:
                self._tasks[kind] = str(error)

    def _start(self, kind: type[Task]) -> tuple[Task, Params]:
        if not issubclass(kind, Translation):
            return self.scorer.as_task(kind)
        found = self._tasks[Chat]
        chat, params = (found, Params()) if isinstance(found, str) else found
        return kind(self.scorer.engine_config, self.name, cast(Chat | str, chat)), params

    def under(self, adapter: str) -> Self:
        """This model with one of its adapters, on the same engines and in the same queue."""
        view = copy(self)
        view.scorer, view.name, view.parent = self.scorer.under(adapter), adapter, self.name
        return view

    def task(self, kind: type[Task]) -> tuple[Task, Params] | str:
        """Or why this model cannot do it."""
        return self._tasks[kind]

    def can(self, kind: type[Task]) -> bool:
        return not isinstance(self._tasks[kind], str)

    def take_place(self) -> None:
        """Until the request ends. Each model has its own, so a busy one keeps no other out."""
        if scope := current_scope.get():
            if not self._places.acquire(blocking=False):
                raise OverloadedError(QUEUE_FULL)
            scope.watch(self._places.release)


@dataclass(frozen=True)
class Target:
    """What a request's `model` names."""

    name: str
    model: Served
    identity: Identity

    def stamped(self, reply: dict[str, Any]) -> dict[str, Any]:
        """A reply or a stream's chunk, with the version beside the name of its model."""
        if not (known := self.identity.known()):
            return reply
        if "model" in reply:
            return reply | {"served": known}
        inner = (key for key in ("response", "message") if isinstance(reply.get(key), dict))
        return reply | {key: self.stamped(reply[key]) for key in inner}
