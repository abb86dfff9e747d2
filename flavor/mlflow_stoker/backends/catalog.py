"""The backends by name, and whether this host can run them."""

from .backend import Backend
from .cpu import library
from .cpu.backend import CpuBackend
from .reference import ReferenceBackend


def variants(name: str) -> list[Backend]:
    """The forms that a backend has here, fastest first. The first to pass its check is used."""
    if name == "cpu":
        return [CpuBackend(kernels) for kernels in library.load()]
    if name == "cuda":
        from .cuda.backend import CudaBackend  # it imports Triton

        return [CudaBackend(packs_prompts=True), CudaBackend(packs_prompts=False)]
    return [ReferenceBackend()]


def instruction_set() -> str | None:
    """The fastest of the CPU's kernels that this host can run."""
    return None if obstacles() else library.load()[0].instruction_set


def obstacles() -> dict[str, str]:
    """Why a backend cannot run on this host, whatever the model."""
    try:
        library.load()
    except library.Unavailable as error:
        return {"cpu": str(error)}
    return {}
