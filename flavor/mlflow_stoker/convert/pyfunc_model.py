"""A converted model, as the callers of the old flavor know it."""

from collections.abc import Mapping
from typing import Any, Self

import pandas as pd
from mlflow.exceptions import MlflowException

from ..api.scorer import Scorer
from ..errors import InputError, StokerError
from ..mlflow_compat import patches
from ..mlflow_compat.errors import as_mlflow_errors
from ..settings import Settings
from .interface import SENTENCES, OldInterface

# MLflow would fetch a tokenizer from the Hub to match `stop`. The pipeline gets it by this name.
_STOP = {"stop": "stop_strings"}


def model_config(old: OldInterface | None) -> dict[str, Any]:
    """MLflow lets a load override only the keys that are here. None is "not overridden"."""
    return {**(old.config if old else {}), **dict.fromkeys(Settings.model_fields)}


def settings_in(config: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (config or {}).items() if name in Settings.model_fields}


class OldModel:
    def __init__(
        self, scorer: Scorer, old: OldInterface, config: Mapping[str, Any] | None = None
    ) -> None:
        """`config` is the `model_config` of this load."""
        from .pipelines import pipeline_for  # transformers' pipelines are slow to import

        if (kind := pipeline_for(old)) is None:
            raise InputError(f"This release cannot answer as a {old.pipeline} pipeline did.")
        self._old = old
        if old.pipeline == SENTENCES:
            self._wrapper = patches.sentence_wrapper(kind(scorer, old), old.inference_task)
            return
        own = old.config | {
            n: v for n, v in (config or {}).items() if n not in Settings.model_fields
        }
        flavor = {
            "inference_task": old.inference_task,
            "instance_type": kind.__name__,
            "source_model_name": old.model_name,
        }
        self._wrapper = patches.pipeline_wrapper(
            kind(scorer, old), flavor, _renamed(own), old.prompt_template
        )

    @classmethod
    def of(cls, scorer: Scorer, config: Mapping[str, Any] | None = None) -> Self | None:
        """None, unless the model was converted with `compatible=True`."""
        return cls(scorer, scorer.compatible, config) if scorer.compatible else None

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        with as_mlflow_errors():
            if self._old.inference_task:
                data = _renamed(data)
            return self._wrapper.predict(data, _renamed(params))

    def invoke(self, body: bytes, content_type: str) -> str:
        """The JSON with which MLflow's server would answer."""
        try:
            return patches.invoke(self.predict, self._old.model_signature, body, content_type)
        except MlflowException as error:
            if isinstance(error.__cause__, StokerError):
                raise error.__cause__ from None
            raise InputError(error.message[-1000:]) from None


def _renamed(fields: Any) -> Any:
    if isinstance(fields, pd.DataFrame):
        return fields.rename(columns=_STOP)
    return {_STOP.get(n, n): v for n, v in fields.items()} if isinstance(fields, dict) else fields
