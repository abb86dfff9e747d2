"""`stoker deploy` and `stoker rollback`."""

import json
from typing import Any

import click

from ..server.naming import named_sources
from ..settings import Settings
from .access import access_options
from .options import adapter_option, set_option, settings_options

_DATABRICKS = (
    "workload_type",
    "workload_size",
    "gpus",
    "scale_to_zero",
    "served_entity",
    "dry_run",
)
_name = click.option("--name", required=True, help="The deployment's name.")
_allow_gap = click.option(
    "--allow-gap",
    is_flag=True,
    default=None,
    help="Stop the old version first if the two do not fit in memory together.",
)


@click.command()
@click.argument("model_uri", nargs=-1, metavar="[MODEL_URI | NAME=MODEL_URI...]")
@_name
@click.option("--host", help="127.0.0.1 by default.")
@click.option("--port", type=click.IntRange(0, 65535), help="5000 by default; 0 picks a free one.")
@_allow_gap
@click.option(
    "--allow-breaking",
    is_flag=True,
    default=None,
    help="Accept a version with other input columns, labels or vector widths.",
)
@click.option(
    "--follow-alias/--no-follow-alias", default=None, help="Roll out whenever an alias moves."
)
@access_options
@click.option(
    "--target",
    default="stoker",
    show_default=True,
    help="stoker (this host), databricks, or databricks://PROFILE.",
)
@click.option("--workload-type", help="Databricks: by default, the smallest on which it fits.")
@click.option("--workload-size", help="Databricks: Small by default.")
@click.option("--gpus", metavar="1x80GiB", help="Databricks: the GPUs of --workload-type.")
@click.option(
    "--scale-to-zero/--no-scale-to-zero", default=None, help="Databricks: stop when idle."
)
@click.option("--served-entity", help="Databricks: which of an endpoint's several to update.")
@click.option("--dry-run", is_flag=True, default=None, help="Databricks: only print the request.")
@adapter_option
@set_option
@settings_options
def deploy(
    model_uri: tuple[str, ...], name: str, target: str, own: dict[str, str], **options: Any
) -> None:
    """Create the deployment NAME, or update it to MODEL_URI without failing a request.

    Several models, each written NAME=MODEL_URI, share one port. An update changes only those that
    it names, and NAME= takes one away. So it is with adapters. With neither, it resolves every
    alias again.

    It runs on after this command ends. See `stoker status`, `stoker logs` and `stoker stop`.
    """
    if target not in ("stoker", "databricks") and not target.startswith("databricks://"):
        raise click.UsageError("--target should be stoker, databricks or databricks://PROFILE.")
    given = {key: value for key, value in options.items() if value not in (None, ())}
    sources = named_sources(model_uri)
    local_only = options.keys() - {*_DATABRICKS, *Settings.model_fields}
    for key in given.keys() & (_DATABRICKS if target == "stoker" else local_only):
        raise click.UsageError(f"--{key.replace('_', '-')} does not apply to --target {target}.")
    if target == "stoker":
        from ..deploy.local import lifecycle

        change = lifecycle.update if lifecycle.exists(name) else lifecycle.create
        _report(change(name, sources, given | own))
    else:
        if list(sources) != [None] or own:
            raise click.UsageError("A Databricks endpoint takes one MODEL_URI, and no --set.")
        from ..deploy.targets import databricks

        click.echo(json.dumps(databricks.deploy(target, name, sources[None], **given), indent=2))


@click.command()
@_name
@_allow_gap
def rollback(name: str, allow_gap: bool | None) -> None:
    """Return the deployment NAME to the model and settings that it had before its last update."""
    from ..deploy.local import lifecycle

    _report(lifecycle.update(name, {}, {"rollback": True, "allow_gap": allow_gap}))


def _report(deployment: dict[str, Any]) -> None:
    click.echo("{name} serves {model_uri} at {url}".format(**deployment))
    for adapter in filter(lambda model: model["parent"], deployment["models"]):
        click.echo("with the adapter {name}: {model_uri}".format(**adapter))
