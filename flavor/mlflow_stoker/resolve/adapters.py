"""LoRA adapters that stay apart from their base: those of the `adapters` setting, and a model that
was logged with merge=False."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors.torch import save_file

from ..errors import CheckpointError, SettingsError
from ..logs import logger
from ..model_info.checkpoint import Checkpoint
from ..model_info.lora import CONFIG, GENERATION, WEIGHTS, Adapter, refusal
from . import checksums, files
from .source import Defaults, Source
from .store import read_pickle

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

OWN = "default"  # the name of the adapter of a model that was logged with merge=False


def pin_base(adapter: Source, base: Source, scratch: Path) -> Source:
    """What merge=False logs. Its origin names the very version of its base."""
    uri, commit = base.address or (None, None)
    if uri is None or Path(uri).is_relative_to(scratch):
        raise SettingsError(
            "merge=False needs a `base` that can be found again: a model URI, a Hub id or a folder."
        )
    if any(files.PICKLED in name for name in files.list_weights(Checkpoint(base.folder))):
        raise CheckpointError(
            f"The adapter's base, {uri}, has only pickled weights. Log it, which converts them, "
            "and pass its URI as `base`."
        )
    if is_folder := Path(uri).is_absolute():
        logger.warning(
            "The adapter's base is the folder %s, which every host that loads it must have. To "
            "avoid that, log the base, and pass its URI as `base`.",
            uri,
        )
    origin = replace(
        adapter.origin,
        license=adapter.origin.license or base.origin.license,
        base="@".join(filter(None, (uri, commit))),
        base_name=base.origin.name,
        base_weights=_fingerprint_weights(base),
        # Nothing else keeps a plain folder as it is.
        base_files=_digest_folder(base) if is_folder and not base.unchecked else None,
    )
    return replace(adapter, origin=origin)


def inherit_defaults(own: Defaults, base: Defaults) -> Defaults:
    """All but the base's adapters and calibration, and the interface that its own callers know."""
    settings = {name: value for name, value in base.settings.items() if name != "adapters"}
    params = {name: value for name, value in base.params.items() if name != "calibrated"}
    params |= {"adapter": OWN} | own.params
    task = own.task or base.task
    return Defaults(task, settings | own.settings, params, calibration=own.calibration)


def require_base(name: str, adapter: Source, base: Source) -> None:
    """Shapes cannot tell a model from its fine-tunes, so the weights do, or else the names."""
    wanted, found = adapter.origin.base_weights, _fingerprint_weights(base)
    named = Checkpoint(adapter.folder).json(CONFIG).get("base_model_name_or_path")
    theirs, ours = adapter.origin.base_name or named, base.origin.name
    if wanted and found:
        same = wanted == found
    else:
        same = not (theirs and ours) or _shorten_name(theirs) == _shorten_name(ours)
    if not same:
        raise CheckpointError(
            f"The adapter {name!r} is for another base: {adapter.origin.base or theirs}, and not "
            f"this {ours}. If it does suit this one, log it with merge=False and this model's URI "
            "as `base`, and use the result."
        )


def require_same_files(adapter: Source, base: Source) -> None:
    if adapter.origin.base_files and adapter.origin.base_files != _digest_folder(base):
        raise CheckpointError(
            f"The weights in {adapter.origin.base} are not those that this adapter was logged "
            "with. Put those back or, if it suits these, log it again."
        )


def require_runnable(name: str, adapter: Checkpoint, base: Checkpoint) -> None:
    Adapter(name, adapter.folder).over(base)  # the likelier cause of a tokenizer that differs
    if files.has_vocabulary(adapter) and files.has_vocabulary(base):  # a plan may have none
        require_same_tokenizer(name, adapter.tokenizer, base)


def require_same_tokenizer(name: str, own: PreTrainedTokenizerBase, base: Checkpoint) -> None:
    if own.get_vocab() != base.tokenizer.get_vocab():
        raise refusal(name, "its tokenizer has other tokens than the base's")
    if own.eos_token != base.tokenizer.eos_token:
        raise refusal(name, "its tokenizer ends a text with another token than the base's")
    if own.chat_template not in (None, base.tokenizer.chat_template):
        raise refusal(name, "its chat template is not the base's")


def convert_pickle(adapter: Checkpoint, target: Path) -> Path:
    with adapter.reading("adapter weights"):
        save_file(read_pickle(adapter.path(files.ADAPTER_WEIGHTS[1])), target / WEIGHTS)
    files.copy_files(adapter, files.list_present(adapter, [CONFIG, GENERATION]), target)
    return target


def _fingerprint_weights(base: Source) -> str | None:
    """Of a logged model's weights. Quantizing changes them, and leaves the same base."""
    if not base.unchecked or Checkpoint(base.folder).json("config.json").get("quantization_config"):
        return None
    return _digest({name: sums for name, sums in base.unchecked.items() if "/" not in name})


def _digest_folder(base: Source) -> str:
    return _digest(checksums.compute(base.folder, Checkpoint(base.folder).weight_files()))


def _digest(sums: checksums.Checksums) -> str:
    return hashlib.sha256(json.dumps(sorted(sums.values())).encode()).hexdigest()[:16]


def _shorten_name(name: str) -> str:
    """A model keeps this part of its name in a folder, in the Hub's cache and in a mirror."""
    return name.partition("/snapshots/")[0].replace("--", "/").rstrip("/").split("/")[-1].lower()
