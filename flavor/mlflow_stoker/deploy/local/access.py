"""Who may call a deployment. It changes with no new worker, which reads it for each request."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Self

from ...server.keys import Keys
from ...server.policy import Policy, is_loopback
from .state import Folder, read_json, write_json


@dataclass(frozen=True)
class Access:
    keyed: bool  # kept apart from the keys, so that losing those opens nothing
    hosts: list[str] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Folder, otherwise: Self | None = None) -> Self:
        """Where no file says, only a deployment on loopback may be open."""
        try:
            stored = read_json(folder.access)
            access = otherwise if stored is None else cls(**stored)
        except (ValueError, TypeError):
            access = cls(keyed=True)
        access = access or cls(keyed=not is_loopback(folder.read().host))
        return cls(access.keyed or folder.api_key.exists(), access.hosts, access.origins)

    def write(self, folder: Folder, keys: Sequence[str]) -> None:
        """With no `keys`, those that it has stay. At no point between is it wrongly open."""
        if keys:
            folder.write_keys(keys)
        write_json(folder.access, asdict(self))
        if not self.keyed:
            folder.api_key.unlink(missing_ok=True)


def key_problem(folder: Folder, access: Access) -> str | None:
    if not access.keyed or folder.keys():
        return None
    return (
        f"{folder.path.name!r} lets nobody in, since {folder.api_key} has no key. Deploy it with "
        "--api-key or --api-key-file, or with --no-api-key (-C no_api_key=true) for an open server."
    )


def live_policy(folder: Folder) -> Callable[[], Policy]:
    host, keys, access = folder.read().host, Keys(file=folder.api_key), Access.read(folder)
    policy_at = lru_cache(1)(Policy.at)  # it may look the host's name up

    def policy() -> Policy:
        nonlocal access
        access = Access.read(folder, access)
        return policy_at(host, keys if access.keyed else None, (*access.hosts,), (*access.origins,))

    return policy
