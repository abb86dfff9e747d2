"""A rank's process. It is tied to its parent before the slow imports."""

import ctypes
import os
import signal
import sys
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def main(parent: int, orders: int, pulse: int) -> None:
    if sys.platform == "linux":  # the kernel ends even a process that is stopped or stuck
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == parent:
        from .worker import work

        work(Connection(orders), Connection(pulse))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
