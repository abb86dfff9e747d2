"""`stoker plan`."""

import json
from typing import Any

import click

from .options import settings_options, source_options


@click.command()
@source_options
@click.option("--gpus", metavar="4x15GiB", help="Plan for these GPUs, not for this host's.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
@settings_options
def plan(source: str, as_json: bool, **options: Any) -> None:
    """Say whether SOURCE fits, and where each layer goes, without reading its weights.

    SOURCE is a Hub id, a folder, a config.json or a model URI. The exit status is 0 if it fits,
    1 if it does not, and 2 on an error.
    """
    from rich.console import Console

    from ..flavor import plan as preview

    result = preview.plan(source, **options)
    if as_json:
        click.echo(json.dumps(result.to_dict(), indent=2))
    else:
        Console(soft_wrap=True).print(result)
    raise SystemExit(0 if result.fits else 1)
