"""The download cache, with a real registry and a store whose downloads are counted."""

import errno
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
from click.testing import CliRunner
from mlflow.store.artifact.artifact_repository_registry import _artifact_repository_registry
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

import mlflow_stoker as stoker
from mlflow_stoker.cli import main
from mlflow_stoker.deploy.local.staging import stage_model
from mlflow_stoker.deploy.local.state import Folder
from mlflow_stoker.resolve import checksums, downloads
from mlflow_stoker.resolve.downloads import SIZE_VARIABLE, Entry
from mlflow_stoker.resolve.manifest import CHECKPOINT
from mlflow_stoker.resolve.resolver import Resolver
from tests.support.adapters import write_adapter
from tests.support.processes import Forked
from tests.support.servers import wait_until
from tests.support.sources import answer

URI, WEIGHTS = "models:/m/1", "model.safetensors"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/models"


@pytest.fixture
def store(tracking, saved, tiny, tmp_path, monkeypatch):
    """Holds `models:/m/1`. `taken()` gives what was downloaded since its last call."""
    taken = []

    class Far(LocalArtifactRepository):
        def __init__(self, artifact_uri, **options):
            super().__init__(artifact_uri.replace("far:", "file:"), **options)

        def download_artifacts(self, artifact_path, dst_path=None):
            taken.append(os.path.relpath(Path(self.artifact_dir, artifact_path), folder))
            return super().download_artifacts(artifact_path, dst_path)

    def register():
        mlflow.MlflowClient().create_registered_model("m")
        mlflow.MlflowClient().create_model_version("m", f"far://{folder}")

    def take():
        names = [name for name in taken if name != "MLmodel"]
        taken.clear()
        return names

    folder = shutil.copytree(saved(tiny()), tmp_path / "far")
    monkeypatch.setitem(_artifact_repository_registry._registry, "far", Far)
    register()
    return SimpleNamespace(folder=folder, taken=take, register=register, kind=Far)


def fetched(uri=URI):
    with Resolver() as resolver:
        (source := resolver.resolve(uri).source).check_weights()
        return (source.folder / WEIGHTS).read_bytes()


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-5] + bytes([data[-5] ^ 1]) + data[-4:])


def test_no_path_downloads_a_version_again(store, cache, tiny, tmp_path, monkeypatch):
    expected = answer(URI)
    assert CHECKPOINT in store.taken() and cache.stat().st_mode & 0o777 == 0o700
    mlflow.MlflowClient().set_registered_model_alias("m", "live", "1")
    hashed, crc = [], checksums._crc
    monkeypatch.setattr(checksums, "_crc", lambda *a: (hashed.append(a[0].name), crc(*a))[1])
    assert answer("models:/m@live") == expected == answer(store.folder)
    assert hashed.count(WEIGHTS) == 2  # once for each load
    assert stoker.plan("models:/m/latest").fits
    (tmp_path / "in.csv").write_text("prompt\na\n")
    arguments = ["score", URI, "in.csv", "out.csv", "--param", "max_tokens=1"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    with Resolver() as resolver:
        assert resolver.resolve(write_adapter(tmp_path / "a", tiny()), base=URI, merge=False)
    copy = stage_model(folder := Folder(tmp_path), None, URI, None)
    assert (folder.releases / copy.id / WEIGHTS).read_bytes() == fetched()
    assert store.taken() == []


def test_a_plan_keeps_no_weights_and_a_load_then_adds_them(store, cache):
    assert stoker.plan(URI).fits and store.taken() and not [*cache.rglob(WEIGHTS)]
    assert stoker.plan(URI).fits and store.taken() == []
    assert fetched() and store.taken() == [CHECKPOINT]


def test_a_version_that_is_made_again_or_written_over_is_another(store, saved, tiny):
    first = fetched()
    mlflow.MlflowClient().delete_registered_model("m")
    with pytest.raises(stoker.CheckpointError, match="not found"):
        fetched()
    store.register()
    store.taken()
    assert fetched() == first and CHECKPOINT in store.taken()
    shutil.rmtree(store.folder)
    with pytest.raises(stoker.CheckpointError, match="Cannot read"):  # the store is asked too
        fetched()
    shutil.copytree(saved(tiny("bert")), store.folder)
    assert fetched() == (store.folder / CHECKPOINT / WEIGHTS).read_bytes() != first


def test_the_same_version_of_another_registry_is_another(store, tmp_path):
    fetched()
    store.taken()
    mlflow.set_tracking_uri(f"sqlite:///{shutil.copy(tmp_path / 'mlflow.db', tmp_path / 'b.db')}")
    assert fetched() and CHECKPOINT in store.taken()


def test_a_damaged_entry_is_fetched_again(store, cache, logs):
    expected = fetched()
    assert not any("damaged" in line for line in logs)
    for name, damage in [
        (WEIGHTS, flip),
        (WEIGHTS, Path.unlink),
        ("stoker.json", flip),
        ("config.json", lambda path: path.with_name("added_tokens.json").touch()),
        ("index.json", lambda path: path.write_text("[1")),
    ]:
        store.taken()
        damage(*cache.rglob(name))
        assert fetched() == expected and store.taken()
        assert fetched() == expected and store.taken() == []
    assert sum("are damaged" in line for line in logs) >= 4


@pytest.mark.parametrize("name", [WEIGHTS, "stoker.json"])
def test_what_came_damaged_is_refused_and_not_kept(store, name):
    flip(store.folder / CHECKPOINT / name)
    with pytest.raises(stoker.CheckpointError, match=name):
        fetched()
    flip(store.folder / CHECKPOINT / name)
    assert fetched()


@pytest.mark.parametrize("cause", ["off", "small", "unwritable", "nearly full", "full"])
def test_a_model_that_the_cache_cannot_keep_still_loads(store, cache, logs, monkeypatch, cause):
    if cause == "unwritable":
        cache.parent.touch()
    elif cause == "nearly full":
        monkeypatch.setattr(downloads, "_SPARE", 2**60)
    elif cause == "full":
        stock = store.kind.download_artifacts

        def download(self, name, dst_path):
            if name.endswith("checkpoint") and Path(dst_path).is_relative_to(cache):
                raise mlflow.MlflowException(f"Failed:\n{os.strerror(errno.ENOSPC)}")
            return stock(self, name, dst_path)

        monkeypatch.setattr(store.kind, "download_artifacts", download)
    else:
        monkeypatch.setenv(SIZE_VARIABLE, {"off": "0", "small": "100KB"}[cause])
    assert fetched() == (store.folder / CHECKPOINT / WEIGHTS).read_bytes()
    assert not [*cache.rglob(WEIGHTS)]
    assert sum("will not keep" in line for line in logs) == (cause != "off")


def test_a_bound_that_is_no_size_is_refused(store, monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, "large")
    with pytest.raises(stoker.SettingsError, match=SIZE_VARIABLE):
        fetched()


def write(name, folder):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(b"a" * 100)


def fill(key, download=write, size=100):
    (entry := Entry(key, 350)).fetch(["weights"], download, size)
    return entry


def kept(cache):
    return "".join(sorted(path.parts[-3] for path in cache.glob("*/files/weights")))


def test_the_least_recently_used_go_first_but_never_one_that_is_read(cache):
    held = [fill("a")]
    for key in "bcbd":
        time.sleep(0.01)  # a file's time is coarse
        fill(key).close()
    assert kept(cache) == "abd"
    with pytest.raises(OSError, match="no room"):
        fill("e", size=300)
    assert kept(cache) == "abd"  # to remove the others would not have helped
    held += fill("b"), fill("d")
    with pytest.raises(OSError, match="no room"):
        fill("e")
    unknown = fill("e", size=0)
    assert kept(cache) == "abde"
    unknown.close()
    assert kept(cache) == "abd"


def test_of_several_at_once_one_downloads():
    calls = []

    def slowly(name, folder):
        calls.append(time.sleep(0.2))
        write(name, folder)

    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(fill, "aaaa", [slowly] * 4))
    assert len(calls) == 1 and all((each.folder / "weights").is_file() for each in entries)


def download_for_ever(key):
    fill(key, lambda name, folder: (write(name, folder), time.sleep(600)), 200)


def test_a_download_holds_its_room_and_leaves_nothing_if_it_is_killed(cache):
    child = Forked(download_for_ever, "a")
    try:
        wait_until(lambda: (cache / "a/partial/files/weights").exists())
        with pytest.raises(OSError, match="no room"):
            fill("b", size=200)
    finally:
        child.send_signal(signal.SIGKILL)
        child.wait()
    fill("b", size=200).close()
    assert not (cache / "a").exists()
    fill("a").close()
    assert kept(cache) == "ab"
