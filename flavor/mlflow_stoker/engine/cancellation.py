"""Lets a server cancel calls that are made deep inside code that it does not control."""

import threading
from collections.abc import Callable
from contextvars import ContextVar


class CancelScope:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], None]] | None = []  # None once cancelled

    def watch(self, callback: Callable[[], None]) -> None:
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return
        callback()

    def cancel(self) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks or [], None
        for callback in callbacks:
            callback()


# `asyncio.to_thread` carries this into the thread on which MLflow runs `predict`.
current_scope: ContextVar[CancelScope | None] = ContextVar("stoker_scope", default=None)
