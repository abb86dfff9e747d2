"""Spark's Python daemon, with a record of each load, injected faults, and a worker that can die.

It imports the package before it forks, which also spares each worker doing so.
"""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import torch
from pyspark import TaskContext, daemon

from mlflow_stoker.api.scorer import Engines, Scorer
from tests.support import faults, preloaded  # noqa: F401

FOLDER = Path(os.environ["SPARK_TEST_FOLDER"])
load, score = Engines.__init__, Scorer.score


def recorded_load(self, *arguments):
    load(self, *arguments)
    record = {
        "pid": os.getpid(),
        "daemon": os.getppid(),
        "threads": torch.get_num_threads(),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "settings": self.config.settings.given(),
    }
    with (FOLDER / "loads").open("a") as file:
        file.write(json.dumps(record) + "\n")


def mortal_score(self, rows, *arguments):
    """It dies in the middle of the batch that holds the row "die", after earlier batches left."""
    rows = list(rows)
    for outcome in score(self, rows, *arguments):
        if any(row.get("prompt") == "die" for row in rows):
            with suppress(FileNotFoundError):
                (FOLDER / "kill").rename(
                    FOLDER / f"killed-attempt-{TaskContext.get().attemptNumber()}"
                )
                os.kill(os.getpid(), signal.SIGKILL)
        yield outcome


if __name__ == "__main__":
    Engines.__init__, Scorer.score = recorded_load, mortal_score
    faults.inject()
    daemon.manager()
