"""Options that several commands share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from ..settings import Settings

Command = TypeVar("Command", bound=Callable[..., Any])
_LISTS = ("stop", "choices")


def switch(flag: str, *, help: str) -> Callable[[Command], Command]:
    """One that is left out arrives as None, so that an update can keep what it had."""
    return click.option(flag, is_flag=True, default=None, help=help)


def repeatable(*names: str, help: str, **details: Any) -> Callable[[Command], Command]:
    return click.option(*names, multiple=True, help=f"{help} Repeatable.", **details)


def only_given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value not in (None, ())}


def settings_options(command: Command) -> Command:
    """A flag for each setting. One that is left out arrives as None."""
    for name, field in reversed(Settings.model_fields.items()):
        flag = name.replace("_", "-")
        spelling = f"--{flag}/--no-{flag}" if field.annotation is bool else f"--{flag}"
        command = click.option(spelling, default=None, help=field.description)(command)
    return command


def _show_details(context: click.Context, _: click.Parameter, given: bool) -> None:
    if given:
        from ..logs import verbose

        context.with_resource(verbose())


def verbose_option(command: Command) -> Command:
    text = "Show the plan, the timed phases and other libraries' messages."
    details: dict[str, Any] = {"expose_value": False, "callback": _show_details, "help": text}
    return click.option("--verbose", "-v", is_flag=True, **details)(command)


def reading_options(command: Command) -> Command:
    command = click.option("--revision", help="A branch, tag or commit on the Hub.")(command)
    return click.option("--task", help="Left out, it is inferred from the checkpoint.")(command)


def source_options(command: Command) -> Command:
    return click.argument("source")(reading_options(command))


def bound_options(command: Command) -> Command:
    least = repeatable("--min", metavar="NAME=VALUE", help="The least that a metric may be.")
    most = repeatable("--max", metavar="NAME=VALUE", help="The most that a metric may be.")
    targets = click.option("--targets", metavar="COLUMN", help="The column of gold answers.")
    return targets(least(most(command)))


def _parse_own(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    own = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        model, _dot, setting = key.rpartition(".")
        if not equals or not model:
            raise click.BadParameter(f"{pair!r} should be like chat.max_context=4096.")
        own[f"{model}.{setting.replace('-', '_')}"] = value
    return own


def server_options(command: Command) -> Command:
    """Those of `ServerOptions` but the address, and `--set`."""
    keys = "Require this key, or STOKER_API_KEY, on every route that scores."
    hosts = "A name by which a server with no key may be reached, or `*` for any."
    origins = "Let pages from this origin, or `*` for any, call it from a browser."
    adapters = "A LoRA adapter, which requests choose by giving NAME as their `model`."
    own = "A setting for one model of several."
    file = click.Path(dir_okay=False, path_type=Path)
    options = (
        repeatable("--api-key", help=keys),
        click.option("--api-key-file", type=file, help="A key on each line."),
        switch("--no-api-key", help="Serve with no key, even beyond loopback."),
        repeatable("--allow-host", metavar="NAME", help=hosts),
        repeatable("--allow-origin", metavar="ORIGIN", help=origins),
        repeatable("--adapter", metavar="[MODEL/]NAME=SOURCE", help=adapters),
        repeatable("--set", "own", metavar="NAME.SETTING=VALUE", callback=_parse_own, help=own),
    )
    for option in reversed(options):
        command = option(command)
    return command


def named_values(pairs: Iterable[str], form: str) -> Iterator[tuple[str, str]]:
    """The two sides of each NAME=VALUE. `form` describes one, for the refusal."""
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} should be {form}.")
        yield name.strip().replace("-", "_"), value


def _parse_params(
    _: click.Context, __: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, object]:
    params: dict[str, str | list[str]] = {}
    for name, value in named_values(pairs, "NAME=VALUE, such as max_tokens=64"):
        params[name] = [*params.get(name, []), value] if name in _LISTS else value
    return dict(params)


params_option = click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_params,
    help="A param, such as max_tokens=64. Repeat it for more, and for each stop string or choice.",
)
