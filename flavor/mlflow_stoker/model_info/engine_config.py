"""A checkpoint with its plan for this host: all that is settled before any weight is read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends.catalog import instruction_set, obstacles
from ..devices.host import inspect_host
from ..errors import CheckpointError, SettingsError
from ..planning.advice import make_plan
from ..planning.footprint import Footprint
from ..planning.hardware import Hardware
from ..planning.plan import Plan
from ..planning.planner import for_context
from ..settings import Settings
from .checkpoint import FOLDER, SPEC, Checkpoint, Head
from .compiled import spec_of
from .lora import Adapter, read_adapters, require_continuous, with_adapters
from .sentence_config import PoolingSpec
from .spec import ModelSpec
from .vision import with_vision

_NOT_TEXT = {
    "image": "a model of images, whose processor gives each its size. Leave it out.",
    "audio": "a model of speech, which reads all of a clip. Leave it out, and limit a clip's "
    "length with `max_audio_seconds`.",
}


@dataclass(frozen=True)
class EngineConfig:
    checkpoint: Checkpoint
    head: Head
    settings: Settings
    spec: ModelSpec
    hardware: Hardware  # as it was before the model was loaded
    plan: Plan
    adapters: tuple[Adapter, ...] = ()

    def __post_init__(self) -> None:
        if self.adapters:
            require_continuous(self.spec)

    @property
    def footprint(self) -> Footprint:
        return self.spec.footprint

    @property
    def quantization(self) -> str:
        """That of the weights. A checkpoint's own counts even if this host expands it."""
        stored = self.footprint.quantization
        return self.plan.quantization if stored == "none" else stored

    @property
    def pooling(self) -> PoolingSpec | None:
        return self.spec.pooling

    @property
    def draft(self) -> "EngineConfig | None":
        """Its draft model's own."""
        checkpoint, spec, plan = (
            draft_checkpoint(self.settings, self.checkpoint),
            self.spec.draft,
            self.plan.draft,
        )
        if checkpoint is None or spec is None or plan is None:
            return None
        return EngineConfig(checkpoint, Head.GENERATE, Settings.of({}), spec, self.hardware, plan)

    def replan(
        self, *, spec: ModelSpec | None = None, hardware: Hardware | None = None
    ) -> "EngineConfig":
        spec, hardware = spec or self.spec, hardware or self.hardware
        hardware = replace(
            hardware,
            obstacles={**self.hardware.obstacles, **hardware.obstacles},
            instruction_set=self.hardware.instruction_set,
        )
        plan = make_plan(spec.footprint, hardware, self.settings)
        return replace(self, spec=spec, hardware=hardware, plan=plan)

    def without_backend(self, cause: str) -> "EngineConfig":
        """Planned for the next backend. Raises if the settings name this one."""
        return self.replan(hardware=replace(self.hardware, obstacles={self.plan.backend: cause}))


def create_engine_config(
    checkpoint: Checkpoint,
    head: Head,
    settings: Settings,
    hardware: Hardware | None = None,
    *,
    this_host: bool = True,
) -> EngineConfig:
    """Unless the plan is for `this_host`, every backend is taken to be installed."""
    for name in ("max_context", "truncation"):
        if head.modality in _NOT_TEXT and getattr(settings, name) is not None:
            raise SettingsError(f"`{name}` does not apply to {_NOT_TEXT[head.modality]}")
    spec = with_vision(spec_of(checkpoint, head), checkpoint, settings)
    if adapters := read_adapters(settings.adapters):
        spec = with_adapters(spec, checkpoint, adapters)
    if draft := draft_checkpoint(settings, checkpoint):
        with naming_the_draft():
            spec = spec.with_draft(spec_of(draft, Head.GENERATE))
    hardware = hardware or inspect_host(settings)
    if this_host and settings.backend in ("auto", "cpu"):
        hardware = replace(hardware, obstacles=obstacles(), instruction_set=instruction_set())
    plan = make_plan(spec.footprint, hardware, settings)
    if (at_context := for_context(spec.footprint, settings)).path != spec.footprint.path:
        cause = f"max_context is over {at_context.shared_context}, where its attention changes"
        spec = spec.in_micro_batches(cause)
    return EngineConfig(checkpoint, head, settings, spec, hardware, plan, adapters)


def draft_checkpoint(settings: Settings, model: Checkpoint | None = None) -> Checkpoint | None:
    """One that was logged with a compiled `model` was compiled and checked with it."""
    if settings.draft_model == "none":
        return None
    draft = Checkpoint(Path(settings.draft_model), trust_remote_code=settings.trust_remote_code)
    inside = model and model.compiled and draft.folder.parent == model.folder.absolute()
    if inside and draft.path(SPEC).is_file():
        draft.compiled = draft.path(FOLDER)
    return draft


@contextmanager
def naming_the_draft() -> Iterator[None]:
    """Or its faults would be taken for the model's own."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use the `draft_model`: {error}") from None
