"""A deployment keeps its own copy of each model, so a restart or a rollback needs no registry."""

import shutil
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...convert.resolver import ConvertingResolver
from ...errors import CheckpointError, DeploymentError
from ...flavor.multi_model import Lineup, Wanted, plan_models
from ...logs import phase
from ...model_info.checkpoint import Checkpoint
from ...resolve import checksums, files
from ...resolve.logged import LoggedModel
from ...resolve.manifest import CONSENT, FLAVOR, MANIFEST, Manifest, Origin
from ...resolve.resolver import Resolver
from ...resolve.source import Source
from ...server.options import TIMEOUT, select_settings
from ...settings import Settings
from .state import Copy, Folder, Release


def plan_release(folder: Folder, release: Release) -> Lineup:
    """Code that this deployment has served already was consented to then."""
    record, wanted = folder.read(), []
    served = {copy.id for each in (record.current, record.previous) if each for copy in each.models}
    for model in release.models:
        source, base = _open_copy(folder.releases / model.id, model), None
        if (path := _base_of(source.folder)).exists():
            base = replace(_open_copy(path, model), origin=Origin(source.origin.base_name))
        settings = select_settings(model.name, release.settings)
        if source.remote_code and model.id in served:
            settings.setdefault(CONSENT, True)
        wanted.append(Wanted(model.name, source, settings, base=base))
    adapters = {
        f"{copy.base or ''}/{copy.name}": _open_copy(folder.releases / copy.id, copy)
        for copy in release.adapters
    }
    return plan_models(wanted, {"timeout": TIMEOUT}, adapters)


def _open_copy(path: Path, copy: Copy) -> Source:
    """An adapter, or an adapter's base, need not have been logged."""
    source = Source.stored(path) if (path / MANIFEST).exists() else Source(path)
    return replace(source, identity=copy.identity)


def _base_of(path: Path) -> Path:
    return path.with_suffix(".base")


def stage_model(folder: Folder, name: str | None, uri: str, current: Copy | None) -> Copy:
    """Resolve `uri` and fetch it. If no byte would change, the result has `current`'s id."""
    folder.releases.mkdir(exist_ok=True)
    with Resolver(parent=folder.releases) as resolver:
        logged = resolver.locate(uri)
        task = logged.flavors[FLAVOR]["task"]
        requested = uri if ":/" in uri else logged.uri
        copy = Copy(_new_id(), requested, logged.uri, logged.uuid, task, name)
        if current and task != current.task:
            raise DeploymentError(
                f"The task of {name or 'the deployment'} is {current.task}, and that of {uri} is "
                f"{task}, so its clients would break. Deploy it under another name."
            )
        if current:
            _require_same_interface(folder.releases / current.id, logged, uri)
        same = current if current and current.origin == copy.origin else None
        # A checksum shows that the copy is what was logged, which saves a download.
        if same and logged.is_remote and _is_intact(folder.releases / same.id):
            return replace(copy, id=same.id)
        with phase(f"Fetching {logged.uri}", shown=True):
            try:
                checkpoint, target = logged.fetch_checkpoint(), folder.releases / copy.id
            except CheckpointError as error:
                refusal = f"{logged.uri} was not deployed. {error}"
                if current and folder.status(folder.read()) == "serving":
                    refusal += f"\n{folder.path.name} is serving {current.model_uri}."
                raise DeploymentError(refusal) from error
            if same and _have_same_files(checkpoint, folder.releases / same.id):
                return replace(copy, id=same.id)
            try:
                logged.place(checkpoint, target)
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


def stage_adapter(folder: Folder, model: Copy, name: str, uri: str, current: Copy | None) -> Copy:
    """If no byte would change, the result has `current`'s id."""
    with (
        ConvertingResolver(parent=folder.releases) as resolver,
        phase(f"Fetching {uri}", shown=True),
    ):
        adapter = resolver.open_adapter(name, uri)
        resolved = "@".join(filter(None, adapter.address or ()))
        requested = resolved if Path(resolved).is_absolute() else uri
        model_id = adapter.identity.model_id
        copy = Copy(_new_id(), requested, resolved, model_id, model.task, name, model.name)
        target, present = folder.releases / copy.id, files.list_files(adapter.folder)
        # A Trainer's checkpoint also holds the optimizer's state.
        wanted = files.list_small_files(present) + files.select(present, files.ADAPTER_WEIGHTS)
        _copy_files(adapter.folder, wanted, target)
    same = current if current and current.origin == copy.origin else None
    if same and _have_same_files(target, folder.releases / same.id):
        shutil.rmtree(target)
        return replace(copy, id=same.id)
    return copy


def stage_base(folder: Folder, model: Copy) -> None:
    """If `model` is an adapter that was logged with merge=False."""
    target = _base_of(path := folder.releases / model.id)
    if not (path / files.ADAPTER_CONFIG).exists():
        return
    if target.exists() and (_is_intact(target) or not (target / MANIFEST).exists()):
        return
    source = Source.stored(path)
    settings = Settings.of({CONSENT: source.remote_code})  # the worker asks for consent
    with (
        ConvertingResolver(settings, parent=folder.releases) as resolver,
        phase("Fetching its base", shown=True),
    ):
        base = resolver.open_base(source)
        names = files.list_files(base.folder)
        if source.remote_code:  # which may read files at any depth
            names += (n for n in checksums.list_sizes(base.folder) if not checksums.is_litter(n))
        _copy_files(base.folder, names, draft := resolver.new_folder())
        shutil.rmtree(target, ignore_errors=True)
        draft.replace(target)


def prune(folder: Folder) -> None:
    record = folder.read()
    releases = filter(None, (record.current, record.previous))
    kept = {copy.id for release in releases for copy in release.copies}
    kept |= {check.id for check in record.current.checks.values()} if record.current else set()
    for path in folder.releases.glob("*"):
        if path.stem not in kept:
            shutil.rmtree(path)


def _copy_files(source: Path, names: list[str], target: Path) -> None:
    """Of a logged model, every file is kept."""
    if (source / MANIFEST).exists():
        names = [MANIFEST, *Manifest.read(source).files]
    try:
        files.copy_files(Checkpoint(source), names, target)
    except OSError as error:
        raise DeploymentError(f"Cannot copy {source} to {target}: {error}") from error


def _new_id() -> str:
    return uuid.uuid4().hex[:12]


def _is_intact(copy: Path) -> bool:
    """False also for a model that was logged without checksums."""
    try:
        checksums.check(copy, (manifest := Manifest.read(copy)).verify(copy))
        return manifest.checksums is not None
    except (CheckpointError, OSError):
        return False


def _have_same_files(*folders: Path) -> bool:
    first, second = (checksums.compute(each, checksums.list_sizes(each)) for each in folders)
    return first == second
