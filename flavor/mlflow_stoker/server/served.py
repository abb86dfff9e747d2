"""One model of a server, and the names by which requests reach it."""

import threading
from dataclasses import dataclass
from typing import Any

from ..api.scorer import Scorer
from ..cancellation import current_scope
from ..errors import CheckpointError, OverloadedError
from ..identity import Identity
from ..protocols.route import Context, Route
from ..protocols.routes import routes_by_path

QUEUE_FULL = "The queue is full (`max_queue`). Retry soon."


class Served:
    """Every route that the checkpoint can serve is served, whichever task was logged."""

    def __init__(self, scorer: Scorer, base: "Served | None" = None) -> None:
        """An adapter has a `base`, whose queue it shares."""
        self.scorer, self.name = scorer, scorer.task.model_name
        self.parent: str | None = base.name if base else None
        plan = scorer.plan
        # Requests in progress: a full step on each replica, and a full queue.
        self.capacity = plan.max_sequences * len(plan.replicas) + scorer.settings.max_queue
        self._places: threading.Semaphore = (
            base._places if base else threading.Semaphore(self.capacity)
        )
        self.contexts = {route: self._context(route) for route in routes_by_path().values()}

    def _context(self, route: Route) -> Context | str:
        """Or why this model cannot serve the route."""
        services = self.scorer.task.services
        try:
            route.require(services)
        except CheckpointError as error:
            return str(error)
        return Context(services, route.Params.picked_from(self.scorer.defaults.given()), self.name)

    def can(self, route: Route) -> bool:
        return not isinstance(self.contexts[route], str)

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

    def stamp(self, reply: dict[str, Any]) -> dict[str, Any]:
        """A reply or a stream's chunk, with the version beside the name of its model."""
        if not (known := self.identity.known()):
            return reply
        if "model" in reply:
            return reply | {"served": known}
        inner = (key for key in ("response", "message") if isinstance(reply.get(key), dict))
        return reply | {key: self.stamp(reply[key]) for key in inner}
