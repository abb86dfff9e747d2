"""Checksums of stored files. They find damage, and are no defence against a deliberate change.

A file's checksum is the CRC-32 of each of its pieces. No hash in the standard library is faster,
and pieces let several cores share one large file.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from ..errors import CheckpointError, DoesNotFitError, SettingsError

PIECE = 64 * 2**20  # bytes; part of the stored format
_BLOCK = 2**20  # read at once, so that it is hashed from the processor's cache
_THREADS = 8  # more would outrun any disk
# What Python, Hadoop, object stores, MLflow and desktops leave in a folder. No load reads these.
_LITTER = (
    *(".*", "__pycache__", "_SUCCESS", "_committed_*", "_started_*", "*$folder$"),
    *("registered_model_meta", "__MACOSX", "Thumbs.db", "desktop.ini", "*:Zone.Identifier"),
)

Checksums = Mapping[str, list[str]]  # by the file's name


def list_sizes(folder: Path) -> dict[str, int]:
    """Every file under `folder`, by name."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}


def is_litter(name: str) -> bool:
    return any(fnmatch(part, pattern) for part in name.split("/") for pattern in _LITTER)


def compute(folder: Path, names: Iterable[str]) -> Checksums:
    with _hashing(folder, names) as result:
        return result()


def check(folder: Path, recorded: Checksums) -> None:
    _compare(compute(folder, recorded), recorded)


@contextmanager
def checking(folder: Path, recorded: Checksums) -> Iterator[None]:
    """`check`, beside the body of the `with`. If both fail, the damage is named as the cause."""
    with _hashing(folder, recorded) as result:
        try:
            yield
        except (DoesNotFitError, SettingsError):
            raise  # these come before any weight is read, and should not wait for the hash
        except Exception:
            _compare(result(), recorded)
            raise
        _compare(result(), recorded)


def _compare(found: Checksums, recorded: Checksums) -> None:
    for name, checksum in recorded.items():
        if found[name] != checksum:
            raise damage_error(name)


def damage_error(name: str) -> CheckpointError:
    return CheckpointError(
        f"The model's file {name} is damaged or altered: its checksum is not the one that was "
        "logged. Fetch or copy the model again, or log it again from its source."
    )


@contextmanager
def _hashing(folder: Path, names: Iterable[str]) -> Iterator[Callable[[], Checksums]]:
    """Starts at once, and yields the function that waits for the result."""
    pool = ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1), "stoker-checksum")

    def begin(path: Path) -> list[Future[str]]:
        return [pool.submit(_crc, path, start) for start in range(0, path.stat().st_size, PIECE)]

    try:
        pieces = {name: begin(folder / name) for name in names}
        yield lambda: {name: [piece.result() for piece in each] for name, each in pieces.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def _crc(path: Path, start: int) -> str:
    value = 0
    try:
        with path.open("rb") as file:
            file.seek(start)
            while file.tell() < start + PIECE and (block := file.read(_BLOCK)):
                value = zlib.crc32(block, value)
    except OSError as error:
        raise CheckpointError(f"Cannot read the model's file {path}: {error.strerror}.") from error
    return f"{value:08x}"
