"""The routes of `stoker serve`, which answer from before the model has loaded."""

import mlflow
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..errors import ClosedError, StokerError
from ..tasks.scorer import Scorer
from .guard import Guard
from .limits import HttpError
from .metrics import Metrics
from .mlflow_app import MlflowApp
from .openai_routes import openai_routes
from .responses import error_response
from .service import Service


class App:
    def __init__(self, *, api_key: str | None, stalled_after: float) -> None:
        self.service = Service(stalled_after)
        self._metrics = Metrics(self.service)
        self._mlflow = _Later()
        self._guard = Guard(self._routes(), self.service, self._metrics, api_key)

    def attach(self, scorer: Scorer) -> None:
        """From here on the server is ready."""
        scorer.replicas.observe(self._metrics)
        self._mlflow.app = MlflowApp(scorer)
        self.service.attach(scorer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._guard(scope, receive, send)

    def _routes(self) -> FastAPI:
        api, service = FastAPI(openapi_url=None, redirect_slashes=False), self.service
        api.include_router(openai_routes(service))
        api.routes.append(Route("/invocations", self._mlflow, methods=["POST"]))

        @api.get("/livez")
        async def live() -> Response:
            if fault := service.fault():
                raise ClosedError(fault)
            return Response("\n", media_type="application/json")

        @api.get("/ping")
        @api.get("/health")
        @api.get("/readyz")
        async def ready() -> Response:
            service.require_loaded()
            return await live()

        @api.get("/version")
        async def version() -> Response:
            return Response(mlflow.__version__, media_type="application/json")

        @api.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

        @api.exception_handler(StokerError)
        async def refuse(_: Request, error: StokerError) -> Response:
            return error_response(error)

        @api.exception_handler(HTTPException)
        async def no_route(request: Request, error: HTTPException) -> Response:
            message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            return error_response(HttpError(error.status_code, message))

        return api


class _Later:
    """A route whose app exists only once the model has loaded. Until then the guard refuses."""

    app: MlflowApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)
