"""What a command may say about a server and its models. This module is quick to import."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..errors import SettingsError
from ..settings import Settings
from ..validation import Strict
from .auth import Keys, Policy, parse_hosts, parse_keys, parse_origins, read_keys, require_key

HOST = "127.0.0.1"
PORT = 5000
TIMEOUT = 600  # seconds for a request, unless the settings give a `timeout`
STALLED_AFTER = 300  # seconds of work without a finished step
FORMS = ("dataframe_split", "dataframe_records", "inputs", "instances")  # of /invocations' JSON
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
Sources = Mapping[str | None, str]  # by name; the only model of a server need not have one
Adapters = Mapping[str, str]  # by `NAME`, or by `MODEL/NAME` to say whose it is


class ServerOptions(Strict):
    """From flags or from MLflow's `-C NAME=VALUE`, in which a list is one text with commas."""

    host: str | None = None
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    api_key: str | list[str] | None = Field(None, repr=False)
    api_key_file: Path | None = None
    no_api_key: bool = False
    allow_host: str | list[str] | None = None
    allow_origin: str | list[str] | None = None
    adapter: str | list[str] = ""

    @property
    def address(self) -> tuple[str, int]:
        return HOST if self.host is None else self.host, PORT if self.port is None else self.port

    @cached_property
    def keys(self) -> list[str]:
        in_file = read_keys(self.api_key_file) if self.api_key_file else []
        return parse_keys(self.api_key) + in_file

    def adapters(self) -> Adapters:
        return _parse_adapters(_split(self.adapter, rf",\s*(?=(?:{_NAME}/)?{_NAME}=)"))

    def hosts(self) -> list[str]:
        return parse_hosts(_split(self.allow_host))

    def origins(self) -> list[str]:
        return parse_origins(_split(self.allow_origin))

    def policy(self, keys: Keys | None) -> Policy:
        """Raises if the server would be open beyond loopback, and that was not asked for."""
        policy = Policy.for_host(self.address[0], keys, self.hosts(), self.origins())
        require_key(self.address[0], keyed=bool(keys), no_api_key=self.no_api_key)
        return policy


def _split(given: str | list[str] | None, separator: str = r"[,\s]+") -> Iterable[str]:
    return filter(None, re.split(separator, given)) if isinstance(given, str) else given or ()


def keys_from_environment() -> list[str]:
    return parse_keys(os.environ.get("STOKER_API_KEY"))


def parse_sources(words: Iterable[str]) -> dict[str | None, str]:
    """From `NAME=SOURCE` words, or one bare source. A folder such as `lr=0.1` is a bare source."""
    sources: dict[str | None, str] = {}
    for word in (words := list(words)):
        name, equals, source = word.partition("=")
        if not equals or re.search(r"[/\\:]", name) or Path(word).exists():
            if len(words) > 1:
                raise SettingsError(f"Each of several models needs a name. Write NAME={word}.")
            return {None: word}
        if _check_name(name) in sources:
            raise SettingsError(f"The name {name!r} is given twice.")
        sources[name] = source
    return sources


def parse_model_uri(model_uri: Any) -> Sources:
    """MLflow's commands take one model URI, so several are `NAME=URI,NAME=URI`, or a dict."""
    if isinstance(model_uri, Mapping):
        return {_check_name(name): str(uri or "") for name, uri in model_uri.items()}
    if None in (sources := parse_sources([str(model_uri)] if model_uri else [])) or not sources:
        return sources
    return parse_sources(re.split(rf"[,\s]+(?={_NAME}=)", str(model_uri)))


def _parse_adapters(words: Iterable[str]) -> dict[str, str]:
    """From `NAME=SOURCE` and `MODEL/NAME=SOURCE` words."""
    adapters: dict[str, str] = {}
    for word in words:
        key, equals, source = word.partition("=")
        if not equals:
            raise SettingsError(f"An adapter needs a name. Write NAME={word}.")
        if key in adapters:
            raise SettingsError(f"The name {key!r} is given twice.")
        adapters["/".join(map(_check_name, key.split("/", 1)))] = source
    return adapters


def _check_name(name: str) -> str:
    if not re.fullmatch(_NAME, name):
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


def require_owners(settings: Mapping[str, Any], names: Iterable[str | None]) -> None:
    known = [name for name in names if name]
    for owner in {key.rpartition(".")[0] for key in settings} - {"", *known}:
        there = f"The models are: {', '.join(known)}." if known else "Write NAME=URI to name one."
        raise SettingsError(
            f"A setting is given for {owner!r}, and no model has that name. {there}"
        )


def merge_settings(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's `STOKER_<NAME>` variables are read now, so that a restart does not need them.
    A setting that is given as "" is one to forget."""
    kept = {name: value for name, value in earlier.items() if name not in given}
    new = {name: value for name, value in given.items() if value != ""}
    settings = Settings.resolve(select_settings(None, kept), select_settings(None, new)).given()
    for key, value in (kept | new).items():
        if "." in key:
            name = key.rpartition(".")[2]
            settings[key] = Settings.of({name: value}).given()[name]
    return settings
