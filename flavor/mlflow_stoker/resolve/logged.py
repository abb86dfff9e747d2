"""Reaches logged models by URI. A local one is read without importing MLflow."""

import sys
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
from . import files
from .manifest import CHECKPOINT, CONSENT, DRAFT, FLAVOR, MANIFEST, Manifest

if TYPE_CHECKING:
    from mlflow.models import Model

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
    """An alias is resolved once, and a model on a local disk is used where it lies."""

    def __init__(self, uri: str, scratch: Path) -> None:
        self._given = self._location = uri
        with self._reading():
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
            self._content = yaml.load(self.fetch("MLmodel").read_bytes(), _YAML)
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

    def fetch(self, name: str) -> Path:
        """Bring one file or folder of the model to its place under `folder`."""
        files.require_inside(self.folder, path := self.folder / name)
        if self.is_remote:
            import mlflow

            path.parent.mkdir(parents=True, exist_ok=True)
            with self._reading():
                fetched = mlflow.artifacts.download_artifacts(
                    f"{self._root}/{name}", dst_path=str(self.folder / ".fetched")
                )
                Path(fetched).replace(path)
        return path

    def fetch_manifest(self) -> Manifest:
        return Manifest.read(self.fetch(f"{CHECKPOINT}/{MANIFEST}").parent)

    def fetch_checkpoint(self, config_only: bool = False) -> Path:
        """With `config_only`, just the files that a plan reads."""
        if not config_only:
            return self.fetch(CHECKPOINT)
        names = (manifest := self.fetch_manifest()).files
        small: list[str] = []
        for prefix in ("", f"{DRAFT}/"):
            within = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
            small += (prefix + n for n in files.list_small_files(within, config_only, code=True))
        for name in {*small, *manifest.included, *files.select(names, _ALSO_PLANNED_FROM)}:
            self.fetch(f"{CHECKPOINT}/{name}")
        return self.folder / CHECKPOINT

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
