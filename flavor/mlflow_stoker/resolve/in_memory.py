"""Models and tokenizers in memory, written out as a checkpoint folder."""

from __future__ import annotations

import copy
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..errors import CheckpointError, SettingsError
from ..logs import logger
from ..model_info import compat
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.lora import CONFIG, GENERATION
from ..model_info.meta_model import building
from . import files, hub
from .hub import UnknownFileError
from .lora_merge import has_adapter, unwrap_model, write_merged
from .manifest import Origin
from .source import Source

if TYPE_CHECKING:
    import transformers

# What may prepare a pipeline's inputs. A processor holds the others.
PREPARERS = ("processor", "tokenizer", "image_processor", "feature_extractor")


def write_model(source: Any, target: Path, head: Head | None, *, config_only: bool) -> Source:
    """Any adapter is merged."""
    import transformers

    if config_only and isinstance(source, transformers.PreTrainedConfig):
        source.save_pretrained(target)
        return Source(target)
    if _is_sentence_model(source):
        return _write_sentence_model(source, target)
    if is_bare_model(source):
        raise SettingsError(
            f"A {type(source).__name__} is not a source without its tokenizer. Give `tokenizer`, "
            "or pass a (model, tokenizer) pair."
        )
    given, *preparers = _split_parts(source)
    model = unwrap_model(given)
    savable = preparers and all(hasattr(each, "save_pretrained") for each in preparers)
    if not (isinstance(model, transformers.PreTrainedModel) and savable):
        raise SettingsError(
            f"A {type(source).__name__} is not a source. Pass a Hub id, a folder, a model URI, a "
            "pipeline, a SentenceTransformer, a CrossEncoder, or a pair of a model and its "
            "tokenizer or processor."
        )
    if config_only:
        described = {**model.config.to_dict(), "architectures": [type(model).__name__]}
        type(model.config).from_dict({**described, "dtype": model.dtype}).save_pretrained(target)
    else:
        for each in preparers:  # first, since a merge is tried on what they prepare
            each.save_pretrained(target)
        _write_with_adapter(given, target) if has_adapter(given) else model.save_pretrained(target)
    added = _add_origin(model, target, head)
    if declared := getattr(source, "decision_config", None):  # a pipeline's beats its origin's
        (target / "decision_template.jinja").unlink(missing_ok=True)
        replace(declared, adapter=None).save_pretrained(target)  # it has loaded that adapter
    return added


def holds_adapter(source: object) -> bool:
    return has_adapter(_split_parts(source)[0])


def write_adapter(source: object, folder: Path) -> Source:
    """Of a model that has one: alone, with its tokenizer, or in a pipeline."""
    import transformers

    model, *preparers = _split_parts(source)
    name, *others = model.peft_config
    if others:
        raise SettingsError(
            f"merge=False stores one adapter, and this model has {[name, *others]}. Save it with "
            "`save_pretrained`, and log each adapter's folder."
        )
    model.save_pretrained(folder)
    folder = folder if (folder / CONFIG).is_file() else folder / name
    if (plain := unwrap_model(model)).can_generate():
        plain.generation_config.to_json_file(folder / GENERATION)
    for each in [source.tokenizer] if isinstance(source, transformers.Pipeline) else preparers:
        if each is not None:
            each.save_pretrained(folder)  # to be compared with the base's
    return Source(folder, Origin.from_card(folder, type(plain).__name__, None))


def _split_parts(source: object) -> list[Any]:
    """The model, and then whatever prepares its inputs."""
    import transformers

    if isinstance(source, transformers.Pipeline):
        preparers = [own for part in PREPARERS if (own := getattr(source, part, None))]
        return [source.model, *preparers[: 1 if source.processor else None]]
    return [*source] if isinstance(source, tuple | list) and len(source) == 2 else [source]


def is_bare_model(source: object) -> bool:
    import transformers

    return isinstance(unwrap_model(source), transformers.PreTrainedModel)


def _is_sentence_model(source: Any) -> bool:
    """Told without importing sentence-transformers, which is optional."""
    homes = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    return "sentence_transformers" in homes and hasattr(source, "save_pretrained")


def _write_sentence_model(source: Any, target: Path) -> Source:
    source.save_pretrained(str(target), create_model_card=False)  # a card would run the model
    if not (model := next(filter(is_bare_model, source.modules()), None)):
        raise CheckpointError(f"This {type(source).__name__} has no transformer, and needs one.")
    # It has saved its own modules. As for a model that generates, only the card is added.
    return _add_origin(unwrap_model(model), target, Head.GENERATE)


def _add_origin(model: transformers.PreTrainedModel, target: Path, head: Head | None) -> Source:
    # Newer releases of transformers do not say which commit a model was loaded from.
    name, commit = model.name_or_path, compat.commit_of(model.config)
    unknown = add_companions(name, commit, target, head) if name else None
    name = Path(name).name if Path(name).is_absolute() else name
    origin = Origin.from_card(target, name or type(model).__name__, commit)
    return Source(target, origin, unknown_pooling=unknown)


def read_tokenizer(
    tokenizer: transformers.PreTrainedTokenizerBase | str | os.PathLike[str], *, code: bool
) -> transformers.PreTrainedTokenizerBase:
    """From a tokenizer, its folder or its Hub id."""
    import transformers

    if isinstance(tokenizer, str | os.PathLike):
        with Checkpoint(Path(tokenizer), trust_remote_code=code).reading(f"tokenizer {tokenizer}"):
            name = os.path.expanduser(tokenizer)
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=code)
    if is_bare_model(tokenizer) or not hasattr(tokenizer, "save_pretrained"):
        raise SettingsError(
            f"`tokenizer` should be a tokenizer of transformers, a folder or a Hub id, and not a "
            f"{type(tokenizer).__name__}."
        )
    return tokenizer


def _write_with_adapter(model: Any, target: Path) -> None:
    """Merges a copy: the caller's own model is left as it is."""
    plain = unwrap_model(model)
    if getattr(plain, "is_quantized", False):
        raise CheckpointError(
            "An adapter cannot be merged exactly into a quantized base. Save the adapter, log its "
            "folder with an unquantized base, and set `quantization`."
        )
    if plain.can_generate():
        plain.generation_config.to_json_file(target / "generation_config.json")
    with building, Checkpoint(target).reading("adapter"):
        write_merged(lambda: copy.deepcopy(model).float(), target, torch.float32)


def add_companions(name: str, commit: str | None, target: Path, head: Head | None) -> str | None:
    """Copy the card and the pooling modules, which a model in memory does not carry, from where it
    was loaded. If an embedder's pooling stays unknown, returns why."""
    head = head or hub.guess_head(Checkpoint(target))
    origin = Checkpoint(Path(name) if Path(name).is_dir() else target.with_suffix(".origin"))
    try:
        if not origin.folder.is_dir():
            hub.fetch_companions(name, commit, origin.folder, head)
    except CheckpointError as error:
        if head in (Head.EMBED, Head.SPARSE_EMBED):
            return str(error)
        if isinstance(error, UnknownFileError):
            raise
        logger.warning("The model's card and licence are unknown: %s", error)
        return None
    names = files.select(files.list_files(origin.folder), [*files.CARD, *files.DECISION])
    if files.companions_suit(origin, head):
        names += files.list_companions(origin)
    # A file that is there already may be a link into the old model, which is never written to.
    files.copy_files(origin, [name for name in names if not (target / name).exists()], target)
    return None
