"""How a model of `mlflow.transformers` or `mlflow.sentence_transformers` was called."""

from dataclasses import dataclass, field
from typing import Any

from mlflow.models import ModelSignature

SENTENCES = "sentence-embedding"  # stands for the pipeline of `mlflow.sentence_transformers`


@dataclass(frozen=True)
class OldInterface:
    """It is stored with a model that was converted with `compatible=True`."""

    pipeline: str  # its task, as transformers names it
    inference_task: str | None  # one of MLflow's `llm/v1` tasks
    model_name: str
    signature: dict[str, Any] | None  # as MLmodel holds it
    prompt_template: str | None = None
    config: dict[str, Any] = field(default_factory=dict)  # its `model_config`
    defaults: dict[str, Any] = field(default_factory=dict)  # the pipeline's own, beneath those

    @property
    def model_signature(self) -> ModelSignature | None:
        return ModelSignature.from_dict(self.signature) if self.signature else None

    @property
    def options(self) -> dict[str, Any]:
        """What the pipeline was given by a call that had no params."""
        params = getattr(self.model_signature, "params", None) or ()
        return self.config | {param.name: param.default for param in params}
