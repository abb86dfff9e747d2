"""One plan for several models: divides a host's memory among them before any loads.

Free memory cannot do that for us. A CPU's KV cache is committed as it is used, so to the next
model's plan it would still look free.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ..errors import DoesNotFitError, SettingsError
from ..settings import Settings
from .advice import make_plan
from .footprint import Footprint
from .hardware import Hardware
from .plan import Plan, size
from .planner import solve

Bytes = Mapping[str, int]  # by device


def budgets(host: Hardware) -> dict[str, int]:
    return {"cpu": host.cpu_free} | {gpu.name: gpu.free for gpu in host.gpus}


def with_budgets(host: Hardware, sizes: Bytes) -> Hardware:
    gpus = tuple(replace(gpu, free=max(0, sizes.get(gpu.name, 0))) for gpu in host.gpus)
    return replace(host, cpu_free=max(0, sizes.get("cpu", 0)), gpus=gpus)


def sum_memory(plans: Iterable[Plan]) -> Counter[str]:
    """An Apple GPU's memory is its host's."""
    total: Counter[str] = Counter()
    for device in (device for plan in plans for device in plan.devices if device.name != "disk"):
        total["cpu" if device.name == "mps" else device.name] += device.total
    return total


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        raise SettingsError(
            f"{name}: {error} To give a setting to one model alone, write --set NAME.SETTING=VALUE."
        ) from None


def divide(
    models: Mapping[str, tuple[Footprint, Settings]], host: Hardware
) -> dict[str, tuple[Plan, Hardware]]:
    """Each model's plan, and the part of `host` that is its own.

    First each gets the least with which it runs, the largest first. Then the caches on a device
    share what is left there equally, and one that wants less leaves the rest to the others.
    """

    def plan(name: str, sizes: Bytes, *, frugal: bool = False) -> Plan:
        with naming(name):
            footprint, settings = models[name]
            return solve(footprint, with_budgets(host, sizes), settings, frugal=frugal)

    def left(besides: str | None = None) -> dict[str, int]:
        taken = sum_memory(found for name, found in plans.items() if name != besides)
        return {device: free - taken[device] for device, free in budgets(host).items()}

    wanted = {name: plan(name, budgets(host)) for name in models}
    plans: dict[str, Plan] = {}
    for name in sorted(models, key=lambda name: -sum(d.weights for d in wanted[name].devices)):
        plans[name] = plan(name, left(), frugal=True)
    if not all(found.fits for found in plans.values()):
        beside = {n: make_plan(f, with_budgets(host, left(n)), s) for n, (f, s) in models.items()}
        raise DoesNotFitError(_refusal(host, {name: plans[name] for name in models}, beside))

    growing = sorted((n for n in models if wanted[n].kv_tokens), key=lambda n: _cache(wanted[n]))
    while growing:
        allowance = sum_memory([plans[growing[0]]])
        for device, spare in left().items():
            claimants = [name for name in growing if device in sum_memory([plans[name]])] or growing
            allowance[device] += spare // len(claimants) if growing[0] in claimants else 0
        name = growing.pop(0)
        if (grown := plan(name, allowance)).fits:
            plans[name] = grown

    # What nobody wants is room for a plan that a check at load makes again.
    slack = Counter({device: spare // len(models) for device, spare in left().items()})
    return {
        name: (plans[name], with_budgets(host, sum_memory([plans[name]]) + slack))
        for name in models
    }


def _cache(plan: Plan) -> int:
    return sum(device.kv_cache for device in plan.devices)


def summary(plans: Mapping[str, Plan]) -> str:
    """A line for each device."""
    lines = []
    for device, total in sum_memory(plans.values()).items():
        parts = {name: sum_memory([plan])[device] for name, plan in plans.items()}
        listed = ", ".join(f"{name} {size(part)}" for name, part in parts.items() if part)
        lines.append(f"{device}: {size(total)} ({listed})")
    return "\n".join(lines)


def _refusal(host: Hardware, least: Mapping[str, Plan], beside: Mapping[str, Plan]) -> str:
    room = ", ".join(f"{size(budgets(host)[d])} on {d}" for d in sum_memory(least.values()))
    each = (f"{name}, in what the others leave:\n{plan}" for name, plan in beside.items())
    headline = (
        f"The models do not fit together in {room}. No weights were read. They need at least:"
    )
    return "\n\n".join([f"{headline}\n{summary(least)}", *each])
