"""What the resolver returns: checkpoint folders, where they came from, and their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ..identity import Identity
from ..model_info.checkpoint import Checkpoint
from ..model_info.compiled import FOLDER, SPEC, find_compiled
from ..settings import Settings
from ..tasks.calibration import Calibration
from . import checksums
from .files import ADAPTER_CONFIG, list_small_files, refuse_reaching_out
from .manifest import DRAFT, Manifest, Origin, require_consent


@dataclass(frozen=True)
class Defaults:
    """What a model was logged with."""

    task: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    params: dict[str, object] = field(default_factory=dict)
    compatible: dict[str, Any] | None = None  # as in the manifest
    included: tuple[str, ...] = ()  # the files that the user named
    calibration: Calibration | None = None


@dataclass(frozen=True)
class Source:
    """One folder, of a whole model or of an adapter."""

    folder: Path
    origin: Origin = field(default_factory=Origin)
    defaults: Defaults = field(default_factory=Defaults)
    identity: Identity = field(default_factory=Identity)
    address: tuple[str, str | None] | None = None  # a URI, id or path, and a commit, that stay put
    base: tuple[str, str | None] | None = None  # of an adapter, if not the one that it names
    remote_code: bool | None = None  # whether it was logged to run its own code; None if unlogged
    # A logged model's weights, which whoever reads them must check: a load does so meanwhile.
    unchecked: checksums.Checksums = field(default_factory=dict)
    is_checked: bool = False  # unless the download cache has just done so
    unknown_pooling: str | None = None  # why an embedder's origin could not be asked for it
    compiled: Path | None = None  # it describes the folder that it lies in, and no edited copy

    @classmethod
    def stored(cls, folder: Path, *, verify: bool = True) -> Self:
        """The checkpoint folder of a model that was logged with this flavor."""
        manifest = Manifest.read(folder)
        settings, included = dict(manifest.settings), tuple(manifest.included)
        if settings.get("draft_model", "none") != "none":
            settings["draft_model"] = str(folder.absolute() / DRAFT)
        kept = manifest.params, manifest.compatible, included, manifest.calibration
        defaults = Defaults(manifest.task, settings, *kept)
        weights = manifest.verify(folder) if verify else {}
        source = cls(
            folder, manifest.source, defaults, remote_code=manifest.remote_code, unchecked=weights
        )
        if SPEC not in (sums := manifest.checksums or {}) or not (folder / SPEC).is_file():
            return source
        if not verify:  # the spec stands for these files, so they must be as they were logged
            described = [SPEC, f"{DRAFT}/{SPEC}", *list_small_files(sums, config_only=True)]
            present = (name for name in described if (folder / name).is_file())
            checksums.check(folder, {name: sums.get(name, []) for name in present})
        return replace(source, compiled=find_compiled(folder))

    @property
    def is_adapter(self) -> bool:
        return (self.folder / ADAPTER_CONFIG).is_file()

    @property
    def is_logged(self) -> bool:
        return self.remote_code is not None

    def checkpoint(self, consent: bool) -> Checkpoint:
        """`consent` is the caller's `trust_remote_code`. A logged model runs as it was logged."""
        require_consent(self.remote_code, consent)
        for folder in () if consent else (self.folder, self.folder / DRAFT):
            refuse_reaching_out(Checkpoint(folder))
        return Checkpoint(
            self.folder,
            trust_remote_code=consent and self.remote_code is not False,
            compiled=self.compiled if self.compiled == self.folder / FOLDER else None,
        )

    def check_weights(self) -> None:
        checksums.check(self.folder, {} if self.is_checked else self.unchecked)


@dataclass(frozen=True)
class Resolved:
    """A model with all that it needs in folders, which last as long as its resolver is open."""

    source: Source  # what the reference named
    base: Source  # the whole model: `source`, unless that is an adapter which stays unmerged
    defaults: Defaults  # those of `source`, over those of `base`
    chosen: Settings  # the caller's, over those of `defaults`
    adapters: Mapping[str, Source] = field(default_factory=dict)  # an unmerged `source` is first
    draft: Source | None = None
    merged: Source | None = None  # the adapter that has just been merged into `base`

    @property
    def is_unmerged(self) -> bool:
        return self.source.is_adapter

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self.base.checkpoint(self.chosen.trust_remote_code)

    @cached_property
    def settings(self) -> Settings:
        """The chosen ones, with a folder for each adapter and for the draft model."""
        values = self.chosen.given()
        if self.adapters:
            values["adapters"] = {name: each.folder for name, each in self.adapters.items()}
        if self.draft:
            values["draft_model"] = self.draft.folder
        return Settings.of(values)
