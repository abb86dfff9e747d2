"""Loading a logged model."""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlflow

from ..api.model import Model
from ..api.scorer import Scorer
from ..catalog import choose_task, task_named
from ..errors import CheckpointError
from ..logs import phase
from ..model_info.engine_config import EngineConfig, create_engine_config
from ..resolve import files
from ..resolve.adapters import attach_adapters
from ..resolve.checksums import checking
from ..resolve.logged import LoggedModel
from ..resolve.manifest import CHECKPOINT, CONSENT, Manifest, require_consent
from ..resolve.resolver import open_source
from ..resolve.source import Source, stored_source
from ..resolve.store import store_checkpoint
from ..settings import Settings
from ..tasks.task import Task
from .draft import with_draft
from .signature import param_names

Values = Mapping[str, Any]


def load_model(model_uri: str | os.PathLike[str], **settings: Any) -> Model:
    """Plan a logged model on this host, and load it if it fits.

    `settings` beat the `STOKER_<NAME>` variables, which beat the settings that were logged.
    """

    def fetch(scratch: Path) -> Source:
        logged = LoggedModel.of_this_flavor(os.path.expanduser(model_uri), scratch)
        return replace(stored_source(logged.fetch(CHECKPOINT)), identity=logged.identity)

    Settings.resolve({}, settings)  # before a long download
    return Model(_start_in_scratch(fetch, settings), reads_paths=True)


def open_any(
    source: str,
    arguments: Values,
    *,
    task: str | None = None,
    revision: str | None = None,
    defaults: Values | None = None,
) -> Scorer:
    """Run a logged model, a Hub id or a folder as it lies."""
    fetch = partial(fetch_any, source, Settings.resolve({}, arguments), task, revision)
    return _start_in_scratch(fetch, arguments, task=task, defaults=defaults)


def fetch_any(
    source: str, given: Settings, task: str | None, revision: str | None, scratch: Path
) -> Source:
    """Only a pickle is converted."""
    opened = open_source(
        source, scratch, revision=revision, config_only=False, given=given, task=task
    )
    checkpoint = opened.checkpoint(given.trust_remote_code)
    weights = (*files.model_weights(checkpoint), *files.companions(checkpoint))
    if not any(files.PICKLED in name for name in weights):
        return opened
    head = choose_task(task or opened.task, checkpoint).head
    store_checkpoint(checkpoint, head, "none", scratch / "safetensors")
    return replace(opened, folder=scratch / "safetensors")


@dataclass(frozen=True)
class Planned:
    """A model that has a plan, and of which no weight has been read. A server of several models
    holds one for each, and divides the memory among their engine configs, before it loads any."""

    source: Source
    kind: type[Task]
    engine_config: EngineConfig
    downloads: tempfile.TemporaryDirectory[str] | None = None  # of a base, adapters or a draft

    def load(self, name: str | None = None) -> Scorer:
        """`name` is what replies call it, in place of its source's."""
        source, params = self.source, self.kind.Params.picked_from(self.source.params)
        name = name or source.origin.get("name") or "model"
        with ExitStack() as on_failure:
            with checking(source.folder, source.unchecked):
                scorer = Scorer(self.engine_config, self.kind, params, name)
                on_failure.callback(scorer.close)
            on_failure.pop_all()
        scorer.identity, scorer.compatible = source.identity, source.compatible
        scorer.adapters = {name: adapter.identity for name, adapter in source.adapters.items()}
        if self.downloads:
            scorer.on_close(self.downloads.cleanup)
        return scorer


def plan_source(
    source: Source,
    arguments: Values,
    *,
    task: str | None = None,
    defaults: Values | None = None,
) -> Planned:
    """`defaults` are settings that yield to all others."""

    def resolve(logged: Values) -> Settings:
        return Settings.resolve({**(defaults or {}), **logged}, arguments)

    settings, downloads = resolve(source.settings), None
    require_consent(source.remote_code, settings.trust_remote_code)
    if source.unmerged or source.adapters or settings.adapters or settings.draft_model != "none":
        downloads = tempfile.TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True)
        with phase("Fetching any base, adapters and draft model"):
            source, settings = attach_adapters(source, resolve, Path(downloads.name))
            source, settings = with_draft(source, settings, Path(downloads.name))
    with phase("Planning"):
        checkpoint = source.checkpoint(settings.trust_remote_code)
        kind = choose_task(task or source.task, checkpoint)
        kind.check(checkpoint)
        return Planned(
            source, kind, create_engine_config(checkpoint, kind.head, settings), downloads
        )


def start(source: Source, arguments: Values, **options: Any) -> Scorer:
    return plan_source(source, arguments, **options).load()


def start_pyfunc(folder: Path, arguments: Values, defaults: Values) -> Scorer:
    """MLflow has run the model's script already, so whoever loads it has consented to its code."""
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
    consent = {CONSENT: manifest.remote_code}
    return start(stored_source(folder), arguments, defaults={**defaults, **consent})


def _start_in_scratch(fetch: Callable[[Path], Source], arguments: Values, **options: Any) -> Scorer:
    """What was downloaded lasts as long as the model, since disk offload reads it."""
    scratch = Path(tempfile.mkdtemp(prefix="stoker-"))
    try:
        with phase("Fetching the model"):
            source = fetch(scratch)
        scorer = start(source, arguments, **options)
    except BaseException:
        shutil.rmtree(scratch)
        raise
    scorer.on_close(lambda: shutil.rmtree(scratch, ignore_errors=True))
    return scorer
