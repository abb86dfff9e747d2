"""The user's own cache folder, and unpacking a model's copy of this package into it.

A logged model's scripts contain all that follows, so it imports nothing of ours.
"""

import atexit
import hashlib
import importlib
import io
import os
import shutil
import stat
import sys
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType


def open_cache(name: str) -> Path:
    """Whoever names the folder has chosen its permissions, as for a volume of Kubernetes."""
    if chosen := os.environ.get("STOKER_CACHE_HOME"):
        return make_private(Path(chosen, name), trust_modes=True)
    return make_private(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mlflow-stoker", name))


def make_private(path: Path, trust_modes: bool = False) -> Path:
    """Raises OSError if another user could replace it, or any folder above it."""
    path, user = Path(os.path.realpath(os.path.expanduser(path))), os.geteuid()
    for each in (*reversed(path.parents), path):
        each.mkdir(0o700, exist_ok=True)
        found = each.lstat()
        writers = stat.S_IWOTH | (stat.S_IWGRP if found.st_gid != user else 0)
        harmless = trust_modes or (found.st_mode & stat.S_ISVTX and each != path)
        if found.st_uid not in (0, user) or (found.st_mode & writers and not harmless):
            raise PermissionError(f"another user can write to {each}")
    if found.st_mode & 0o077:
        path.chmod(0o700)
    return path


def import_carried(archive: Path, digest: str, module: str) -> ModuleType:
    """From real files, which Python's bytecode cache, Triton and the C library all need."""
    content = archive.read_bytes() if archive.is_file() else b""
    if hashlib.sha256(content).hexdigest() != digest:
        raise ImportError(f"The model's code in {archive} is damaged or altered. Fetch it again.")
    if archive.stem not in sys.modules:
        sys.path.append(str(_unpack_privately(zipfile.ZipFile(io.BytesIO(content)), archive.stem)))
        importlib.invalidate_caches()
    return importlib.import_module(f"{archive.stem}.{module}")


def _unpack_privately(archive: zipfile.ZipFile, name: str) -> Path:
    lasting: tuple[Callable[[], Path], ...] = (
        lambda: open_cache("code"),
        lambda: make_private(Path(tempfile.gettempdir(), f"mlflow-stoker-{os.geteuid()}")),
    )
    for place in lasting:
        with suppress(OSError):  # it is read-only, full or not ours alone
            return _unpack(archive, place() / name)
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="stoker-"), True)
    return _unpack(archive, Path(folder, name))


def _unpack(archive: zipfile.ZipFile, folder: Path) -> Path:
    """Writes each file that is absent or differs. Several processes may do so at once."""
    for member in archive.infolist():
        path = folder / member.filename
        if not path.is_file() or zlib.crc32(path.read_bytes()) != member.CRC:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{uuid.uuid4().hex}")
            try:
                draft.write_bytes(archive.read(member))
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    return folder.parent
