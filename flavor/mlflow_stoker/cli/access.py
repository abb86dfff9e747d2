"""The options that say who may call a server."""

from pathlib import Path

import click

from .options import Command

_OPTIONS = (
    click.option(
        "--api-key",
        multiple=True,
        help="Require this key, or STOKER_API_KEY, on every route that scores. Repeatable.",
    ),
    click.option(
        "--api-key-file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="A key on each line.",
    ),
    click.option(
        "--no-api-key", is_flag=True, default=None, help="Serve with no key, even beyond loopback."
    ),
    click.option(
        "--allow-host",
        multiple=True,
        metavar="NAME",
        help="A name by which a server with no key may be reached, or `*` for any. Repeatable.",
    ),
    click.option(
        "--allow-origin",
        multiple=True,
        metavar="ORIGIN",
        help="Let pages from this origin, or `*` for any, call it from a browser. Repeatable.",
    ),
)


def access_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
