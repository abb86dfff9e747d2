"""Brings each kind of source to one form: a checkpoint folder, and where it came from."""

import copy
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from ..errors import CheckpointError, SettingsError
from ..logs import logger
from ..runtime.checkpoint import Checkpoint
from ..settings import Settings
from . import adapters, files, hub
from .logged import LoggedModel, is_logged
from .manifest import CHECKPOINT, FLAVOR, MANIFEST, Manifest

_GENERATING = ("text2text-generation", "summarization", "translation", "conversational")
_RENAMED = {"sentiment-analysis": "text-classification"}


@dataclass(frozen=True)
class Source:
    folder: Path
    origin: dict[str, str | None]  # name, revision and license
    task: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # those it was logged with
    params: dict[str, Any] = field(default_factory=dict)
    base: tuple[str, str | None] | None = None  # of an adapter, if not the one that it names


def open_source(
    source: Any, scratch: Path, *, revision: str | None, config_only: bool, given: Settings
) -> Source:
    """`scratch` is an empty folder that outlives the result."""
    code = given.trust_remote_code
    opened = _open(source, scratch, revision, config_only, code)
    if not (opened.folder / files.ADAPTER_CONFIG).is_file():
        return opened
    adapter = Checkpoint(opened.folder, trust_remote_code=code)
    config = adapters.read_config(adapter)
    name, commit = opened.base or (config.get("base_model_name_or_path"), config.get("revision"))
    remedy = f"Set `base_model_name_or_path` in {files.ADAPTER_CONFIG} to a Hub id or a folder."
    if not name:
        raise CheckpointError(f"The adapter does not name its base model. {remedy}")
    for folder in (scratch / "base", scratch / "merged"):
        folder.mkdir()
    try:
        commit = None if Path(name).exists() else commit
        base = _open(name, scratch / "base", commit, config_only, code)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot open the adapter's base: {error} {remedy}") from None
    checkpoint = Checkpoint(base.folder, trust_remote_code=code)
    adapters.merge(adapter, checkpoint, scratch / "merged", given.dtype, config_only=config_only)
    origin = opened.origin | {
        "license": opened.origin["license"] or base.origin["license"],
        "base": "@".join(filter(None, (base.origin["name"], base.origin["revision"]))),
    }
    return replace(opened, folder=scratch / "merged", origin=origin)


def _open(
    source: Any, scratch: Path, revision: str | None, config_only: bool, code: bool
) -> Source:
    text = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else None
    on_hub = isinstance(source, str) and text and not is_logged(text) and not Path(text).exists()
    if on_hub and not source.startswith((".", "/", "~")):
        folder = hub.fetch(
            source, revision, weights=not config_only, config_only=config_only, code=code
        )
        return Source(folder, _origin(source, folder.name, folder))
    if revision is not None:
        raise SettingsError("`revision` applies only to a Hub id. Leave it out for this source.")
    if text is None:
        return _from_memory(source, scratch, config_only=config_only)
    if is_logged(text):
        return _from_logged(LoggedModel(text, scratch), scratch, config_only=config_only, code=code)
    path = Path(text).absolute()
    if config_only and path.is_file():
        shutil.copyfile(path, scratch / "config.json")
        return Source(scratch, {})
    if not path.is_dir():
        raise CheckpointError(f"There is no folder {text}.")
    commit = path.name if path.parent.name == "snapshots" else None
    name = path.parents[1].name.removeprefix("models--").replace("--", "/") if commit else path.name
    return Source(path, _origin(name, commit, path))


def stored_source(folder: Path, *, verify: bool = True) -> Source:
    """The checkpoint folder of a model that was logged with this flavor."""
    manifest = Manifest.read(folder)
    if verify:
        manifest.verify(folder)
    return Source(folder, manifest.source, manifest.task, manifest.settings, manifest.params)


def _origin(name: str, revision: str | None, folder: Path) -> dict[str, str | None]:
    card = folder / "README.md"
    try:
        declared = (huggingface_hub.metadata_load(card) or {}) if card.is_file() else {}
    except Exception:  # a card is free text, and may be anything
        declared = {}
    license = declared.get("license_name") or declared.get("license")
    return {"name": name, "revision": revision, "license": str(license) if license else None}


def _task(name: str | None) -> str | None:
    return (
        "text-generation"
        if name and name.startswith(_GENERATING)
        else _RENAMED.get(name or "", name)
    )


def _from_memory(source: Any, scratch: Path, *, config_only: bool) -> Source:
    if config_only and isinstance(source, transformers.PreTrainedConfig):
        source.save_pretrained(scratch)
        return Source(scratch, {})
    if isinstance(source, transformers.Pipeline):
        model, tokenizer, task = source.model, source.tokenizer, _task(source.task)
        logger.warning(
            "Only the pipeline's model, tokenizer and task are used. If it was given arguments, "
            "such as max_new_tokens or top_k, give them again as settings or params."
        )
    elif isinstance(source, tuple | list) and len(source) == 2:
        (model, tokenizer), task = source, None
    else:
        model = tokenizer = task = None
    if type(model).__module__.startswith("peft."):  # the caller's own model is left as it is
        model = (
            model.get_base_model() if config_only else adapters.merged(copy.deepcopy(model).float())
        )
    if not isinstance(model, transformers.PreTrainedModel) or not hasattr(
        tokenizer, "save_pretrained"
    ):
        raise SettingsError(
            f"A {type(source).__name__} is not a source. Pass a Hub id, a folder, a model URI, a "
            "pipeline, or a (model, tokenizer) pair."
        )
    if config_only:
        described = {**model.config.to_dict(), "architectures": [type(model).__name__]}
        type(model.config).from_dict({**described, "dtype": model.dtype}).save_pretrained(scratch)
    else:
        model.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
    name, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
    commit = _add_companions(name, commit, scratch) if name else None
    name = Path(name).name if Path(name).is_absolute() else name
    return Source(scratch, _origin(name or type(model).__name__, commit, scratch), task)


def _add_companions(name: str, commit: str | None, target: Path) -> str | None:
    """Copy the card and the pooling modules, which a model in memory does not carry, from where it
    was loaded. Returns the commit, if that is the Hub."""
    try:
        local = Path(name).is_dir()
        folder = (
            Path(name)
            if local
            else hub.fetch(name, commit, weights=False, config_only=False, code=False)
        )
    except CheckpointError as error:
        logger.warning(
            "The model's licence, and any pooling that it declares, are unknown: %s", error
        )
        return None
    patterns = [*files.CARD]
    if Checkpoint(target).architecture.endswith(("Model", "ForSequenceClassification")):
        patterns += [*files.SENTENCE_TRANSFORMERS, "[0-9]*_*/*"]
    files.copy_files(Checkpoint(folder), files.matching(files.listing(folder), patterns), target)
    return None if local else folder.name


def _from_logged(logged: LoggedModel, scratch: Path, *, config_only: bool, code: bool) -> Source:
    if FLAVOR in logged.flavors and not config_only:
        return stored_source(logged.fetch(CHECKPOINT))
    if FLAVOR in logged.flavors:
        folder = logged.fetch(f"{CHECKPOINT}/{MANIFEST}").parent
        for name in files.small_files(Manifest.read(folder).files, config_only=True, code=True):
            logged.fetch(f"{CHECKPOINT}/{name}")
        return stored_source(folder, verify=False)
    if "transformers" in logged.flavors:
        return _from_transformers_flavor(logged, scratch / "converted", config_only, code)
    raise CheckpointError(
        f"This model has the flavors {list(logged.flavors)}, and neither {FLAVOR} nor transformers."
    )


def _from_transformers_flavor(
    logged: LoggedModel, target: Path, config_only: bool, code: bool
) -> Source:
    flavor = logged.flavors["transformers"]
    name, commit = flavor.get("source_model_name") or "", flavor.get("source_model_revision")
    task = flavor.get("inference_task") or _task(flavor.get("task"))
    if adapter := flavor.get("peft_adaptor"):
        stored = flavor.get("model_binary")
        base = str(logged.fetch(stored)) if stored else flavor.get("local_base_model_path") or name
        parts = [logged.fetch(adapter)]
        if stored or "local_base_model_path" in flavor:
            parts.append(logged.fetch("components/tokenizer"))
        _link(parts, target)
        origin = _origin(Path(name).name if Path(name).is_dir() else name, None, target)
        return Source(target, origin, task, base=(base, commit))
    if "model_binary" not in flavor:  # it was logged as a reference to the Hub
        folder = hub.fetch(
            name, commit, weights=not config_only, config_only=config_only, code=code
        )
        return Source(folder, _origin(name, folder.name, folder), task)
    _link([logged.fetch(flavor["model_binary"]), logged.fetch("components/tokenizer")], target)
    if name:
        _add_companions(name, commit, target)
    return Source(
        target, _origin(Path(name).name if Path(name).is_dir() else name, commit, target), task
    )


def _link(parts: list[Path], target: Path) -> None:
    target.mkdir()
    for path in (path for part in parts for path in part.iterdir()):
        if not (target / path.name).exists():
            (target / path.name).symlink_to(path.absolute())
