"""The copies that a deployment keeps of adapters and of their bases, and opening any copy."""

import shutil
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

from ...errors import CheckpointError, DeploymentError
from ...flavor.multi_model import Lineup, Wanted, line_up
from ...logs import phase
from ...model_info.checkpoint import Checkpoint
from ...resolve import checksums, files
from ...resolve.adapters import fetch_adapter
from ...resolve.manifest import CONSENT, MANIFEST, Manifest
from ...resolve.resolver import open_base
from ...resolve.source import Source, stored_source
from ...server.options import TIMEOUT, select_settings
from .state import Copy, Folder, Release


def plan_release(folder: Folder, release: Release) -> Lineup:
    """Code that this deployment has served already was consented to then."""
    record, wanted, sources = folder.read(), [], []
    served = {copy.id for each in (record.current, record.previous) if each for copy in each.models}
    for model in release.models:
        source, settings = _opened(folder, model), select_settings(model.name, release.settings)
        if source.remote_code and model.id in served:
            settings.setdefault(CONSENT, True)
        wanted.append(Wanted(model.name, model.model_uri, settings))
        own = {
            a.name: _opened(folder, a) for a in release.adapters if a.name and a.base == model.name
        }
        sources.append(replace(source, adapters=own))
    return line_up(wanted, sources, {"timeout": TIMEOUT})


def _opened(folder: Folder, copy: Copy) -> Source:
    source = replace(_source_in(path := folder.releases / copy.id), identity=copy.identity)
    if (base := _base_of(path)).exists():
        named = {"name": source.origin.get("base_name")}
        return replace(source, fetched_base=replace(_source_in(base), origin=named))
    return source


def _source_in(path: Path) -> Source:
    """An adapter, or an adapter's base, need not have been logged."""
    return stored_source(path) if (path / MANIFEST).exists() else Source(path, {})


def _base_of(path: Path) -> Path:
    return path.with_suffix(".base")


def stage_adapter(folder: Folder, model: Copy, name: str, uri: str, current: Copy | None) -> Copy:
    """If no byte would change, the result has `current`'s id."""
    with tempfile.TemporaryDirectory(dir=folder.releases) as scratch, phase(f"Fetching {uri}"):
        adapter = fetch_adapter(name, uri, Path(scratch))
        resolved = "@".join(filter(None, adapter.address or ()))
        requested = resolved if Path(resolved).is_absolute() else uri
        model_id = adapter.identity.model_id
        copy = Copy(new_id(), requested, resolved, model_id, model.task, name, model.name)
        target, present = folder.releases / copy.id, files.listing(adapter.folder)
        # A Trainer's checkpoint also holds the optimizer's state.
        wanted = files.small_files(present, config_only=False, code=False)
        wanted += files.matching(present, files.ADAPTER_WEIGHTS)
        _keep(adapter.folder, wanted, target)
    same = current if current and current.origin == copy.origin else None
    if same and contents(target) == contents(folder.releases / same.id):
        shutil.rmtree(target)
        return replace(copy, id=same.id)
    return copy


def stage_base(folder: Folder, model: Copy) -> None:
    """If `model` is an adapter that was logged with merge=False."""
    target = _base_of(path := folder.releases / model.id)
    if not (path / files.ADAPTER_CONFIG).exists():
        return
    if target.exists() and (is_intact(target) or not (target / MANIFEST).exists()):
        return
    with tempfile.TemporaryDirectory(dir=folder.releases) as scratch, phase("Fetching its base"):
        code = bool((source := stored_source(path)).remote_code)  # the worker asks for consent
        base = open_base(source, None, Path(scratch), False, code)
        _keep(base.folder, files.listing(base.folder), draft := Path(scratch, "draft"))
        shutil.rmtree(target, ignore_errors=True)
        draft.replace(target)


def _keep(source: Path, names: list[str], target: Path) -> None:
    """Of a logged model, every file is kept."""
    if (source / MANIFEST).exists():
        names = [MANIFEST, *Manifest.read(source).files]
    try:
        files.copy_files(Checkpoint(source), names, target)
    except OSError as error:
        raise DeploymentError(f"Cannot copy {source} to {target}: {error}") from error


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def is_intact(copy: Path) -> bool:
    """False also for a model that was logged without checksums."""
    try:
        (manifest := Manifest.read(copy)).verify(copy)
        recorded = manifest.checksums
        return recorded is not None and recorded == checksums.compute(copy, recorded)
    except (CheckpointError, OSError):
        return False


def contents(checkpoint: Path) -> checksums.Checksums:
    return checksums.compute(checkpoint, checksums.sizes_in(checkpoint))
