"""A draft model, for the planner. It lies whole on the device where each replica samples."""

from collections import Counter
from dataclasses import replace

from ..errors import SettingsError
from ..settings import Settings
from . import placement
from .costs import Costs
from .footprint import Footprint
from .plan import DevicePlan, Plan
from .render import size


def as_asked(footprint: Footprint, settings: Settings) -> Footprint:
    """Without its draft model if the settings name none. Refuses one that could never draft."""
    if settings.draft_model == "none":
        return replace(footprint, draft=None)
    if footprint.path != "continuous":
        cause = "this model does not generate with continuous batching"
    elif footprint.state:
        cause = "this model has recurrent layers, whose state cannot undo a rejected draft"
    elif settings.max_draft_tokens == 0:
        cause = "`max_draft_tokens` is 0"
    elif 1 in (settings.max_sequences, settings.max_batch_tokens):
        cause = (
            "a draft token takes a row of its step, and `max_sequences` or `max_batch_tokens` is 1"
        )
    else:
        return footprint
    raise SettingsError(f"`draft_model` cannot be obeyed: {cause}. Set `draft_model` to 'none'.")


def added_to(plan: Plan, costs: Costs) -> Plan:
    """`plan` has counted the bytes already."""
    if (own := costs.draft) is None:
        return plan
    homes = [placement.sampler(costs, device_map) for device_map in plan.replicas]
    parts, budgets = own.whole(), {device.name: device.budget for device in plan.devices}
    draft = replace(
        plan,
        weight_dtype=own.precision.weight_dtype,
        quantization=own.precision.quantization,
        kv_tokens=own.kv_tokens,
        window_tokens=0,
        max_context=own.max_context,
        max_sequences=own.max_sequences,
        replicas=[{unit.name: home for unit in own.footprint.units} for home in homes],
        devices=[
            DevicePlan(home, budgets[home], **{part: n * copies for part, n in parts.items()})
            for home, copies in Counter(homes).items()
        ],
        reasons=[],
    )
    reason = (
        f"The draft model takes {size(sum(parts.values()))} of {homes[0]}, and drafts in steps of "
        f"up to {own.max_sequences} rows."
    )
    return replace(plan, draft=draft, reasons=[*plan.reasons, reason])
