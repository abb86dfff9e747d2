"""Loading and closing a model again and again, in this process."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import mlflow

import mlflow_stoker as stoker
from tests.soak.report import Finding, Holdings

WARM_UP = 4


def load_and_close(uri, times):
    """Loads alternate between our own entry point and MLflow's."""

    def cycle(number):
        if number % 2:
            model = mlflow.pyfunc.load_model(uri).unwrap_python_model().model
        else:
            model = stoker.load_model(uri)
        with model:
            return model.predict("Hello", {"max_tokens": 4}).text[0]

    with tempfile.TemporaryDirectory() as scratch, patch.object(tempfile, "tempdir", scratch):
        answers = {cycle(number) for number in range(WARM_UP)}
        start, before = Holdings.of(), set(os.listdir(scratch))
        answers |= {cycle(number) for number in range(times)}
        end, left = Holdings.of(), set(os.listdir(scratch)) - before
    mapped = Path("/proc/self/maps").read_text().count(uri)
    return [
        Finding("loads and closes", f"{times}, after {WARM_UP} to warm up"),
        Finding("distinct answers", str(len(answers)), len(answers) == 1),
        *end.against(start, start.memory),
        Finding("temporary files left", str(len(left)), not left),
        Finding("files of the model still mapped", str(mapped), not mapped),
    ]
