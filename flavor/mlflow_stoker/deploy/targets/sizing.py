"""Plans for a machine that is not this one."""

import json
from typing import Any

from ...errors import SettingsError
from ...flavor.plan import plan
from ...planning.hardware import parse_gpus
from ...planning.plan import Plan
from ...resolve.logged import LoggedModel
from ...resolve.manifest import CONSENT, FLAVOR
from ...settings import Settings

_NOT_ARGUMENTS = ("draft_model", "adapters", CONSENT)


def names_gpu(settings: Settings) -> bool:
    return "cuda" in json.dumps([settings.max_memory, settings.device_map])


def resolve_target_settings(logged: LoggedModel, given: Settings) -> Settings:
    """Such a machine gets this model's own files, and cannot be expected to reach any others."""
    flavor = logged.flavors[FLAVOR]
    if flavor.get("unmerged"):
        raise SettingsError(
            f"{logged.uri} was logged with merge=False, and would lack its base there. Merge it "
            f"with `stoker log {logged.uri}`, or log the base with it among its `adapters`."
        )
    if given.draft_model != "none":
        raise SettingsError(
            "The `draft_model` would be out of reach there. Store it in the model, with "
            f"`stoker log {logged.uri} --draft-model SOURCE`, and use the result."
        )
    if given.adapters:
        raise SettingsError(
            "The `adapters` would be out of reach there. Store them in the model, with "
            f"`stoker log {logged.uri} --adapters NAME=SOURCE`, and use the result."
        )
    # A plan finds a stored draft model and adapters by itself, and only the caller can consent.
    stored = {k: v for k, v in flavor["settings"].items() if k not in _NOT_ARGUMENTS}
    return Settings.of(stored | given.given())


def plan_for_target(uri: str, settings: Settings, *, memory: int, gpus: str | None) -> Plan:
    """For a host with `memory` bytes free, and with these GPUs or none, whatever this host has."""
    caps, device_map = settings.max_memory or {}, settings.device_map
    if gpus is None and names_gpu(settings):
        raise SettingsError("Its settings name a GPU. Describe the GPUs with --gpus.")
    if isinstance(caps, int):
        cards = parse_gpus(gpus) if gpus else ()
        caps = dict.fromkeys(["cpu", *(card.name for card in cards)], caps)
    described: dict[str, Any] = {
        "max_memory": caps | {"cpu": min(caps.get("cpu", memory), memory)},
        "device_map": device_map if gpus or isinstance(device_map, dict) else "cpu",
    }
    return plan(uri, gpus=gpus, **settings.given() | described)
