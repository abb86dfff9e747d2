"""Tells what kind of source it was given, and opens it."""

import os
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..catalog import task_named
from ..convert.defaults import carried_over
from ..convert.flavors import from_sentence_flavor, from_transformers_flavor
from ..errors import CheckpointError, SettingsError
from ..model_info.checkpoint import Checkpoint, Head
from ..settings import Settings
from . import files, hub, lora_merge
from .in_memory import from_memory
from .logged import LoggedModel, is_logged
from .manifest import CHECKPOINT, DRAFT, FLAVOR, MANIFEST, Manifest, require_consent
from .overrides import with_pooling
from .source import Source, origin_of, stored_source

_ALSO_PLANNED_FROM = ("*/config.json", "*/*.py", files.ADAPTER_WEIGHTS[0], "adapters/*/*")


def open_source(
    source: Any,
    scratch: Path,
    *,
    revision: str | None,
    config_only: bool,
    given: Settings,
    task: str | None = None,
    compatible: bool | None = None,
    base: Any = None,
    merge: bool = False,
    pooling: str | None = None,
    drop: Collection[str] = (),
) -> Source:
    """`scratch` is an empty folder that outlives the result. An adapter is merged into its `base`,
    but one that was logged unmerged only with `merge`."""
    code, head = given.trust_remote_code, task_named(task).head if task else None
    opened = open_as_it_is(source, scratch, revision, config_only, code, head)
    if opened.checkpoint(code).json(files.ADAPTER_CONFIG) is None:
        if base is not None:
            raise SettingsError("`base` applies only to the files of an adapter. Leave it out.")
    elif merge or not opened.unmerged:
        opened = _merged(opened, base, scratch, config_only, given)
    if code and (opened.folder / files.CUSTOM_GENERATE).is_file():
        raise CheckpointError(
            f"The checkpoint replaces generation with {files.CUSTOM_GENERATE}, which is not "
            "supported. To decode in the usual way, remove that folder from a copy of it."
        )
    dropped = None if config_only else drop  # a plan gives no answers
    opened = carried_over(
        opened, task, scratch / "carried", compatible=compatible, code=code, drop=dropped
    )
    if pooling is not None:
        opened = with_pooling(opened, pooling, scratch / "pooled")
    if opened.unknown_pooling and not config_only:
        raise CheckpointError(
            "The embedder's pooling is unknown, since it is declared where the model came from. "
            f"{opened.unknown_pooling} Or log it with `pooling`, such as 'mean' or 'cls', and with "
            "normalize=True if its vectors should have unit length."
        )
    return opened


def open_base(adapter: Source, given: Any, scratch: Path, config_only: bool, code: bool) -> Source:
    """The base that the user has `given`, or else the one that the adapter names."""
    config = lora_merge.read_config(Checkpoint(adapter.folder))
    named = adapter.base or (config.get("base_model_name_or_path"), config.get("revision"))
    name, commit = named if given is None else (given, None)
    remedy = (
        "It must be within reach wherever the adapter is loaded."
        if adapter.unmerged and given is None
        else "Pass a model URI, a Hub id or a folder as `base`, or set `base_model_name_or_path` "
        f"in {files.ADAPTER_CONFIG}."
    )
    if not name:
        raise CheckpointError(f"The adapter does not name its base model. {remedy}")
    try:
        commit = None if commit and Path(name).exists() else commit
        head, own = (
            lora_merge.HEADS.get(config.get("task_type") or ""),
            tempfile.mkdtemp(dir=scratch),
        )
        base = open_as_it_is(name, Path(own), commit, config_only, code, head)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot open the adapter's base: {error} {remedy}") from None
    if (base.folder / files.ADAPTER_CONFIG).is_file():
        raise CheckpointError(f"The adapter's base, {name}, is itself an adapter. Log it merged.")
    return base


def _merged(
    opened: Source, under: Any, scratch: Path, config_only: bool, given: Settings
) -> Source:
    code = given.trust_remote_code
    adapter = Checkpoint(opened.folder, trust_remote_code=code)
    base = open_base(opened, under, scratch, config_only, code)
    for each in (opened, base):
        each.check_weights()
    (scratch / "merged").mkdir()
    files.copy_files(Checkpoint(base.folder), list(base.included), scratch / "merged")
    checkpoint = base.checkpoint(code)
    lora_merge.merge(adapter, checkpoint, scratch / "merged", given.dtype, config_only=config_only)
    origin = {
        "name": opened.origin["name"],
        "revision": opened.origin["revision"],
        "license": opened.origin["license"] or base.origin["license"],
        "base": "@".join(filter(None, (base.origin["name"], base.origin["revision"]))),
    }
    return replace(
        opened,
        folder=scratch / "merged",
        origin=origin,
        params={name: value for name, value in opened.params.items() if name != "adapter"},
        unchecked={},
        unmerged=False,
        remote_code=base.remote_code,
        included=base.included,
        unknown_pooling=opened.unknown_pooling or base.unknown_pooling,
        lacks_labels=adapter.json("config.json") is None,
    )


def open_as_it_is(
    source: Any,
    scratch: Path,
    revision: str | None,
    config_only: bool,
    code: bool,
    head: Head | None,
) -> Source:
    text = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else None
    on_hub = isinstance(source, str) and text and not is_logged(text) and not Path(text).exists()
    if on_hub and not source.startswith((".", "/", "~")):
        folder = scratch / "checkpoint"
        commit = hub.fetch(source, revision, folder, config_only=config_only, code=code, head=head)
        return Source(folder, origin_of(source, commit, folder), address=(source, commit))
    if revision is not None:
        raise SettingsError("`revision` applies only to a Hub id. Leave it out for this source.")
    if text is None:
        return from_memory(source, scratch, head, config_only=config_only)
    if is_logged(text):
        logged = LoggedModel(text, scratch)
        opened = _from_logged(logged, scratch, config_only, code, head)
        require_consent(opened.remote_code, code)
        return replace(opened, identity=logged.identity, address=(logged.uri, None))
    path = Path(text).absolute()
    files.refuse_gguf(files.listing(path) if path.is_dir() else [path.name])
    if config_only and path.is_file():
        shutil.copyfile(path, scratch / "config.json")
        return Source(scratch, {})
    if not path.is_dir():
        raise CheckpointError(f"There is no folder {text}.")
    commit = path.name if path.parent.name == "snapshots" else None
    name = path.parents[1].name.removeprefix("models--").replace("--", "/") if commit else path.name
    return Source(path, origin_of(name, commit, path), address=(str(path), None))


def _from_logged(
    logged: LoggedModel, scratch: Path, config_only: bool, code: bool, head: Head | None
) -> Source:
    if FLAVOR in logged.flavors and not config_only:
        return stored_source(logged.fetch(CHECKPOINT))
    if FLAVOR in logged.flavors:
        folder = logged.fetch(f"{CHECKPOINT}/{MANIFEST}").parent
        names = (manifest := Manifest.read(folder)).files
        small = files.small_files(names, config_only=True, code=True)
        drafts = (name.removeprefix(f"{DRAFT}/") for name in names if name.startswith(f"{DRAFT}/"))
        small += (f"{DRAFT}/{n}" for n in files.small_files(drafts, config_only=True, code=True))
        for name in {*small, *manifest.included, *files.matching(names, _ALSO_PLANNED_FROM)}:
            logged.fetch(f"{CHECKPOINT}/{name}")
        return stored_source(folder, verify=False)
    if "transformers" in logged.flavors:
        return from_transformers_flavor(logged, scratch / "converted", config_only, code, head)
    if "sentence_transformers" in logged.flavors:
        return from_sentence_flavor(logged)
    raise CheckpointError(
        f"This model has the flavors {list(logged.flavors)}, and none of {FLAVOR}, transformers "
        "and sentence_transformers."
    )
