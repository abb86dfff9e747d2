"""Whether a new release has room beside the one that is serving."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil

from ...errors import DoesNotFitError
from ...flavor.multi_model import Lineup, caps, divide_memory, host_of, plans_of
from ...planning.multi_model import budgets, used, with_budgets
from ...planning.placement import is_offloaded
from ...planning.plan import Plan


class Crowded(DoesNotFitError):
    """It fits, but only once the old version has gone."""


def planned_beside(held: Mapping[str, int], lineup: Lineup, shared: Mapping[str, Any]) -> Lineup:
    """`held` is the old release's bytes on each device. `max_memory` caps the two together.

    A plan lasts as long as its process, so one that squeezes in with a smaller cache is no answer.
    """
    now, limit = host_of(lineup), caps(lineup, shared)
    if not held:
        return divide_memory(lineup, now.capped(limit))
    now = replace(now, cpu_free=max(0, now.cpu_free - _untouched(held.get("cpu", 0))))
    freed = {device: free + held.get(device, 0) for device, free in budgets(now).items()}
    allowed = with_budgets(now, freed).capped(limit)
    alone = divide_memory(lineup, allowed)
    best = plans_of(alone).values()
    if not all(plan.fits for plan in best):
        return alone
    left = with_budgets(allowed, {d: size - held.get(d, 0) for d, size in budgets(allowed).items()})
    with suppress(DoesNotFitError):
        beside = divide_memory(lineup, left)
        if all(map(_as_good, plans_of(beside).values(), best)):
            return beside
    needs = ", ".join(
        f"{size / 2**20:,.0f} MiB on {device}, where {left.budget(device) / 2**20:,.0f} are left"
        for device, size in used(best).items()
    )
    raise Crowded(
        f"The old and new versions cannot be in memory at once: the new one needs {needs}. Pass "
        "--allow-gap (-C allow_gap=true) to stop the old one first; requests then wait while the "
        "new one loads. A smaller `kv_cache_memory` may also make room."
    )


def _untouched(planned: int) -> int:
    """What the old worker may yet take: its cache counts as free until it is used. This process
    has the same imports and no model, so the difference is what that one has taken."""
    own, sizes = psutil.Process(), [0]
    for worker in psutil.Process(os.getppid()).children():
        with suppress(psutil.Error):  # it has just ended
            sizes.append(worker.memory_info().rss - own.memory_info().rss)
    return max(0, planned - max(sizes))


def _as_good(plan: Plan, best: Plan) -> bool:
    spills = [any(map(is_offloaded, each.replicas)) for each in (plan, best)]
    return plan.fits and plan.kv_tokens >= best.kv_tokens and spills[0] <= spills[1]
