"""A deployment keeps its own copy of each model, so a restart or a rollback needs no registry."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...catalog import task_named
from ...errors import CheckpointError, DeploymentError, SettingsError
from ...flavor.multi_model import assign_adapters
from ...logs import phase
from ...model_info.checkpoint import Head
from ...resolve.logged import LoggedModel
from ...resolve.manifest import CHECKPOINT, FLAVOR, Manifest
from ...resolve.resolver import Resolver
from ...server.options import Adapters, Sources, merge_settings, require_owners
from .staging import contents, is_intact, new_id, stage_adapter, stage_base
from .state import Copy, Folder, Release


def build_release(
    folder: Folder,
    current: Release | None,
    sources: Sources,
    adapters: Adapters,
    given: Mapping[str, Any],
) -> Release:
    """`current`, with each of `sources` and `adapters` fetched in place of the one of its name,
    and with the `given` settings over its own. An empty source takes that one away."""
    settings = merge_settings(current.settings if current else {}, given)
    models = {model.name: model for model in current.models} if current else {}
    unnamed = models.pop(None) if None in models and sources and None not in sources else None
    if None in sources and len(models) > 1:
        raise SettingsError(
            f"The deployment has several models: {', '.join(map(str, models))}. Say which one to "
            f"change, as NAME={sources[None]}."
        )
    for name, uri in sources.items():
        name = name or next(iter(models), None)
        if uri:
            models[name] = stage(folder, name, uri, models.get(name))
            stage_base(folder, models[name])
        elif not models.pop(name, None):
            raise SettingsError(f"There is no model {name!r} to take away. Write NAME=URI.")
        else:
            settings = {k: v for k, v in settings.items() if k.rpartition(".")[0] != name}
    if not models:
        raise SettingsError("That would leave no model. To end a deployment, stop or delete it.")
    if unnamed and unnamed.task not in [model.task for model in models.values()]:
        raise DeploymentError(
            f"The deployment's {unnamed.task} model would be lost, so its clients would break. "
            f"Give it a name beside the others, as NAME={unnamed.requested_uri}."
        )
    require_owners(settings, models)
    held = {each.name: each for each in current.adapters} if current else {}
    if unnamed:
        heir = next(name for name, model in models.items() if model.task == unnamed.task)
        held = {name: replace(each, base=heir) for name, each in held.items()}
    held = {name: each for name, each in held.items() if each.base in models}
    # The setting's adapters are copied too. Left empty, it still displaces any that were logged.
    for key in {*given, *settings}:
        owner, _, setting = key.rpartition(".")
        if setting == "adapters" and (key in given or settings[key]):
            held = {name: each for name, each in held.items() if owner not in ("", each.base)}
            if named := settings.get(key):
                adapters = {f"{owner}/{name}": uri for name, uri in named.items()} | {**adapters}
                settings[key] = {}
    return Release(tuple(models.values()), settings, _staged(folder, models, held, adapters))


def _staged(
    folder: Folder, models: Mapping[str | None, Copy], held: dict[str | None, Copy], asked: Adapters
) -> tuple[Copy, ...]:
    for name in (key.rpartition("/")[2] for key, uri in asked.items() if not uri):
        if not held.pop(name, None):
            raise SettingsError(f"There is no adapter {name!r} to take away. Write NAME=URI.")
    generators = [
        name for name, each in models.items() if task_named(each.task).head is Head.GENERATE
    ]
    for name, (base, uri) in assign_adapters(
        {k: v for k, v in asked.items() if v}, generators
    ).items():
        held[name] = stage_adapter(folder, models[base], name, uri, held.get(name))
    return tuple(held.values())


def stage(folder: Folder, name: str | None, uri: str, current: Copy | None) -> Copy:
    """Resolve `uri` and fetch it. If no byte would change, the result has `current`'s id."""
    folder.releases.mkdir(exist_ok=True)
    with Resolver(parent=folder.releases) as resolver:
        logged = resolver.locate(uri)
        task = logged.flavors[FLAVOR]["task"]
        requested = uri if ":/" in uri else logged.uri
        copy = Copy(new_id(), requested, logged.uri, logged.uuid, task, name)
        if current and task != current.task:
            raise DeploymentError(
                f"The task of {name or 'the deployment'} is {current.task}, and that of {uri} is "
                f"{task}, so its clients would break. Deploy it under another name."
            )
        if current:
            _require_same_interface(folder.releases / current.id, logged, uri)
        same = current if current and current.origin == copy.origin else None
        # A checksum shows that the copy is what was logged, which saves a download.
        if same and logged.is_remote and is_intact(folder.releases / same.id):
            return replace(copy, id=same.id)
        with phase(f"Fetching {logged.uri}"):
            checkpoint, target = logged.fetch(CHECKPOINT), folder.releases / copy.id
            if same and contents(checkpoint) == contents(folder.releases / same.id):
                return replace(copy, id=same.id)
            try:
                if logged.is_remote:
                    checkpoint.replace(target)
                else:
                    shutil.copytree(checkpoint, target)
            except OSError as error:
                cause = error.args[0][0][-1] if isinstance(error, shutil.Error) else error
                raise DeploymentError(f"Cannot copy {uri} to {target}: {cause}") from error
    return copy


def _require_same_interface(copy: Path, logged: LoggedModel, uri: str) -> None:
    with suppress(CheckpointError):  # a damaged copy must not stop its own repair
        if bool(Manifest.read(copy).compatible) != logged.flavors[FLAVOR].get("compatible", False):
            raise DeploymentError(
                f"Only one of {uri} and the model that it would replace was converted with "
                "compatible=True, so clients would break. Deploy it under another name."
            )


def prune(folder: Folder) -> None:
    record = folder.read()
    releases = filter(None, (record.current, record.previous))
    kept = {copy.id for release in releases for copy in release.copies}
    for path in folder.releases.glob("*"):
        if path.stem not in kept:
            shutil.rmtree(path)
