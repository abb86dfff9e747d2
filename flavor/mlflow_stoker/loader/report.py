"""What a load chose, and what it tried and did without."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from ..model_info.checkpoint import Kind, Modality
from ..planning.footprint import Path


class Batching(Enum):
    """Which rows a model can be given together without one changing another's result."""

    ANY_LENGTH = "rows of any length"
    ONE_LENGTH = "rows of one length"
    ALONE = "one row"


@dataclass(frozen=True)
class LoadReport:
    kind: Kind
    modality: Modality
    path: Path
    backend: str  # as the setting names it
    kernels: str = ""  # the form of that backend that passed its check
    batching: Batching = Batching.ANY_LENGTH
    compiled: bool = False  # it runs as a graph, and not through its class's `forward`
    stored: bool = False  # that graph was recorded when the model was logged
    in_torch: tuple[str, ...] = ()  # the operators of that graph that are left to torch
    cuda_graphs: bool = False
    ranks: int = 1
    rejected: Mapping[str, str] = field(default_factory=dict)  # why each faster way is not used

    def __str__(self) -> str:
        optional = {
            "a compiled graph": self.compiled and not self.in_torch,
            f"a compiled graph, with {', '.join(self.in_torch)} in torch": bool(self.in_torch),
            "CUDA graphs": self.cuda_graphs,
            f"{self.ranks} ranks": self.ranks > 1,
        }
        used = (name for name, is_used in optional.items() if is_used)
        return "; ".join([self._batches(), self.kernels, *used])

    def _batches(self) -> str:
        match self.path, self.modality:
            case "continuous", _:
                return "continuous batching"
            case "generate", _:
                return "`generate` micro-batches"
            case _, "image":
                return "micro-batches of images"
            case _, "audio":
                return "one chunk of audio at a time"
        return f"micro-batches of {self.batching.value}"
