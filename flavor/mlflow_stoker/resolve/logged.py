"""Reaches logged models by URI. A local one is read without importing MLflow."""

import errno
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import yaml

from ..errors import CheckpointError, describe
from ..identity import Identity
from ..imports import importing
from ..logs import logger, quiet_libraries
from . import checksums, files
from .manifest import CHECKPOINT, CONSENT, DRAFT, FLAVOR, MANIFEST, Manifest

if TYPE_CHECKING:
    from mlflow.models import Model

    from .downloads import Entry

_FULL = errno.ENOSPC, errno.EDQUOT
_YAML = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ALSO_PLANNED_FROM = (
    *("*/config.json", "*/*.py", files.ADAPTER_WEIGHTS[0], "adapters/*/*"),
    *("compiled/spec.json", f"{DRAFT}/compiled/spec.json"),
)
_CLIENTS = {  # by a store's scheme: the module that MLflow imports to reach it, and what to install
    **dict.fromkeys(("s3", "r2", "b2"), ("boto3", "boto3")),
    "gs": ("google.cloud.storage", "google-cloud-storage"),
    "wasbs": ("azure.storage.blob", "azure-storage-blob"),
    "abfss": ("azure.storage.filedatalake", "azure-storage-file-datalake azure-identity"),
}


def require_client(location: str) -> None:
    """MLflow imports it only as it moves the first file."""
    if client := _CLIENTS.get(scheme := urlparse(location).scheme):
        try:
            import_module(client[0])
        except ImportError:
            raise CheckpointError(
                f"The artifact store is at {scheme}://, and the library that reaches it is not "
                f"installed. Run `pip install {client[1]}`."
            ) from None


def is_logged(source: str) -> bool:
    return Path(source, "MLmodel").is_file() or (":/" in source and not Path(source).exists())


class LoggedModel:
    """An alias is resolved once, and a model on a local disk is used where it lies. What is
    fetched of a registry's version comes through the download cache, and lasts until `close`."""

    is_checked = False  # whether the weights have been compared with their checksums
    _opened: "Entry | None" = None

    def __init__(self, uri: str, scratch: Path) -> None:
        self._given = self._location = uri
        with self._reading():
            with importing():  # of MLflow and its store
                self.uri, location = _resolve(uri)
            self._location = location
            # In models:/ID/FILE, MLflow would read the id as a name and the file as a stage.
            by_id = self.uri.startswith("models:/") and self.uri.count("/") == 1
            self._root = location if by_id else self.uri
            parts = urlparse(location)
            local = url2pathname(parts.path) if parts.scheme == "file" else location
            self.is_remote = not Path(local, "MLmodel").is_file()
            if self.is_remote and ":/" not in self.uri:
                raise CheckpointError(
                    f"Cannot read the model {uri}: there is no MLmodel file there. A Hub id or a "
                    "checkpoint must be logged first, with `log_model` or `stoker log`."
                )
            self.folder = scratch if self.is_remote else Path(local)
        with self._reading(Exception):  # what is raised depends on how the file is damaged
            self._text = self.fetch("MLmodel", fresh=True).read_bytes()
            self._content = yaml.load(self._text, _YAML)
            self.flavors: dict[str, Any] = dict(self._content.get("flavors") or {})
            ours = self.flavors.get(FLAVOR, {})
            ours.get("settings", {}).pop(CONSENT, None)  # a model cannot vouch for itself
        self.uuid: str | None = self._content.get("model_uuid")
        # The copy in a container says which version it was made from.
        copied = None if ":/" in self.uri else ours.get("registered_as")
        self.identity = Identity.of(str(copied or self.uri), self.uuid)

    @cached_property
    def model(self) -> "Model":
        """MLmodel as MLflow reads it, with its signature."""
        from mlflow.models import Model

        with self._reading(Exception):
            return Model.from_dict(self._content)

    def fetch(self, name: str, *, fresh: bool = False) -> Path:
        """One file or folder of the model. `fresh` is for those that MLflow may rewrite."""
        size = 0 if fresh else self._content.get("model_size_bytes")
        return self._bring([name], size if isinstance(size, int) else 0, fresh)[0] / name

    def fetch_manifest(self) -> Manifest:
        folder, _ = self._bring([f"{CHECKPOINT}/{MANIFEST}"])
        with self._forgetting_damage():
            return Manifest.read(folder / CHECKPOINT)

    def fetch_checkpoint(self, config_only: bool = False) -> Path:
        """With `config_only`, just the files that a plan reads."""
        if not (config_only or self._entry):
            return self.fetch(CHECKPOINT)
        manifest = self.fetch_manifest()
        names = [f"{CHECKPOINT}/{name}" for name in _list_planned_from(manifest)]
        size = 0 if config_only else sum(manifest.files.values())
        root, found = self._bring(names if config_only else [CHECKPOINT], size)
        if found:  # before the cache keeps what the store or the network has damaged
            with self._forgetting_damage():
                if not config_only:
                    manifest.verify(root / CHECKPOINT)
                for name, logged in (manifest.checksums or {}).items():
                    if found.get(f"{CHECKPOINT}/{name}", logged) != logged:
                        raise checksums.damage_error(name)
            self.is_checked = not config_only and manifest.checksums is not None
        return root / CHECKPOINT

    def place(self, fetched: Path, target: Path) -> None:
        """Gives `target` what was fetched, which is moved if it is a download of our own."""
        if self.is_remote and fetched.is_relative_to(self.folder):
            fetched.replace(target)
        else:
            shutil.copytree(fetched, target)

    def close(self) -> None:
        """Lets the cache remove the files."""
        if self._opened:
            self._opened.close()

    @cached_property
    def _entry(self) -> "Entry | None":
        """The registry and the store have been asked by now, so a right that was revoked is not
        bypassed. MLmodel tells apart two models that were given the same place."""
        if not (self.is_remote and re.fullmatch(r"models:/[^/]+(/\d+)?", self.uri)):
            return None
        import mlflow

        from .downloads import Entry, read_bound

        if (bound := read_bound()) == 0:
            return None
        name, _, version = self.uri.removeprefix("models:/").partition("/")
        with self._reading():
            made = version and mlflow.MlflowClient().get_model_version(name, version)
        stores = mlflow.get_tracking_uri(), mlflow.get_registry_uri(), self._location
        key = repr((*stores, self.uri, made and made.creation_timestamp, self._text))
        with self._doing_without_cache():
            self._opened = Entry(hashlib.sha256(key.encode()).hexdigest()[:32], bound)
        return self._opened

    def _bring(
        self, names: list[str], size: int = 0, fresh: bool = False
    ) -> tuple[Path, checksums.Checksums]:
        """The folder that has them all, and if that is the cache's, their checksums."""
        for name in names:
            files.require_inside(self.folder, self.folder / name)
        if not fresh and (entry := self._entry):
            with self._doing_without_cache():
                return entry.folder, entry.fetch(names, self._download, size)
        for name in names if self.is_remote else ():
            self._download(name, self.folder)
        return self.folder, {}

    def _download(self, name: str, folder: Path) -> None:
        with self._reading(), quiet_libraries():
            import mlflow

            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as partial:
                uri = f"{self._root}/{name}"
                fetched = mlflow.artifacts.download_artifacts(uri, dst_path=partial)
                shutil.rmtree(path, ignore_errors=True)  # single files of it may be there
                Path(fetched).replace(path)

    @contextmanager
    def _doing_without_cache(self) -> Iterator[None]:
        """Any failure but a full disk is the store's, and would only happen again."""
        try:
            yield
        except (OSError, CheckpointError) as error:
            text = str(error.__cause__ or error)
            full = [cause for cause in map(os.strerror, _FULL) if cause in text]
            if isinstance(error, CheckpointError) and not full:
                raise
            cause = full[0] if full else error
            logger.info("The download cache will not keep %s: %s.", self.uri, cause)
            self._entry = None

    @contextmanager
    def _forgetting_damage(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            if self._entry:
                self._entry.forget()
            raise

    @contextmanager
    def _reading(self, *also: type[Exception]) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            of_mlflow = getattr(sys.modules.get("mlflow"), "MlflowException", OSError)
            if not isinstance(error, (of_mlflow, OSError, ImportError, *also)):
                raise
            if isinstance(error, ImportError) or "ModuleNotFoundError" in str(error):
                require_client(self._location)
            raise CheckpointError(
                f"Cannot read the model {self._given}: {describe(error)}{_name_store(self._given)}"
            ) from error


def _list_planned_from(manifest: Manifest) -> set[str]:
    names = {MANIFEST, *manifest.included, *files.select(manifest.files, _ALSO_PLANNED_FROM)}
    for prefix in ("", f"{DRAFT}/"):
        within = (name.removeprefix(prefix) for name in manifest.files if name.startswith(prefix))
        names |= {prefix + name for name in files.list_small_files(within, True, code=True)}
    return names


def _name_store(uri: str) -> str:
    """By default MLflow has a store in each folder. A server's address may hold a password."""
    if not uri.startswith(("models:/", "runs:/")):
        return ""
    import mlflow

    if (store := mlflow.get_tracking_uri()).startswith("sqlite:"):
        return f" It was looked for in {store}; MLFLOW_TRACKING_URI chooses another store."
    return ""


def _resolve(uri: str) -> tuple[str, str]:
    """A URI that will not move, and where its files are stored, if that is known."""
    uri = uri.rstrip("/") if ":/" in uri else str(Path(uri).expanduser().absolute())
    if not uri.startswith("models:/") or uri.startswith("models://"):
        return uri, uri
    import mlflow

    client, reference = mlflow.MlflowClient(), uri.removeprefix("models:/")
    name, _, version = reference.partition("/")
    if "@" in name and not version:
        name, _, alias = reference.rpartition("@")
        version = str(client.get_model_version_by_alias(name, alias).version)
    elif not version:
        return uri, client.get_logged_model(name).artifact_location
    if not version.isdigit():  # "latest", or a stage
        newest = client.get_registered_model(name).latest_versions or []
        stage = version.lower()
        found = [int(v.version) for v in newest if stage in ("latest", v.current_stage.lower())]
        if not found:
            return uri, uri
        version = str(max(found))
    return f"models:/{name}/{version}", client.get_model_version_download_uri(name, version)
