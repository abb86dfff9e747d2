"""The API keys that a server accepts. This module is quick to import."""

import hashlib
import hmac
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import SettingsError, describe
from ..logs import logger


def read_keys(file: Path) -> list[str]:
    """One on each line."""
    try:
        keys = [line.strip() for line in file.read_text(encoding="utf-8-sig").split("\n")]
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot read API keys from {file}: {describe(error)}") from None
    if not any(keys):
        raise SettingsError(f"{file} has no API key. Put one on each line.")
    return list(filter(None, keys))


def checked_keys(given: Iterable[str]) -> list[str]:
    """A header cannot hold the white space around one, such as the line break of a Secret."""
    if not all(keys := [key.strip() for key in given]):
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
