"""What `get`, `list` and `stoker status` say about deployments."""

from dataclasses import asdict
from typing import Any

from ...errors import DeploymentError
from .access import Access, key_problem
from .launch import is_running
from .state import Copy, Folder, NoSuchDeployment, Release, home, read_json


def describe(name: str) -> dict[str, Any]:
    folder = Folder.named(name)
    record, running = folder.read(), is_running(folder)
    current, previous = record.current, record.previous
    following = folder.follow.exists()
    findings = (read_json(folder.aliases) if following else None) or {}
    return {
        "name": name,
        "flavor": "stoker",
        "status": record.status if running else "stopped",
        "url": record.url,
        "model_uri": current and current.listed("model_uri"),
        "requested_uri": current and current.listed("requested_uri"),
        "previous_uri": previous and previous.listed("model_uri"),
        "task": current and current.listed("task"),
        "models": [_model(copy, current, findings) for copy in current.copies] if current else [],
        "follow_alias": following,
        "settings": current.settings if current else {},
        "pid": record.pid if running else None,
        "supervisor_pid": record.supervisor_pid if running else None,
        "restarts": record.restarts,
        "error": record.error or key_problem(folder, Access.read(folder)),
        "log": str(folder.log),
    }


def _model(copy: Copy, release: Release, findings: dict[str, Any]) -> dict[str, Any]:
    base = copy.base or release.models[0].identity.registered_name or release.models[0].model_uri
    refusal = findings.get("refused", {}).get(copy.requested_uri)
    refused = (
        None if not refusal or copy.is_of(refusal["uri"], refusal.get("uuid")) else refusal["error"]
    )
    return {
        "name": copy.name or copy.identity.registered_name,
        "task": copy.task,
        "parent": base if copy in release.adapters else None,
        "model_uri": copy.model_uri,
        "requested_uri": copy.requested_uri,
        **asdict(copy.identity),
        "alias_error": findings.get("unanswered", {}).get(copy.requested_uri, refused),
    }


def describe_all() -> list[dict[str, Any]]:
    found = []
    for name in sorted(path.parent.name for path in home().glob("*/deployment.json")):
        try:
            found.append(describe(name))
        except NoSuchDeployment:
            continue  # deleted meanwhile
        except DeploymentError as error:
            found.append({"name": name, "status": "unreadable", "error": str(error)})
    return found
