"""What the loader script in every logged model imports. These two names can never change."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..imports import importing

with importing():
    from ..api.model import Model
    from ..flavor import spark_worker
    from ..flavor.load import start_pyfunc
    from ..flavor.pyfunc import StokerModel
    from ..flavor.spark_model import SparkTaskModel
    from ..resolve.manifest import FORMAT_VERSION

__all__ = ["FORMAT_VERSION", "python_model"]


def python_model() -> StokerModel:
    if spark_worker.current_task():
        return SparkTaskModel(spark_worker.make_lender)
    return StokerModel(_open)


def _open(folder: Path, settings: Mapping[str, Any]) -> Model:
    # MLflow's server gives up on a request after this long, but would leave its work running.
    server_timeout = os.environ.get("MLFLOW_SCORING_SERVER_REQUEST_TIMEOUT")
    return Model(start_pyfunc(folder, settings, {"timeout": server_timeout}))
