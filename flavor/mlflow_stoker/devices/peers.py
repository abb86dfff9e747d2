"""The ranks that share a model's layers, as one of them sees them. This is for a rank's own
process: joining them changes its environment and torch's default process group."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from ..errors import EngineError, describe

NCCL_ADVICE = (
    "Cards on PCIe often cannot reach each other directly: set NCCL_P2P_DISABLE=1. In a container, "
    "give /dev/shm 1 GiB or set NCCL_SHM_DISABLE=1. NCCL_DEBUG=INFO shows where NCCL stops, and "
    "tensor_parallel=1 does without it."
)
# torch's own limit would end a rank that waits for a slow reader. The parent finds those that hang.
_PATIENCE = timedelta(days=1)
_GREETINGS = 1, 2**20  # numbers: NCCL sends few and many in different ways
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
# Neither library authenticates its peers, so nothing of theirs may listen on a network.
_ON_THIS_HOST = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": f"={_LOOPBACK}",
    "NCCL_NET": "Socket",
    "NCCL_RAS_ENABLE": "0",
}


class Peers:
    """Every rank must call the same collectives in the same order."""

    def __init__(self, rank: int, count: int, device: str) -> None:
        self.rank, self.count, self.device = rank, count, torch.device(device)
        self.calls = 0  # collectives that this rank has entered
        self.blocking = True  # it waits for each to end, where a GPU would only queue it
        self.waiting = False

    def join(self, meeting_place: Path) -> None:
        """They meet in a file, as torch's TCP store would listen on every interface. They then try
        their links, before any weight is read."""
        os.environ.update(_ON_THIS_HOST)
        os.environ.pop("NCCL_COMM_ID", None)
        if on_gpu := self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        try:
            with self._collective():
                store = dist.FileStore(str(meeting_place), self.count)
                store.set_timeout(_PATIENCE)
                dist.init_process_group(
                    "nccl" if on_gpu else "gloo",
                    store=store,
                    rank=self.rank,
                    world_size=self.count,
                    timeout=_PATIENCE,
                    device_id=self.device if on_gpu else None,
                )
            for size in _GREETINGS:
                if (self.sum(torch.ones(size, device=self.device)) != self.count).any():
                    raise RuntimeError("a sum across them was wrong")
        except RuntimeError as error:
            failure = f"The ranks cannot exchange results ({describe(error)})."
            raise EngineError(f"{failure} {NCCL_ADVICE}" if on_gpu else failure) from error

    def sum(self, part: Tensor) -> Tensor:
        """`part` may be overwritten. The ranks get bitwise equal results."""
        with self._collective():
            dist.all_reduce(total := part.contiguous())
        return total

    def gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """The ranks' parts side by side. `widths` has the last dimension of each."""
        missing = max(widths) - part.shape[-1]
        padded = (F.pad(part, (0, missing)) if missing else part).contiguous()
        with self._collective():
            dist.all_gather(parts := [torch.empty_like(padded) for _ in widths], padded)
        return torch.cat([p.narrow(-1, 0, w) for p, w in zip(parts, widths, strict=True)], -1)

    @contextmanager
    def _collective(self) -> Iterator[None]:
        self.calls, self.waiting = self.calls + 1, self.blocking
        try:
            yield
            queued = self.blocking and self.device.type == "cuda" and torch.cuda.is_initialized()
            if queued and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(self.device).synchronize()
        finally:
            self.waiting = False
