"""The process that rolls a deployment out when one of its aliases moves.

It makes the same update that a command would, and then ends, to give back the memory of the
libraries that an update imports. The supervisor starts it again.
"""

import errno
import os
import sys
import tempfile
import threading
import time
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import mlflow
import yaml

from ...errors import StokerError, describe
from ...logs import logger
from . import lifecycle
from .state import Folder, read_json, write_json

INTERVAL = 5  # seconds between questions to the registry
_FIRST_RETRY = 60  # seconds after which a version that failed is tried again; then they double
_NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))  # MLflow keeps only the words


class _Version(NamedTuple):
    uri: str
    uuid: str | None  # a registered model that is deleted and made again repeats its numbers


@cache
def _read_uuid(uri: str, created: int) -> str | None:
    """Read once for each time at which such a version was created."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        file = mlflow.artifacts.download_artifacts(f"{uri}/MLmodel", dst_path=scratch)
        return yaml.safe_load(Path(file).read_bytes()).get("model_uuid")


class AliasWatcher:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        found = read_json(folder.aliases) or {}
        self._unanswered: dict[str, str] = found.get("unanswered", {})
        self._refused: dict[str, dict[str, Any]] = found.get("refused", {})

    def check(self) -> bool:
        """True if it tried a rollout, and has left its findings for the next alias watcher."""
        moved = self._find_moved()
        # An adapter may need the base that moved with it, so they are first tried together.
        if moved and not self._roll_out(moved) and len(moved) > 1:
            for alias, version in moved.items():
                self._roll_out({alias: version})
        found = {"unanswered": self._unanswered, "refused": self._refused}
        try:
            write_json(self._folder.aliases, found)
        except OSError:
            return False
        return bool(moved)

    def _find_moved(self) -> dict[str, _Version]:
        """The version that each alias should now bring."""
        current, moved = self._folder.read().current, {}
        for copy in current.copies if current else ():
            if not copy.alias or not (version := self._resolve(copy.requested_uri, *copy.alias)):
                continue
            refusal = self._refused.get(copy.requested_uri)
            if refusal and _Version(refusal["uri"], refusal.get("uuid", version.uuid)) != version:
                del self._refused[copy.requested_uri]
                refusal = None
            if not copy.is_of(*version) and (not refusal or time.time() >= refusal["retry_at"]):
                moved[copy.requested_uri] = version
        return moved

    def _resolve(self, requested: str, name: str, alias: str) -> _Version | None:
        try:
            found = mlflow.MlflowClient().get_model_version_by_alias(name, alias)
        except Exception as error:  # each kind of store has its own
            problem = f"The registry did not resolve {requested}. {describe(error)}"
            if requested not in self._unanswered:
                logger.warning("%s", problem)
            self._unanswered[requested] = problem
            return None
        self._unanswered.pop(requested, None)
        uri = f"models:/{name}/{found.version}"
        try:
            return _Version(uri, _read_uuid(uri, found.creation_timestamp))
        except Exception:  # if the number is a new one, its rollout will say why
            return _Version(uri, None)

    def _roll_out(self, moved: dict[str, _Version]) -> bool:
        logger.info("Following %s.", ", ".join(f"{a} to {v.uri}" for a, v in moved.items()))
        try:
            lifecycle.follow(self._folder, moved.keys())
        except Exception as error:
            problem = str(error) if isinstance(error, StokerError) else describe(error)
            logger.error("%s", problem)
            if len(moved) == 1:
                ((alias, (uri, uuid)),) = moved.items()
                # Only a fault of the version itself is a reason to wait longer.
                again = alias in self._refused and not any(words in problem for words in _NO_ROOM)
                wait = 2 * self._refused[alias]["wait"] if again else _FIRST_RETRY
                if uri not in problem:
                    problem = f"{uri} was not deployed. {problem}"
                refusal = {"uri": uri, "uuid": uuid, "error": problem, "wait": wait}
                self._refused[alias] = refusal | {"retry_at": time.time() + wait}
            return False
        for alias in moved:
            self._refused.pop(alias, None)
        return True


def _exit_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    # MLflow would retry in silence for minutes, and the next check is only seconds away.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    watcher = AliasWatcher(Folder(Path(sys.argv[1])))
    while not watcher.check():
        time.sleep(INTERVAL)
