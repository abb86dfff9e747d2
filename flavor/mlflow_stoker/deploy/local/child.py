"""The supervisor's handle on one worker process."""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from .state import Folder, Release


class Child:
    """They talk in JSON messages. A worker drains and exits when the channel closes, so it cannot
    outlive its supervisor."""

    def __init__(
        self, folder: Folder, release: Release, beside: dict[str, int], listener: int, lock: int
    ) -> None:
        self.memory: dict[str, int] = {}  # planned bytes by device, once it is ready
        self.patience = 0.0  # seconds that it may take to drain
        self._deadline: float | None = None
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno(), listener, lock],
            )
        self.pid = self._process.pid
        self._channel = Connection(ours.detach())
        self.send(folder=str(folder.path), release=asdict(release), beside=beside, fd=listener)

    def send(self, **message: Any) -> None:
        with suppress(OSError):  # it has died, which `receive` or `exit_status` reports
            self._channel.send_bytes(json.dumps(message).encode())

    def give(self, connection: socket.socket) -> None:
        """A client's connection, for it to serve."""
        self.send(connection=True)
        with suppress(OSError):
            send_handle(self._channel, connection.fileno(), self.pid)

    def receive(self, seconds: float) -> dict[str, Any] | None:
        if not self._channel.poll(seconds):
            return None
        try:
            return json.loads(self._channel.recv_bytes())
        except (EOFError, OSError):
            cause = f"Its process ended with status {self._process.wait()}."
            return {"event": "failed", "message": cause}

    def drain(self) -> None:
        self._channel.close()
        self._deadline = time.monotonic() + self.patience

    def kill(self) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()

    def exit_status(self) -> int | None:
        """None while it runs. One that has overstayed its drain is killed."""
        if self._deadline is not None and time.monotonic() > self._deadline:
            self.kill()
        return self._process.poll()
