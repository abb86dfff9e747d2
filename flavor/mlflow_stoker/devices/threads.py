"""The OpenMP thread pool of the calling thread, which torch's operators and our kernels share.

Two pools would fight: each keeps spinning on the cores for a while after its work ends.
"""

import ctypes
import functools
from pathlib import Path

import torch

from .cgroups import cpu_limit

_SOFT_PAUSE = 1


@functools.cache
def _symbol(name: str) -> "ctypes._NamedFuncPointer | None":
    """A function of the OpenMP or MKL library that torch is linked to, if it has that one."""
    for path in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        return getattr(ctypes.CDLL(str(path)), name, None)
    return None


def openmp_fork() -> int | None:
    """The address of the function that runs work on the pool. GNU's and LLVM's both have it."""
    fork = _symbol("GOMP_parallel")
    return None if fork is None else ctypes.cast(fork, ctypes.c_void_p).value


def usable_threads() -> int:
    """torch counts the host's cores, of which a container may be allowed only a few."""
    return min(torch.get_num_threads(), cpu_limit())


def respect_cpu_limit() -> None:
    """Hold torch's operators to `usable_threads` too, for the calling thread alone."""
    if (count := usable_threads()) < torch.get_num_threads():
        for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local"):
            if limit := _symbol(name):
                limit(count)


def retire_openmp_threads() -> None:
    """End the calling thread's workers. They start again if it needs them.

    Once the workers of all threads outnumber the cores, GNU OpenMP puts them to sleep between
    calls, and waking them slows decoding. A forked child would also wait for ever on this thread's.
    """
    if (pause := _symbol("omp_pause_resource_all")) and not _symbol("__kmpc_fork_call"):
        pause(_SOFT_PAUSE)
