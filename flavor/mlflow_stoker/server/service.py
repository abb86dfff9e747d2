"""The models behind the server, from before they have loaded until they are closed."""

import time
from collections.abc import Sequence
from typing import Any

from ..api.scorer import Scorer
from ..errors import ClosedError, InputError, StokerError
from ..protocols.route import Context, Route
from ..protocols.routes import routes_by_path
from .served import Served, Target


class UnknownModel(StokerError):
    status = 404
    code = "model_not_found"


class Service:
    def __init__(self, stalled_after: float) -> None:
        self.routes = routes_by_path()
        self._stalled_after = stalled_after
        self.models: list[Served] = []
        self.targets: dict[str, Target] = {}
        self.created = int(time.time())

    def attach(self, scorers: Sequence[Scorer]) -> None:
        models = [Served(scorer) for scorer in scorers]
        adapters = [
            Served(m.scorer.for_adapter(name), m) for m in models for name in m.scorer.adapters
        ]
        self.targets = {m.name: Target(m.name, m, m.scorer.identity) for m in models + adapters}
        self.models = models

    def route(self, path: str) -> Route | None:
        return self.routes.get(path)

    @property
    def loaded(self) -> bool:
        return bool(self.models)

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

    def choose(self, name: Any) -> Target:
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
