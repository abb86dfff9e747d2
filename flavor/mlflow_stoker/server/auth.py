"""The API keys that a server accepts. This module is quick to import."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..errors import SettingsError, describe
from ..logs import logger

_HOST = r"([\w.-]+|\[[\da-f:.]+\])(?::\d+)?"


def read_keys(file: Path) -> list[str]:
    """One on each line."""
    try:
        keys = [line.strip() for line in file.read_text(encoding="utf-8-sig").split("\n")]
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot read API keys from {file}: {describe(error)}") from None
    if not any(keys):
        raise SettingsError(f"{file} has no API key. Put one on each line.")
    return list(filter(None, keys))


def parse_keys(given: str | list[str] | None) -> list[str]:
    """A header cannot hold the white space around one, such as the line break of a Secret."""
    if given is None:
        return []
    keys = [key.strip() for key in ([given] if isinstance(given, str) else given)]
    if not (keys and all(keys)):
        raise SettingsError("The API key is empty. Give it a value, or leave it out.")
    return keys


class Keys:
    """`file` is read for each request, so that its keys can change while the server runs.

    One that is lost or emptied lets nobody in.
    """

    def __init__(self, fixed: Sequence[str] = (), file: Path | None = None) -> None:
        self._fixed, self._file = list(fixed), file
        self._problem: str | None = None

    def caller(self, offered: Iterable[str]) -> bytes | None:
        """A digest of the first that is valid. `offered` is as a header has it, in Latin-1."""
        valid = [key.encode() for key in self._fixed + self._from_file()]
        for key in (each.encode("latin-1") for each in offered):
            if any(hmac.compare_digest(key, each) for each in valid):
                return hashlib.sha256(key).digest()
        return None

    def _from_file(self) -> list[str]:
        try:
            keys = read_keys(self._file) if self._file else []
        except SettingsError as error:
            if self._problem != str(error):
                logger.error("%s Until then, none of its keys is accepted.", error)
            self._problem = str(error)
            return []
        self._problem = None
        return keys


@dataclass(frozen=True)
class Policy:
    """With no keys, only the address keeps strangers out. A web page can pass that, through the
    browser of someone who is inside, so its `Host` and `Origin` are looked at."""

    keys: Keys | None = None
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()  # their pages may also read the answers

    @classmethod
    def for_host(
        cls, host: str, keys: Keys | None, hosts: Sequence[str], origins: Sequence[str]
    ) -> Self:
        """For a server that listens on `host`. Beyond loopback its names cannot be known."""
        return cls(keys, [*hosts, host.lower()] if hosts or is_loopback(host) else ["*"], origins)

    def refusal(self, host: str | None, origin: str | None, address: str | None) -> str | None:
        """Why a request with these headers, which came to this address, is forbidden, if it is."""
        if self.keys:
            return None
        name = _parse_name(host or "")
        if host and not ({"*", name} & {*self.hosts, address} or _is_local(name, private=True)):
            return (
                f"This server has no API key, and does not answer to the Host {host!r:.200}. "
                "Give it a key, or allow the name with --allow-host."
            )
        if origin and not (
            {"*", origin.lower()} & {*self.origins}
            or _is_local(_parse_name(origin.partition("://")[2]), private=False)
        ):
            return (
                f"This server has no API key, and does not answer pages from {origin!r:.200}. "
                "Allow them with --allow-origin."
            )
        return None


def _parse_name(host: str) -> str:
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


def parse_hosts(given: Iterable[str]) -> list[str]:
    """Without their ports, which a proxy may change."""
    hosts = []
    for host in filter(None, given):
        if not (name := host if host == "*" else _parse_name(host)):
            raise SettingsError(
                f"--allow-host {host!r} is not a host's name. Write one like models.example.com."
            )
        hosts.append(name)
    return hosts


def parse_origins(given: Iterable[str]) -> list[str]:
    origins = [origin.lower().removesuffix("/") for origin in given if origin]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*\s,]+", origin):
            raise SettingsError(
                f"--allow-origin {origin!r} is not an origin. Write one like http://localhost:3000."
            )
    # A browser leaves out its scheme's usual port.
    return [origin.removesuffix(":443" if "https:" in origin else ":80") for origin in origins]
