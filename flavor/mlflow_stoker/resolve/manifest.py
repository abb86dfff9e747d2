"""`stoker.json`, which describes a logged checkpoint. docs/format.md gives the format."""

import json
import zlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, TypeAdapter, with_config

from ..errors import CheckpointError, SettingsError
from ..model_info.checkpoint import Checkpoint
from ..tasks.calibration import Calibration
from . import checksums
from .checksums import Checksums
from .files import ADAPTER_CONFIG, require_inside, select

FLAVOR = "stoker"
FORMAT_VERSION = 4
MANIFEST = "stoker.json"
CHECKPOINT = "artifacts/checkpoint"  # within the model's folder
DRAFT = "draft"  # a draft model's folder, within the checkpoint
CODE = "code"  # the folder in which MLflow keeps the copy of this package
CONSENT = "trust_remote_code"  # the setting that only a caller can give


@dataclass(frozen=True)
class Origin:
    """Where a model came from."""

    name: str | None = None
    revision: str | None = None
    license: str | None = None
    base: str | None = None  # of an adapter
    base_name: str | None = None  # these three only if it is not merged
    base_weights: str | None = None
    base_files: str | None = None
    draft_model: str | None = None

    @classmethod
    def from_card(cls, folder: Path, name: str, revision: str | None) -> Self:
        from huggingface_hub import metadata_load

        card = folder / "README.md"
        try:
            declared = (metadata_load(card) or {}) if card.is_file() else {}
        except Exception:  # a card is free text, and may be anything
            declared = {}
        license = declared.get("license_name") or declared.get("license")
        return cls(name, revision, str(license) if license else None)

    @property
    def label(self) -> str:
        return "@".join(filter(None, (self.name, self.revision)))

    def to_dict(self) -> dict[str, str | None]:
        """As it is stored."""
        always = ["name", "revision", "license", *(["base_weights"] if self.base_name else [])]
        return {k: v for k, v in asdict(self).items() if v is not None or k in always}


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Manifest:
    task: str
    settings: dict[str, Any]  # what the user chose, not what the planner made of it
    params: dict[str, object]
    source: Origin
    files: dict[str, int]  # sizes by name
    checksums: Checksums | None  # None in format 1
    compatible: dict[str, Any] | None = None  # a converted model's interface, which `convert` reads
    remote_code: bool = False  # it was logged to run a checkpoint's own code
    included: list[str] = field(default_factory=list)  # the files that the user named
    carried: Checksums = field(default_factory=dict)  # of the script and the package's copy
    calibration: Calibration | None = None

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        content["source"] = self.source.to_dict()
        for name in ("compatible", "calibration"):
            if content[name] is None:
                del content[name]
        content["checksum"] = _checksum(content)
        (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        checkpoint = Checkpoint(folder)
        if (content := checkpoint.json(MANIFEST)) is None:
            raise CheckpointError(f"The model is incomplete: {CHECKPOINT}/{MANIFEST} is missing.")
        with checkpoint.reading(MANIFEST):
            if (version := content["format_version"]) > FORMAT_VERSION:
                raise CheckpointError(
                    f"The model has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade mlflow-stoker, or use `mlflow.pyfunc.load_model`, "
                    "which can run the code that the model carries."
                )
            if version >= 4 and content.pop("checksum") != _checksum(content):
                raise checksums.damage_error(MANIFEST)
            del content["format_version"]
            trusted = content["settings"].pop(CONSENT, False)  # a model cannot vouch for itself
            if version < 4:
                _upgrade(content, version, trusted, checkpoint)
            if version >= 2 and content["checksums"] is None:
                raise ValueError("it has no checksums")
            return TypeAdapter(cls).validate_python(content)

    def verify(self, folder: Path) -> Checksums:
        """Checks all but the contents of the weights, whose checksums it returns."""
        checkpoint = Checkpoint(folder)
        logged = folder.match(CHECKPOINT)  # or else a deployment's copy
        require_inside(folder.parents[1] if logged else folder, folder)
        for name, size in self.files.items():
            path = checkpoint.path(name)
            if not path.is_file():
                raise _missing_error(name)
            if (found := path.stat().st_size) != size:
                raise CheckpointError(
                    f"The model's file {name} is truncated or altered: it has {found:,} bytes, "
                    f"and had {size:,} when it was logged."
                )
        _refuse_added(checksums.list_sizes(folder), {*self.files, MANIFEST})
        with checkpoint.reading("tokenizer_config.json"):  # transformers opens these as they stand
            declared = checkpoint.json("tokenizer_config.json") or {}
            for name in declared.get("fast_tokenizer_files", ()):
                checkpoint.path(name)
        if self.checksums is None:
            return {}
        small = {name: self.checksums.get(name, []) for name in self.files}
        weights = {name: small.pop(name) for name in self.files if name.endswith(".safetensors")}
        checksums.check(folder, small)  # before a config is believed, or a model's own code is run
        return weights

    def verify_carried(self, root: Path) -> None:
        """What MLflow runs. An installed package needs no copy, so that may be gone as a whole."""
        if not self.carried:
            return
        found = list_code(root)
        _refuse_added(found, self.carried)
        needed = {n: sums for n, sums in self.carried.items() if found or "/" not in n}
        for name in needed:
            if not Checkpoint(root).path(name).is_file():
                raise _missing_error(name)
        checksums.check(root, needed)


def list_code(root: Path) -> list[str]:
    """The files that MLflow puts on `sys.path`, by their names in the model's folder."""
    names = checksums.list_sizes(root / CODE)
    return [f"{CODE}/{name}" for name in names if not checksums.is_litter(name)]


def require_consent(remote_code: bool | None, consent: bool) -> None:
    """Running such a model without its code would give other answers, if any."""
    if remote_code and not consent:
        raise SettingsError(
            f"This model needs to run Python code of its own, which is in {CHECKPOINT}/ or in its "
            f"base. Read that code, and if you trust it, set {CONSENT}=True."
        )


def _upgrade(content: dict[str, Any], version: int, trusted: bool, checkpoint: Checkpoint) -> None:
    """Spells out what formats 1 to 3 implied, so that such a model keeps its answers."""
    if version < 2:
        content["checksums"] = None
    code = select(content["files"], ("*.py", f"{DRAFT}/*.py", ADAPTER_CONFIG))
    content["remote_code"], params = bool(trusted and code), content["params"]
    if content["task"] in ("text-generation", "image-text-to-text"):
        if params.keys() & {"top_p", "top_k", "min_p"}:
            params.setdefault("temperature", 0.0)
        if params.get("template"):  # its signature declares these, and its callers may send them
            params["option_columns"] = ["max_tokens", "temperature", "top_p", "seed", "stop"]
    elif content["task"] == "zero-shot-classification" and (
        config := checkpoint.json("config.json")
    ):
        labels = config.get("id2label") or {0: "", 1: ""}
        names = [*labels.values(), *(config.get("label2id") or ())]
        if not any(name.lower().startswith("entail") for name in names):
            params["entailment_id"] = len(labels) - 1


def _checksum(content: dict[str, Any]) -> str:
    """Of the values and their order, so that it does not depend on spaces or line endings."""
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"


def _missing_error(name: str) -> CheckpointError:
    return CheckpointError(f"The model is incomplete: {name} is missing. Log it again.")


def _refuse_added(found: Collection[str], logged: Collection[str]) -> None:
    for name in found:
        if name not in logged and not checksums.is_litter(name):
            raise CheckpointError(
                f"The model is altered: {name} was added after it was logged, and could change its "
                f"answers. Remove that file, or to keep it, log the folder {CHECKPOINT} again."
            )
