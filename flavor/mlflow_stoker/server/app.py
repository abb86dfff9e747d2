"""The routes of `stoker serve`, which answer from before the model has loaded."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..api.scorer import Scorer
from ..errors import ClosedError, StokerError
from ..model_info.checkpoint import Head
from .auth import Policy
from .invocations import import_scoring, invocation_routes, load_scoring
from .limits import HttpError
from .metrics import Metrics
from .middleware import RequestMiddleware
from .openapi import describe_api
from .protocol_routes import protocol_routes
from .responses import endpoint, error_response, json_response
from .service import Service


class App:
    def __init__(
        self, policy: Callable[[], Policy], stalled_after: float, *, several: bool
    ) -> None:
        """`policy` is asked at each request. The metrics of a server that will have `several`
        models name each."""
        self._policy = policy
        self.service = Service(stalled_after)
        self._metrics = Metrics(self.service, several=several)
        self._middleware = RequestMiddleware(self._routes(), self.service, self._metrics, policy)

    def attach(self, *scorers: Scorer) -> None:
        """From here on the server is ready."""
        if any(scorer.settings.tracing for scorer in scorers):
            import_scoring()  # a span may begin on the event loop, which must not wait for MLflow
        for scorer in scorers:
            if (services := scorer.task.services).config.head is Head.GENERATE:
                _ = services.generator.grammars.table  # made later, it would stall every request
            scorer.replicas.observe(self._metrics.observer(scorer.task.model_name))
        self.service.attach(scorers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._middleware(scope, receive, send)

    def _routes(self) -> Starlette:
        service = self.service

        async def openapi(request: Request) -> Response:
            return json_response(describe_api(service, keyed=bool(self._policy().keys)))

        async def live(request: Request) -> Response:
            if fault := service.fault():
                raise ClosedError(fault)
            return Response("\n", media_type="application/json")

        async def ready(request: Request) -> Response:
            service.require_loaded()
            return await live(request)

        async def version(request: Request) -> Response:
            return Response(
                (await load_scoring()).mlflow.__version__, media_type="application/json"
            )

        async def metrics(request: Request) -> Response:
            return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

        async def refuse(request: Request, error: StokerError) -> Response:
            return error_response(error, service.routes.get(request.scope["path"]))

        async def no_route(request: Request, error: HTTPException) -> Response:
            message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            if error.status_code == 404 and service.models:
                paths = ", ".join(filter(service.serves, service.routes))
                mlflows = "/models/NAME" * (len(service.models) > 1) + "/invocations"
                message += f". The routes that score are {paths} and {mlflows}."
            response = await refuse(request, HttpError(error.status_code, message))
            response.headers.update(error.headers or {})  # a 405 names the methods that work
            return response

        own = {"/openapi.json": openapi, "/livez": live, "/version": version, "/metrics": metrics}
        own |= dict.fromkeys(("/ping", "/health", "/readyz"), ready)
        routes = [*protocol_routes(service), *invocation_routes(service)]
        routes += (endpoint("GET", path, answer) for path, answer in own.items())
        handlers: dict[Any, Any] = {StokerError: refuse, HTTPException: no_route}
        api = Starlette(routes=routes, exception_handlers=handlers)
        api.router.redirect_slashes = False
        return api
