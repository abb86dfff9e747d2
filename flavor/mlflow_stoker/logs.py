"""The log and the progress bars."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

# A child of MLflow's logger: it shares that handler, and obeys MLFLOW_LOGGING_LEVEL.
logger = logging.getLogger("mlflow.stoker")
PROGRESS_DELAY = 2  # seconds


@contextmanager
def phase(what: str) -> Iterator[None]:
    """Log the start of a slow step, and how long it took."""
    logger.info("%s ...", what)
    start = time.perf_counter()
    yield
    logger.info("%s: done in %.1f s", what, time.perf_counter() - start)


def _in_notebook() -> bool:
    """Libraries import ipykernel outside notebooks too."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def progress(
    total: int, description: str, unit: str, *, quiet: bool = False, **options: Any
) -> tqdm:
    """A bar that appears in terminals and notebooks once the work has lasted a while."""
    watched = not quiet and (_in_notebook() or sys.stderr.isatty())
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        delay=PROGRESS_DELAY,
        disable=not watched,
        **options,
    )
