"""Carries over what an old flavor put around its checkpoint: a template, defaults and, if asked,
the whole of its interface."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..catalog import choose_task
from ..errors import SettingsError
from ..model_info.checkpoint import Checkpoint, Head
from ..resolve import files
from ..resolve.overrides import pooling_files
from ..resolve.source import Source
from ..tasks.task import Task
from ..tasks.unsupported import our_name
from .interface import (
    GENERATION_RULES,
    INPUT_LENGTHS,
    SAMPLING,
    SENTENCES,
    OldInterface,
    Options,
    listed,
    translated,
)

_GENERATION = "generation_config.json"
# The defaults of transformers' pipelines, which yield to the checkpoint's.
_DECODER = {"do_sample": True, "temperature": 0.7, "top_k": 50}
_SEQ2SEQ = {"do_sample": False, "temperature": 1.0, "top_k": 50, "num_beams": 4}
_DECLARED = (*_DECODER, "num_beams", "max_new_tokens", "max_length")
# Those of a pipeline's defaults that say what it is to do.
_OF_A_SEQ2SEQ = ("prefix", "num_beams", "max_length", "max_new_tokens", *GENERATION_RULES)
_ANSWER_WINDOW = 384


def carried_over(
    opened: Source,
    task: str | None,
    target: Path,
    *,
    compatible: bool | None,
    code: bool,
    drop: Collection[str] | None,
) -> Source:
    """`task` is the one that the user named. `target` is a new folder. A model that is compatible
    already stays so, unless `compatible` is False. `drop` names the options to leave behind, and
    None stands for all that have no place."""
    if opened.old and (opened.address or not compatible):  # a pipeline in memory has no callers
        opened = _converted(opened, opened.old, task, target, bool(compatible), code, drop)
    elif compatible is False:
        opened = replace(opened, compatible=None)
    elif compatible and not opened.compatible:
        raise SettingsError(
            "compatible=True is for a logged model of `mlflow.transformers` or "
            "`mlflow.sentence_transformers`, and this source is neither. Leave it out."
        )
    if opened.compatible and task not in (None, opened.task):
        raise SettingsError(f"A compatible model keeps its task, {opened.task}. Leave out `task`.")
    return opened


def _converted(
    opened: Source,
    old: OldInterface,
    task: str | None,
    target: Path,
    compatible: bool,
    code: bool,
    drop: Collection[str] | None,
) -> Source:
    if compatible and drop:
        raise SettingsError("A compatible model keeps all its options. Leave out `drop`.")
    source = Checkpoint(opened.folder, trust_remote_code=code)
    kind = choose_task(_own_task(old) if compatible else task or opened.task, source)
    defaults = _pipeline_defaults(source, old) if kind.head is Head.GENERATE else {}
    kept = _OF_A_SEQ2SEQ if source.config.is_encoder_decoder else ("prefix",)
    options = {name: value for name, value in defaults.items() if name in kept} | old.options
    options = {name: value for name, value in options.items() if name not in (drop or ())}
    if "prompt_template" in (drop or ()):
        old = replace(old, prompt_template=None)
    checkpoint = _rewritten(source, target, kind, options, old if compatible else None)
    settings = opened.settings | _settings(options, kind)
    params, others = _params(options, defaults, old, kind, checkpoint, settings)
    opened = replace(opened, folder=target, task=kind.name, params=params, settings=settings)
    if compatible:
        return _compatible(opened, replace(old, defaults=defaults), checkpoint)
    if others and drop is not None:
        raise SettingsError(
            f"The source was given {listed(others)}, which {kind.name} cannot obey, so its answers "
            f"would change. To accept that, log it with drop={list(others)}, or "
            f"--drop {' --drop '.join(others)}."
        )
    return replace(opened, old=None)


def _own_task(old: OldInterface) -> str:
    renamed = {SENTENCES: "feature-extraction", "feature-extraction": "token-embedding"}
    return old.inference_task or renamed.get(old.pipeline) or our_name(old.pipeline)


def _pipeline_defaults(checkpoint: Checkpoint, old: OldInterface) -> dict[str, Any]:
    declared = checkpoint.generation_config.to_diff_dict()
    defaults = {name: declared[name] for name in _DECLARED if declared.get(name) is not None}
    config = checkpoint.json("config.json")
    if prefix := config.get("prefix"):
        defaults["prefix"] = prefix
    if not checkpoint.config.is_encoder_decoder:
        return _DECODER | defaults
    return _SEQ2SEQ | defaults | (config.get("task_specific_params") or {}).get(old.pipeline, {})


def _rewritten(
    source: Checkpoint, target: Path, kind: type[Task], options: Options, kept: OldInterface | None
) -> Checkpoint:
    """Links to the source's files, but for those that must differ."""
    written: dict[str, Any] = {}
    rules = {name: options[name] for name in GENERATION_RULES if options.get(name) is not None}
    if rules and kind.head is Head.GENERATE:
        written[_GENERATION] = source.generation_config.to_diff_dict() | rules
        written[_GENERATION].pop("_from_model_config", None)
    pipeline = kept and kept.pipeline != SENTENCES  # which read no file of sentence-transformers
    if pipeline and kind.head is Head.EMBED:
        written |= pooling_files("cls")  # as `llm/v1/embeddings` did
    files.overlay(source.folder, target, written, files.companions(source) if pipeline else [])
    return Checkpoint(target, trust_remote_code=source.trust_remote_code)


def _settings(options: Options, kind: type[Task]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    windows = options.get("stride") is not None or kind.head is Head.ANSWER
    if options.get("truncation") not in (None, False, "do_not_truncate") and not windows:
        settings["truncation"] = "right"
    for name in INPUT_LENGTHS:
        if options.get(name) and kind.head is not Head.GENERATE:
            settings["max_context"] = options[name]
    return settings


def _params(
    options: Options,
    defaults: Options,
    old: OldInterface,
    kind: type[Task],
    checkpoint: Checkpoint,
    settings: Options,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The new model's defaults, and the options that have no place among them."""
    options = {name: value for name, value in options.items() if value is not None}
    if options.keys() & SAMPLING:
        options = {n: defaults[n] for n in ("do_sample", "temperature") if n in defaults} | options
    for name in ("return_full_text", "include_prompt"):  # a table has the prompt in its own column
        options.pop(name, None)
    if (
        kind.head is Head.GENERATE
        and checkpoint.config.is_encoder_decoder
        and "max_length" in options
    ):
        options.setdefault("max_new_tokens", options.pop("max_length") - 1)  # less the start token
    if kind.head is Head.GENERATE and "max_new_tokens" in options:
        options.pop("max_length", None)  # which yields to it
    prefix = options.pop("prefix", "")
    params, others = translated(options, kind, checkpoint, settings.get("max_context"))
    if prefix or old.prompt_template:
        template = _template(prefix, old.prompt_template or "{prompt}", kind.required[-1])
        if "template" not in kind.Params.model_fields or not template:
            lost = {"prefix": prefix, "prompt_template": old.prompt_template}
            return params, others | {name: text for name, text in lost.items() if text}
        # The pipeline applied no chat template, so any markup of turns is in this one.
        params |= {"template": template} | ({"raw": True} if kind.head is Head.GENERATE else {})
    return params, others


def _template(prefix: str, template: str, column: str) -> str | None:
    before, found, after = (prefix + template.format(prompt="\0")).partition("\0")
    before, after = (text.replace("{", "{{").replace("}", "}}") for text in (before, after))
    return f"{before}{{{column}}}{after}" if found else None


def _compatible(opened: Source, old: OldInterface, checkpoint: Checkpoint) -> Source:
    from .pipelines import pipeline_for  # transformers' pipelines are slow to import

    remedy = "Convert it without `compatible`, and change its callers."
    inputs = getattr(old.model_signature, "inputs", None)
    joins_columns = old.pipeline == "text2text-generation" and inputs and inputs.has_input_names()
    own_code = old.pipeline in (checkpoint.json("config.json").get("custom_pipelines") or ())
    if (pipeline_like := pipeline_for(old)) is None or joins_columns or own_code:
        raise SettingsError(f"compatible=True cannot keep this {old.pipeline} pipeline. {remedy}")
    settings = dict(opened.settings)
    if opened.task == "question-answering":
        length = min(_ANSWER_WINDOW, checkpoint.tokenizer.model_max_length)
        settings.setdefault("max_context", length)
    elif pipeline_like.cuts and old.options.get("stride") is None:
        settings["truncation"] = "right"
    if others := pipeline_like.refused(old, checkpoint, settings.get("max_context")):
        raise SettingsError(
            f"compatible=True cannot keep the old model's {listed(others)}. {remedy}"
        )
    return replace(opened, settings=settings, old=None, compatible=old, unknown_pooling=None)
