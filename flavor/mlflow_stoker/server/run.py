"""Runs the server: listen first, load meanwhile, and drain on SIGTERM."""

import os
import socket
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ..flavor.multi_model import Wanted, open_models
from ..logs import logger
from . import defaults
from .app import App
from .http_server import HttpServer
from .naming import Adapters
from .policy import Policy


def serve(
    models: Sequence[Wanted],
    adapters: Adapters,
    shared: Mapping[str, Any],
    listener: socket.socket,
    *,
    policy: Policy,
    timeout: float | str = defaults.TIMEOUT,
    stalled_after: float = defaults.STALLED_AFTER,
) -> None:
    """Returns once the requests in progress at SIGTERM have been answered. Raises if a model
    cannot load. `shared` are the settings that were given for all."""
    app = App(policy=lambda: policy, stalled_after=stalled_after, several=len(models) > 1)
    server = HttpServer(app)
    address = listener.getsockname()[:2]
    failures: list[BaseException] = []

    def start() -> None:
        try:
            server.attach(open_models(models, shared, {"timeout": timeout}, adapters))
            logger.info("Serving on http://%s:%d", *address)
        except BaseException as error:
            failures.append(error)
            server.drain()

    threading.Thread(target=start, name="stoker-load", daemon=True).start()
    server.run_on(listener)
    if failures:
        raise failures[0]
    if not app.service.loaded:
        os._exit(0)  # a thread inside torch cannot be stopped, and aborts an orderly exit
    for model in app.service.models:
        model.scorer.close()
