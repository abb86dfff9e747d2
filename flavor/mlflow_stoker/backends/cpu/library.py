"""Finds or builds the compiled library, and runs its kernels on torch's threads."""

import ctypes
import functools
import platform
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...devices.threads import openmp_entry_points, usable_threads
from ...user_cache import open_cache
from .build import INSTRUCTION_SETS, BuildError, build, library_name
from .structs import COMMON_BYTES, INTERFACE, OWN_BYTES, ThreadConfig, Trace

_KERNELS = ("linear", "routed_linear", "norm", "attention", "convolution", "scan", "graph")


class Unavailable(Exception):
    """The message has the cause and the remedy."""


class _Caller(threading.local):
    """Each thread that calls the kernels has a config and a workspace of its own. Pages that
    are never written take no memory."""

    def __init__(self) -> None:
        self._config, self._capacity = ThreadConfig(*openmp_entry_points()), 0

    def config(self, threads: int) -> ThreadConfig:
        if threads > self._capacity:
            self._workspace = np.empty(threads * (OWN_BYTES + COMMON_BYTES) + 64, np.uint8)
            self._config.workspace = -(-self._workspace.ctypes.data // 64) * 64
            self._capacity = threads
        self._config.threads = threads
        return self._config


_caller = _Caller()


class Kernels:
    """Those for one instruction set. A `trace` is told how many tasks each phase has."""

    def __init__(self, library: ctypes.CDLL, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self._run: Callable[..., None] = library.stoker_run
        self.trace = Trace()
        self._addresses = {
            name: library.stoker_kernel(instruction_set.encode(), name.encode())
            for name in _KERNELS
        }
        self.usable = all(self._addresses.values())

    def run(self, name: str, call: ctypes.Structure, *, threads: int = 0) -> None:
        """On all the usable threads, unless it is told how many."""
        config = _caller.config(threads or usable_threads())
        config.trace = self.trace
        self._run(self._addresses[name], ctypes.byref(call), ctypes.byref(config))


def open_library(path: Path) -> list[Kernels]:
    """The kernels that this processor can run, fastest first."""
    library, pointer = ctypes.CDLL(str(path)), ctypes.c_void_p
    if library.stoker_interface() != INTERFACE:
        raise OSError(f"{path} has another version of the interface")
    library.stoker_kernel.argtypes = ctypes.c_char_p, ctypes.c_char_p
    library.stoker_kernel.restype = pointer
    library.stoker_run.argtypes = pointer, pointer, pointer
    library.stoker_run.restype = None
    every = (Kernels(library, name) for name in INSTRUCTION_SETS[platform.machine()])
    return [kernels for kernels in every if kernels.usable]


@functools.cache
def locate() -> Path | Unavailable:
    """The library that came with this copy of the package, or else one that is built from its
    sources into the user's cache."""
    if _opens(own := Path(__file__).with_name(library_name())):
        return own
    try:
        if not _opens(cached := open_cache("kernels") / own.name):
            build(cached)
            open_library(cached)
    except (BuildError, OSError) as error:
        return Unavailable(
            f"its kernels are not built for this machine, and building them failed ({error}). "
            "Install a C compiler, such as gcc, or log the model on a machine like this one"
        )
    return cached


def _opens(path: Path) -> bool:
    try:
        open_library(path)
    except OSError:  # it is absent, or was built for another C library
        return False
    return True


def load() -> list[Kernels]:
    if isinstance(found := locate(), Unavailable):
        raise Unavailable(*found.args)
    if not (usable := open_library(found)):
        raise Unavailable("its kernels need a processor with AVX2, AVX-512 or NEON")
    return usable
