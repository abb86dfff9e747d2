"""`evaluate`. It needs the extra of that name, and imports what needs that only when it runs."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import mlflow

from ..api.model import Model, scorer_of
from ..api.scorer import Scorer
from ..catalog import choose_task
from ..convert.resolver import ConvertingResolver
from ..errors import SettingsError
from ..flavor.load import plan_model
from ..logs import phase
from ..params import Params
from ..resolve.source import Resolved
from ..settings import Settings
from ..tasks.task import Task
from .sample import Sample

if TYPE_CHECKING:
    from .report import Report


def require_extra() -> None:
    if not all(map(find_spec, ("sklearn", "matplotlib"))):
        raise SettingsError(
            "Evaluating needs scikit-learn and matplotlib. Install mlflow-stoker with the extra "
            "`evaluate`."
        )


def evaluate(
    model: Any,
    data: Any,
    *,
    targets: str | None = None,
    baseline: Any = None,
    params: Mapping[str, object] | None = None,
    column: str | None = None,
    log: bool = True,
    limit: int | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    **settings: Any,
) -> "Report":
    """Measure `model` on `data`, against the gold answers in the column `targets`, against a
    `baseline`, or both.

    Each model is a URI, a Hub id, a folder or a loaded model. Those that are not loaded yet are in
    memory one at a time. `params` apply to both, and `settings` to `model` alone. `data` is a
    table, or the path of a file. `column` has the text to score, if the task's own column does not.
    `limit` keeps only the first rows, and `sheet` and `encoding` are for a file.

    The metrics, rows and plots are logged to the logged model, and in the active run or else a new
    one, unless `log` is False.
    """
    require_extra()
    from .answers import Exam
    from .report import Report
    from .tracking import log_report

    settings = {name: value for name, value in settings.items() if value is not None}
    with ExitStack() as stack:
        ours = _Candidate(model, settings, stack)
        reading = {"limit": limit, "sheet": sheet, "encoding": encoding}
        sample = Sample.read(data, targets, ours.task, ours.defaults, **reading)
        exam = Exam(sample, ours.task, ours.defaults, ours.checkpoint, params, column)
        theirs, earlier = None if baseline is None else _Candidate(baseline, {}, stack), None
        if theirs:
            other = Exam(sample, theirs.task, theirs.defaults, theirs.checkpoint, params, column)
            exam.require_comparable(other)
            with theirs.load() as scorer, phase("Evaluating the baseline", shown=True):
                earlier = other.take(scorer, is_baseline=True)
            del scorer
        with ours.load() as scorer, phase("Evaluating the model", shown=True):
            report = Report.of(sample, exam.take(scorer, after=earlier), earlier)
    if log:
        changes = {**settings, **(params or {}), "baseline": theirs and theirs.name}
        variant = ", ".join(f"{k}={v!s:.100}" for k, v in changes.items() if v is not None)
        facts = {"model": ours.name, "with": variant, "targets": sample.targets}
        log_report(report, sample, ours.identity.model_id, facts, variant)
    return report


def default_params(task: type[Task], model: Resolved) -> Params:
    """As the model will have them once it is loaded."""
    params = task.Params.pick_from(model.defaults.params)
    return params.with_adapters() if model.adapters else params


class _Candidate:
    """A model that is fetched at once, and planned only when its turn has freed the memory."""

    def __init__(self, given: Any, settings: Mapping[str, Any], stack: ExitStack) -> None:
        if isinstance(given, mlflow.pyfunc.PyFuncModel) and "stoker" in given.metadata.flavors:
            given = given.unwrap_python_model().model
        self._loaded = scorer = scorer_of(given) if isinstance(given, Model) else None
        if scorer:
            if settings:
                raise SettingsError(
                    f"`{next(iter(settings))}` cannot change a model that is loaded. Pass its URI."
                )
            self.task, self.defaults = type(scorer.task), scorer.defaults
            self.checkpoint, self.identity = scorer.engine_config.checkpoint, scorer.identity
            self.name = scorer.identity.model_id or scorer.task.model_name
            return
        if not isinstance(given := getattr(given, "model_uri", given), str | os.PathLike):
            raise SettingsError(
                f"Cannot evaluate a {type(given).__name__}. Pass a URI, a Hub id, a folder or a "
                "model from `load_model`."
            )
        self._resolver = stack.enter_context(ConvertingResolver(Settings.resolve({}, settings)))
        with phase("Fetching the model"):
            self._model = model = self._resolver.resolve(os.fspath(given))
        self.checkpoint, self.identity = model.checkpoint, model.source.identity
        self.task = choose_task(model.defaults.task, model.checkpoint)
        self.defaults = default_params(self.task, model)
        self.name = model.source.address[0] if model.source.address else os.fspath(given)

    def load(self) -> AbstractContextManager[Scorer]:
        if self._loaded:
            return nullcontext(self._loaded)
        planned = plan_model(self._model, self._resolver)
        model, config = planned.model, planned.engine_config
        if fit := model.defaults.calibration:  # what these settings cost it is being measured
            now = fit.load | {"quantization": config.quantization}
            now["image_options"] = config.settings.image_options
            defaults = replace(model.defaults, calibration=replace(fit, load=now))
            planned = replace(planned, model=replace(model, defaults=defaults))
        return closing(planned.load())
