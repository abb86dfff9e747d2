"""What a caller may say about a deployment, besides its name and its model."""

import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ...errors import SettingsError
from ...server.auth import parse_hosts, parse_keys, parse_origins, read_keys, require_key
from ...server.listener import listen
from ...server.options import (
    HOST,
    NAME,
    PORT,
    Adapters,
    parse_adapters,
    select_settings,
)
from ...settings import Settings
from ...validation import Strict, nearest, validate
from .state import Access


class Options(Strict):
    host: Annotated[str, Field(min_length=1)] | None = None
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    api_key: str | list[str] | None = Field(None, repr=False)
    api_key_file: Path | None = None
    no_api_key: bool = False
    allow_host: str | list[str] | None = None
    allow_origin: str | list[str] | None = None
    allow_gap: bool = False
    allow_breaking: bool = False
    rollback: bool = False
    follow_alias: bool | None = None
    adapter: str | list[str] = ""

    def adapters(self) -> Adapters:
        """MLflow's commands take one value, so several are `NAME=URI,NAME=URI`."""
        if isinstance(self.adapter, list):
            return parse_adapters(self.adapter)
        return parse_adapters(filter(None, re.split(rf",\s*(?=(?:{NAME}/)?{NAME}=)", self.adapter)))

    def permits(self) -> dict[str, bool]:
        """What an update may do that it otherwise refuses. A rollback restores what clients had."""
        return {"allow_gap": self.allow_gap, "allow_breaking": self.allow_breaking or self.rollback}

    def given_keys(self) -> list[str]:
        keys = [self.api_key] if isinstance(self.api_key, str) else self.api_key
        given = [] if keys is None else parse_keys(keys or [""])
        return given + (read_keys(self.api_key_file) if self.api_key_file else [])

    def access(self, earlier: Access) -> Access:
        """What was not named stays as it was."""
        keyed = bool(self.given_keys()) or (earlier.keyed and not self.no_api_key)
        hosts = parse_hosts(_listed(self.allow_host, earlier.hosts))
        return Access(keyed, hosts, parse_origins(_listed(self.allow_origin, earlier.origins)))

    def first_keys(self) -> list[str]:
        """The variable is for a new deployment. It must not undo a later change of keys."""
        return self.given_keys() or Options(api_key=os.environ.get("STOKER_API_KEY")).given_keys()

    def listen(self) -> socket.socket:
        host = self.host or HOST
        require_key(host, keyed=bool(self.first_keys()), no_api_key=self.no_api_key)
        return listen(host, PORT if self.port is None else self.port)


def _listed(given: str | list[str] | None, earlier: list[str]) -> list[str]:
    if isinstance(given, str):
        return re.split(r"[,\s]+", given)
    return earlier if given is None else given


def split(config: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """The options, and the models' settings. A setting of "" is one to forget."""
    given = {name: value for name, value in (config or {}).items() if value is not None}
    own = {name: given.pop(name) for name in Options.model_fields if name in given}
    for key in given:
        owner, _, name = key.rpartition(".")
        if name not in Settings.model_fields:
            known = [*(() if owner else Options.model_fields), *Settings.model_fields]
            raise SettingsError(f"Unknown setting {name!r}. {nearest(name, known)}")
    merge_settings({}, given)
    options = validate(Options, own, SettingsError, "setting")
    options.first_keys()
    options.adapters()
    options.access(Access(keyed=False))
    return options, given


def merge_settings(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's `STOKER_<NAME>` variables are read now, so that a restart does not need them."""
    kept = {name: value for name, value in earlier.items() if name not in given}
    new = {name: value for name, value in given.items() if value != ""}
    settings = Settings.resolve(select_settings(None, kept), select_settings(None, new)).given()
    for key, value in (kept | new).items():
        if "." in key:
            name = key.rpartition(".")[2]
            settings[key] = Settings.of({name: value}).given()[name]
    return settings
