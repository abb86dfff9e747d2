"""What a rank tells its parent. They talk over socket pairs, which no other process can reach."""

from dataclasses import dataclass
from typing import Generic, TypeVar

PULSE = 0.25  # seconds between a rank's signs of life

Value = TypeVar("Value")


@dataclass(frozen=True)
class Reply(Generic[Value]):
    """To the engine config, or to a step."""

    value: Value | None
    error: Exception | None
    collectives: int  # ranks that differ in this count cannot go on together


@dataclass(frozen=True)
class Note:
    """A line for the parent's log."""

    level: int
    text: str
