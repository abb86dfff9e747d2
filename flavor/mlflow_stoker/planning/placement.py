"""Divides a host's devices among replicas and their ranks, and assigns each one's units to them,
with each layer's KV cache counted beside it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import SettingsError
from ..settings import STRATEGIES, Settings
from ..validation import nearest
from .costs import Costs
from .footprint import Footprint, Unit, is_within
from .hardware import Gpu, Hardware
from .plan import DevicePlan

DeviceMap = dict[str, str]


def is_gpu(device: str) -> bool:
    return device not in ("cpu", "disk")


def executor(device_map: DeviceMap) -> str:
    """The device that computes offloaded layers, and so holds their KV cache."""
    return next(filter(is_gpu, device_map.values()), "cpu")


def sampler(costs: Costs, device_map: DeviceMap) -> str:
    """The first unit's device, to which accelerate returns the output."""
    first = device_map[costs.footprint.units[0].name]
    return first if is_gpu(first) else executor(device_map)


def is_offloaded(device_map: DeviceMap) -> bool:
    devices = set(device_map.values())
    return "disk" in devices or ("cpu" in devices and len(devices) > 1)


def _place_sequential(costs: Costs, budgets: Mapping[str, int]) -> DeviceMap | None:
    """Fill each device in turn."""
    return _in_order(costs, _fill(costs, _groups(costs), _room(costs, budgets)))


def _place_balanced(costs: Costs, budgets: Mapping[str, int]) -> DeviceMap:
    """Make the fullest device as empty as possible. The result may be over budget."""
    groups = _groups(costs)

    def attempt(fraction: float) -> DeviceMap | None:
        return _in_order(costs, _fill(costs, groups, _room(costs, budgets, fraction)))

    low, high = 0.0, 1.0
    while (best := attempt(high)) is None:
        low, high = high, high * 2
    for _ in range(14):
        middle = (low + high) / 2
        if (found := attempt(middle)) is None:
            low = middle
        else:
            high, best = middle, found
    return best


def place_offloaded(
    costs: Costs, budgets: Mapping[str, int], cpu_budget: int, *, disk: bool
) -> DeviceMap | None:
    """Keep as many leading units as fit, and send the rest to the CPU and then the disk."""
    groups = _groups(costs)
    main = next(iter(budgets))
    for count in reversed(range(main != "cpu", len(groups))):
        away = [unit for group in groups[count:] for unit in group]
        room = _room(costs, budgets)
        room[main] -= sum(map(costs.cache, away))
        room[main] -= max(map(costs.weights, away))
        placed = _fill(costs, groups[:count], room)
        if placed is None or room[main] < 0 or (count and executor(placed) != main):
            continue
        spare = -1 if main == "cpu" else cpu_budget - costs.overhead("cpu", cpu_budget)
        for group in groups[count:]:
            spare -= sum(map(costs.weights, group))
            placed |= {unit.name: "cpu" if spare >= 0 else "disk" for unit in group}
        return _in_order(costs, placed) if disk or spare >= 0 else None
    return None


def _beside_first_unit(costs: Costs) -> Counter[str]:
    """The logits as they are sampled, and any draft model."""
    parts = Counter(draft.whole() if (draft := costs.draft) else ())
    parts["activations"] += sum(map(costs.logits, costs.footprint.units))
    return parts


def _head_output(costs: Costs, unit: Unit) -> int:
    """The one copy of the logits on the head's own device, if that is another."""
    return costs.logits(unit) // 3


def _groups(costs: Costs) -> list[list[Unit]]:
    """Units in order, with each tied unit beside the owner of its weight."""
    group_of: dict[str, list[Unit]] = {}
    groups = []
    for unit in costs.footprint.units:
        group = group_of[unit.name] = group_of[unit.tied_to] if unit.tied_to else []
        if not group:
            groups.append(group)
        group.append(unit)
    return groups


def _room(costs: Costs, budgets: Mapping[str, int], fraction: float = 1) -> dict[str, int]:
    return {
        name: int(max(budget, 1) * fraction) - costs.activations() - costs.overhead(name, budget)
        for name, budget in budgets.items()
    }


def _fill(costs: Costs, groups: list[list[Unit]], room: Mapping[str, int]) -> DeviceMap | None:
    devices = iter(room.items())
    device, left = next(devices)
    placed: DeviceMap = {}
    for group in groups:
        need = sum(costs.weights(unit) + costs.cache(unit) for unit in group)
        if not placed:
            need += _beside_first_unit(costs).total()
        samples_on = next(iter(placed.values()), None)
        output = sum(_head_output(costs, unit) for unit in group) if placed else 0
        while need + output * (device != samples_on) > left:
            if (following := next(devices, None)) is None:
                return None
            device, left = following
        left -= need + output * (device != samples_on)
        placed |= {unit.name: device for unit in group}
    return placed


def _in_order(costs: Costs, placed: DeviceMap | None) -> DeviceMap | None:
    return None if placed is None else {u.name: placed[u.name] for u in costs.footprint.units}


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
        budgets, main = {"cpu": self.cpu, **self.budgets}, executor(device_map)
        sums: dict[str, Counter[str]] = defaultdict(Counter)
        visitor = 0  # the largest offloaded unit, which is copied in while it runs
        samples_on = sampler(costs, device_map)
        sums[samples_on].update(_beside_first_unit(costs))
        for unit in costs.footprint.units:
            home = device_map[unit.name]
            runs_on = home if is_gpu(home) else main
            sums[home]["weights"] += costs.weights(unit)
            sums[runs_on].update(kv_cache=costs.kv_cache(unit), state=costs.state(unit))
            if runs_on != samples_on:
                sums[runs_on]["activations"] += _head_output(costs, unit)
            if home != runs_on:
                visitor = max(visitor, costs.weights(unit))
        sums[main]["activations"] += visitor
        devices = []
        for name, parts in sorted(
            sums.items(), key=lambda item: (item[0][1] != "u", item[0].zfill(9))
        ):
            budget = parts["weights"] if name == "disk" else budgets[name]
            if name == main or is_gpu(name):
                parts["activations"] += costs.activations()
            if name != "disk":
                parts["overhead"] = costs.overhead(name, budget)
            devices.append(DevicePlan(name, budget, **parts))
        return devices

    def holds(self, costs: Costs, device_map: DeviceMap) -> bool:
        return all(device.total <= device.budget for device in self.plan_devices(costs, device_map))

    def place(self, costs: Costs) -> DeviceMap:
        """The best map there is, which may be over budget."""
        if self.fixed:
            return self.fixed
        if len(self.budgets) == 1:
            return dict.fromkeys((unit.name for unit in costs.footprint.units), *self.budgets)
        if self.strategy == "sequential" and (found := _place_sequential(costs, self.budgets)):
            return found
        if self.strategy == "auto":
            roomiest = sorted(self.budgets, key=lambda name: -self.budgets[name])
            for count in range(1, len(roomiest)):
                fewer = {n: b for n, b in self.budgets.items() if n in roomiest[:count]}
                if _place_sequential(costs, fewer):
                    return _place_balanced(costs, fewer)
        return _place_balanced(costs, self.budgets)

    def fits(self, costs: Costs) -> bool:
        if self.fixed:
            return self.holds(costs, self.fixed)
        return _place_sequential(costs, self.budgets) is not None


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
    fixed = _expand_map(given, footprint, hardware)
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


def _expand_map(given: DeviceMap, footprint: Footprint, hardware: Hardware) -> DeviceMap:
    """Checks a device map that the user wrote, and spells it out for every unit."""
    names = [unit.name for unit in footprint.units]
    for module, device in given.items():
        if device != "disk":
            hardware.require(device, "device_map")
        if any(is_within(name, module) for name in names):
            continue
        if block := next((name for name in names if is_within(module, name)), None):
            raise SettingsError(
                f"`device_map` names {module!r}, but {block!r} cannot be split. Place it whole."
            )
        raise SettingsError(
            f"`device_map` names {module!r}, which the model does not have. "
            f"{nearest(module, names)}"
        )

    placed: dict[str, str] = {}
    for unit in footprint.units:
        if modules := [module for module in given if is_within(unit.name, module)]:
            placed[unit.name] = given[max(modules, key=len)]
    if gaps := [u.name for u in footprint.units if u.name not in placed and not u.optional]:
        more = f" and {len(gaps) - 5} more" if len(gaps) > 5 else ""
        raise SettingsError(
            f"`device_map` leaves out {', '.join(gaps[:5])}{more}. Give each a device, or add a "
            "default under the key ''."
        )
    for unit in footprint.units:
        if unit.tied_to and placed[unit.name] != placed[unit.tied_to]:
            raise SettingsError(
                f"`device_map` splits tied weights: {unit.name} is on {placed[unit.name]} and "
                f"{unit.tied_to} on {placed[unit.tied_to]}. Put them on one device."
            )
    first = next(iter(placed.values()))
    return {name: placed.get(name, first) for name in names}
