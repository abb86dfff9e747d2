"""Mends how MLflow's own server reads a body, for the schemas of our models and no others."""

import pandas as pd
from mlflow.types import Schema

from ..api.csv_table import read_body
from ..api.frames import as_frame
from ..errors import InputError
from ..mlflow_compat import patches
from ..mlflow_compat.errors import ScoringError, as_mlflow_errors
from ..params import Params
from ..tasks.task import Task


def mend_stock_server(task: type[Task], defaults: Params, schema: Schema) -> None:
    """Its CSV reader refuses AnyType columns, and turns text such as `NA` into nulls. Deeply
    nested JSON gets a 500."""

    def read_csv(body: bytes) -> pd.DataFrame:
        with as_mlflow_errors():  # MLflow drops a column that is not spelt as in the signature
            inputs = task.inputs(defaults)
            return as_frame(read_body(body, None, inputs.required), task, inputs, csv=True)

    def too_deep() -> ScoringError:
        return ScoringError(InputError("The JSON is nested too deeply."))

    patches.read_bodies_with(patches.BodyReader(schema, read_csv, too_deep))
