"""The PythonModel behind `mlflow.pyfunc.load_model`."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.types import Schema

from ..api.frames import read_csv_frame
from ..api.model import Model, predict_records, scorer_of
from ..catalog import task_named
from ..convert.pyfunc_model import CompatibleModel, settings_in
from ..errors import InputError, SettingsError
from ..mlflow_compat import patches
from ..mlflow_compat.patches import as_mlflow_errors
from ..params import Params
from ..tasks.task import Task
from .signature import PLACEHOLDER, declared_inputs

ARTIFACT = "checkpoint"
_FAILED = "(failed)"


class StokerModel(patches.UnhintedModel):
    def __init__(self, open_model: Callable[[Path, Mapping[str, Any]], Model]) -> None:
        self._open_model = open_model

    def load_context(self, context: Any) -> None:
        # MLflow keeps the last model that it was given in a global, which would keep ours alive.
        mlflow.models.set_model(StokerModel(self._open_model))
        folder, config = Path(context.artifacts[ARTIFACT]), context.model_config
        self.model = self._open_model(folder, settings_in(config))
        scorer = scorer_of(self.model)
        replicas, close = scorer.replicas, scorer.close  # one that is closed on purpose is no fault
        patches.report_health(lambda: replicas.problem(math.inf) if close.alive else None)
        self._compatible = CompatibleModel.of(scorer, config)
        if self._compatible:
            return
        self._task, defaults = task_named(self.model.task), scorer.defaults
        self._inputs = self._task.inputs(defaults)
        declared = declared_inputs(folder)
        if "adapter" in self._inputs.names and "adapter" not in declared.input_names():
            self.close()
            raise SettingsError(
                "The model's signature is older than the column `adapter`, which MLflow would "
                "drop. To give it `adapters`, log it again with `stoker log`."
            )
        mend_stock_server(self._task, defaults, declared)
        patches.evaluate_tables_as_labels()

    def predict(
        self, context: Any, model_input: Any, params: dict[str, object] | None = None
    ) -> Any:
        if self._compatible:
            return self._compatible.predict(model_input, params)
        with as_mlflow_errors():
            predict = predict_records if patches.is_served_directly() else Model.predict
            return predict(self.model, self._restore(model_input), params)

    def predict_stream(
        self, context: Any, model_input: Any, params: dict[str, object] | None = None
    ) -> Iterator[Mapping[str, object]]:
        with as_mlflow_errors():
            yield from self.model.predict_stream(model_input, params)

    def classify(self, data: Any, gold: np.ndarray, column: str | None) -> tuple[Any, Any] | None:
        """For `mlflow.models.evaluate`: each row's label as `gold` spells it, and the labels'
        probabilities in sorted order, if `gold` has every label."""
        if self._compatible or not self._task.tabular:
            return None
        scorer = scorer_of(self.model)
        labels = scorer.task.labels(defaults := scorer.defaults)
        if not labels or column not in (None, "label"):
            results: Any = self.model.predict(data)
            if (column := column or "text") not in results:
                raise InputError(f"`predictions` should be one of the columns {[*results]}.")
            return results[column].astype(object).fillna(_FAILED).to_numpy(), None
        params = {} if getattr(defaults, "choices", None) else {"top_k": len(labels.names)}
        results, textual = self.model.predict(data, params), isinstance(gold[0], str)
        spelt = {name: name if textual else at for at, name in enumerate(labels.names)}
        spelt |= {labels.names[labels.find(cell)]: cell for cell in set(gold.tolist())}
        if others := {*gold.tolist()} - {*spelt.values()}:  # each would be a class of its own
            raise InputError(f"`targets` spells {min(others)!r} in several ways. Choose one.")
        found = np.array([spelt.get(name, _FAILED if textual else -1) for name in results.label])
        if labels.independent or not {*found.tolist()} <= {*gold.tolist()} == {*spelt.values()}:
            return found, None
        names = results.get("labels", [labels.names] * len(found))
        rows = [dict(zip(*row, strict=True)) for row in zip(names, results.scores, strict=True)]
        scores = pd.DataFrame(rows)[sorted(spelt, key=spelt.__getitem__)].to_numpy(float)
        return found, scores / scores.sum(1, keepdims=True)  # to float64's precision

    def close(self) -> None:
        self.model.close()

    def _restore(self, data: Any) -> Any:
        """Undo what enforcing the signature did."""
        if not isinstance(data, pd.DataFrame):
            return data
        if not self._task.tabular:
            return data.drop(columns=PLACEHOLDER, errors="ignore")
        if self._inputs.instead and data.columns.empty:  # none is required, so all were dropped
            raise InputError(f"The input needs one of the columns {list(self._inputs.names)}.")
        # A dict of lists of strings is made into one row whose cells are the lists.
        row = (
            dict(zip(data.columns, data.to_numpy(object)[0], strict=True)) if len(data) == 1 else {}
        )
        names = (*self._inputs.required, self._inputs.instead)
        return row if any(isinstance(row.get(name), list) for name in names) else data


def mend_stock_server(task: type[Task], defaults: Params, schema: Schema) -> None:
    """For this schema and no other. MLflow's CSV reader refuses AnyType columns, turns text such
    as `NA` into nulls, and drops a column that is not spelt as in the signature. Deeply nested
    JSON gets a 500."""
    inputs = task.inputs(defaults)
    patches.read_bodies_with(schema, lambda body: read_csv_frame(body, task, inputs))
