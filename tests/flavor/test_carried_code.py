"""The archive of this package that a logged model carries, and where it is unpacked."""

import hashlib
import inspect
import io
import os
import sys
import tempfile
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mlflow_stoker import user_cache
from mlflow_stoker.flavor import environment

SOURCE = "def answer():\n    return 42\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Imports a small archive as a new process would, and returns its module."""
    archive = tmp_path / f"carried_{uuid.uuid4().hex}.zip"
    with zipfile.ZipFile(archive, "w") as written:
        for name, text in {"__init__.py": "", "part/__init__.py": SOURCE}.items():
            written.writestr(name, text)
    (tmp_path / "temp").mkdir()
    (tmp_path / "temp").chmod(0o1777)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    monkeypatch.delenv("STOKER_CACHE_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    digest, path = hashlib.sha256(archive.read_bytes()).hexdigest(), list(sys.path)

    def start():
        monkeypatch.setattr(sys, "path", list(path))
        for name in (archive.stem, f"{archive.stem}.part"):
            sys.modules.pop(name, None)
        module = user_cache.import_carried(archive, digest, "part")
        assert inspect.getsource(module.answer) == SOURCE and module.answer() == 42
        return module

    return start


def test_a_logged_model_has_few_files(saved, tiny):
    files = [path for path in Path(saved(tiny(), entrypoint=True)).rglob("*") if path.is_file()]
    assert len(files) < 30
    assert [path.suffix for path in files if path.parent.name == "code"] == [".zip"]


def test_the_archive_has_the_package_and_one_library_and_is_the_same_each_time():
    kernels = environment.library.locate()
    content = environment._pack(kernels)
    assert environment._pack.__wrapped__(kernels) == content
    names = zipfile.ZipFile(io.BytesIO(content)).namelist()
    assert {"packaging/entry.py", "backends/cpu/csrc/kernels.c"} <= {*names}
    assert [n for n in names if n.endswith((".so", ".pyc"))] == [f"backends/cpu/{kernels.name}"]


def test_a_second_start_writes_and_compiles_nothing(start, tmp_path):
    def written():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*")}

    assert Path(start().__cached__) in (before := written())
    start()
    assert written() == before
    assert (tmp_path / "cache/mlflow-stoker/code").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("1 / 0")])
def test_an_unpacked_file_that_was_damaged_is_written_again(start, damage):
    damage(file := Path(start().__file__))
    assert Path(start().__file__) == file


def test_several_may_unpack_at_once(tmp_path):
    content = environment._pack(environment.library.locate())
    archives = [zipfile.ZipFile(io.BytesIO(content)) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(user_cache._unpack, archives, [tmp_path] * 3))
    found = {str(p.relative_to(tmp_path)): p for p in tmp_path.rglob("*") if p.is_file()}
    assert found.keys() == {*archives[0].namelist()}
    assert all(path.read_bytes() == archives[0].read(name) for name, path in found.items())


@pytest.mark.parametrize("home", ["unwritable", "shared"])
def test_without_a_home_of_its_own_it_is_kept_in_the_temporary_folder(start, tmp_path, home):
    if home == "unwritable":
        (tmp_path / "cache").touch()  # permissions would not stop root
    else:
        (tmp_path / "cache").mkdir()
        (tmp_path / "cache").chmod(0o777)
    assert Path(start().__file__).parents[2] == tmp_path / f"temp/mlflow-stoker-{os.geteuid()}"


@pytest.mark.parametrize("mode", [0o777, 0o1777, "another's"])
def test_a_folder_that_another_user_can_write_is_never_used(start, tmp_path, monkeypatch, mode):
    (tmp_path / "cache").touch()
    (shared := tmp_path / f"temp/mlflow-stoker-{os.geteuid()}").mkdir(0o700)
    if isinstance(mode, int):
        shared.chmod(mode)
    else:
        lstat = Path.lstat

        def foreign(path):
            found = lstat(path)
            return os.stat_result((*found[:4], 54321, *found[5:])) if path == shared else found

        monkeypatch.setattr(Path, "lstat", foreign)
    folder = Path(start().__file__).parents[2]
    assert folder.parent == tmp_path / "temp" and folder.stat().st_mode & 0o777 == 0o700
    assert not any(shared.iterdir())


def test_a_volume_that_the_user_names_may_be_open_to_all(start, tmp_path, monkeypatch):
    (volume := tmp_path / "volume").mkdir()
    volume.chmod(0o777)
    monkeypatch.setenv("STOKER_CACHE_HOME", str(volume))
    assert Path(start().__file__).parents[2] == volume / "code"
