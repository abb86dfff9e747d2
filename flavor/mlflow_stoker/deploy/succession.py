"""Compares each model of a new release with the one that it replaces."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import CheckpointError, SettingsError
from ..logs import logger, phase
from ..packaging.load import Planned
from ..packaging.together import Lineup
from .copies import lined_up
from .interface import declared, embeds, require_compatible, widths
from .smoke import smoke_test
from .state import Copy, Folder, Release, read_json, write_json


class Succession:
    """It reads the request itself, since a supervisor may be older than its worker."""

    def __init__(self, folder: Folder, release: Release, lineup: Lineup) -> None:
        """Refuses at once what shows before any weight is read."""
        self._folder, self._new = folder, dict(zip(lineup, release.models, strict=True))
        self._embedders: dict[str, tuple[Copy, Planned]] = {}
        self._widths: dict[str, list[int]] = {}
        current, request = folder.read().current, read_json(folder.request) or {}
        if not current or request.get("allow_breaking"):
            return
        for old in current.models:
            name = next((n for n, new in self._new.items() if new.replaces(old)), None)
            if name is None or self._new[name].id == old.id:
                continue
            before = None
            with _unless_damaged(old):
                (planned,) = lined_up(folder, Release((old,), current.settings)).values()
                before = declared(planned)
            if before:
                require_compatible(name, before, declared(lineup[name]))
                if embeds(before):
                    self._embedders[name] = old, planned

    def probe_old(self) -> None:
        """An embedder whose widths were not kept is loaded for them, before the new ones are."""
        for name, (old, planned) in self._embedders.items():
            if kept := read_json(self._folder.widths(old)):
                self._widths[name] = kept
                continue
            with _unless_damaged(old), phase(f"Probing {old.model_uri}"):
                scorer = planned.load()
                try:
                    self._widths[name] = list(widths(smoke_test(scorer)))
                finally:
                    scorer.close()

    def check_answer(self, name: str, answer: dict[str, Any]) -> None:
        found = list(widths(answer))
        old, new = (
            {"vector widths": set(map(str, w))} for w in (self._widths.get(name, found), found)
        )
        require_compatible(name, old, new)
        if found:
            with suppress(OSError):  # the disk is full, and they can be found again
                (path := self._folder.widths(self._new[name])).parent.mkdir(exist_ok=True)
                write_json(path, found)


@contextmanager
def _unless_damaged(old: Copy) -> Iterator[None]:
    """A copy that cannot serve must not stop its own repair."""
    try:
        yield
    except (CheckpointError, SettingsError) as error:
        logger.info("%s cannot be compared with its successor. %s", old.model_uri, error)
