"""The one form that every kind of source takes: a checkpoint folder, and where it came from."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub

from ..convert.interface import OldInterface
from ..identity import Identity
from ..model_info.checkpoint import Checkpoint
from . import checksums
from .files import ADAPTER_CONFIG, refuse_reaching_out
from .manifest import DRAFT, Manifest, require_consent


@dataclass(frozen=True)
class Source:
    folder: Path
    origin: dict[str, str | None]  # name, revision and license
    task: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # those it was logged with
    params: dict[str, Any] = field(default_factory=dict)
    base: tuple[str, str | None] | None = None  # of an adapter, if not the one that it names
    # A logged model's weights, which whoever reads them must check: a load does so meanwhile.
    unchecked: checksums.Checksums = field(default_factory=dict)
    identity: Identity = field(default_factory=Identity)
    old: OldInterface | None = None  # of a model of an old flavor, until it is carried over
    compatible: OldInterface | None = None  # the one that a converted model keeps
    address: tuple[str, str | None] | None = None  # a URI, id or path, and a commit, that stay put
    unmerged: bool = False  # it is an adapter that was logged with merge=False
    # Once such an adapter has been given its base, `folder` is the base's.
    adapter: "Source | None" = None
    base_name: str | None = None
    fetched_base: "Source | None" = None  # a copy of such an adapter's base, to be used for it
    adapters: "dict[str, Source]" = field(default_factory=dict)  # held beside it, by name
    remote_code: bool | None = None  # whether it was logged to run its own code; None if unlogged
    included: tuple[str, ...] = ()  # the files that the user named when it was logged
    unknown_pooling: str | None = None  # why an embedder's origin could not be asked for it
    lacks_labels: bool = False  # it was merged from an adapter that has no config.json

    def checkpoint(self, consent: bool) -> Checkpoint:
        """`consent` is the caller's `trust_remote_code`. A logged model runs as it was logged."""
        require_consent(self.remote_code, consent)
        for folder in () if consent else (self.folder, self.folder / DRAFT):
            refuse_reaching_out(Checkpoint(folder))
        return Checkpoint(self.folder, trust_remote_code=consent and self.remote_code is not False)

    def check_weights(self) -> None:
        checksums.check(self.folder, self.unchecked)


def stored_source(folder: Path, *, verify: bool = True) -> Source:
    """The checkpoint folder of a model that was logged with this flavor."""
    manifest = Manifest.read(folder)
    settings = dict(manifest.settings)
    if settings.get("draft_model", "none") != "none":
        settings["draft_model"] = str(folder.absolute() / DRAFT)
    source = Source(folder, manifest.source, manifest.task, settings, manifest.params)
    source = replace(
        source,
        unmerged=ADAPTER_CONFIG in manifest.files,
        compatible=manifest.compatible,
        remote_code=manifest.remote_code,
        included=tuple(manifest.included),
    )
    if not verify:
        return source
    manifest.verify(folder)
    if manifest.checksums is None:
        return source
    small = {name: manifest.checksums.get(name, []) for name in manifest.files}
    weights = {name: small.pop(name) for name in manifest.files if name.endswith(".safetensors")}
    checksums.check(folder, small)  # before a config is believed, or a model's own code is run
    return replace(source, unchecked=weights)


def origin_of(name: str, revision: str | None, folder: Path) -> dict[str, str | None]:
    card = folder / "README.md"
    try:
        declared = (huggingface_hub.metadata_load(card) or {}) if card.is_file() else {}
    except Exception:  # a card is free text, and may be anything
        declared = {}
    license = declared.get("license_name") or declared.get("license")
    return {"name": name, "revision": revision, "license": str(license) if license else None}
