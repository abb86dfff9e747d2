"""Models and tokenizers in memory, written out as a checkpoint folder."""

import copy
import os
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any

import torch
import transformers

from ..catalog import TASKS
from ..convert.interface import OldInterface
from ..errors import CheckpointError, SettingsError
from ..logs import logger
from ..model_info import compat
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.meta_model import building
from ..tasks.unsupported import our_name
from . import files, hub
from .hub import UnknownFileError
from .lora_merge import has_adapter, without_wrapper, write_merged
from .source import Source, origin_of

# What may prepare a pipeline's inputs. A processor holds the others.
PREPARERS = ("processor", "tokenizer", "image_processor", "feature_extractor")
_GROUPS = ("generate_kwargs", "generation_config", "tokenizer_kwargs", "tokenizer_params")
# What a pipeline derives from its other arguments, and what only shapes its result.
_DERIVED = (
    *("tokenizer", "prefix_length", "return_overflowing_tokens", "transformers_version"),
    "return_tensors",
)


def from_memory(source: Any, scratch: Path, head: Head | None, *, config_only: bool) -> Source:
    if config_only and isinstance(source, transformers.PreTrainedConfig):
        source.save_pretrained(scratch)
        return Source(scratch, {})
    if _is_sentence_model(source):
        return _from_sentence_model(source, scratch / "checkpoint")
    if isinstance(source, transformers.Pipeline):
        given, task = source.model, our_name(source.task)
        preparers: list[Any] = [own for part in PREPARERS if (own := getattr(source, part, None))]
        preparers = preparers[: 1 if source.processor else None]
    elif isinstance(source, tuple | list) and len(source) == 2:
        (given, *preparers), task = source, None
    elif is_bare_model(source):
        raise SettingsError(
            f"A {type(source).__name__} is not a source without its tokenizer. Give `tokenizer`, "
            "or pass a (model, tokenizer) pair."
        )
    else:
        given, preparers, task = None, [], None
    model = without_wrapper(given)
    savable = preparers and all(hasattr(each, "save_pretrained") for each in preparers)
    if not (isinstance(model, transformers.PreTrainedModel) and savable):
        raise SettingsError(
            f"A {type(source).__name__} is not a source. Pass a Hub id, a folder, a model URI, a "
            "pipeline, a SentenceTransformer, a CrossEncoder, or a pair of a model and its "
            "tokenizer or processor."
        )
    (target := scratch / "checkpoint").mkdir()
    if config_only:
        described = {**model.config.to_dict(), "architectures": [type(model).__name__]}
        type(model.config).from_dict({**described, "dtype": model.dtype}).save_pretrained(target)
    else:
        for each in preparers:  # first, since a merge is tried on what they prepare
            each.save_pretrained(target)
        _write_with_adapter(given, target) if has_adapter(given) else model.save_pretrained(target)
    opened = _with_origin(model, target, task, head or head_of(task))
    if options := arguments_of(source):
        return replace(opened, old=OldInterface(source.task, None, "", None, config=options))
    return opened


def arguments_of(source: Any) -> dict[str, Any]:
    """Those that a pipeline was made with, as its caller would spell them."""
    if not isinstance(source, transformers.Pipeline):
        return {}
    found: dict[str, Any] = compat.pipeline_arguments(source)
    for group in [found.pop(name) or {} for name in _GROUPS if name in found]:
        found = (group if isinstance(group, dict) else group.to_diff_dict()) | found
    found = {n: v.name.lower() if isinstance(v, Enum) else v for n, v in found.items()}
    if found.get("return_type") in ("new_text", "full_text"):
        del found["return_type"]  # a table has the prompt in its own column
    if (ids := found.pop("target_ids", None)) is not None:
        found["targets"] = source.tokenizer.convert_ids_to_tokens(ids.tolist())
    if found.get("top_k", 0) is None and not source.model.can_generate():
        found["top_k"] = source.model.config.num_labels
    return {name: value for name, value in found.items() if name not in _DERIVED}


def is_bare_model(source: Any) -> bool:
    return isinstance(without_wrapper(source), transformers.PreTrainedModel)


def _is_sentence_model(source: Any) -> bool:
    """Told without importing sentence-transformers, which is optional."""
    homes = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    return "sentence_transformers" in homes and hasattr(source, "save_pretrained")


def _from_sentence_model(source: Any, target: Path) -> Source:
    source.save_pretrained(str(target), create_model_card=False)  # a card would run the model
    if not (model := next(filter(is_bare_model, source.modules()), None)):
        raise CheckpointError(f"This {type(source).__name__} has no transformer, and needs one.")
    # It has saved its own modules. As for a model that generates, only the card is added.
    return _with_origin(without_wrapper(model), target, None, Head.GENERATE)


def _with_origin(model: Any, target: Path, task: str | None, head: Head | None) -> Source:
    # Newer releases of transformers do not say which commit a model was loaded from.
    name, commit = model.name_or_path, compat.commit_of(model.config)
    unknown = add_companions(name, commit, target, head) if name else None
    name = Path(name).name if Path(name).is_absolute() else name
    origin = origin_of(name or type(model).__name__, commit, target)
    return Source(target, origin, task, unknown_pooling=unknown)


def read_tokenizer(tokenizer: Any, *, code: bool) -> Any:
    """From a tokenizer, its folder or its Hub id."""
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


def with_tokenizer(opened: Source, tokenizer: Any, target: Path) -> Source:
    """The source's own folder is never written to."""
    tokenizer.save_pretrained(target)
    replaced = files.matching(files.listing(opened.folder), files.TOKENIZER)
    files.link_files(opened.folder, target, replaced)
    return replace(opened, folder=target)


def _write_with_adapter(model: Any, target: Path) -> None:
    """Merges a copy: the caller's own model is left as it is."""
    plain = without_wrapper(model)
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
    head = head or hub.likely_head(Checkpoint(target))
    origin = Checkpoint(Path(name) if Path(name).is_dir() else target.with_name("companions"))
    try:
        if not origin.folder.is_dir():
            hub.fetch_companions(name, commit, origin.folder, head)
    except CheckpointError as error:
        if head is Head.EMBED:
            return str(error)
        if isinstance(error, UnknownFileError):
            raise
        logger.warning("The model's card and licence are unknown: %s", error)
        return None
    names = files.matching(files.listing(origin.folder), files.CARD)
    if files.companions_suit(origin, head):
        names += files.companions(origin)
    # A file that is there already may be a link into the old model, which is never written to.
    files.copy_files(origin, [name for name in names if not (target / name).exists()], target)
    return None


def head_of(task: str | None) -> Head | None:
    return next((kind.head for kind in TASKS if kind.name == task), None)
