"""A converted model, as the callers of its first flavor know it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
from mlflow.exceptions import MlflowException

from ..api.scorer import Scorer
from ..errors import InputError, StokerError
from ..mlflow_compat import patches
from ..mlflow_compat.patches import as_mlflow_errors
from ..settings import Settings
from .interface import SENTENCES, Options, PipelineInterface

# MLflow would fetch a tokenizer from the Hub to match `stop`. The pipeline gets it by this name.
_STOP = {"stop": "stop_strings"}


@dataclass(eq=False, kw_only=True)
class CompatibleScorer(Scorer):
    """That of a model which was converted with `compatible=True`."""

    interface: PipelineInterface


def model_config(interface: PipelineInterface | None) -> dict[str, Any]:
    """MLflow lets a load override only the keys that are here. None is "not overridden"."""
    return {**(interface.config if interface else {}), **dict.fromkeys(Settings.model_fields)}


def settings_in(config: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (config or {}).items() if name in Settings.model_fields}


class CompatibleModel:
    def __init__(self, scorer: CompatibleScorer, config: Options | None = None) -> None:
        """`config` is the `model_config` of this load."""
        from .pipelines import pipeline_for  # transformers' pipelines are slow to import

        self._interface = interface = scorer.interface
        if (kind := pipeline_for(interface)) is None:
            raise InputError(f"This release cannot answer as a {interface.pipeline} pipeline did.")
        pipeline = kind(scorer, interface)
        if interface.pipeline == SENTENCES:
            self._wrapper = patches.sentence_wrapper(pipeline, interface.inference_task)
            return
        given = {n: v for n, v in (config or {}).items() if n not in Settings.model_fields}
        own = _rename_stop(interface.config | given)
        flavor = {
            "inference_task": interface.inference_task,
            "instance_type": kind.__name__,
            "source_model_name": interface.model_name,
        }
        self._wrapper = patches.pipeline_wrapper(pipeline, flavor, own, interface.prompt_template)

    @classmethod
    def of(cls, scorer: Scorer, config: Mapping[str, Any] | None = None) -> Self | None:
        """None, unless the model was converted with `compatible=True`."""
        return cls(scorer, config) if isinstance(scorer, CompatibleScorer) else None

    def predict(self, data: Any, params: dict[str, object] | None = None) -> Any:
        with as_mlflow_errors():
            if self._interface.inference_task:
                data = _rename_stop(data)
            return self._wrapper.predict(data, _rename_stop(params))

    def invoke(self, body: bytes, content_type: str) -> str:
        """The JSON with which MLflow's server would answer."""
        try:
            return patches.invoke(self.predict, self._interface.model_signature, body, content_type)
        except MlflowException as error:
            if isinstance(error.__cause__, StokerError):
                raise error.__cause__ from None
            raise InputError(error.message[-1000:]) from None


def _rename_stop(fields: Any) -> Any:
    if isinstance(fields, pd.DataFrame):
        return fields.rename(columns=_STOP)
    return {_STOP.get(n, n): v for n, v in fields.items()} if isinstance(fields, dict) else fields
