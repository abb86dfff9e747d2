"""What a release must pass before any client reaches it."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import numpy as np
import pyarrow as pa

from ...api.scorer import Scorer
from ...errors import CheckpointError, CutShortError, DeploymentError, SettingsError, StokerError
from ...flavor.load import Planned
from ...flavor.multi_model import Lineup
from ...logs import logger, phase
from ...protocols.routes import routes_by_path
from ...services.output_processor import Result, Value
from .staging import plan_release
from .state import Copy, Folder, Release, read_json, write_json

Interface = dict[str, set[str]]  # what clients rely on
_MAY_GROW = ("result columns", "routes")
_TYPE_NAMES = {"string": "text", "double": "number", "int64": "integer", "bool": "boolean"}
_WIDTHS = "vector widths"


def smoke_test(scorer: Scorer, subject: str = "It") -> Result:
    """Its answer, which is empty if it was cut short."""
    params = scorer.defaults.with_needed()
    ((_, outcome),) = scorer.score([scorer.task.example_for(params)], params)
    if isinstance(outcome, CutShortError):
        return {}
    if isinstance(outcome, StokerError):
        raise CheckpointError(f"{subject} failed its smoke test: {outcome}")
    return outcome


class CompatibilityCheck:
    """Compares each model of a new release with the one that it replaces."""

    def __init__(
        self, folder: Folder, release: Release, lineup: Lineup, *, allow_breaking: bool
    ) -> None:
        """Refuses at once what shows before any weight is read."""
        self._folder, self._new = folder, dict(zip(lineup, release.models, strict=True))
        self._embedders: dict[str, tuple[Copy, Planned]] = {}
        self._widths: dict[str, list[str]] = {}
        if allow_breaking or not (current := folder.read().current):
            return
        for old in current.models:
            name = next((n for n, new in self._new.items() if new.replaces(old)), None)
            if name is None or self._new[name].id == old.id:
                continue
            new = _describe_interface(lineup[name])
            with _unless_damaged(old):
                (planned,) = plan_release(folder, Release((old,), current.settings)).values()
                _require_compatible(name, _describe_interface(planned), new)
                if any("embedding" in column for column in new["result columns"]):
                    self._embedders[name] = old, planned

    def probe_old(self) -> None:
        """An embedder whose widths were not kept is loaded for them, before the new ones are."""
        for name, (old, planned) in self._embedders.items():
            if kept := read_json(self._folder.widths(old)):
                self._widths[name] = kept
                continue
            with (
                _unless_damaged(old),
                phase("Probing", shown=True),
                closing(planned.load()) as scorer,
            ):
                self._widths[name] = list(_find_widths(smoke_test(scorer)))

    def check_answer(self, name: str, answer: Result) -> None:
        found = list(_find_widths(answer))
        if name in self._widths:
            _require_compatible(name, {_WIDTHS: {*self._widths[name]}}, {_WIDTHS: {*found}})
        if found:
            with suppress(OSError):  # the disk is full, and they can be found again
                (path := self._folder.widths(self._new[name])).parent.mkdir(exist_ok=True)
                write_json(path, found)


@contextmanager
def _unless_damaged(old: Copy) -> Iterator[None]:
    """A copy that cannot serve must not stop its own repair."""
    try:
        yield
    except (CheckpointError, SettingsError) as error:
        logger.info("%s cannot be compared with its successor. %s", old.model_uri, error)


def _describe_interface(planned: Planned) -> Interface:
    """The signature as this release would write it, with the labels and the routes."""
    task, checkpoint = planned.kind, planned.engine_config.checkpoint
    params = task.Params.pick_from(planned.model.defaults.params)
    fields, served = dict(_flatten_fields(pa.struct(task.result_schema(params, None)))), set()
    labels = getattr(params, "choices", None) or ()
    order = {", ".join(labels)} if labels else set()  # `scores` has no names, only this order
    if not labels and any(name.rpartition(".")[2] == "label" for name in fields):
        labels = checkpoint.config.id2label.values()
    for path, route in routes_by_path().items():
        with suppress(CheckpointError):
            if route.head is task.head:
                route.check(checkpoint)
                served.add(path)
    return {
        "input columns": set(task.inputs(params).required),
        "result columns": {f"{name} ({kind})" for name, kind in fields.items()},
        "labels": set(labels),
        "ordered scores": order,
        "routes": served,
    }


def _flatten_fields(kind: pa.DataType, path: str = "") -> Iterator[tuple[str, str]]:
    if pa.types.is_list(kind):
        yield from _flatten_fields(kind.value_type, f"{path}[]")
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from _flatten_fields(field.type, f"{path}.{field.name}" if path else field.name)
    else:
        yield path, _TYPE_NAMES.get(str(kind), str(kind))


def _find_widths(answer: Value, name: str = "") -> Iterator[str]:
    """Of the vectors in a probe's answer, which no signature has."""
    if isinstance(answer, Mapping):
        for key, value in answer.items():
            yield from _find_widths(value, key)
    elif isinstance(answer, list | np.ndarray):
        if name.startswith("embedding"):
            yield str(np.shape(answer)[-1])
        else:
            for item in answer:
                yield from _find_widths(item)


def _require_compatible(subject: str, old: Interface, new: Interface) -> None:
    changes = []
    for part in old:
        lost, gained = old[part] - new[part], () if part in _MAY_GROW else new[part] - old[part]
        ways = [
            f"{verb} {', '.join(sorted(names)):.300}"
            for verb, names in (("lose", lost), ("gain", gained))
            if names
        ]
        changes += [f"its {part} {' and '.join(ways)}"] * bool(ways)
    if changes:
        raise DeploymentError(
            f"The clients of {subject} would break: {'; '.join(changes)}. Deploy it under another "
            "name, or pass --allow-breaking (-C allow_breaking=true)."
        )
