"""Everything that can be checked about a model before anything is written."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..api.prompt_registry import with_prompt_text
from ..catalog import all_param_names, choose_task, task_named
from ..convert.interface import OldInterface
from ..errors import InputError, SettingsError
from ..logs import phase
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.engine_config import create_engine_config
from ..params import Params
from ..planning.hardware import Gpu, Hardware
from ..resolve import files
from ..resolve.adapters import OWN, attach_adapters, open_adapter, require_same_tokenizer
from ..resolve.in_memory import arguments_of, is_bare_model, read_tokenizer, with_tokenizer
from ..resolve.overrides import Labels, with_labels
from ..resolve.resolver import open_source
from ..resolve.source import Source
from ..settings import Settings
from ..tasks.task import Task
from ..validation import unknown
from .draft import with_draft

_AMPLE = 2**60


@dataclass(frozen=True)
class SaveSpec:
    checkpoint: Checkpoint
    origin: dict[str, str | None]
    task: type[Task]
    settings: Settings
    params: Params
    quantization: str
    adapter: Source | None = None  # what merge=False stores, in place of `checkpoint`
    compatible: OldInterface | None = None
    included: tuple[str, ...] = ()  # the files of `checkpoint` that the user named


def prepare(
    source: Any,
    scratch: Path,
    task: str | None,
    revision: str | None,
    options: Mapping[str, Any],
    *,
    tokenizer: Any = None,
    base: Any = None,
    merge: bool = True,
    compatible: bool | None = None,
    labels: Labels | None = None,
    pooling: str | None = None,
    drop: Collection[str] | None = None,
    include: Collection[str] | None = None,
) -> SaveSpec:
    """`options` holds settings and default params together. The environment is not read: it
    belongs to the host that loads."""
    param_names = all_param_names()
    for name in options.keys() - param_names - Settings.model_fields.keys():
        choices = [*Settings.model_fields, *sorted(param_names)]
        raise SettingsError(unknown("setting", name, choices))
    params = {name: value for name, value in options.items() if name in param_names}
    given = Settings.of({name: value for name, value in options.items() if name not in params})
    drop, include = (
        [str(each)] if isinstance(each, str | Path) else each for each in (drop, include)
    )
    if task:
        task_named(task)  # a wrong name is refused before a download
    with phase("Fetching the source"):
        if tokenizer is not None:
            tokenizer = read_tokenizer(tokenizer, code=given.trust_remote_code)
            source = (source, tokenizer) if is_bare_model(source) else source
        if merge:
            opened = open_source(
                source,
                scratch,
                revision=revision,
                config_only=False,
                given=given,
                task=task,
                base=base,
                merge=True,
                compatible=compatible,
                pooling=pooling,
                drop=drop or (),
            )
        elif compatible:
            raise SettingsError("compatible=True cannot be combined with merge=False.")
        elif lost := [name for name in arguments_of(source) if name not in (drop or ())]:
            raise SettingsError(
                f"merge=False cannot carry over the pipeline's arguments. Pass drop={lost}, and "
                "give those that you need again as params."
            )
        else:
            opened = open_adapter(source, base, scratch, revision, given.trust_remote_code)
        # Or damage would be logged again, with checksums that fit it.
        (opened.adapter or opened).check_weights()
        if tokenizer is not None and opened.adapter:
            require_same_tokenizer(OWN, tokenizer, opened.folder, given.trust_remote_code)
        elif tokenizer is not None:
            opened = with_tokenizer(opened, tokenizer, scratch / "with-tokenizer")
        opened, settings = attach_adapters(
            opened, lambda own: Settings.of({**own, **given.given()}), scratch
        )
        opened, settings = with_draft(opened, settings, scratch)
    if opened.compatible and params:
        raise SettingsError(
            f"A compatible model keeps its old defaults, and cannot take {', '.join(params)}. "
            "Leave that out, or pass compatible=False."
        )
    checkpoint = opened.checkpoint(settings.trust_remote_code)
    kind = choose_task(task or opened.task, checkpoint)
    if pooling is not None and kind.head is not Head.EMBED:
        raise SettingsError("`pooling` applies only to an embedder of text. Leave it out.")
    labelled = with_labels(opened, checkpoint, kind.head, labels, scratch / "labelled")
    if labelled is not opened:
        checkpoint = labelled.checkpoint(settings.trust_remote_code)
    kind.check(checkpoint)
    included = _included(opened, checkpoint, include)

    # A plan on a boundless host refuses just those settings that no host could obey.
    engine_config = create_engine_config(
        checkpoint, kind.head, settings, _boundless_host(settings), this_host=False
    )
    try:
        params = with_prompt_text(dict.fromkeys(drop or ()) | params, kind.Params.model_fields)
        kept = {name: value for name, value in opened.params.items() if name not in (drop or ())}
        defaults = kind.Params.picked_from(kept).overridden(params)
        kind(engine_config, "").check_params(defaults)
    except InputError as error:
        raise SettingsError(f"For the task {kind.name}: {error}") from None
    stored = engine_config.footprint.quantization  # which is kept, even if a host would expand it
    quantization = engine_config.plan.quantization if stored == "none" else stored
    return SaveSpec(
        checkpoint,
        opened.origin,
        kind,
        settings,
        defaults,
        quantization,
        opened.adapter,
        opened.compatible,
        included,
    )


def _included(
    opened: Source, checkpoint: Checkpoint, include: Collection[str] | None
) -> tuple[str, ...]:
    """Nothing else of the source's folder is stored, since that may hold data and secrets."""
    if opened.adapter:
        if include:
            raise SettingsError("merge=False stores the adapter alone. Leave out `include`.")
        return ()
    if include is not None:
        return tuple(files.included(checkpoint, include))
    mentioned = files.mentioned_data(checkpoint) if checkpoint.trust_remote_code else []
    if unnamed := [name for name in mentioned if name not in opened.included]:
        raise SettingsError(
            f"The checkpoint's code names {', '.join(unnamed)}, which would not be stored. If it "
            f"needs that, pass include={mentioned}, and otherwise include=[] or --include ''."
        )
    return opened.included


def _boundless_host(settings: Settings) -> Hardware:
    device_map, caps = settings.device_map, settings.max_memory
    named = {*(device_map.values() if isinstance(device_map, dict) else [device_map])}
    named |= set(caps) if isinstance(caps, dict) else set()
    names = {name for name in named if name.startswith("cuda")}
    if settings.offload == "cpu" or (settings.backend == "cuda" and not names):
        ranks = 1 if settings.tensor_parallel == "auto" else settings.tensor_parallel
        names |= {f"cuda:{index}" for index in range(settings.replicas * ranks)}
    gpus = tuple(Gpu(name, _AMPLE, bfloat16=True) for name in sorted(names))
    return Hardware(_AMPLE, gpus, mps_limit=_AMPLE)
