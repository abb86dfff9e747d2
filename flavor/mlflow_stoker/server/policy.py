"""Who may call a server. This module is quick to import."""

import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from ..errors import SettingsError
from .keys import Keys

_HOST = r"([\w.-]+|\[[\da-f:.]+\])(?::\d+)?"


@dataclass(frozen=True)
class Policy:
    """With no keys, only the address keeps strangers out. A web page can pass that, through the
    browser of someone who is inside, so its `Host` and `Origin` are looked at."""

    keys: Keys | None = None
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()  # their pages may also read the answers

    @classmethod
    def at(cls, host: str, keys: Keys | None, hosts: Sequence[str], origins: Sequence[str]) -> Self:
        """For a server that listens on `host`. Beyond loopback its names cannot be known."""
        return cls(keys, [*hosts, host.lower()] if hosts or is_loopback(host) else ["*"], origins)

    def objection(self, host: str | None, origin: str | None, address: str | None) -> str | None:
        """To a request with these headers, that came to this address."""
        if self.keys:
            return None
        name = _name(host or "")
        if host and not ({"*", name} & {*self.hosts, address} or _is_local(name, private=True)):
            return (
                f"This server has no API key, and does not answer to the Host {host!r:.200}. "
                "Give it a key, or allow the name with --allow-host."
            )
        if origin and not (
            {"*", origin.lower()} & {*self.origins}
            or _is_local(_name(origin.partition("://")[2]), private=False)
        ):
            return (
                f"This server has no API key, and does not answer pages from {origin!r:.200}. "
                "Allow them with --allow-origin."
            )
        return None


def _name(host: str) -> str:
    found = re.fullmatch(_HOST, host.lower())
    return found[1].strip("[]") if found else ""


def _is_local(name: str, *, private: bool) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return address.is_private if private else address.is_loopback


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return all(_is_local(str(address[0]), private=False) for *_, address in found)


def require_key(host: str, *, keyed: bool, no_api_key: bool) -> None:
    if keyed and no_api_key:
        raise SettingsError(
            "--no-api-key is given together with a key. Leave out the one, or else --api-key, "
            "--api-key-file and STOKER_API_KEY."
        )
    if not (keyed or no_api_key or is_loopback(host)):
        raise SettingsError(
            f"Anyone who can reach {host or 'this host'} could use the model. Give a key with "
            "STOKER_API_KEY, --api-key or --api-key-file, or pass --no-api-key "
            "(-C no_api_key=true) for an open server."
        )


def allowed_hosts(given: Iterable[str]) -> list[str]:
    """Without their ports, which a proxy may change."""
    hosts = []
    for host in filter(None, given):
        if not (name := host if host == "*" else _name(host)):
            raise SettingsError(
                f"--allow-host {host!r} is not a host's name. Write one like models.example.com."
            )
        hosts.append(name)
    return hosts


def allowed_origins(given: Iterable[str]) -> list[str]:
    origins = [origin.lower().removesuffix("/") for origin in given if origin]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*\s,]+", origin):
            raise SettingsError(
                f"--allow-origin {origin!r} is not an origin. Write one like http://localhost:3000."
            )
    # A browser leaves out its scheme's usual port.
    return [origin.removesuffix(":443" if "https:" in origin else ":80") for origin in origins]
