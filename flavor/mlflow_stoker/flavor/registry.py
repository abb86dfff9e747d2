"""Registering a logged model, with the facts that someone who browses the registry needs."""

import json
import os
import re
from functools import partial
from typing import Any

import mlflow
from mlflow.entities.model_registry import ModelVersion

from ..errors import SettingsError, describe
from ..logs import logger
from ..mlflow_compat import patches
from ..resolve.manifest import CONSENT, FLAVOR
from ..resolve.resolver import Resolver
from ..resolve.source import Source
from .entrypoint import has_entrypoint, packs_environment
from .plan import plan


def register_model(
    model_uri: str | os.PathLike[str],
    name: str,
    *,
    alias: str | None = None,
    gpus: str | None = None,
    trust_remote_code: bool | None = None,
) -> ModelVersion:
    """Make a new version of `name`, tag it, attach its memory plan, and point `alias` at it.

    The plan is for this host, or for the GPUs that `gpus` describes, such as "4xT4". A model
    that runs code of its own gets one only with `trust_remote_code`. In Unity Catalog, one that
    was logged with `entrypoint=True` is packed with this environment.
    """
    check_name(name)
    check_alias(alias)
    uri, tags, description = describe_version(model_uri, gpus, trust_remote_code)
    version = create_version(uri, name)
    annotate_version(name, version, tags, description, alias)
    return mlflow.MlflowClient().get_model_version(name, version)


def create_version(uri: str, name: str, tags: dict[str, Any] | None = None) -> str:
    with Resolver() as resolver:
        logged = resolver.locate(uri)
        if not (has_entrypoint(logged.model) and packs_environment()):
            return mlflow.register_model(uri, name, tags=tags).version
        folder = str(logged.folder)
        if logged.is_remote:
            folder = mlflow.artifacts.download_artifacts(uri, dst_path=str(resolver.new_folder()))
        try:
            return patches.register_with_environment(uri, name, folder, tags)
        except ValueError as error:  # it was logged in another environment
            raise SettingsError(f"{error}\nLog it again here, with entrypoint=True.") from None


def annotate_version(
    name: str, version: str, tags: dict[str, str], description: str, alias: str | None
) -> None:
    """The version exists and works without its tags, and a caller who saw an error would make
    another. In Unity Catalog, tagging is a privilege of its own."""
    client = mlflow.MlflowClient()
    calls = {
        f"tag {key}": partial(client.set_model_version_tag, name, version, key, value)
        for key, value in tags.items()
    } | {"description": partial(client.update_model_version, name, version, description)}
    refused = {}
    for what, call in calls.items():
        try:
            call()
        except mlflow.MlflowException as error:
            refused[what] = describe(error)
    if refused:
        logger.warning(
            "Version %s of %s is registered, but without its %s. %s",
            version,
            name,
            ", ".join(refused),
            next(iter(refused.values())),
        )
    if alias:  # last of all, since a deployment may follow it at once
        client.set_registered_model_alias(name, alias, version)


def check_name(name: str) -> None:
    """MLflow would refuse it only after the model had been logged."""
    if mlflow.get_registry_uri().startswith("databricks-uc"):
        # MLflow takes a missing catalog and schema from the Spark session.
        pattern = r"[^\s./]{1,255}(\.[^\s./]{1,255}){0,2}"
        rule = "In Unity Catalog a name is catalog.schema.model, with no spaces or '/'"
    else:
        pattern = r"(?!\s*$|\.$|\.\.)[^/:]{1,256}"
        rule = "A name has 1 to 256 characters, no '/' or ':', and does not begin with '..'"
    if not (isinstance(name, str) and re.fullmatch(pattern, name)):
        raise SettingsError(f"{name!r:.300} cannot name a registered model. {rule}.")


def check_alias(alias: str | None) -> None:
    """MLflow would refuse it only after the version had been made."""
    if alias is not None and not re.fullmatch(r"(?!(?i:latest|v\d+)$)[\w-]{1,255}", alias):
        raise SettingsError(
            f"{alias!r} cannot be an alias. Use letters, digits, '-' and '_'; MLflow reserves "
            "'latest' and names such as 'v1'."
        )


def name_parent(source: Source) -> dict[str, str]:
    """The logged model that a new one is made from. A path or a store's address may be private."""
    uri, model_id = source.address[0] if source.address else "", source.identity.model_id
    if not uri.startswith(("models:/", "runs:/")):
        uri = f"models:/{model_id}" if model_id else ""
    return {key: value for key, value in (("parent", uri), ("parent_model_id", model_id)) if value}


def describe_version(
    model_uri: str | os.PathLike[str], gpus: str | None, consent: bool | None
) -> tuple[str, dict[str, str], str]:
    """A fixed URI, the tags and the description. Unity Catalog allows no dots in a tag's key."""
    with Resolver() as resolver:
        logged = resolver.locate(model_uri)
    flavor = logged.flavors[FLAVOR]
    facts: dict[str, Any] = {
        "source": flavor["source"]["name"],
        **{key: flavor["source"].get(key) for key in ("revision", "license", "base")},
        **{key: flavor.get(key) for key in ("parent", "parent_model_id")},
        "task": flavor["task"],
        "size_bytes": logged.model.model_size_bytes,
        "quantization": flavor["quantization"],
    }
    try:
        planned = plan(logged.uri, gpus=gpus, trust_remote_code=consent)
    except SettingsError as error:  # its settings name devices that this host lacks, or it has code
        if gpus is not None:
            raise
        flag = "--trust-remote-code" if CONSENT in str(error) else "--gpus"
        description = f"No memory plan: register it with `{flag}` to get one. {error}"
        logger.warning("%s", description)
    else:
        summary = {
            "fits": planned.fits,
            "dtype": planned.dtype,
            "max_context": planned.max_context,
            "kv_tokens": planned.kv_tokens,
            "weights": sum(device.weights for device in planned.devices),
            "total": sum(device.total for device in planned.devices),
            "devices": len(planned.devices),
        }
        facts["plan"] = json.dumps(summary)
        description = (
            f"Memory plan for {gpus or 'the host that registered it'}:\n\n```\n{planned}\n```"
        )
    tags = {f"stoker_{key}": str(value) for key, value in facts.items() if value is not None}
    return logged.uri, tags, description
