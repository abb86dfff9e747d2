"""The life of a deployment on this host. Commands for one name take turns."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from ..errors import DeploymentError, SettingsError
from ..logs import logger, phase
from . import launch
from .config import Options, settings_over, split
from .state import DamagedRecord, Folder, NoSuchDeployment, Record, Release, home, lock

Config = Mapping[str, Any] | None


def create(name: str, model_uri: str, config: Config) -> dict[str, Any]:
    from .releases import stage  # slow to import, and `get`, `list` and `delete` do without

    folder, (options, given) = Folder.named(name), split(config)
    if options.rollback:
        raise SettingsError("`rollback` applies to an update. Leave it out.")
    with _turn(folder):
        if folder.record.exists():
            raise DeploymentError(f"The deployment {name!r} exists already. Update or delete it.")
        with options.listen() as listener:
            host, port = listener.getsockname()[:2]
            _remove(folder)
            folder.path.mkdir(mode=0o700)
            try:
                release = stage(folder, model_uri, settings_over({}, given), None)
                if options.api_key:
                    folder.api_key.touch(mode=0o600)
                    folder.api_key.write_text(options.api_key, encoding="utf-8")
                folder.write(Record(name, options.host or host, port))
                with phase(f"Loading {release.model_uri} (log: {folder.log})"):
                    if error := launch.submit(folder, release, allow_gap=False, listener=listener):
                        raise DeploymentError(f"{release.model_uri} was not deployed. {error}")
            except BaseException:
                _remove(folder)
                raise
    return describe(name)


def update(name: str, model_uri: str | None, config: Config) -> dict[str, Any]:
    """Also starts a deployment that has stopped."""
    from .releases import prune, stage

    folder, (options, given) = Folder.named(name), split(config)
    if options.rollback and (model_uri or given):
        raise SettingsError(
            "A rollback restores a model with the settings that it had. Give neither."
        )
    with _turn(folder):
        launch.await_idle(folder)
        record = folder.read()
        _refuse_a_new_address(folder, record, options)
        current = record.current
        try:
            if options.rollback:
                if not record.previous:
                    raise DeploymentError(f"{name!r} has no earlier release to roll back to.")
                # Its alias may name the version that is being rejected, so it stops following it.
                release = replace(record.previous, requested_uri=record.previous.model_uri)
            elif uri := model_uri or (current and current.requested_uri):
                settings = settings_over(current.settings if current else {}, given)
                release = stage(folder, uri, settings, current)
            else:
                raise SettingsError(f"{name!r} has never served a model. Give a model URI.")
            if release == current and describe(name)["status"] == "serving":
                logger.info("%s serves %s already, with these settings.", name, release.model_uri)
            else:
                _replace(folder, release, options)
        finally:
            if not folder.request.exists():
                prune(folder)
    return describe(name)


def delete(name: str) -> None:
    """Deleting one that does not exist is harmless, as MLflow asks."""
    folder = Folder.named(name)
    with suppress(NoSuchDeployment, DamagedRecord):
        folder.read()  # refuses a newer format, whose processes may stop in another way
    with suppress(FileNotFoundError):
        folder.stop.touch()  # ends a load that another command is waiting for
    with _turn(folder):
        _remove(folder)


def exists(name: str) -> bool:
    return Folder.named(name).record.exists()


def describe(name: str) -> dict[str, Any]:
    folder = Folder.named(name)
    record, running = folder.read(), launch.is_running(folder)
    current, previous = record.current, record.previous
    return {
        "name": name,
        "flavor": "stoker",
        "status": record.status if running else "stopped",
        "url": record.url,
        "model_uri": current and current.model_uri,
        "requested_uri": current and current.requested_uri,
        "previous_uri": previous and previous.model_uri,
        "task": current and current.task,
        "settings": current.settings if current else {},
        "pid": record.pid if running else None,
        "supervisor_pid": record.supervisor_pid if running else None,
        "restarts": record.restarts,
        "error": record.error,
        "log": str(folder.log),
    }


def describe_all() -> list[dict[str, Any]]:
    found = []
    for name in sorted(path.parent.name for path in home().glob("*/deployment.json")):
        try:
            found.append(describe(name))
        except NoSuchDeployment:
            continue  # deleted meanwhile
        except DeploymentError as error:
            found.append({"name": name, "status": "unreadable", "error": str(error)})
    return found


def _replace(folder: Folder, release: Release, options: Options) -> None:
    with phase(f"Loading {release.model_uri} (log: {folder.log})"):
        if error := launch.submit(folder, release, allow_gap=options.allow_gap):
            now = describe(folder.path.name)
            state = "is serving" if now["status"] == "serving" else f"is {now['status']}, with"
            raise DeploymentError(
                f"{release.model_uri} was not deployed. {error}\n"
                f"{now['name']} {state} {now['model_uri']}. Its log is {folder.log}."
            )


def _refuse_a_new_address(folder: Folder, record: Record, options: Options) -> None:
    fixed = {"host": record.host, "port": record.port, "api_key": folder.key()}
    for name, value in fixed.items():
        if getattr(options, name) not in (None, 0, value):
            raise SettingsError(
                f"An update cannot change `{name}`. Leave it out, or delete the deployment and "
                "create it again."
            )


def _remove(folder: Folder) -> None:
    if folder.path.exists():
        launch.stop(folder)
        shutil.rmtree(folder.path)


@contextmanager
def _turn(folder: Folder) -> Iterator[None]:
    try:
        folder.path.parent.mkdir(parents=True, exist_ok=True)
        held = lock(folder.command_lock)
    except OSError as error:
        raise DeploymentError(f"Cannot keep deployments: {error}. Set STOKER_HOME.") from error
    with held:
        yield
