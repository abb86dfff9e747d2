"""LoRA adapters that stay apart from their base: those of the `adapters` setting, and a model that
was logged with merge=False."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from ..errors import CheckpointError, SettingsError
from ..logs import logger
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.lora import CONFIG, GENERATION, WEIGHTS, Adapter, refusal
from ..settings import Settings
from . import checksums, files
from .logged import LoggedModel
from .lora_merge import has_adapter, without_wrapper
from .resolver import open_as_it_is, open_base
from .source import Source, origin_of

OWN = "default"  # the name of the adapter of a model that was logged with merge=False
_STORED = "adapters"  # the folder of a logged model's checkpoint that holds the others


def open_adapter(source: Any, base: Any, scratch: Path, revision: str | None, code: bool) -> Source:
    """What merge=False logs. Its origin names the very version of its base."""
    opened = _from_memory(source, scratch / "adapter") if revision is None else None
    opened = opened or open_as_it_is(source, scratch, revision, False, code, Head.GENERATE)
    if not (opened.folder / CONFIG).is_file():
        raise SettingsError("merge=False applies only to a LoRA adapter. Leave it out.")
    if opened.old and (opened.old.prompt_template or opened.old.options):
        raise SettingsError(
            "merge=False cannot carry over the old model's template and defaults. Leave it out."
        )
    under = open_base(opened, base, scratch, False, code)
    uri, commit = under.address or (None, None)
    if uri is None or Path(uri).is_relative_to(scratch):
        raise SettingsError(
            "merge=False needs a `base` that can be found again: a model URI, a Hub id or a folder."
        )
    if any(files.PICKLED in name for name in files.model_weights(Checkpoint(under.folder))):
        raise CheckpointError(
            f"The adapter's base, {uri}, has only pickled weights. Log it, which converts them, "
            "and pass its URI as `base`."
        )
    if Path(uri).is_absolute():
        logger.warning(
            "The adapter's base is the folder %s, which every host that loads it must have. To "
            "avoid that, log the base, and pass its URI as `base`.",
            uri,
        )
    origin = opened.origin | {
        "license": opened.origin.get("license") or under.origin.get("license"),
        "base": "@".join(filter(None, (uri, commit))),
        "base_name": under.origin.get("name"),
        "base_weights": _fingerprint(under),
    }
    if Path(uri).is_absolute() and not under.unchecked:  # nothing else keeps a folder as it is
        origin["base_files"] = _digest_of_folder(under)
    return _on(under, replace(opened, origin=origin, base=(uri, commit), unmerged=True))


def _from_memory(source: Any, folder: Path) -> Source | None:
    """None unless it is a model with an adapter: alone, with its tokenizer, or in a pipeline."""
    if isinstance(source, transformers.Pipeline):
        source = source.model, source.tokenizer
    model, tokenizer = source if isinstance(source, tuple | list) else (source, None)
    if not has_adapter(model):
        return None
    name, *others = model.peft_config
    if others:
        raise SettingsError(
            f"merge=False stores one adapter, and this model has {[name, *others]}. Save it with "
            "`save_pretrained`, and log each adapter's folder."
        )
    model.save_pretrained(folder)
    folder = folder if (folder / CONFIG).is_file() else folder / name
    if (plain := without_wrapper(model)).can_generate():
        plain.generation_config.to_json_file(folder / GENERATION)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)  # to be compared with the base's
    return Source(folder, origin_of(type(plain).__name__, None, folder))


def pinned(adapters: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """The `adapters` setting, with each alias replaced by the version that it stands for."""
    return {
        name: LoggedModel(source, scratch / str(at)).uri
        if source.startswith("models:/")
        else source
        for at, (name, source) in enumerate(adapters.items())
    }


def attach_adapters(
    source: Source,
    resolve: Callable[[Mapping[str, Any]], Settings],
    scratch: Path,
    *,
    config_only: bool = False,
) -> tuple[Source, Settings]:
    """The base, if `source` was logged with merge=False, and settings whose `adapters` are folders
    that suit it. `resolve` makes the settings from those that were logged."""
    if source.unmerged:
        source.check_weights()
        code = resolve(source.settings).trust_remote_code
        base = source.fetched_base or open_base(source, None, scratch, config_only, code)
        _require_base(OWN, source, base)
        was = None if config_only else source.origin.get("base_files")
        if was and was != _digest_of_folder(base):
            raise CheckpointError(
                f"The weights in {source.origin['base']} are not those that this adapter was "
                "logged with. Put those back or, if it suits these, log it again."
            )
        source = _on(base, source)
    settings = resolve(source.settings)
    if source.compatible and (settings.adapters or source.adapters):
        raise SettingsError(
            "A compatible model cannot take `adapters`, since its callers cannot choose one. Log "
            "it again with compatible=False."
        )
    source = replace(source, adapters=_gathered(settings, source, scratch))
    folders = {name: str(folder) for name, folder in _folders(settings, source, scratch)}
    return source, Settings.of(settings.given() | {"adapters": folders}) if folders else settings


def _on(base: Source, adapter: Source) -> Source:
    inherited = {name: value for name, value in base.settings.items() if name != "adapters"}
    return replace(
        base,
        origin=adapter.origin,
        task=adapter.task or base.task,
        settings=inherited | adapter.settings,
        params=base.params | {"adapter": OWN} | adapter.params,
        identity=adapter.identity,
        compatible=None,  # that is how the base's own callers know it
        adapter=adapter,
        base_name=base.origin.get("name"),
        adapters=adapter.adapters,
    )


def fetch_adapter(name: str, source: str, scratch: Path, code: bool = False) -> Source:
    try:
        own = Path(tempfile.mkdtemp(dir=scratch))
        opened = open_as_it_is(source, own, None, False, code, Head.GENERATE)
        opened.check_weights()
    except CheckpointError as error:
        raise CheckpointError(f"Cannot open the adapter {name!r}: {error}") from None
    if not (opened.folder / CONFIG).is_file():
        raise CheckpointError(
            f"The adapter {name!r} is a whole model: {source} has no {CONFIG}. An adapter is "
            "logged whole unless `log_model` is given merge=False."
        )
    return opened


def _gathered(settings: Settings, base: Source, scratch: Path) -> dict[str, Source]:
    """Those of the setting, and then those that `base` has been given."""
    stored, found = base.settings.get("adapters") or {}, {}
    for name, source in (settings.adapters or {}).items():
        if name in base.adapters:
            raise SettingsError(f"The model has an adapter {name!r} already. Use another name.")
        if source in stored.values():
            folder = Checkpoint((base.adapter or base).folder).path(source)
            found[name] = Source(folder, {}, identity=base.identity)
        else:
            found[name] = fetch_adapter(name, source, scratch, settings.trust_remote_code)
    return found | base.adapters


def _folders(settings: Settings, base: Source, scratch: Path) -> Iterator[tuple[str, Path]]:
    code, logged = settings.trust_remote_code, (base.adapter or base).folder / _STORED
    if base.adapter:
        if OWN in base.adapters:
            raise SettingsError(f"{OWN!r} is this model's own adapter. Give the other a new name.")
        yield OWN, _usable(OWN, base.adapter, base, scratch, code)
    for name, adapter in base.adapters.items():
        if not adapter.origin and adapter.folder.parent == logged:  # checked at that time
            yield name, adapter.folder
        else:
            _require_base(name, adapter, base)
            yield name, _usable(name, adapter, base, scratch, code)


def _fingerprint(base: Source) -> str | None:
    """Of a logged model's weights. Quantizing changes them, and leaves the same base."""
    if not base.unchecked or Checkpoint(base.folder).json("config.json").get("quantization_config"):
        return None
    return _digest({name: sums for name, sums in base.unchecked.items() if "/" not in name})


def _digest_of_folder(base: Source) -> str:
    return _digest(checksums.compute(base.folder, Checkpoint(base.folder).weight_files()))


def _digest(sums: checksums.Checksums) -> str:
    return hashlib.sha256(json.dumps(sorted(sums.values())).encode()).hexdigest()[:16]


def _require_base(name: str, adapter: Source, base: Source) -> None:
    """Shapes cannot tell a model from its fine-tunes, so the weights do, or else the names."""
    wanted, found = adapter.origin.get("base_weights"), _fingerprint(base)
    named = Checkpoint(adapter.folder).json(CONFIG).get("base_model_name_or_path")
    theirs = adapter.origin.get("base_name") or named
    ours = base.base_name or base.origin.get("name")
    if wanted and found:
        same = wanted == found
    else:
        same = not (theirs and ours) or _short(theirs) == _short(ours)
    if not same:
        raise CheckpointError(
            f"The adapter {name!r} is for another base: {adapter.origin.get('base') or theirs}, "
            f"and not this {ours}. If it does suit this one, log it with merge=False and this "
            "model's URI as `base`, and use the result."
        )


def _short(name: str) -> str:
    """A model keeps this part of its name in a folder, in the Hub's cache and in a mirror."""
    return name.partition("/snapshots/")[0].replace("--", "/").rstrip("/").split("/")[-1].lower()


def require_same_tokenizer(name: str, own: Any, base: Path, code: bool) -> None:
    theirs = Checkpoint(base, trust_remote_code=code).tokenizer
    if own.get_vocab() != theirs.get_vocab():
        raise refusal(name, "its tokenizer has other tokens than the base's")
    if own.eos_token != theirs.eos_token:
        raise refusal(name, "its tokenizer ends a text with another token than the base's")
    if own.chat_template not in (None, theirs.chat_template):
        raise refusal(name, "its chat template is not the base's")


def _usable(name: str, adapter: Source, base: Source, scratch: Path, code: bool) -> Path:
    own = Checkpoint(adapter.folder, trust_remote_code=code)
    # Its kind is the likelier cause of a tokenizer that differs.
    Adapter(name, own.folder).over(Checkpoint(base.folder))
    # A plan from a config alone has no tokenizer to compare.
    if all(files.matching(files.listing(c.folder), files.VOCABULARIES) for c in (adapter, base)):
        require_same_tokenizer(name, own.tokenizer, base.folder, code)
    if own.path(WEIGHTS).is_file():
        return own.folder
    converted = Path(tempfile.mkdtemp(dir=scratch))
    with own.reading("adapter weights"):
        pickled = own.path(files.ADAPTER_WEIGHTS[1])
        save_file(torch.load(pickled, map_location="cpu", weights_only=True), converted / WEIGHTS)
    files.copy_files(own, _configs(own.folder), converted)
    return converted


def _configs(adapter: Path) -> list[str]:
    return [name for name in (CONFIG, GENERATION) if (adapter / name).is_file()]


def store_adapters(settings: Settings, alone: Source | None, target: Path) -> dict[str, Any]:
    """Copies them into a logged model's checkpoint, and returns the settings to store. An adapter
    that is logged `alone` takes the checkpoint's own place, and is not among them."""
    stored, places = settings.given(), dict[str, str]()
    for index, (name, folder) in enumerate((stored.pop("adapters", None) or {}).items()):
        place = "." if alone and name == OWN else places.setdefault(name, f"{_STORED}/{index}")
        files.copy_files(
            Checkpoint(Path(folder)), [*_configs(Path(folder)), WEIGHTS], target / place
        )
    if alone and alone.base:
        own = Checkpoint(alone.folder)
        files.copy_files(own, files.matching(files.listing(own.folder), files.CARD), target)
        where = dict(zip(("base_model_name_or_path", "revision"), alone.base, strict=True))
        (target / CONFIG).write_text(json.dumps(own.json(CONFIG) | where, indent=2), "utf-8")
    return stored | ({"adapters": places} if places else {})
