"""Divides a host's devices among the replicas of a model, and among their ranks."""

from dataclasses import dataclass

from ..errors import SettingsError
from ..settings import STRATEGIES, Settings
from . import placement
from .costs import Costs
from .explicit_map import expand
from .footprint import Footprint
from .hardware import Gpu, Hardware
from .placement import DeviceMap
from .plan import DevicePlan


@dataclass(frozen=True)
class Shape:
    replicas: int
    ranks: int = 1  # of each replica, each on one device
    split: bool = False  # a replica's layers may lie on several devices


@dataclass(frozen=True)
class Site:
    """The devices that one replica, or one of its ranks, may use."""

    budgets: dict[str, int]  # of those that compute
    cpu: int
    strategy: str
    fixed: DeviceMap | None = None

    def plan_devices(self, costs: Costs, device_map: DeviceMap) -> list[DevicePlan]:
        return placement.plan_devices(costs, device_map, {"cpu": self.cpu, **self.budgets})

    def holds(self, costs: Costs, device_map: DeviceMap) -> bool:
        return all(device.total <= device.budget for device in self.plan_devices(costs, device_map))

    def place(self, costs: Costs) -> DeviceMap:
        """The best map there is, which may be over budget."""
        if self.fixed:
            return self.fixed
        if len(self.budgets) == 1:
            return dict.fromkeys((unit.name for unit in costs.footprint.units), *self.budgets)
        if self.strategy == "sequential" and (found := placement.sequential(costs, self.budgets)):
            return found
        if self.strategy == "auto":
            roomiest = sorted(self.budgets, key=lambda name: -self.budgets[name])
            for count in range(1, len(roomiest)):
                fewer = {n: b for n, b in self.budgets.items() if n in roomiest[:count]}
                if placement.sequential(costs, fewer):
                    return placement.balanced(costs, fewer)
        return placement.balanced(costs, self.budgets)

    def fits(self, costs: Costs) -> bool:
        if self.fixed:
            return self.holds(costs, self.fixed)
        return placement.sequential(costs, self.budgets) is not None


def sites_for(
    footprint: Footprint, hardware: Hardware, settings: Settings, shape: Shape
) -> list[Site]:
    """One for each rank of each replica."""
    given, copies, ranks = settings.device_map, shape.replicas, shape.ranks
    cpu = hardware.cpu_free // (copies * ranks)
    if given == "mps" and settings.offload != "none":
        raise SettingsError("`offload` does not apply to mps, which shares the host's memory.")
    if given == "cpu" or (given in STRATEGIES and not hardware.gpus):
        return [Site({"cpu": cpu}, cpu, "sequential")] * (copies * ranks)
    if isinstance(given, str) and given in STRATEGIES:
        each = len(hardware.gpus) // copies
        if each < ranks:
            raise _too_few_gpus(shape, len(hardware.gpus))
        groups = [hardware.gpus[index * each :][:each] for index in range(copies)]
        if not shape.split:
            groups = [(gpu,) for group in groups for gpu in _roomiest(group, ranks)]
        return [Site({gpu.name: gpu.free for gpu in group}, cpu, given) for group in groups]
    if copies > 1:
        raise SettingsError(
            f"replicas={copies} cannot share one explicit `device_map`. Use 'auto', and choose the "
            "GPUs with `max_memory`."
        )
    if isinstance(given, str):
        hardware.require(given, "device_map")
        return [Site({given: hardware.budget(given)}, cpu, "sequential")]
    if settings.offload != "none":
        raise SettingsError(
            "`offload` cannot change an explicit `device_map`. Put modules on 'cpu' or 'disk' in "
            "the map, or use device_map='auto'."
        )
    fixed = expand(given, footprint, hardware)
    budgets = {name: hardware.budget(name) for name in fixed.values() if name != "disk"}
    return [Site(budgets, cpu, "explicit", fixed)]


def _roomiest(gpus: tuple[Gpu, ...], count: int) -> list[Gpu]:
    chosen = sorted(gpus, key=lambda gpu: -gpu.free)[:count]
    return [gpu for gpu in gpus if gpu in chosen]


def _too_few_gpus(shape: Shape, present: int) -> SettingsError:
    if shape.ranks == 1:
        return SettingsError(
            f"replicas={shape.replicas} needs a GPU for each, and there are {present}."
        )
    copies = f" with replicas={shape.replicas}" if shape.replicas > 1 else ""
    return SettingsError(
        f"tensor_parallel={shape.ranks}{copies} needs {shape.ranks * shape.replicas} GPUs, and "
        f"there are {present}. Set `tensor_parallel` to 'auto'."
    )
