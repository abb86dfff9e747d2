"""The devices that a plan may use, real or described."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..errors import SettingsError
from ..settings import STRATEGIES, Settings, parse_size


@dataclass(frozen=True)
class Gpu:
    name: str
    free: int
    bfloat16: bool = False  # a described GPU may be an old one, so float16 is the safe choice
    expands: frozenset[str] = frozenset()  # methods of quantization that it has no kernels for


@dataclass(frozen=True)
class Hardware:
    cpu_free: int
    gpus: tuple[Gpu, ...] = ()
    cpu_threads: int = 1
    mps_limit: int | None = None  # how much of the host's memory an Apple GPU may use, if any
    described: bool = False  # the GPUs are not this host's
    obstacles: Mapping[str, str] = field(default_factory=dict)  # why a backend cannot run
    instruction_set: str | None = None  # of the CPU's kernels, if the host is this one

    def budget(self, device: str) -> int:
        return self.cpu_free if device == "cpu" else {g.name: g.free for g in self.gpus}[device]

    def require(self, device: str, setting: str) -> None:
        names = ["cpu", *(gpu.name for gpu in self.gpus)]
        if device not in names:
            raise SettingsError(
                f"`{setting}` names {device}, but the devices at hand are: {', '.join(names)}. "
                f"Override `{setting}` at load, or set STOKER_{setting.upper()}"
                + (", for example to 'cpu' or 'auto'." if setting == "device_map" else ".")
            )

    def capped(self, settings: Settings) -> "Hardware":
        """What the settings allow. An Apple GPU is used only on request, and has the memory that
        is left to the host."""
        if settings.device_map == "mps" and self.mps_limit is not None:
            host = replace(self, gpus=(Gpu("mps", self.mps_limit),))._under(settings.max_memory)
            return replace(host, gpus=(Gpu("mps", min(host.cpu_free, host.budget("mps"))),))
        host = self._under(settings.max_memory)
        on_cpu = settings.backend == "cpu" and settings.device_map in STRATEGIES
        return replace(host, gpus=()) if on_cpu else host

    def _under(self, caps: int | dict[str, int] | None) -> "Hardware":
        """If `max_memory` lists any GPU, the GPUs that it leaves out go unused."""
        if caps is None:
            return self
        if isinstance(caps, int):
            caps = dict.fromkeys(["cpu", *(gpu.name for gpu in self.gpus)], caps)
        for device in caps:
            self.require(device, "max_memory")
        listed = tuple(
            replace(g, free=min(g.free, caps[g.name])) for g in self.gpus if g.name in caps
        )
        cpu_free = min(self.cpu_free, caps.get("cpu", self.cpu_free))
        return replace(self, cpu_free=cpu_free, gpus=listed or self.gpus)

    def described_by(self, gpus: str | None, settings: Settings) -> "Hardware":
        """For a plan that is not followed by a load: `gpus` and `max_memory` describe a host."""
        caps = settings.max_memory if isinstance(settings.max_memory, dict) else {}
        host = replace(self, cpu_free=caps.get("cpu", self.cpu_free))
        if settings.device_map == "mps" and gpus is None:
            return replace(host, mps_limit=caps.get("mps", self.mps_limit or host.cpu_free))
        if gpus is not None:
            return replace(host, gpus=parse_gpus(gpus), described=True)
        if listed := tuple(Gpu(name, size) for name, size in caps.items() if name != "cpu"):
            return replace(host, gpus=listed, described=True)
        return host


def parse_gpus(text: str) -> tuple[Gpu, ...]:
    """`4x15GiB`, `24GiB`, or a list such as `2x24GiB,16GiB`."""
    sizes: list[int] = []
    try:
        for part in str(text).split(","):
            match = re.fullmatch(r"\s*(?:([1-9]\d{0,2})\s*[x\u00d7*])?(.*[bB])\s*", part, re.I)
            if not match:
                raise ValueError(part)
            sizes += [parse_size(match[2])] * int(match[1] or 1)
    except ValueError:
        raise SettingsError(
            f"Invalid gpus={text!r}: write a count and a size, such as '4x15GiB' or '24GiB,16GiB'."
        ) from None
    return tuple(Gpu(f"cuda:{index}", size) for index, size in enumerate(sizes))
