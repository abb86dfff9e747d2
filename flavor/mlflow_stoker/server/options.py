"""What every server, and our client of one, has in common. This module is quick to import."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import SettingsError

HOST = "127.0.0.1"
PORT = 5000
TIMEOUT = 600  # seconds for a request, unless the settings give a `timeout`
STALLED_AFTER = 300  # seconds of work without a finished step
FORMS = ("dataframe_split", "dataframe_records", "inputs", "instances")  # of /invocations' JSON
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
Sources = Mapping[str | None, str]  # by name; the only model of a server need not have one
Adapters = Mapping[str, str]  # by `NAME`, or by `MODEL/NAME` to say whose it is


def parse_sources(words: Iterable[str]) -> dict[str | None, str]:
    """From `NAME=SOURCE` words, or one bare source. A folder such as `lr=0.1` is a bare source."""
    sources: dict[str | None, str] = {}
    for word in (words := list(words)):
        name, equals, source = word.partition("=")
        if not equals or re.search(r"[/\\:]", name) or Path(word).exists():
            if len(words) > 1:
                raise SettingsError(f"Each of several models needs a name. Write NAME={word}.")
            return {None: word}
        if checked(name) in sources:
            raise SettingsError(f"The name {name!r} is given twice.")
        sources[name] = source
    return sources


def parse_model_uri(model_uri: Any) -> Sources:
    """MLflow's commands take one model URI, so several are `NAME=URI,NAME=URI`, or a dict."""
    if isinstance(model_uri, Mapping):
        return {checked(name): str(uri or "") for name, uri in model_uri.items()}
    if None in (sources := parse_sources([str(model_uri)] if model_uri else [])) or not sources:
        return sources
    return parse_sources(re.split(rf"[,\s]+(?={NAME}=)", str(model_uri)))


def parse_adapters(words: Iterable[str]) -> dict[str, str]:
    """From `NAME=SOURCE` and `MODEL/NAME=SOURCE` words."""
    adapters: dict[str, str] = {}
    for word in words:
        key, equals, source = word.partition("=")
        if not equals:
            raise SettingsError(f"An adapter needs a name. Write NAME={word}.")
        if key in adapters:
            raise SettingsError(f"The name {key!r} is given twice.")
        adapters["/".join(map(checked, key.split("/", 1)))] = source
    return adapters


def checked(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise SettingsError(
            f"{name!r} cannot name a model. Use up to 63 letters, digits, '-', '_' and '.', and "
            "begin with a letter or a digit."
        )
    return name


def select_settings(name: str | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those for all models, and over them those written `NAME.setting`."""
    split = [(*key.rpartition(".")[::2], value) for key, value in settings.items()]
    shared = {setting: value for owner, setting, value in split if not owner}
    return shared | {setting: value for owner, setting, value in split if owner == name}


def owners(settings: Mapping[str, Any]) -> set[str]:
    return {key.rpartition(".")[0] for key in settings if "." in key}


def require_owners(settings: Mapping[str, Any], names: Iterable[str | None]) -> None:
    known = [name for name in names if name]
    for owner in owners(settings) - set(known):
        there = f"The models are: {', '.join(known)}." if known else "Write NAME=URI to name one."
        raise SettingsError(
            f"A setting is given for {owner!r}, and no model has that name. {there}"
        )
