"""`stoker serve`."""

import os
from pathlib import Path
from typing import Any

import click

from ..server.auth import (
    Keys,
    Policy,
    parse_hosts,
    parse_keys,
    parse_origins,
    read_keys,
    require_key,
)
from ..server.options import (
    HOST,
    PORT,
    STALLED_AFTER,
    TIMEOUT,
    parse_adapters,
    parse_sources,
    require_owners,
    select_settings,
)
from ..settings import Settings
from .options import access_options, adapter_option, reading_options, set_option, settings_options


@click.command()
@click.argument("source", nargs=-1, required=True, metavar="SOURCE | NAME=SOURCE...")
@reading_options
@click.option("--host", default=HOST, show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=PORT, show_default=True)
@access_options
@click.option(
    "--stalled-after",
    type=click.FloatRange(min=0, min_open=True),
    default=STALLED_AFTER,
    show_default=True,
    help="Seconds of work without a finished step, after which health checks fail.",
)
@adapter_option
@set_option
@settings_options
def serve(
    source: tuple[str, ...],
    host: str,
    port: int,
    api_key: tuple[str, ...],
    api_key_file: Path | None,
    no_api_key: bool | None,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    stalled_after: float,
    adapter: tuple[str, ...],
    own: dict[str, str],
    **options: Any,
) -> None:
    """Serve SOURCE over MLflow's protocol, OpenAI's and Anthropic's.

    SOURCE is a model URI or, for a quick try, a Hub id or a folder. Several, each written
    NAME=SOURCE, share the port and one plan, and a request's `model` chooses among them.
    """
    sources, adapters = parse_sources(source), parse_adapters(adapter)
    for name in (name for name, uri in adapters.items() if not uri):
        raise click.UsageError(f"The adapter {name} has no source. Write NAME=SOURCE.")
    require_owners(own, sources)
    wanted = {name: _choices(name, uri, options | own) for name, uri in sources.items()}
    if not api_key and "STOKER_API_KEY" in os.environ:
        api_key = (os.environ["STOKER_API_KEY"],)
    if api_key_file:
        read_keys(api_key_file)
    keys = Keys(parse_keys(api_key), api_key_file) if api_key or api_key_file else None
    policy = Policy.at(host, keys, parse_hosts(allow_host), parse_origins(allow_origin))
    require_key(host, keyed=bool(keys), no_api_key=bool(no_api_key))
    from ..flavor.multi_model import Wanted
    from ..server import run
    from ..server.listener import listen

    run.serve(
        [Wanted(name, **choices) for name, choices in wanted.items()],
        adapters,
        {"max_memory": options["max_memory"]},
        listen(host, port),
        policy=policy,
        timeout=os.environ.get("MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT", TIMEOUT),
        stalled_after=stalled_after,
    )


def _choices(name: str | None, source: str, options: dict[str, Any]) -> dict[str, Any]:
    """All that was said about one model, checked before the slow imports."""
    if not source:
        raise click.UsageError(f"{name or 'The model'} has no source. Write NAME=SOURCE.")
    settings = select_settings(name, options)
    reading = {key: settings.pop(key) for key in ("task", "revision")}
    Settings.resolve({}, settings)
    return {"source": source, "settings": settings, **reading}
