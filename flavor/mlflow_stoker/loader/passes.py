"""What a pass is: a function of the replica being loaded, which may return a finding."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from ..backends.backend import Backend
from ..engine.batch import Scheduler
from ..engine.micro_batcher import EncodeBatcher
from ..engine.step import EncodeRunner, Runner
from ..graph import ops
from ..graph.executor import Executor, compile_graph
from ..graph.fuse import pack_matrices, take_layers
from ..logs import logger
from ..model_info.engine_config import EngineConfig
from ..model_info.spec import ModelSpec
from ..planning.placement import is_gpu
from .probes import Check, failure_of
from .report import Batching, LoadReport

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from ..graph.tower import Tower

Undo = Callable[[], object]
_Runner = TypeVar("_Runner")


@dataclass(frozen=True)
class Finding:
    """The plan cannot be followed, and must be made again."""

    rejected: str  # what the plan counted on
    cause: str
    spec: ModelSpec | None = None  # the model as it is; None if the backend is at fault


@dataclass(frozen=True)
class Replica:
    scheduler: Scheduler | EncodeBatcher
    runner: Runner | EncodeRunner
    max_rows: int
    report: LoadReport
    overlaps: bool = False  # the engine may schedule a step while the one before runs


class Load(Generic[_Runner]):
    """One replica, or one rank of it, on its way through the passes."""

    # Passes set these, in this order.
    backend: Backend
    model: PreTrainedModel
    runner: _Runner
    check_rows: Callable[[Batching], None]  # so batched, made-up rows give what each gave alone
    scheduler: Scheduler | EncodeBatcher

    def __init__(self, config: EngineConfig, device_map: dict[str, str]) -> None:
        self.config, self.plan, self.spec = config, config.plan, config.spec
        self.device_map, self.on_gpu = device_map, any(map(is_gpu, device_map.values()))
        self.dtype: torch.dtype = getattr(torch, self.plan.dtype)
        self.arithmetic = self.dtype  # float32, if the model is seen to keep to that
        kind, path = config.checkpoint.kind(config.head), config.footprint.path
        self.report = LoadReport(kind, config.head.modality, path, self.plan.backend)
        self.rejected: dict[str, str] = {}
        self.checks: list[Check] = []  # that every later change must pass too
        self.on_failure = ExitStack()  # unwound after a finding or an error
        self.overlaps = False
        self.recorded: list[ops.Graph] = []  # in the order in which they were compiled

    @property
    def max_rows(self) -> int:
        return 1 if self.report.batching is Batching.ALONE else self.plan.max_sequences

    def note(self, **chosen: Any) -> None:
        self.report = replace(self.report, **chosen)

    def reject(self, name: str, cause: str) -> None:
        logger.debug("Not using %s: %s", name, cause)
        self.rejected[name] = cause

    def verify(self, name: str, change: Callable[[], Undo | None], *checks: Check) -> bool:
        """Tries a faster way that the model can do without, and says whether it is kept. `change`
        returns how to undo it, or None if it does not apply. If it raises, it has changed nothing.
        """
        undo: Undo | None = None

        def attempt() -> None:
            nonlocal undo
            undo = change()
            for check in checks if undo else ():
                check()

        if cause := failure_of(attempt):
            self.reject(name, cause)
            if undo:
                undo()
        return undo is not None and cause is None

    def compile_graph(self, graph: ops.Graph, **options: bool) -> Executor:
        self.recorded.append(graph)
        if self.plan.prepacked and not self.report.stored:
            graph = pack_matrices(graph, self.backend, self.spec.footprint.most_copied)
        elif "take_layers" in self.backend.passes:
            graph = take_layers(graph, self.backend)
        return compile_graph(graph, self.backend, **options)

    def compile(
        self, owner: object, name: str, make: Callable[[], Executor | Tower], *checks: Check
    ) -> bool:
        """Tries a graph in place of the stock `forward`, as that attribute of a runner."""
        if not self.verify(
            f"a {name.replace('_', ' ')}", lambda: assign(owner, name, make()), *checks
        ):
            return False
        self.note_compiled(getattr(owner, name).graph)
        return True

    def note_compiled(self, *graphs: ops.Graph) -> None:
        in_torch = set[str]()
        for op, _, _ in (node for graph in graphs for node in graph.nodes):
            if isinstance(op, ops.Torch):
                in_torch.add(op.name)
            elif isinstance(op, ops.Linear) and self.plan.prepacked:  # layers that were not packed
                in_torch.update(type(m).__name__ for m in (*op.matrices, op.gate) if callable(m))
        self.note(compiled=True, in_torch=tuple(sorted({*self.report.in_torch, *in_torch})))

    def replica(self: Load[Runner]) -> Replica:
        self.note(kernels=self.backend.description, rejected=self.rejected)
        return Replica(self.scheduler, self.runner, self.max_rows, self.report, self.overlaps)


Pass = Callable[[Load[Any]], Finding | None]


def assign(owner: object, name: str, value: object) -> Undo:
    """A change of one attribute."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, before)
