"""A deployment's log: two files of bounded size, which several processes append to."""

import os
import shutil
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 16 * 2**20
_POLL = 0.2  # seconds


def older_path(log: Path) -> Path:
    return log.with_name(f"{log.name}.1")


def rotate(log: Path) -> None:
    """The file is copied and then emptied, since its writers hold it open."""
    with suppress(OSError):
        if log.stat().st_size > MAX_BYTES:
            with suppress(OSError):  # the disk is full, and emptying the file is what will help
                shutil.copyfile(log, older_path(log))
            os.truncate(log, 0)


def read(log: Path, lines: int | None = None, *, follow: bool = False) -> Iterator[bytes]:
    """The last `lines`, or all that is kept. To `follow` is to go on with what is added."""
    before, now = _read_from(older_path(log), 0), _read_from(log, 0)
    yield b"".join(deque((before + now).splitlines(keepends=True), lines))
    position = len(now)
    while follow:
        time.sleep(_POLL)
        with suppress(FileNotFoundError):
            if log.stat().st_size < position:  # it was rotated
                yield _read_from(older_path(log), position)
                position = 0
        added = _read_from(log, position)
        position += len(added)
        yield added


def _read_from(path: Path, position: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(position, os.SEEK_SET)
        return file.read()
    return b""
