"""Loading a logged model."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..logs import phase
from ..pyfunc.model import Model
from ..runtime.blueprint import draw_up
from ..runtime.checkpoint import Checkpoint
from ..settings import Settings
from ..tasks.catalog import task_named
from ..tasks.scorer import Scorer
from .logged import LoggedModel
from .manifest import CHECKPOINT, FLAVOR, Manifest


def load_model(model_uri: str | os.PathLike[str], **settings: Any) -> Model:
    """Plan a logged model on this host, and load it if it fits.

    `settings` beat the `STOKER_<NAME>` variables, which beat the settings that were logged.
    """
    Settings.resolve({}, settings)  # before a long download
    scratch = Path(tempfile.mkdtemp(prefix="stoker-"))
    try:
        logged = LoggedModel(os.path.expanduser(model_uri), scratch)
        if FLAVOR not in logged.flavors:
            raise CheckpointError(
                f"{model_uri} has the flavors {list(logged.flavors)}, and not {FLAVOR}. To convert "
                "an `mlflow.transformers` model, pass its URI to `log_model`."
            )
        scorer = open_checkpoint(logged.fetch(CHECKPOINT), settings)
    except BaseException:
        shutil.rmtree(scratch)
        raise
    scorer.on_close(lambda: shutil.rmtree(scratch, ignore_errors=True))  # disk offload reads it
    return Model(scorer)


def open_checkpoint(
    folder: Path, arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
) -> Scorer:
    """Load the checkpoint folder of a logged model. `defaults` yield to all other settings."""
    manifest = Manifest.read(folder)
    manifest.verify(folder)
    settings = Settings.resolve({**(defaults or {}), **manifest.settings}, arguments)
    task = task_named(manifest.task)
    with phase("Planning"):
        checkpoint = Checkpoint(folder, trust_remote_code=settings.trust_remote_code)
        blueprint = draw_up(checkpoint, task.head, settings)
    return Scorer(blueprint, task, task.Params.of(manifest.params), manifest.source["name"] or "")
