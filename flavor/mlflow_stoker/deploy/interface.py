"""What clients rely on in a model, so that an update cannot take it away unasked."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..errors import CheckpointError, DeploymentError
from ..packaging.load import Planned
from ..tasks.catalog import routes
from ..tasks.columns import Sometimes
from ..tasks.protocols.translation import Translation

Interface = dict[str, set[str]]
_MAY_GROW = ("result columns", "routes")


def declared(planned: Planned) -> Interface:
    """The signature as this release would write it, with the labels and the routes."""
    task, checkpoint = planned.kind, planned.blueprint.checkpoint
    params = task.Params.picked_from(planned.source.params)
    fields, served = dict(_fields(task.outputs(params))), set()
    labels = getattr(params, "choices", None) or ()
    if not labels and any(name.rpartition(".")[2] == "label" for name in fields):
        labels = checkpoint.config.id2label.values()
    for path, kind in routes().items():
        with suppress(CheckpointError):
            if not issubclass(kind, Translation) and kind.head == task.head:
                kind.check(checkpoint)
                served.add(path)
    return {
        "input columns": set(task.inputs(params).required),
        "result columns": {f"{name} ({kind})" for name, kind in fields.items()},
        "labels": set(labels),
        "routes": served,
    }


def _fields(kind: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(kind, Sometimes):
        yield from _fields(kind.kind, path)
    elif isinstance(kind, list):
        yield from _fields(kind[0], f"{path}[]")
    elif isinstance(kind, dict):
        for name, each in kind.items():
            yield from _fields(each, f"{path}.{name}" if path else name)
    else:
        yield path, kind


def embeds(interface: Interface) -> bool:
    return any("embedding" in column for column in interface["result columns"])


def widths(answer: Any, name: str = "") -> Iterator[int]:
    """Of the vectors in a probe's answer, which no signature has."""
    if isinstance(answer, Mapping):
        for key, value in answer.items():
            yield from widths(value, key)
    elif isinstance(answer, list | np.ndarray):
        if name.startswith("embedding"):
            yield np.shape(answer)[-1]
        else:
            for item in answer:
                yield from widths(item)


def require_compatible(subject: str, old: Interface, new: Interface) -> None:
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
