"""The listening socket. This module is quick to import."""

import os
import socket
import sys
from contextlib import suppress

from ..errors import SettingsError

_OPEN_FILES = 2**16


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise SettingsError(f"Cannot listen on {host}:{port}: {reason}. Try another.") from None
    # Connections inherit this. Without it a response's body waits for the client's delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def allow_many_connections() -> None:
    """Each takes a file descriptor, and the usual soft limit of 1,024 is less than a full queue."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):  # the system has a lower limit of its own
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
