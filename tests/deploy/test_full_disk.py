"""A supervisor whose writes fail. Its workers are mocks, and its steps are taken one by one."""

import errno
import os
import socket
from dataclasses import asdict
from unittest.mock import Mock

import pytest

from mlflow_stoker.deploy.local import control, log_file, state, supervisor
from mlflow_stoker.deploy.local.state import Copy, Folder, Record, Release, write_json
from tests.support.deployments import seeming_to_run

OLD, NEW = (Release((Copy(n, f"/{n}", f"/{n}", None, "text-generation"),), {}) for n in "ab")


@pytest.fixture
def disk(monkeypatch):
    """`disk.room` is the number of files that can still be written."""

    def sync(_):
        disk.room -= 1
        if disk.room < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(state.os, "fsync", sync)
    return (disk := Mock(room=100))


@pytest.fixture
def running(disk, tmp_path, monkeypatch):
    def child(release, *_, **__):
        ready = {"event": "ready", "memory": {}, "grace_period": 0}
        worker = Mock(pid=1, release=release)
        worker.receive.return_value = ready
        worker.exit_status = lambda: 0 if worker.kill.called or worker.drain.called else None
        return worker

    monkeypatch.setattr(supervisor, "WorkerProcess", child)
    (folder := Folder(tmp_path / "deployments/web")).path.mkdir(parents=True)
    folder.write(Record("web", "127.0.0.1", 1, OLD))
    one = supervisor.Supervisor(folder, socket.create_server(("127.0.0.1", 0)).detach(), 0)
    one._step()
    with one._responder._listener, seeming_to_run(folder):
        yield one, folder


def test_a_worker_is_restarted_and_the_record_catches_up(running, disk):
    one, folder = running
    disk.room, dead = 0, one._serving
    dead.kill()
    one._step()
    assert one._serving not in (None, dead)
    assert (folder.read().restarts, list(folder.path.glob("*.draft"))) == (0, [])
    disk.room = 100
    one._step()
    assert (folder.read().restarts, folder.read().status) == (1, "serving")


@pytest.mark.parametrize(("room", "wanted"), [(1, OLD), (2, OLD), (3, NEW), (4, NEW), (9, NEW)])
def test_whenever_the_disk_fills_the_command_and_the_record_tell_what_serves(
    running, disk, monkeypatch, room, wanted
):
    one, folder = running

    def await_idle(_):
        one._step()
        one._step()
        assert not folder.request.exists()

    monkeypatch.setattr(control, "await_idle", await_idle)
    disk.room = room
    error = control.submit(folder, NEW, {"allow_gap": False})
    assert (one._serving.release, folder.read().current) == (wanted, wanted)
    assert error is None if wanted == NEW else "The disk is full" in error


def test_a_worker_that_cannot_be_started_fails_only_its_update(running, monkeypatch):
    one, folder = running
    monkeypatch.setattr(supervisor, "WorkerProcess", Mock(side_effect=OSError("No memory.")))
    write_json(folder.request, {"release": asdict(NEW), "allow_gap": False})
    one._step()
    assert "No memory." in folder.reply.read_text() and one._serving.release == OLD


def test_a_log_is_emptied_even_if_its_copy_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_BYTES", 1)
    (log := tmp_path / "web.log").write_text("a line\n")
    log_file.older_path(log).mkdir()
    log_file.rotate(log)
    assert log.read_text() == ""
