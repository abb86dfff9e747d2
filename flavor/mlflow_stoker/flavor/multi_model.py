"""Planning and loading the models of one server."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

from ..api.scorer import Scorer
from ..catalog import task_entry
from ..convert.resolver import ConvertingResolver
from ..devices.host import inspect_host
from ..errors import SettingsError
from ..logs import VERBATIM, logger, phase, quiet_libraries
from ..model_info.checkpoint import Head
from ..planning import multi_model
from ..planning.hardware import Hardware
from ..planning.plan import Plan
from ..resolve.source import Resolved, Source
from ..settings import Settings
from .load import Planned, Values, plan_model

Lineup = dict[str, Planned]  # by the name that requests use
Reference = TypeVar("Reference")


@dataclass(frozen=True)
class Wanted:
    """A model to serve. The only one of a server may have no name."""

    name: str | None
    source: str | Source
    settings: Values
    task: str | None = None
    revision: str | None = None
    base: Source | None = None  # a copy of it, if the model is an unmerged adapter


@quiet_libraries()
def open_models(
    models: Sequence[Wanted],
    shared: Values,
    defaults: Values,
    adapters: Mapping[str, str] | None = None,
) -> list[Scorer]:
    """`shared` are the settings that were given for all, of which `max_memory` caps their sum."""
    lineup = plan_models(models, defaults, adapters or {})
    with ExitStack() as on_failure:
        for planned in lineup.values():
            on_failure.callback(planned.resolver.close)
        if len(lineup) > 1:
            host = inspect_hardware(lineup).capped(read_memory_cap(lineup, shared))
            lineup = divide_memory(lineup, host)
        scorers = load_all(lineup)
        on_failure.pop_all()
    return scorers


def plan_models(
    models: Sequence[Wanted], defaults: Values, adapters: Mapping[str, str | Source]
) -> Lineup:
    """Each with the plan that it would have alone. `defaults` yield to all other settings."""

    def naming(name: str | None) -> AbstractContextManager[None]:
        return multi_model.naming(name) if name and len(models) > 1 else nullcontext()

    with ExitStack() as on_failure:
        resolvers, resolved, lineup = {}, {}, {}
        for wanted in models:
            with naming(name := wanted.name), phase(f"Fetching {name or 'the model'}"):
                given = Settings.resolve({}, wanted.settings)
                resolver = ConvertingResolver(given, wanted.task, defaults=defaults)
                resolvers[name] = on_failure.enter_context(resolver)
                resolved[name] = resolver.resolve(
                    wanted.source, revision=wanted.revision, base=wanted.base
                )
        generators = [
            name
            for name, model in resolved.items()
            if adapters and _generates(model, resolvers[name])
        ]
        for adapter, (name, source) in assign_adapters(adapters, generators).items():
            with naming(name), phase(f"Fetching {adapter}"):
                resolved[name] = resolvers[name].add_adapters(resolved[name], {adapter: source})
        for name, model in resolved.items():
            called = name or model.source.identity.registered_name or model.source.origin.name
            with naming(name):
                lineup[called or "model"] = plan_model(model, resolvers[name])
        names = [*lineup, *(adapter for planned in lineup.values() for adapter in planned.adapters)]
        for name in {name for name in names if names.count(name) > 1}:
            raise SettingsError(
                f"Two of the models and adapters are called {name!r}, so a request could not "
                "choose between them. Give one another name."
            )
        on_failure.pop_all()
    return lineup


def assign_adapters(
    adapters: Mapping[str, Reference], generators: Collection[str | None]
) -> dict[str, tuple[str | None, Reference]]:
    """By name, each adapter's model and source. Of several `generators`, `MODEL/NAME` names one."""
    found: dict[str, tuple[str | None, Reference]] = {}
    for key, source in adapters.items():
        base, _, name = key.rpartition("/")
        if not generators:
            raise SettingsError(f"The adapter {name!r} needs a model that generates text.")
        if base not in generators and (base or len(generators) > 1):
            ways = " or ".join(f"{each}/{name}" if each else name for each in generators)
            raise SettingsError(f"Say which model the adapter {name!r} is for. Name it {ways}.")
        if name in found:
            raise SettingsError(f"The name {name!r} is given twice.")
        found[name] = base or next(iter(generators)), source
    return found


def _generates(model: Resolved, resolver: ConvertingResolver) -> bool:
    return task_entry(resolver.name_task(model)).head is Head.GENERATE


def inspect_hardware(lineup: Lineup) -> Hardware:
    configs = [planned.engine_config for planned in lineup.values()]
    host = inspect_host(*(each.settings for each in configs))
    obstacles = {k: v for each in configs for k, v in each.hardware.obstacles.items()}
    known = next(filter(None, (each.hardware.instruction_set for each in configs)), None)
    return replace(host, obstacles=obstacles, instruction_set=known)


def collect_plans(lineup: Lineup) -> dict[str, Plan]:
    return {name: planned.engine_config.plan for name, planned in lineup.items()}


def read_memory_cap(lineup: Lineup, shared: Values) -> Settings:
    """Only the limit on the sum of all the models. An Apple GPU's is left to each plan."""
    first, *others = lineup.values()
    limit = (Settings.resolve({}, shared) if others else first.engine_config.settings).max_memory
    if isinstance(limit, dict):
        limit = {device: size for device, size in limit.items() if device != "mps"}
    return Settings.of({"max_memory": limit})


def divide_memory(lineup: Lineup, host: Hardware) -> Lineup:
    """With plans that fit `host` together. Raises if there are several and they cannot."""
    configs = {name: planned.engine_config for name, planned in lineup.items()}
    if len(lineup) == 1:
        configs = {name: each.replan(hardware=host) for name, each in configs.items()}
    else:
        needs = {name: (each.footprint, each.settings) for name, each in configs.items()}
        for name, (plan, share) in multi_model.divide(needs, host).items():
            configs[name] = replace(configs[name], plan=plan, hardware=share)
    return {name: replace(lineup[name], engine_config=configs[name]) for name in lineup}


def load_all(lineup: Lineup) -> list[Scorer]:
    several, scorers = len(lineup) > 1, []
    if several:
        summary = multi_model.summary(collect_plans(lineup))
        logger.debug("The models fit together.\n%s", summary, extra=VERBATIM)
    with ExitStack() as on_failure:
        for name, planned in lineup.items():
            with phase(f"Loading {name}") if several else nullcontext():
                scorers.append(planned.load(name))
            on_failure.callback(scorers[-1].close)
        on_failure.pop_all()
    return scorers
