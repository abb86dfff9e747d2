"""Assigns one replica's units to devices, with each layer's KV cache counted beside it."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from .costs import Costs
from .footprint import Unit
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


def plan_devices(
    costs: Costs, device_map: DeviceMap, budgets: Mapping[str, int]
) -> list[DevicePlan]:
    main = executor(device_map)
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
    for name, parts in sorted(sums.items(), key=lambda item: (item[0][1] != "u", item[0].zfill(9))):
        budget = parts["weights"] if name == "disk" else budgets[name]
        if name == main or is_gpu(name):
            parts["activations"] += costs.activations()
        if name != "disk":
            parts["overhead"] = costs.overhead(name, budget)
        devices.append(DevicePlan(name, budget, **parts))
    return devices


def sequential(costs: Costs, budgets: Mapping[str, int]) -> DeviceMap | None:
    """Fill each device in turn."""
    return _in_order(costs, _fill(costs, _groups(costs), _room(costs, budgets)))


def balanced(costs: Costs, budgets: Mapping[str, int]) -> DeviceMap:
    """Make the fullest device as empty as possible. The result may be over budget."""
    groups = _groups(costs)

    def attempt(share: float) -> DeviceMap | None:
        return _in_order(costs, _fill(costs, groups, _room(costs, budgets, share)))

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


def offloading(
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


def _room(costs: Costs, budgets: Mapping[str, int], share: float = 1) -> dict[str, int]:
    return {
        name: int(max(budget, 1) * share) - costs.activations() - costs.overhead(name, budget)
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
