"""Checks a device map that the user wrote, and spells it out for every unit."""

from ..errors import SettingsError
from ..validation import nearest
from .footprint import Footprint
from .hardware import Hardware


def _within(name: str, module: str) -> bool:
    return module in ("", name) or name.startswith(f"{module}.")


def expand(given: dict[str, str], footprint: Footprint, hardware: Hardware) -> dict[str, str]:
    names = [unit.name for unit in footprint.units]
    for module, device in given.items():
        if device != "disk":
            hardware.require(device, "device_map")
        if any(_within(name, module) for name in names):
            continue
        if block := next((name for name in names if _within(module, name)), None):
            raise SettingsError(
                f"`device_map` names {module!r}, but {block!r} cannot be split. Place it whole."
            )
        raise SettingsError(
            f"`device_map` names {module!r}, which the model does not have. "
            f"{nearest(module, names)}"
        )

    placed: dict[str, str] = {}
    for unit in footprint.units:
        if modules := [module for module in given if _within(unit.name, module)]:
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
