"""The models behind the server, from before they have loaded until they are closed."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from ..api.scorer import Scorer
from ..cancellation import current_scope
from ..errors import CheckpointError, ClosedError, InputError, OverloadedError, StokerError
from ..protocols.route import Context, Route
from ..protocols.routes import routes_by_path
from ..services.output_processor import Result

QUEUE_FULL = "The queue is full (`max_queue`). Retry soon."


class UnknownModel(StokerError):
    status = 404
    code = "model_not_found"


class Served:
    """A model or an adapter, which a request's `model` names. Every route that the checkpoint can
    serve is served, whichever task was logged."""

    def __init__(self, scorer: Scorer, base: "Served | None" = None) -> None:
        """An adapter has a `base`, whose queue it shares."""
        self.scorer, self.name = scorer, scorer.task.model_name
        self.identity = scorer.identity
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
        return Context(services, route.Params.pick_from(self.scorer.defaults.given()), self.name)

    def can(self, route: Route) -> bool:
        return not isinstance(self.contexts[route], str)

    def take_place(self) -> None:
        """Until the request ends. Each model has its own, so a busy one keeps no other out."""
        if scope := current_scope.get():
            if not self._places.acquire(blocking=False):
                raise OverloadedError(QUEUE_FULL)
            scope.watch(self._places.release)

    def stamp(self, reply: Result) -> Result:
        """A reply or a stream's chunk, with the version beside the name of its model."""
        if not (known := self.identity.known()):
            return reply
        if "model" in reply:
            return reply | {"served": known}
        inner = {key: reply.get(key) for key in ("response", "message")}
        return reply | {key: self.stamp(own) for key, own in inner.items() if isinstance(own, dict)}


class Service:
    def __init__(self, stalled_after: float) -> None:
        self.routes = routes_by_path()
        self._stalled_after = stalled_after
        self.models: list[Served] = []
        self.targets: dict[str, Served] = {}  # the models and their adapters, by name
        self.created = int(time.time())

    def attach(self, scorers: Sequence[Scorer]) -> None:
        models = [Served(scorer) for scorer in scorers]
        adapters = [
            Served(m.scorer.for_adapter(name), m) for m in models for name in m.scorer.adapters
        ]
        self.targets = {each.name: each for each in models + adapters}
        self.models = models

    def require_loaded(self) -> None:
        if not self.models:
            raise ClosedError("The model is still loading.")

    @property
    def capacity(self) -> int:
        self.require_loaded()
        return sum(model.capacity for model in self.models)

    @property
    def timeout(self) -> float | None:
        """The longest of the models'. Each engine keeps to its own."""
        return max((model.scorer.settings.timeout or 0 for model in self.models), default=0) or None

    def choose(self, name: Any) -> Served:
        """The target of a request's `model`. A server of one answers to any name, unless it has
        adapters: a misspelt one must not get the base."""
        self.require_loaded()
        if isinstance(name, str) and name in self.targets:
            return self.targets[name]
        if len(self.targets) == 1 or (name is None and len(self.models) == 1):
            return next(iter(self.targets.values()))
        asked = "The request names no model" if name is None else f"There is no model {name!r:.200}"
        raise UnknownModel(
            f"{asked}. This server has: {', '.join(self.targets)}. Give one as `model`, or for "
            "MLflow's protocol post to /models/NAME/invocations."
        )

    def serves(self, path: str) -> bool:
        return any(model.can(self.routes[path]) for model in self.models)

    def context(self, model: Served, path: str) -> Context:
        found = model.contexts[self.routes[path]]
        if not isinstance(found, str):
            return found
        others = ", ".join(each.name for each in self.models if each.can(self.routes[path]))
        remedy = f" Set `model` to one that can: {others}." if others else ""
        raise InputError(f"This model cannot serve {path}. {found}{remedy}")

    def fault(self) -> str | None:
        """What a restart would cure. Loading is not a fault."""
        for model in self.models:
            if problem := model.scorer.replicas.problem(self._stalled_after):
                return f"{model.name}: {problem}" if len(self.models) > 1 else problem
        return None
