"""`stoker serve`."""

import os
from typing import Any

import click

from ..server import defaults
from ..settings import Settings
from .options import settings_options, source_options


@click.command()
@source_options
@click.option("--host", default=defaults.HOST, show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=defaults.PORT, show_default=True)
@click.option(
    "--api-key",
    envvar="STOKER_API_KEY",
    show_envvar=True,
    help="Require this bearer token on every route that scores.",
)
@click.option(
    "--stalled-after",
    type=click.FloatRange(min=0, min_open=True),
    default=defaults.STALLED_AFTER,
    show_default=True,
    help="Seconds of work without a finished step, after which health checks fail.",
)
@settings_options
def serve(
    source: str,
    task: str | None,
    revision: str | None,
    host: str,
    port: int,
    api_key: str | None,
    stalled_after: float,
    **settings: Any,
) -> None:
    """Serve SOURCE over MLflow's protocol and OpenAI's.

    SOURCE is a model URI or, for a quick try, a Hub id or a folder.
    """
    Settings.resolve({}, settings)
    if api_key == "" or os.environ.get("STOKER_API_KEY") == "":
        raise click.UsageError("The API key is empty. Give it a value, or leave it out.")
    from ..packaging.load import open_any
    from ..server import run
    from ..server.listener import listen, warn_if_exposed

    listener = listen(host, port)
    warn_if_exposed(listener, api_key)
    fallback = {
        "timeout": os.environ.get("MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT", defaults.TIMEOUT)
    }
    run.serve(
        lambda: open_any(source, settings, task=task, revision=revision, defaults=fallback),
        listener,
        api_key=api_key,
        stalled_after=stalled_after,
    )
