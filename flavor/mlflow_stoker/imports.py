"""Makes large imports quicker."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import diagnose_companions


@contextmanager
def importing(*, freeze: bool = False) -> Iterator[None]:
    """Collecting garbage takes a third of the time of importing torch, and finds next to none.

    A process that is our own may `freeze` what was made, so that no later collection walks it.
    """
    enabled, known = gc.isenabled(), len(sys.modules)
    if enabled:  # or another thread is in here, and may enable it before this line
        gc.disable()
    if freeze:
        atexit.register(gc.freeze)  # with all that is imported later
    try:
        with diagnose_companions():
            yield
    finally:
        if len(sys.modules) > known and (freeze or not gc.get_freeze_count()):
            gc.freeze()
            if not freeze:
                gc.unfreeze()  # into the oldest generation, which is seldom walked
        if enabled:
            gc.enable()
