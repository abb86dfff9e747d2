"""Loading one model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..api.scorer import Scorer
from ..catalog import task_entry, task_named
from ..convert.interface import PipelineInterface
from ..convert.resolver import ConvertingResolver
from ..devices.host import inspect_host
from ..errors import CheckpointError, InputError, diagnose_companions
from ..imports import importing
from ..loader.load import import_needed_code
from ..logs import logger, phase, quiet_libraries
from ..model_info.engine_config import EngineConfig, create_engine_config
from ..resolve.adapters import OWN
from ..resolve.checksums import checking
from ..resolve.manifest import CONSENT, Manifest
from ..resolve.resolver import Resolver
from ..resolve.source import Resolved, Source
from ..settings import Settings
from ..tasks.task import Task

if TYPE_CHECKING:
    from ..api.model import Model

Values = Mapping[str, object]


def load_model(model_uri: str | os.PathLike[str], **settings: Any) -> Model:
    """Plan a logged model on this host, and load it if it fits.

    `settings` beat the `STOKER_<NAME>` variables, which beat the settings that were logged.
    """
    with importing():
        from ..api.model import Model  # it needs pandas, which a server may do without

    return Model(open_any(os.fspath(model_uri), settings, logged_only=True), reads_paths=True)


@quiet_libraries()
@diagnose_companions()
def open_any(
    source: str | Source,
    arguments: Values,
    *,
    task: str | None = None,
    defaults: Values | None = None,
    logged_only: bool = False,
) -> Scorer:
    """Run a logged model, a Hub id or a folder as it lies. `defaults` are settings that yield to
    all others."""
    resolver = ConvertingResolver(Settings.resolve({}, arguments), task, defaults=defaults)
    with ExitStack() as on_failure:
        on_failure.callback(resolver.close)
        with phase("Fetching the model"):
            model = resolver.resolve(resolver.locate(str(source)) if logged_only else source)
        scorer = plan_model(model, resolver).load()
        on_failure.pop_all()
    return scorer


def start_pyfunc(folder: Path, arguments: Values, defaults: Values) -> Scorer:
    """MLflow has run the model's script already, so whoever loads it has consented to its code."""
    import mlflow

    from .signature import param_names

    manifest, root = Manifest.read(folder), folder.parents[1]
    manifest.verify_carried(root)
    if manifest.carried and not manifest.compatible:
        # MLflow rewrites this file, so it has no checksum. Each call gets these defaults from it.
        specs = mlflow.models.Model.load(root / "MLmodel").get_params_schema() or ()
        ours = [spec.name for spec in specs] == param_names(task_named(manifest.task))
        for spec in specs if ours else ():  # any other was given to `set_signature` on purpose
            if (spec.default or None) != (manifest.params.get(spec.name) or None):
                raise CheckpointError(
                    f"The model's MLmodel is damaged or altered: its default for `{spec.name}` is "
                    f"not the logged one. To change it, run `stoker log --param {spec.name}=VALUE`."
                )
    defaults = {**defaults, CONSENT: manifest.remote_code}
    return open_any(Source.stored(folder), arguments, defaults=defaults)


@dataclass(frozen=True)
class Planned:
    """A model that has a plan, and of which no weight has been read. A server of several models
    holds one for each, and divides the memory among their engine configs, before it loads any."""

    model: Resolved
    resolver: Resolver  # open as long as the model is, since disk offload reads its files
    kind: type[Task]
    engine_config: EngineConfig

    @property
    def adapters(self) -> dict[str, Source]:
        """Those that a server offers by name."""
        own = OWN if self.model.is_unmerged else None
        return {name: each for name, each in self.model.adapters.items() if name != own}

    def load(self, name: str | None = None) -> Scorer:
        """`name` is what replies call it, in place of its source's."""
        source, base, defaults = self.model.source, self.model.base, self.model.defaults
        params, name = self.kind.Params.pick_from(defaults.params), name or source.origin.name
        start = Scorer.start
        if defaults.compatible:
            from ..convert.pyfunc_model import CompatibleScorer  # it needs MLflow

            interface = PipelineInterface.from_stored(defaults.compatible)
            start = partial(CompatibleScorer.start, interface=interface)
        with ExitStack() as on_failure:
            with checking(base.folder, {} if base.is_checked else base.unchecked):
                scorer = start(self.engine_config, self.kind, params, name or "model")
                on_failure.callback(scorer.close)
            on_failure.pop_all()
        scorer.identity, scorer.task.calibration = source.identity, defaults.calibration
        try:
            scorer.task.calibration_for(params)
        except InputError as error:  # a call can still say what to do
            logger.warning("Calls will be refused: %s", error)
        scorer.adapters = {name: adapter.identity for name, adapter in self.adapters.items()}
        scorer.engines.cleanup.callback(self.resolver.close)
        return scorer


def plan_model(model: Resolved, resolver: ConvertingResolver) -> Planned:
    with phase("Planning"):
        head = task_entry(resolver.name_task(model)).head
        if (base := resolver.convert_pickles(model.base, head)) is not model.base:
            model = replace(model, base=base)
        kind = task_named(resolver.name_task(model))
        if not resolver.was_checked(model):
            kind.check(model.checkpoint)
        config = create_engine_config(model.checkpoint, kind.head, model.settings)
        if config.plan.fits and import_needed_code(config):
            free = inspect_host(model.settings, with_gpus=False).cpu_free
            config = config.replan(hardware=replace(config.hardware, cpu_free=free))
        return Planned(model, resolver, kind, config)
