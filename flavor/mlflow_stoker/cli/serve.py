"""`stoker serve`."""

import os
from pathlib import Path
from typing import Any

import click

from ..server import defaults, naming
from ..server.keys import Keys, checked_keys, read_keys
from ..server.policy import Policy, allowed_hosts, allowed_origins, require_key
from ..settings import Settings
from .access import access_options
from .options import adapter_option, reading_options, set_option, settings_options


@click.command()
@click.argument("source", nargs=-1, required=True, metavar="SOURCE | NAME=SOURCE...")
@reading_options
@click.option("--host", default=defaults.HOST, show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=defaults.PORT, show_default=True)
@access_options
@click.option(
    "--stalled-after",
    type=click.FloatRange(min=0, min_open=True),
    default=defaults.STALLED_AFTER,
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
    sources, adapters = naming.named_sources(source), naming.named_adapters(adapter)
    for name in (name for name, uri in adapters.items() if not uri):
        raise click.UsageError(f"The adapter {name} has no source. Write NAME=SOURCE.")
    naming.require_owners(own, sources)
    wanted = {name: _choices(name, uri, options | own) for name, uri in sources.items()}
    if not api_key and "STOKER_API_KEY" in os.environ:
        api_key = (os.environ["STOKER_API_KEY"],)
    if api_key_file:
        read_keys(api_key_file)
    keys = Keys(checked_keys(api_key), api_key_file) if api_key or api_key_file else None
    policy = Policy.at(host, keys, allowed_hosts(allow_host), allowed_origins(allow_origin))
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
        timeout=os.environ.get("MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT", defaults.TIMEOUT),
        stalled_after=stalled_after,
    )


def _choices(name: str | None, source: str, options: dict[str, Any]) -> dict[str, Any]:
    """All that was said about one model, checked before the slow imports."""
    if not source:
        raise click.UsageError(f"{name or 'The model'} has no source. Write NAME=SOURCE.")
    settings = naming.settings_of(name, options)
    reading = {key: settings.pop(key) for key in ("task", "revision")}
    Settings.resolve({}, settings)
    return {"source": source, "settings": settings, **reading}
