"""The memory and the threads that all callers share for preparing rows.

Decoding media, tokenizing long text and compiling grammars take many times the size of their
input. They run on one thread for each core, so callers in any number add no memory, and a caller
whose time is up leaves at once.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from typing import TypeVar

from .cancellation import raise_if_stopped
from .devices.cgroups import container_headroom, cpu_limit

T = TypeVar("T")

_TRIVIAL = 2**20  # bytes. Such work stays on its caller's thread
_PER_THREAD = 2**25  # bytes that a thread may use without asking, so small work passes large
_SHARED = 2**30
_POLL = 0.05  # seconds between looks at the deadline

_admitted: ContextVar[bool] = ContextVar("stoker_admitted", default=False)


class _Budget:
    def __init__(self) -> None:
        threads = max(2, min(os.cpu_count() or 1, cpu_limit()))
        self.pool = ThreadPoolExecutor(threads, "stoker-prepare")
        self._total = min([_SHARED, *(free // 4 for free in container_headroom())])
        self._used = 0
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()

    def acquire(self, nbytes: int) -> None:
        """In order of arrival. Work that is larger than the whole budget runs alone."""
        with self._changed:
            self._queue.append(ticket := object())
            try:
                while self._queue[0] is not ticket or 0 < self._used > self._total - nbytes:
                    self._changed.wait(_POLL)
                    raise_if_stopped()
                self._used += nbytes
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def release(self, nbytes: int) -> None:
        with self._changed:
            self._used -= nbytes
            self._changed.notify_all()


def _reset() -> None:
    global _budget
    _budget = _Budget()


_budget = _Budget()
os.register_at_fork(after_in_child=_reset)  # a child has none of its parent's threads


def run_within_budget(nbytes: int, work: Callable[[], T]) -> T:
    """`nbytes` is about the most that `work` holds at once. If it is long, it should call
    `raise_if_stopped` as it goes, and leave the interpreter's lock free."""
    raise_if_stopped()
    if nbytes <= _TRIVIAL or _admitted.get():
        return work()
    budget, context = _budget, copy_context()
    context.run(_admitted.set, True)
    if shared := nbytes > _PER_THREAD:
        budget.acquire(nbytes)
    future = budget.pool.submit(context.run, work)
    if shared:
        future.add_done_callback(lambda _: budget.release(nbytes))
    try:
        while not wait([future], _POLL).done:
            raise_if_stopped()
        return future.result()
    finally:
        future.cancel()
        del future  # or an error's traceback would keep it, and all that `work` holds, in a cycle
