"""Keeps OpenMP's threads from getting in the engine's way."""

import ctypes
import sys

_SOFT_PAUSE = 1


def retire_openmp_team() -> None:
    """End the calling thread's OpenMP workers. They start again if it needs them.

    Each thread that runs torch has workers of its own. Once they outnumber the cores, GNU OpenMP
    puts workers to sleep between operators, and waking them slows decoding by a third.
    """
    if sys.platform == "linux":
        process = ctypes.CDLL(None)
        if hasattr(process, "omp_pause_resource_all") and not hasattr(process, "__kmpc_fork_call"):
            process.omp_pause_resource_all(_SOFT_PAUSE)
