"""`stoker serve`."""

import os
from typing import Any

import click

from ..imports import importing
from ..server.auth import Keys, parse_keys
from ..server.options import (
    HOST,
    PORT,
    STALLED_AFTER,
    TIMEOUT,
    ServerOptions,
    keys_from_environment,
    parse_sources,
    require_owners,
    select_settings,
)
from ..settings import Settings
from .options import only_given, reading_options, server_options, settings_options


@click.command()
@click.argument("source", nargs=-1, required=True, metavar="SOURCE | NAME=SOURCE...")
@reading_options
@click.option("--host", default=HOST, show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=PORT, show_default=True)
@click.option(
    "--stalled-after",
    type=click.FloatRange(min=0, min_open=True),
    default=STALLED_AFTER,
    show_default=True,
    help="Seconds of work without a finished step, after which health checks fail.",
)
@server_options
@settings_options
def serve(source: tuple[str, ...], stalled_after: float, own: dict[str, str], **flags: Any) -> None:
    """Serve SOURCE over MLflow's protocol, OpenAI's and Anthropic's.

    SOURCE is a model URI or, for a quick try, a Hub id or a folder. Several, each written
    NAME=SOURCE, share the port and one plan, and a request's `model` chooses among them.
    """
    given = only_given({name: flags.pop(name) for name in ServerOptions.model_fields})
    options = ServerOptions(**given)
    sources, settings = parse_sources(source), flags | own
    # All that can be checked before the slow imports.
    for name in (name for name, uri in options.adapters().items() if not uri):
        raise click.UsageError(f"The adapter {name} has no source. Write NAME=SOURCE.")
    require_owners(own, sources)
    for model, uri in sources.items():
        if not uri:
            raise click.UsageError(f"{model or 'The model'} has no source. Write NAME=SOURCE.")
        chosen = select_settings(model, settings)
        Settings.resolve({}, {k: v for k, v in chosen.items() if k not in ("task", "revision")})
    fixed = parse_keys(options.api_key) or keys_from_environment()
    policy = options.policy(Keys(fixed, options.api_key_file) if options.keys or fixed else None)
    timeout = os.environ.get("MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT", TIMEOUT)
    with importing(freeze=True):
        from ..server import run

    run.serve(
        sources, settings, options, policy=policy, timeout=timeout, stalled_after=stalled_after
    )
