"""An MLflow flavor for Hugging Face models that plans its memory and batches continuously.

The names in `__all__` are the public interface; the subpackages are internal. They are imported
on first use, so that importing this package loads neither torch nor MLflow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import (
    CheckpointError,
    ClosedError,
    DeadlineError,
    DeploymentError,
    DoesNotFitError,
    EngineError,
    InputError,
    OverloadedError,
    SettingsError,
    StokerError,
)
from .imports import importing
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .api.model import Model
    from .batch.ray import RayPredictor
    from .batch.spark import spark_udf
    from .evaluation.evaluate import evaluate
    from .flavor.load import load_model
    from .flavor.plan import plan
    from .flavor.registry import register_model
    from .flavor.save import log_model, save_model
    from .planning.plan import Plan

__all__ = [
    "CheckpointError",
    "ClosedError",
    "DeadlineError",
    "DeploymentError",
    "DoesNotFitError",
    "EngineError",
    "InputError",
    "Model",
    "OverloadedError",
    "Plan",
    "RayPredictor",
    "SettingsError",
    "StokerError",
    "evaluate",
    "load_model",
    "log_model",
    "plan",
    "register_model",
    "save_model",
    "spark_udf",
]

_HOMES = {
    "Model": ".api.model",
    "Plan": ".planning.plan",
    "RayPredictor": ".batch.ray",
    "evaluate": ".evaluation.evaluate",
    "load_model": ".flavor.load",
    "log_model": ".flavor.save",
    "plan": ".flavor.plan",
    "register_model": ".flavor.registry",
    "save_model": ".flavor.save",
    "spark_udf": ".batch.spark",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with importing():
        globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
