"""What a caller may say about a deployment, besides its name and its model."""

import os
import socket
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from ..errors import SettingsError
from ..server import defaults
from ..server.listener import listen, warn_if_exposed
from ..settings import Settings
from ..validation import Strict, nearest, validate


class Options(Strict):
    host: Annotated[str, Field(min_length=1)] | None = None
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    api_key: str | None = Field(None, repr=False)
    allow_gap: bool = False
    rollback: bool = False

    def listen(self) -> socket.socket:
        port = defaults.PORT if self.port is None else self.port
        listener = listen(self.host or defaults.HOST, port)
        warn_if_exposed(listener, self.api_key)
        return listener


def split(config: Mapping[str, Any] | None) -> tuple[Options, dict[str, Any]]:
    """The options, and the model's settings. A setting of "" is one to forget."""
    given = {name: value for name, value in (config or {}).items() if value is not None}
    known = [*Options.model_fields, *Settings.model_fields]
    for name in given.keys() - set(known):
        raise SettingsError(f"Unknown setting {name!r}. {nearest(name, known)}")
    own = {name: given.pop(name) for name in Options.model_fields if name in given}
    if "STOKER_API_KEY" in os.environ:
        own.setdefault("api_key", os.environ["STOKER_API_KEY"])
    if own.get("api_key") == "":
        raise SettingsError("The API key is empty. Give it a value, or leave it out.")
    settings_over({}, given)
    return validate(Options, own, SettingsError, "setting"), given


def settings_over(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's `STOKER_<NAME>` variables are read now, so that a restart does not need them."""
    kept = {name: value for name, value in earlier.items() if name not in given}
    return Settings.resolve(kept, {n: value for n, value in given.items() if value != ""}).given()
