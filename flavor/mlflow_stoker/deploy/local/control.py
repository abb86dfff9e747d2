"""Starting a deployment's supervisor, sending it a release, and stopping it."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from ...errors import DeploymentError
from ...server.listener import listen
from ...settings import Settings, variable_for
from . import log_file
from .state import Folder, Record, Release, home, is_locked, lock, read_json, write_json

_POLL = 0.05  # seconds


def describe_outdated(name: str) -> str:
    return (
        f"{name!r} was started by another release of mlflow-stoker, so it cannot be updated, "
        "follow an alias or replace a worker. Restart it: "
        f"stoker stop {name} && stoker deploy --name {name}"
    )


def require_same_registry(folder: Folder, record: Record) -> None:
    if folder.is_running() and record.registry != _digest_registry():
        raise DeploymentError(
            f"{record.name!r} would follow aliases in the registry that it was started with, and "
            f"this command uses another. Use that one, or run `stoker stop {record.name}` first."
        )


def _digest_registry() -> str:
    """Tells one registry from another, without the password that an address may hold."""
    address = _locate_stores()["MLFLOW_REGISTRY_URI"].rstrip("/")
    return hashlib.sha256(address.encode()).hexdigest()[:16]


def await_turn(folder: Folder) -> Record:
    """The record, once the supervisor can take a request. An outdated one never can, and its
    restart closes the port for a while, so the caller is left to choose when."""
    if folder.is_outdated():
        raise DeploymentError(describe_outdated(folder.path.name))
    await_idle(folder)
    return folder.read()


def await_idle(folder: Folder) -> None:
    """The supervisor finishes a request even if the command that made it was interrupted."""
    while folder.request.exists() and folder.is_running():
        time.sleep(_POLL)


def submit(
    folder: Folder,
    release: Release,
    permits: Mapping[str, bool],
    listener: socket.socket | None = None,
) -> str | None:
    """Returns when the release serves and the old one has drained, or else with what failed."""
    folder.reply.unlink(missing_ok=True)
    request = {"release": asdict(release), **permits}
    if folder.is_running():
        write_json(folder.request, request)
    else:
        _await_exit(folder)  # the workers of a supervisor that was killed still hold the port
        record = folder.read()
        with listener or listen(record.host, record.port) as bound:
            folder.stop.unlink(missing_ok=True)
            folder.write(replace(record, registry=_digest_registry(), status="starting"))
            folder.keep_log()
            write_json(folder.request, request)
            try:
                _launch(folder, bound)
            except (OSError, DeploymentError):
                folder.request.unlink()
                raise
    await_idle(folder)
    if reply := read_json(folder.reply):
        return reply["error"]
    folder.request.unlink(missing_ok=True)
    record = folder.read()
    if (folder.status(record), record.current) == ("serving", release):
        return None
    full = not shutil.disk_usage(folder.path).free
    cause = "The disk is full" if full or folder.is_running() else "The supervisor stopped"
    return f"{cause}. The log ends:\n{_read_tail(folder)}"


def stop(folder: Folder) -> None:
    """Returns once the requests in progress have been answered and every process has ended."""
    if is_locked(folder.processes_lock) and not folder.stop.exists():
        folder.ask_to_stop()
    _await_exit(folder)


def _await_exit(folder: Folder) -> None:
    while is_locked(folder.processes_lock):
        time.sleep(_POLL)


def _launch(folder: Folder, listener: socket.socket) -> None:
    with (
        lock(folder.protocol_lock) as protocol,
        lock(folder.supervisor_lock) as own,
        lock(folder.processes_lock) as shared,
        folder.log.open("ab") as log,
    ):
        inherited = [listener.fileno(), shared.fileno()]
        module = [sys.executable, "-P", "-m", f"{__package__}.supervisor"]
        started = subprocess.run(
            [*module, str(folder.path), *map(str, inherited)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=folder.path,
            env=_build_environment(),
            pass_fds=[*inherited, own.fileno(), protocol.fileno()],
            start_new_session=True,
        )
    if started.returncode:
        raise DeploymentError(f"The supervisor did not start:\n{_read_tail(folder)}")


def _read_tail(folder: Folder) -> str:
    return next(log_file.read(folder.log, 10)).decode(errors="replace")


def _locate_stores() -> dict[str, str]:
    import mlflow  # slow, and `status`, `logs` and `stop` do without

    def absolute(uri: str) -> str:
        path = uri.removeprefix("sqlite:///")
        return uri if path == uri else f"sqlite:///{Path(path).absolute()}"

    return {
        "MLFLOW_TRACKING_URI": absolute(mlflow.get_tracking_uri()),
        "MLFLOW_REGISTRY_URI": absolute(mlflow.get_registry_uri()),
    }


def _build_environment() -> dict[str, str]:
    """Ours, less what the release records, and made independent of the working directory."""
    recorded = {variable_for(name) for name in (*Settings.model_fields, "api_key")}
    environment = {name: value for name, value in os.environ.items() if name not in recorded}
    environment |= _locate_stores() | {"STOKER_HOME": str(home().parent)}
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return environment
