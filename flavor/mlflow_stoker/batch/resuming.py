"""What must stay as it was for a job to resume, so that one output never holds two models."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..api.scorer import Scorer
from ..logs import logger
from ..model_info.lora import CONFIG, WEIGHTS
from ..planning.precision import multiplies_integers
from ..resolve import checksums
from ..settings import Settings
from .checkpoint import FORMAT_VERSION
from .description import Description
from .selection import JobBinding, Selection

Record = Mapping[str, Any]  # a checkpoint's `job.json`, which is empty for a new job

# These may change between runs, as to recover from running out of memory. Any other may not.
KEEP_ANSWERS = {
    *("device_map", "max_memory", "backend", "offload", "replicas", "tensor_parallel"),
    *("max_batch_tokens", "max_sequences", "kv_cache_memory", "prefix_cache"),
    *("max_draft_tokens", "draft_model", "max_queue", "timeout", "on_error", "tracing"),
    "trust_remote_code",  # a logged model runs as it was logged, or is refused
}
_ADAPTER_FILES = (CONFIG, WEIGHTS, "generation_config.json")


class JobFormat:
    """How a job reads its input, and what it records of that. legacy.py has the older formats."""

    selection = Selection

    def __init__(self, begun: Record) -> None:
        self._begun = begun

    def adapt(self, job: Description, typed: Collection[str]) -> tuple[Description, Record]:
        """The job to run, and its params as they are compared. `typed` are the command's own."""
        return job, job.params.given()

    def select(
        self, job: Description, column: str | None, column_map: Mapping[str, str | None]
    ) -> Selection:
        return self.selection(
            job.task, column, job.template, column_map, job.given, job.params, prefix="--"
        )

    def reading(self, selection: Selection) -> dict[str, Any]:
        """Options of `open_reader`."""
        return {"needed": selection.needed}

    def record(self, job: Description, binding: JobBinding, template: str | None) -> Record:
        """`template` is the option as it was given."""
        return {
            "format_version": self._begun.get("format_version", FORMAT_VERSION),
            # A param that was logged yields to a column, and the same one given does not.
            "columns": binding.columns,
            "model": job.model_uuid,
            "settings": compared_settings(job.settings, self._begun),
            "adapters": job.settings.adapters,
            "template": job.template,
        }


def read_pins(begun: Record) -> dict[str, str]:
    """A job keeps the versions that its aliases stood for when it began."""
    found, uri = dict(begun.get("pins", {})), begun.get("model_uri", "")
    if uri.startswith("models:/") and begun.get("resolved_uri", uri) != uri:  # formats 2 and 3
        found[uri] = begun["resolved_uri"]
    for alias, version in found.items():
        logger.info("%s was %s when the job began, so it goes on with that.", alias, version)
    return found


def compared_settings(settings: Settings, begun: Record) -> dict[str, Any]:
    """Defaults are left out, so that a later release's new setting is no change. Neither is it one
    to name what the planner chose."""
    values = settings.model_dump(exclude={*KEEP_ANSWERS, "adapters"}, exclude_defaults=True)
    chosen = {n: v for n, v in begun.get("loaded", {}).items() if n not in begun["settings"]}
    return {name: value for name, value in values.items() if (name, value) not in chosen.items()}


def describe_load(scorer: Scorer) -> dict[str, Any]:
    """The planner's choices depend on the host, and a folder or a Hub id may get other files."""
    adapters = {
        name: checksums.compute(Path(at), [n for n in _ADAPTER_FILES if Path(at, n).is_file()])
        for name, at in (scorer.settings.adapters or {}).items()
    }
    plan = scorer.plan
    loaded = {"dtype": plan.dtype, "max_context": plan.max_context, "adapters": adapters}
    rounds = multiplies_integers(plan.backend, plan.quantization, plan.dtype)
    return {**loaded, "integers": True} if rounds else loaded
