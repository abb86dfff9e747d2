"""The `draft_model` setting: opening what it names, and storing that with a logged model."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..catalog import task_named
from ..errors import SettingsError
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.engine_config import draft_checkpoint, naming_the_draft
from ..resolve import files
from ..resolve.manifest import DRAFT
from ..resolve.resolver import open_source
from ..resolve.source import Source
from ..resolve.store import store_checkpoint
from ..settings import Settings
from .validate_saved import validate_saved

_TASK = "text-generation"


def with_draft(
    model: Source, settings: Settings, scratch: Path, *, config_only: bool = False
) -> tuple[Source, Settings]:
    """The model with its draft model in its origin, and settings that name a folder for that."""
    origin = {key: value for key, value in model.origin.items() if key != "draft_model"}
    if settings.draft_model == "none":
        return replace(model, origin=origin), settings
    if settings.draft_model == model.settings.get("draft_model"):  # stored with the model
        return model, settings
    code, own = settings.trust_remote_code, Path(tempfile.mkdtemp(dir=scratch))
    with naming_the_draft():
        opened = open_source(
            settings.draft_model,
            own,
            revision=None,
            config_only=config_only,
            given=Settings.of({"trust_remote_code": code}),
            task=_TASK,
            merge=True,
        )
        opened.check_weights()
        draft, folder = opened.checkpoint(code), opened.folder
        _require_same_tokens(model.checkpoint(code), draft)
        if not config_only and any(files.PICKLED in name for name in files.model_weights(draft)):
            store_checkpoint(draft, Head.GENERATE, "none", folder := own / "safetensors")
    name = "@".join(filter(None, (opened.origin.get("name"), opened.origin.get("revision"))))
    settings = Settings.of(settings.given() | {"draft_model": folder})
    return replace(model, origin=origin | {"draft_model": name}), settings


def _require_same_tokens(model: Checkpoint, draft: Checkpoint) -> None:
    """Added tokens may differ, as between a base model and its tuned form. That costs draft
    tokens."""
    if not all(files.matching(files.listing(c.folder), files.VOCABULARIES) for c in (model, draft)):
        return  # a plan needs only the configs
    added = {id for each in (model, draft) for id in each.tokenizer.added_tokens_decoder}
    ours, theirs = (
        {token: id for token, id in each.tokenizer.get_vocab().items() if id not in added}
        for each in (model, draft)
    )
    if ours != theirs:
        raise SettingsError(
            "The `draft_model` has another tokenizer than the model, so its draft tokens would be "
            "wrong. Choose a small model of the same family."
        )


def store_draft(
    settings: dict[str, Any], target: Path, base: Path | None
) -> tuple[dict[str, Any], Checkpoint | None]:
    """Copies it into a logged model's checkpoint, and returns the settings to store, with the
    copy. An adapter that is stored without its `base` leaves the base's draft model there too."""
    if (draft := draft_checkpoint(Settings.of(settings))) is None:
        return settings, None
    if base and draft.folder == base.absolute() / DRAFT:
        return {name: value for name, value in settings.items() if name != "draft_model"}, draft
    with naming_the_draft():
        store_checkpoint(draft, Head.GENERATE, "none", target / DRAFT)
        stored = Checkpoint(target / DRAFT, trust_remote_code=draft.trust_remote_code)
        validate_saved(stored, task_named(_TASK))
    return settings | {"draft_model": DRAFT}, stored
