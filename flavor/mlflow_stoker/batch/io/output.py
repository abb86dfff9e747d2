"""Puts a finished file in the place that the user named."""

import filecmp
import os
import shutil
from contextlib import suppress
from pathlib import Path

from ...errors import SettingsError


class Output:
    """A file that is replaced keeps its mode and owner, and links to it still lead to it."""

    def __init__(self, path: Path, source: Path, overwrite: bool) -> None:
        self._path, self._overwrite = path, overwrite
        if path.exists() and (not path.is_file() or path.samefile(source)):
            raise SettingsError(f"{path} is the input, or not a file. Choose another output.")

    def require_free(self) -> None:
        if self._path.exists() and not self._overwrite:
            raise SettingsError(
                f"{self._path} already exists. Move it, pass --overwrite, or choose another output."
            )

    def publish(self, draft: Path) -> None:
        target = Path(os.path.realpath(self._path))
        old = target.stat() if target.exists() else None
        if old and not filecmp.cmp(draft, target, shallow=False):
            self.require_free()  # it may have appeared while the job ran
        if old and old.st_nlink > 1:  # a rename would leave its other names with the old content
            shutil.copyfile(draft, target)
            _sync(target)
        elif self._path.is_symlink():  # it may lead to another file system, where no rename can
            beside = target.with_name(f"{target.name}.stoker.tmp")
            try:
                beside.touch(0o600 if old else 0o666)
                shutil.copyfile(draft, beside)
                rename_durably(beside, target, like=old)
            finally:
                beside.unlink(missing_ok=True)
        else:
            rename_durably(draft, target, like=old)


def rename_durably(source: Path, target: Path, like: os.stat_result | None = None) -> None:
    """`like` gives the file its mode, and its group and owner as far as this user may."""
    _sync(source)
    if like:
        with suppress(OSError, AttributeError):  # Windows has no chown
            os.chown(source, -1, like.st_gid)
            os.chown(source, like.st_uid, -1)
        source.chmod(like.st_mode)
    source.replace(target)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
