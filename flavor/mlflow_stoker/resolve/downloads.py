"""The versions that this user has downloaded from a registry. docs/format.md gives the layout.

A process holds a shared lock on each entry that it reads, which the system drops if it is killed.
Entries are opened and removed under one brief lock, and each is filled under a lock of its own.
"""

import fcntl
import json
import os
import shutil
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ..errors import CheckpointError, SettingsError
from ..logs import logger
from ..settings import parse_size
from ..user_cache import open_cache
from . import checksums
from .checksums import Checksums

SIZE_VARIABLE = "STOKER_DOWNLOAD_CACHE_SIZE"
_MOST, _SHARE = 50 * 2**30, 0.2  # the default bound: in bytes, and of the disk
_SPARE = 2**30  # bytes of the disk that are left free
_PATIENCE = 30  # seconds, for the brief lock
_FILES, _INDEX, _PARTIAL, _READERS = "files", "index.json", "partial", "readers.lock"


def read_bound() -> int | None:
    try:
        return parse_size(text) if (text := os.environ.get(SIZE_VARIABLE)) else None
    except ValueError as error:
        raise SettingsError(f"In the environment variable {SIZE_VARIABLE}: {error}") from None


class Entry:
    """The files of one version, which stay until this is closed. An OSError from any method means
    that the cache cannot be used."""

    def __init__(self, key: str, bound: int | None) -> None:
        self._root = root = open_cache("models")
        self._bound = bound or min(_MOST, int(shutil.disk_usage(root).total * _SHARE))
        self._path = root / key
        self.folder = self._path / _FILES
        with self._alone(_PATIENCE):
            self._path.mkdir(exist_ok=True)
            readers = os.open(self._path / _READERS, os.O_RDWR | os.O_CREAT, 0o600)
            self._release = weakref.finalize(self, os.close, readers)
            fcntl.flock(readers, fcntl.LOCK_SH)
            os.utime(self._path)

    def fetch(
        self, names: Collection[str], download: Callable[[str, Path], None], size: int
    ) -> Checksums:
        """Brings files or folders, of about `size` bytes in all, to their places under `folder`.
        Returns the checksums that their files have just been found to have."""
        index = self._read_index()
        found = {name: self._check(name, index) for name in names}
        if missing := [name for name, sums in found.items() if not sums]:
            if index.keys() & {*missing}:
                logger.warning("Files in %s are damaged, and are fetched again.", self.folder)
            with FileLock(self._path / "download.lock"):
                if (later := self._read_index()) != index:  # another process has downloaded
                    found |= {name: self._check(name, later) for name in missing}
                if missing := [name for name in missing if not found[name]]:
                    with self._reserving(size) as partial:
                        for name in missing:
                            download(name, partial / _FILES)
                            found[name] = later[name] = self._keep(name, partial / _FILES)
                        (partial / _INDEX).write_text(json.dumps(later))
                        (partial / _INDEX).replace(self._path / _INDEX)
        return {file: checksum for sums in found.values() for file, checksum in sums.items()}

    def forget(self) -> None:
        """For files that were damaged before they came here."""
        with suppress(OSError):
            (self._path / _INDEX).unlink()

    def close(self) -> None:
        self._release()
        with suppress(OSError), self._alone(0):  # a finalizer may call this, so it never waits
            os.utime(self._path)
            self._evict(0)

    def _alone(self, timeout: float) -> FileLock:
        return FileLock(self._root / "cache.lock", timeout)

    def _read_index(self) -> dict[str, Checksums]:
        try:
            content = json.loads((self._path / _INDEX).read_bytes())
            return {name: dict(sums) for name, sums in content.items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}

    def _check(self, name: str, index: dict[str, Checksums]) -> Checksums:
        """Empty unless the files are those that were downloaded, alone or with their folder."""
        whole = next((index[n] for n in (name, *map(str, Path(name).parents)) if n in index), {})
        recorded = {file: sums for file, sums in whole.items() if Path(file).is_relative_to(name)}
        with suppress(CheckpointError, OSError):
            present = _list(self.folder, name)
            if {*present} == {*recorded} and checksums.compute(self.folder, present) == recorded:
                return recorded
        return {}

    def _keep(self, name: str, source: Path) -> Checksums:
        """File by file, since other processes may be reading those that are there."""
        sums = checksums.compute(source, _list(source, name))
        for file in {*_list(self.folder, name)} - {*sums}:
            (self.folder / file).unlink()
        for file in sums:
            (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
            (source / file).replace(self.folder / file)
        return sums

    @contextmanager
    def _reserving(self, size: int) -> Iterator[Path]:
        shutil.rmtree(partial := self._path / _PARTIAL, ignore_errors=True)
        try:
            with self._alone(_PATIENCE):
                if not self._evict(size):
                    raise OSError(f"it has no room for {size:,} bytes; see {SIZE_VARIABLE}")
                partial.mkdir()
                (partial / f"reserved-{size}").touch()
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _evict(self, wanted: int) -> bool:
        """Removes idle entries, the least recently used first, until this one can hold `wanted`
        bytes. If that would not be enough, it removes none."""
        entries = sorted(filter(Path.is_dir, self._root.iterdir()), key=os.path.getmtime)
        idle = [path for path in entries if _is_idle(path)]
        for path in idle:
            if (path / _PARTIAL).exists():  # its download was killed
                shutil.rmtree(path / _PARTIAL)
                os.utime(path, (0, 0))
        sizes = {path: _measure(path) for path in entries}
        excess = sum(sizes.values()) - self._bound
        if (more := wanted - sizes[self._path]) > 0:
            excess = more + max(excess, _SPARE - shutil.disk_usage(self._root).free)
            if excess > sum(sizes[path] for path in idle):
                return False
        for path in idle:
            if excess > 0 or not sizes[path]:
                shutil.rmtree(path)
                excess -= sizes[path]
        return True


def _list(root: Path, name: str) -> list[str]:
    within = [""] if (root / name).is_file() else checksums.list_sizes(root / name)
    return [Path(name, each).as_posix() for each in within]


def _measure(entry: Path) -> int:
    """What it holds, or will hold when its download ends."""
    reserved = (int(each.name.partition("-")[2]) for each in entry.glob(f"{_PARTIAL}/reserved-*"))
    return max([*reserved, sum(checksums.list_sizes(entry / _FILES).values())])


def _is_idle(entry: Path) -> bool:
    with (entry / _READERS).open("a") as readers:
        try:
            fcntl.flock(readers, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
