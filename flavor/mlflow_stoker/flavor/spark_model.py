"""The PythonModel inside a Spark task, where MLflow casts what it returns to Spark's types."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
import pyarrow as pa

from ..api.frames import as_frame, rows_of
from ..api.model import Model
from ..api.records import record_schema, score_records
from ..api.scorer import Scorer
from ..convert.pyfunc_model import OldModel, settings_in
from ..mlflow_compat.errors import as_mlflow_errors
from ..mlflow_compat.patches import Nullable, Verbatim, hide_last_column, pass_verbatim_cells
from ..tasks.columns import Inputs
from ..tasks.text import TRUNCATED
from .pyfunc import ARTIFACT, StokerModel
from .signature import PLACEHOLDER, declared_inputs

# The key under which `spark_udf` puts a whole row in one cell. The models' own copies of this
# package read it too, so it can never change.
PACKED = "_stoker_row"


class SparkTaskModel(StokerModel):
    """It borrows the worker's model at each call, since MLflow may keep this object for longer
    than the worker keeps the weights."""

    def __init__(self, lender: Callable[[Path, Mapping[str, Any]], Callable[[], Scorer]]) -> None:
        self._lender = lender

    def load_context(self, context: Any) -> None:
        mlflow.models.set_model(SparkTaskModel(self._lender))
        folder, self._config = Path(context.artifacts[ARTIFACT]), context.model_config
        self._borrow = self._lender(folder, settings_in(self._config))
        if self._borrow().compatible:
            return
        schema = declared_inputs(folder)
        if schema.inputs[-1].name == PLACEHOLDER:  # MLflow would fill it with NaN, and refuse that
            hide_last_column(schema)
        pass_verbatim_cells()

    def predict(self, context: Any, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """Always a row for each row, even for one request in OpenAI's shape."""
        with as_mlflow_errors():
            scorer = self._borrow()
            if old := OldModel.of(scorer, self._config):
                return old.predict(model_input, params)
            task, checked = type(scorer.task), scorer.params(params)
            inputs = task.inputs(checked)
            if task.tabular:
                result = Model(scorer).predict(_as_sent(model_input, inputs), params)
                if TRUNCATED not in result:  # the signature may have it, and this load cut nothing
                    result[TRUNCATED] = False
            else:
                frame = as_frame(model_input, task, inputs)
                table = score_records(scorer, list(rows_of(frame, inputs)), checked)
                result = pd.DataFrame(table.to_pydict(), index=frame.index, dtype=object)
                result = result.assign(**dict.fromkeys(task.unrepeatable))
        for field in record_schema(task, checked):
            cells = result[field.name]
            if pa.types.is_nested(field.type):
                result[field.name] = cells.map(Verbatim)
            else:
                result[field.name] = Nullable(pa.array(cells, field.type))
        return result

    def predict_stream(
        self, context: Any, model_input: Any, params: dict[str, Any] | None = None
    ) -> Iterator[dict[str, Any]]:
        with as_mlflow_errors():
            yield from Model(self._borrow()).predict_stream(model_input, params)

    def close(self) -> None:
        self._borrow().close()


def _as_sent(data: Any, inputs: Inputs) -> Any:
    """Unpacked, and without the unread columns of the signature that MLflow has filled in."""
    if not (isinstance(data, pd.DataFrame) and data.size):
        return data
    cells = data.iloc[:, 0]
    if all(isinstance(cell, dict) and PACKED in cell for cell in cells):
        return pd.DataFrame([cell[PACKED] for cell in cells], index=data.index, dtype=object)
    return data.drop(columns=[n for n in data if n not in inputs.names and data[n].isna().all()])
