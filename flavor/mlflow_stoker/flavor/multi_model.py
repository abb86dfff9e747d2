"""Planning and loading the models of one server."""

import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..api.scorer import Scorer
from ..catalog import choose_task
from ..devices.host import inspect_host
from ..errors import SettingsError
from ..logs import VERBATIM, logger, phase
from ..model_info.checkpoint import Head
from ..planning import multi_model
from ..planning.hardware import Hardware
from ..planning.plan import Plan
from ..resolve.adapters import fetch_adapter
from ..resolve.source import Source
from ..settings import Settings
from .load import Planned, Values, fetch_any, plan_source

Lineup = dict[str, Planned]  # by the name that requests use


@dataclass(frozen=True)
class Wanted:
    """A model to serve. The only one of a server may have no name."""

    name: str | None
    source: str
    settings: Values
    task: str | None = None
    revision: str | None = None


def open_models(
    models: Sequence[Wanted],
    shared: Values,
    defaults: Values,
    adapters: Mapping[str, str] | None = None,
) -> list[Scorer]:
    """`shared` are the settings that were given for all, of which `max_memory` caps their sum."""
    with ExitStack() as on_failure:
        scratches, sources = [], []
        for model in models:
            scratches.append(Path(tempfile.mkdtemp(prefix="stoker-")))
            on_failure.callback(shutil.rmtree, scratches[-1])
            with phase(f"Fetching {model.name or 'the model'}"):
                given = Settings.resolve({}, model.settings)
                fetched = fetch_any(model.source, given, model.task, model.revision, scratches[-1])
            sources.append(fetched)
        names = [model.name for model in models]
        generators = [m.name for m, s in zip(models, sources, strict=True) if _generates(m, s)]
        for name, (base, uri) in placed(adapters or {}, generators).items():
            source = sources[at := names.index(base)]
            with phase(f"Fetching {name}"):
                adapter = fetch_adapter(name, uri, scratches[at])
            sources[at] = replace(source, adapters=source.adapters | {name: adapter})
        lineup = line_up(models, sources, defaults)
        if len(lineup) > 1:
            lineup = divide_memory(lineup, host_of(lineup).capped(caps(lineup, shared)))
        scorers = load_all(lineup)
        on_failure.pop_all()
    for scorer, scratch in zip(scorers, scratches, strict=True):
        scorer.on_close(partial(shutil.rmtree, scratch, ignore_errors=True))
    return scorers


def placed(
    adapters: Mapping[str, str], generators: Collection[str | None]
) -> dict[str, tuple[str | None, str]]:
    """By name, each adapter's model and source. Of several `generators`, `MODEL/NAME` names one."""
    found: dict[str, tuple[str | None, str]] = {}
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


def _generates(model: Wanted, source: Source) -> bool:
    code = Settings.resolve(source.settings, model.settings).trust_remote_code
    checkpoint = source.checkpoint(code)
    return (
        source.unmerged or choose_task(model.task or source.task, checkpoint).head is Head.GENERATE
    )


def line_up(models: Sequence[Wanted], sources: Sequence[Source], defaults: Values) -> Lineup:
    """Each with the plan that it would have alone."""
    lineup = {}
    for model, source in zip(models, sources, strict=True):
        name = model.name or source.identity.registered_name or source.origin.get("name") or "model"
        with multi_model.naming(name) if len(models) > 1 else nullcontext():
            lineup[name] = plan_source(source, model.settings, task=model.task, defaults=defaults)
    names = [*lineup, *(name for planned in lineup.values() for name in planned.source.adapters)]
    for name in {name for name in names if names.count(name) > 1}:
        raise SettingsError(
            f"Two of the models and adapters are called {name!r}, so a request could not choose "
            "between them. Give one another name."
        )
    return lineup


def host_of(lineup: Lineup) -> Hardware:
    engine_configs = [planned.engine_config for planned in lineup.values()]
    host = inspect_host(with_gpus=any(each.settings.device_map != "cpu" for each in engine_configs))
    obstacles = {k: v for each in engine_configs for k, v in each.hardware.obstacles.items()}
    return replace(host, obstacles=obstacles)


def plans_of(lineup: Lineup) -> dict[str, Plan]:
    return {name: planned.engine_config.plan for name, planned in lineup.items()}


def caps(lineup: Lineup, shared: Values) -> Settings:
    """Only the limit on the sum of all the models. An Apple GPU's is left to each plan."""
    first, *others = lineup.values()
    limit = (Settings.resolve({}, shared) if others else first.engine_config.settings).max_memory
    if isinstance(limit, dict):
        limit = {device: size for device, size in limit.items() if device != "mps"}
    return Settings.of({"max_memory": limit})


def divide_memory(lineup: Lineup, host: Hardware) -> Lineup:
    """With plans that fit `host` together. Raises if there are several and they cannot."""
    engine_configs = {name: planned.engine_config for name, planned in lineup.items()}
    if len(lineup) == 1:
        engine_configs = {name: each.replan(hardware=host) for name, each in engine_configs.items()}
    else:
        needs = {name: (each.footprint, each.settings) for name, each in engine_configs.items()}
        for name, (plan, share) in multi_model.divide(needs, host).items():
            engine_configs[name] = replace(engine_configs[name], plan=plan, hardware=share)
    return {name: replace(lineup[name], engine_config=engine_configs[name]) for name in lineup}


def load_all(lineup: Lineup) -> list[Scorer]:
    several, scorers = len(lineup) > 1, []
    if several:
        logger.info(
            "The models fit together.\n%s", multi_model.summary(plans_of(lineup)), extra=VERBATIM
        )
    with ExitStack() as on_failure:
        for name, planned in lineup.items():
            with phase(f"Loading {name}") if several else nullcontext():
                scorers.append(planned.load(name))
            on_failure.callback(scorers[-1].close)
        on_failure.pop_all()
    return scorers
