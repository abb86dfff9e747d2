"""A path of `stoker serve`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ..errors import StokerError, error_body

PLAIN_TEXT = "text/plain"  # the one key of a result that a route sends as it stands


def mark_if_truncated(truncated: bool) -> dict[str, bool]:
    """For an item of a reply whose shape is another API's."""
    return {"truncated": True} if truncated else {}


@dataclass(frozen=True)
class Route:
    """A path of `stoker serve`. The JSON posted to it is one row, and the answer is its result."""

    path: str
    request: type[BaseModel]  # what `begin` validates that row with
    keys: tuple[str, ...]  # that every answer has
    vectors: bool = False  # it is quick to begin, and its answer is mostly floats
    aliases: tuple[str, ...] = ()  # other paths for the same
    computes: bool = True  # otherwise it answers without the engine, and is not traced
    named_events: bool = False  # a stream names each event by its `type`, and has no `[DONE]`
    form: bool = False  # the row is posted as multipart/form-data, and not as JSON
    error_body: Callable[[StokerError], dict[str, Any]] = error_body
