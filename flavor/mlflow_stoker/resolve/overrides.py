"""What a source may not say of itself, and an argument can: labels, pooling and a tokenizer.

The source's own folder is never written to.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import SettingsError
from ..logs import logger
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.sentence_config import MODES
from ..validation import nearest
from . import files
from .source import Resolved, Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Labels = Sequence[str] | Mapping[int, str]
_LABELLED: tuple[Head, ...] = (Head.CLASSIFY, Head.TOKEN_CLASSIFY, Head.CLASSIFY_IMAGE)


def set_labels(model: Resolved, head: Head, labels: Labels | None, target: Path) -> Resolved:
    checkpoint = model.checkpoint
    if labels is None:
        unnamed = model.merged and not (model.merged.folder / "config.json").is_file()
        if unnamed and head in _LABELLED and checkpoint.config.num_labels > 1:
            logger.warning(
                "The adapter holds no label names, so its classes are called %.200s. To name them, "
                "give `labels` in the order of their ids, or --label for each.",
                ", ".join(checkpoint.config.id2label.values()),
            )
        return model
    if head not in _LABELLED:
        raise SettingsError("`labels` applies only to a classifier. Leave it out.")
    count = checkpoint.config.num_labels
    given = labels.items() if isinstance(labels, Mapping) else enumerate(labels)
    names = {str(id): name for id, name in given if isinstance(name, str) and name.strip()}
    unfit = isinstance(labels, str | set | frozenset) or len({*names.values()}) < len(labels)
    if unfit or names.keys() != {*map(str, range(count))}:
        raise SettingsError(
            f"The model has {count} classes, so `labels` should be a list of {count} different "
            f"names, in the order of their ids, and not {labels!r:.200}."
        )
    named = {"id2label": names, "label2id": {name: int(id) for id, name in names.items()}}
    written = {"config.json": checkpoint.json("config.json") | named}
    files.overlay(checkpoint.folder, target, written)
    return replace(model, base=replace(model.base, folder=target))


def set_tokenizer(source: Source, tokenizer: PreTrainedTokenizerBase, target: Path) -> Source:
    tokenizer.save_pretrained(target)
    replaced = files.select(files.list_files(source.folder), files.TOKENIZER)
    files.overlay(source.folder, target, {}, replaced)
    return replace(source, folder=target)


def set_pooling(source: Source, mode: str, target: Path) -> Source:
    """Any Dense and Normalize modules after the pooling are kept."""
    if mode not in MODES.values():
        raise SettingsError(f"Unknown `pooling` {mode!r}. {nearest(mode, MODES.values())}")
    checkpoint, written = Checkpoint(source.folder), pooling_files(mode)
    for folder, kind in files.read_modules(checkpoint).items():
        if kind == "Pooling":
            declared = checkpoint.json(name := f"{folder}/config.json") or {}
            kept = {key: value for key, value in declared.items() if key not in MODES}
            written = {name: kept | {"pooling_mode": mode}}
    files.overlay(source.folder, target, written)
    return replace(source, folder=target, unknown_pooling=None)


def pooling_files(mode: str) -> dict[str, Any]:
    """Those of an embedder that pools in this way, and does no more."""
    return {
        "modules.json": [
            {"path": "", "type": "sentence_transformers.models.Transformer"},
            {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
        ],
        "1_Pooling/config.json": {"pooling_mode": mode},
    }
