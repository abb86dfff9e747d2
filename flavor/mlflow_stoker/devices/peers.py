"""The ranks that share a model's layers, as one of them sees them. This is for a rank's own
process: joining them changes its environment and torch's default process group."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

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

    def join(self, meeting_place: Path) -> None:
        """They meet in a file, as torch's TCP store would listen on every interface."""
        os.environ.update(_ON_THIS_HOST)
        os.environ.pop("NCCL_COMM_ID", None)
        if on_gpu := self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.FileStore(str(meeting_place), self.count),
            rank=self.rank,
            world_size=self.count,
            device_id=self.device if on_gpu else None,
        )

    def sum(self, part: Tensor) -> Tensor:
        """`part` may be overwritten. The ranks get bitwise equal results."""
        self.calls += 1
        dist.all_reduce(total := part.contiguous())
        return total

    def gather(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """The ranks' parts side by side. `widths` has the last dimension of each."""
        self.calls += 1
        padded = F.pad(part, (0, max(widths) - part.shape[-1])).contiguous()
        dist.all_gather(parts := [torch.empty_like(padded) for _ in widths], padded)
        return torch.cat([p.narrow(-1, 0, w) for p, w in zip(parts, widths, strict=True)], -1)
