"""What a request leaves behind: the headers that identify its reply, and one line in the log."""

import re
import time
import uuid
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import Scope

from ..api.tracing import request_id
from ..engine.events import current_usage
from ..logs import logger
from .service import Served

_IN_SCOPE = "stoker.context"
_IDS = ("x-request-id", "request-id")  # where OpenAI's client looks, and where Anthropic's does
_FACTS = {
    "registered_name": "x-stoker-registered-name",
    "version": "x-stoker-version",
    "model_id": "x-stoker-model-id",
}
HEADERS = (*_IDS, *_FACTS.values())


class RequestContext:
    """One request. Make it in the request's own context, which its route then inherits."""

    def __init__(self, scope: Scope) -> None:
        offered = Headers(scope=scope).get(_IDS[0], "")
        self.id = offered if re.fullmatch(r"[\w.:-]{1,128}", offered, re.A) else uuid.uuid4().hex
        self.status: int | None = None
        self.target: Served | None = None
        self._scope, self._start = scope, time.perf_counter()
        self._tokens: list[tuple[int, int]] = []
        scope[_IN_SCOPE] = self
        request_id.set(self.id)
        current_usage.set(self._tokens)

    @staticmethod
    def of(scope: Scope) -> "RequestContext":
        return scope[_IN_SCOPE]

    def admit(self, target: Served) -> None:
        """Raises if its model is full."""
        self.target = target
        target.take_place()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def headers(self) -> list[tuple[bytes, bytes]]:
        values = dict.fromkeys(_IDS, self.id) | {_FACTS[k]: v for k, v in self._facts().items()}
        return [(name.encode(), value.encode()) for name, value in values.items()]

    def log(self, status: int) -> None:
        """The query is left out, since it may hold a prompt or a key."""
        scope = self._scope
        fields = {
            "request_id": self.id,
            "seconds": f"{self.seconds:.3f}",
            "prompt_tokens": sum(prompt for prompt, _ in self._tokens),
            "completion_tokens": sum(completion for _, completion in self._tokens),
            **({"model": quote(self.target.name)} if self.target else {}),
            **self._facts(),
        }
        logger.info(
            '%s "%s %s HTTP/%s" %d %s',
            (scope.get("client") or "-")[0],
            scope["method"],
            quote(scope["path"][:200]),
            scope.get("http_version"),
            status,
            " ".join(f"{name}={value}" for name, value in fields.items()),
        )

    def _facts(self) -> dict[str, str]:
        known = self.target.identity.known() if self.target else {}
        return {name: quote(value) for name, value in known.items()}
