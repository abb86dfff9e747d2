"""Options that several commands share."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from ..settings import Settings

Command = TypeVar("Command", bound=Callable[..., Any])
_LISTS = ("stop", "choices")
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


def settings_options(command: Command) -> Command:
    """A flag for each setting. One that is left out arrives as None."""
    for name, field in reversed(Settings.model_fields.items()):
        flag = name.replace("_", "-")
        spelling = f"--{flag}/--no-{flag}" if field.annotation is bool else f"--{flag}"
        command = click.option(spelling, default=None, help=field.description)(command)
    return command


def reading_options(command: Command) -> Command:
    command = click.option("--revision", help="A branch, tag or commit on the Hub.")(command)
    return click.option("--task", help="Left out, it is inferred from the checkpoint.")(command)


def source_options(command: Command) -> Command:
    return click.argument("source")(reading_options(command))


adapter_option = click.option(
    "--adapter",
    multiple=True,
    metavar="[MODEL/]NAME=SOURCE",
    help="A LoRA adapter, which requests choose by giving NAME as their `model`. Repeatable.",
)


def _parse_own(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    own = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        model, _dot, setting = key.rpartition(".")
        if not equals or not model:
            raise click.BadParameter(f"{pair!r} should be like chat.max_context=4096.")
        own[f"{model}.{setting.replace('-', '_')}"] = value
    return own


set_option = click.option(
    "--set",
    "own",
    multiple=True,
    metavar="NAME.SETTING=VALUE",
    callback=_parse_own,
    help="A setting for one model of several. Repeatable.",
)


def named_values(pairs: Iterable[str], form: str) -> Iterator[tuple[str, str]]:
    """The two sides of each NAME=VALUE. `form` describes one, for the refusal."""
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} should be {form}.")
        yield name.strip().replace("-", "_"), value


def _parse_params(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, value in named_values(pairs, "NAME=VALUE, such as max_tokens=64"):
        params[name] = [*params.get(name, []), value] if name in _LISTS else value
    return params


params_option = click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_params,
    help="A param, such as max_tokens=64. Repeat it for more, and for each stop string or choice.",
)


def access_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
