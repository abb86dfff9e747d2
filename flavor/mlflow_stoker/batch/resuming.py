"""What must stay as it was for a job to resume, so that one output never holds two models."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..api.scorer import Scorer
from ..logs import logger
from ..model_info.checkpoint import Head
from ..model_info.lora import CONFIG, WEIGHTS
from ..resolve import checksums
from ..settings import Settings
from .description import Description

Record = Mapping[str, Any]  # a checkpoint's `job.json`, which is empty for a new job

# These may change between runs, as to recover from running out of memory. Any other may not.
KEEP_ANSWERS = {
    *("device_map", "max_memory", "backend", "offload", "replicas", "tensor_parallel"),
    *("max_batch_tokens", "max_sequences", "kv_cache_memory", "prefix_cache"),
    *("max_draft_tokens", "draft_model", "max_queue", "timeout", "on_error", "tracing"),
    "trust_remote_code",  # a logged model runs as it was logged, or is refused
}
_ADAPTER_FILES = (CONFIG, WEIGHTS, "generation_config.json")


def _is_old(begun: Record) -> bool:
    return bool(begun) and begun["format_version"] < 4


def pins(begun: Record) -> dict[str, str]:
    """A job keeps the versions that its aliases stood for when it began."""
    found, uri = dict(begun.get("pins", {})), begun.get("model_uri", "")
    if uri.startswith("models:/") and begun.get("resolved_uri", uri) != uri:
        found[uri] = begun["resolved_uri"]
    for alias, version in found.items():
        logger.info("%s was %s when the job began, so it goes on with that.", alias, version)
    return found


def compared_settings(settings: Settings, begun: Record) -> dict[str, Any]:
    """Defaults are left out, so that a later release's new setting is no change. Neither is it one
    to name what the planner chose."""
    if _is_old(begun):
        return settings.model_dump(include=set(begun["settings"]))
    values = settings.model_dump(exclude={*KEEP_ANSWERS, "adapters"}, exclude_defaults=True)
    chosen = {n: v for n, v in begun.get("loaded", {}).items() if n not in begun["settings"]}
    return {name: value for name, value in values.items() if (name, value) not in chosen.items()}


def as_loaded(scorer: Scorer) -> dict[str, Any]:
    """The planner's choices depend on the host, and a folder or a Hub id may get other files."""
    adapters = {
        name: checksums.compute(Path(at), [n for n in _ADAPTER_FILES if Path(at, n).is_file()])
        for name, at in (scorer.settings.adapters or {}).items()
    }
    plan = scorer.plan
    return {"dtype": plan.dtype, "max_context": plan.max_context, "adapters": adapters}


def params_of(
    job: Description, begun: Record, typed: Collection[str]
) -> tuple[Description, Record]:
    """The job to run, and its params as they are compared. Before format 4, a registered prompt
    gave a job none, and a table task was greedy unless its params said otherwise."""
    if not _is_old(begun):
        return job, job.params.given()
    logger.info("An earlier release began this job. Its remaining rows get this one's fixes.")
    kept = {name: job.given[name] for name in job.given.keys() & {*typed, "system"}}
    values = job.params.given() | {n: begun["params"].get(n) for n in job.given if n not in kept}
    values = {name: value for name, value in values.items() if value is not None}
    greedy = (
        {"temperature": 0.0, "num_beams": 1}
        if job.task.tabular and job.task.head is Head.GENERATE
        else {}
    )
    params = job.task.Params.picked_from(greedy | values).with_truncation(job.settings.truncation)
    # Reading an old model may add params too, by which it keeps its answers.
    compared = {name: values[name] for name in values.keys() & {*begun["params"], *typed}}
    return replace(job, params=params, given=kept), compared


def options_read(job: Description, begun: Record) -> dict[str, str | None]:
    """Before format 4, any table could give options. Such a job goes on reading them."""
    columns = (begun.get("columns") or {}) if _is_old(begun) else {}
    return {name: columns[name] for name in job.task.options() if name in columns}
