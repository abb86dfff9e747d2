"""The life of a deployment on this host. Commands for one name take turns."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from ...errors import DeploymentError, SettingsError
from ...logs import logger, phase
from ...server.auth import require_key
from ...server.listener import listen
from ...server.options import Adapters, Sources
from . import control
from .config import Config, DeploymentOptions, parse_config
from .state import (
    Access,
    Copy,
    DamagedRecord,
    Folder,
    NoSuchDeployment,
    Record,
    Release,
    home,
    lock,
    read_json,
    write_json,
)


def create(name: str, sources: Sources, config: Config) -> dict[str, Any]:
    from .gate import apply_check  # slow to import, and `get`, `list` and `delete` do without
    from .releases import build_release

    folder, (options, given) = Folder.named(name), parse_config(config)
    if options.rollback:
        raise SettingsError("`rollback` applies to an update. Leave it out.")
    if not sources:
        raise SettingsError(f"There is no deployment {name!r}. To create it, give a model URI.")
    with _command_lock(folder):
        if folder.record.exists():
            raise DeploymentError(f"The deployment {name!r} exists already. Update or delete it.")
        keys = options.initial_keys()
        require_key(options.address[0], keyed=bool(keys), no_api_key=options.no_api_key)
        with listen(*options.address) as listener:
            host, port = listener.getsockname()[:2]
            _remove(folder)
            folder.path.mkdir(mode=0o700)
            try:
                release = build_release(folder, None, sources, options.adapters(), given)
                release = apply_check(folder, release, options)
                _require_alias(release, options)
                options.merge_access(Access(bool(keys))).write(folder, keys)
                _set_following(folder, options)
                folder.write(Record(name, options.host or host, port))
                with phase(f"Loading {release} (log: {folder.log})", shown=True):
                    if error := control.submit(folder, release, options.permits(), listener):
                        raise DeploymentError(f"{release} was not deployed. {error}")
            except BaseException:
                _remove(folder)
                raise
    return describe(name)


def update(name: str, sources: Sources, config: Config) -> dict[str, Any]:
    """Changes the models that are named, or with none named resolves every alias again, unless
    it only changes who may call or ends following. It also starts a deployment that has stopped."""
    folder, (options, given) = Folder.named(name), parse_config(config)
    changes = sources or given or options.adapter or options.check or options.no_check
    if options.rollback and changes:
        raise SettingsError(
            "A rollback restores a model with the settings that it had. Give neither."
        )
    with _command_lock(folder):
        record = control.await_turn(folder)
        _check_update(folder, record, options)
        keys, running = options.keys, folder.is_running()
        earlier = Access.read(folder)
        access = options.merge_access(earlier)
        if keys:
            require_key(record.host, keyed=True, no_api_key=options.no_api_key)
        elif problem := access.key_problem(folder):
            raise DeploymentError(problem)
        for_models = changes or options.rollback or options.follow_alias
        in_place = (
            keys not in ([], folder.keys()) or access != earlier or options.follow_alias is False
        )
        if not running or earlier.key_problem(folder):  # or it would start with the old ones
            access.write(folder, keys)
        if for_models or not (in_place and running):
            with _pruning(folder):
                release = _choose_release(folder, record, sources, given, options)
                _require_alias(release, options)
                _roll_out(folder, release, options.permits() | {"skip_check": options.rollback})
        access.write(folder, keys)
        _set_following(folder, options)
    return describe(name)


def follow(folder: Folder, aliases: Collection[str]) -> None:
    """The alias watcher's update. A command that had its turn first may have left nothing to do."""
    from .releases import build_release

    with _command_lock(folder), _pruning(folder):
        current, permits = control.await_turn(folder).current, read_json(folder.follow)
        if current and permits:
            release = build_release(folder, current, *_select_sources(current, aliases), {})
            _roll_out(folder, release, permits)


def stop(name: str) -> None:
    folder = Folder.named(name)
    folder.read()
    with _command_lock(folder, interrupt=True):
        control.stop(folder)


def delete(name: str) -> None:
    """Deleting one that does not exist is harmless, as MLflow asks."""
    folder = Folder.named(name)
    with suppress(NoSuchDeployment, DamagedRecord):
        folder.read()  # refuses a newer format, whose processes may stop in another way
    with _command_lock(folder, interrupt=True):
        _remove(folder)


def create_or_update(name: str, sources: Sources, config: Config) -> dict[str, Any]:
    change = update if Folder.named(name).record.exists() else create
    return change(name, sources, config)


def _choose_release(
    folder: Folder,
    record: Record,
    sources: Sources,
    given: dict[str, Any],
    options: DeploymentOptions,
) -> Release:
    from .gate import apply_check
    from .releases import build_release

    current = record.current
    if options.rollback:
        if not (current and record.previous):
            raise DeploymentError(f"{record.name!r} has no earlier release to roll back to.")
        return record.previous.pin_for_rollback(current)
    if not sources and not current:
        raise SettingsError(f"{record.name!r} has never served a model. Give a model URI.")
    adapters = options.adapters()
    if current and not (sources or adapters):
        sources, adapters = _select_sources(current, [c.requested_uri for c in current.copies])
    release = apply_check(folder, build_release(folder, current, sources, adapters, given), options)
    following = folder.follow.exists() if options.follow_alias is None else options.follow_alias
    asked = {*sources.values(), *adapters.values()}
    if following and any(copy.alias for copy in release.copies if copy.requested_uri in asked):
        control.require_same_registry(folder, record)
    return release


def _select_sources(release: Release, uris: Collection[str]) -> tuple[Sources, Adapters]:
    """The changes that resolve `uris` again."""
    models, adapters = (
        [copy for copy in copies if copy.requested_uri in uris]
        for copies in (release.models, release.adapters)
    )
    return (
        {model.name: model.requested_uri for model in models},
        {f"{each.base or ''}/{each.name}": each.requested_uri for each in adapters},
    )


def _roll_out(folder: Folder, release: Release, permits: Mapping[str, bool]) -> None:
    name, record = folder.path.name, folder.read()
    if release == record.current and folder.status(record) == "serving":
        logger.info("%s serves %s already, with these settings.", name, release)
        return
    with phase(f"Loading {release} (log: {folder.log})", shown=True):
        if error := control.submit(folder, release, permits):
            now = describe(name)
            state = "is serving" if now["status"] == "serving" else f"is {now['status']}, with"
            raise DeploymentError(
                f"{release} was not deployed. {error}\n"
                f"{name} {state} {now['model_uri']}. Its log is {folder.log}."
            )


def _set_following(folder: Folder, options: DeploymentOptions) -> None:
    if options.follow_alias:
        write_json(folder.follow, options.permits())
    elif options.follow_alias is False:
        folder.follow.unlink(missing_ok=True)


def _require_alias(release: Release, options: DeploymentOptions) -> None:
    if options.follow_alias and not any(copy.alias for copy in release.copies):
        raise SettingsError("There is no alias to follow. Give a URI such as models:/NAME@ALIAS.")


def _check_update(folder: Folder, record: Record, options: DeploymentOptions) -> None:
    for name in ("host", "port"):
        if getattr(options, name) not in (None, 0, getattr(record, name)):
            raise SettingsError(
                f"An update cannot change `{name}`. Leave it out, or delete the deployment and "
                "create it again."
            )
    if not options.keys and os.environ.get("STOKER_API_KEY") not in (None, *folder.keys()):
        raise SettingsError(
            "STOKER_API_KEY is not one of the deployment's keys, and an update does not take keys "
            "from it. Unset it, or change the keys with --api-key or --api-key-file."
        )


def _remove(folder: Folder) -> None:
    if folder.path.exists():
        control.stop(folder)
        folder.keep_log()
        shutil.rmtree(folder.path)


@contextmanager
def _pruning(folder: Folder) -> Iterator[None]:
    from .staging import prune

    try:
        yield
    finally:
        if not folder.request.exists():
            prune(folder)


@contextmanager
def _command_lock(folder: Folder, *, interrupt: bool = False) -> Iterator[None]:
    if interrupt:  # ends a load that the lock's holder is waiting for
        with suppress(OSError):
            folder.ask_to_stop()
    try:
        folder.path.parent.mkdir(parents=True, exist_ok=True)
        with lock(folder.command_lock):
            yield
    except OSError as error:
        raise DeploymentError(
            f"Cannot keep deployments in {folder.path.parent}: {error}. Make room there, or set "
            "STOKER_HOME."
        ) from error


def describe(name: str) -> dict[str, Any]:
    folder = Folder.named(name)
    record, running = folder.read(), folder.is_running()
    current, previous = record.current, record.previous
    outdated = folder.is_outdated() and control.describe_outdated(name)
    following = folder.follow.exists() and not outdated
    findings = (read_json(folder.aliases) if following else None) or {}
    models = (
        [_describe_copy(folder, c, current, findings) for c in current.copies] if current else []
    )
    return {
        "name": name,
        "flavor": "stoker",
        "status": folder.status(record),
        "url": record.url,
        "model_uri": current and current.join_field("model_uri"),
        "requested_uri": current and current.join_field("requested_uri"),
        "previous_uri": previous and previous.join_field("model_uri"),
        "task": current and current.join_field("task"),
        "models": models,
        "follow_alias": following,
        "settings": current.settings if current else {},
        "pid": record.pid if running else None,
        "supervisor_pid": record.supervisor_pid if running else None,
        "restarts": record.restarts,
        "error": outdated or record.error or Access.read(folder).key_problem(folder),
        "log": str(folder.log),
    }


def _describe_copy(
    folder: Folder, copy: Copy, release: Release, findings: dict[str, Any]
) -> dict[str, Any]:
    base = copy.base or release.models[0].identity.registered_name or release.models[0].model_uri
    refusal = findings.get("refused", {}).get(copy.requested_uri)
    stands = refusal and not copy.is_of(refusal["uri"], refusal.get("uuid"))
    refused = refusal["error"] if stands else None
    return {
        "name": copy.name or copy.identity.registered_name,
        "task": copy.task,
        "parent": base if copy in release.adapters else None,
        "model_uri": copy.model_uri,
        "requested_uri": copy.requested_uri,
        **asdict(copy.identity),
        "alias_error": findings.get("unanswered", {}).get(copy.requested_uri, refused),
        "check": _describe_check(folder, copy, release),
    }


def _describe_check(folder: Folder, copy: Copy, release: Release) -> dict[str, Any] | None:
    if not (check := release.check_of(copy)):
        return None
    facts = {"file": check.file, "rows": check.rows, "targets": check.targets}
    return facts | {
        "bounds": [*map(str, check.bounds)],
        "last": read_json(folder.verdict(check, copy)),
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
