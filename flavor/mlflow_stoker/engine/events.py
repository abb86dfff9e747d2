"""What the engine tells a caller. Each job ends with exactly one Finished or Failed."""

from dataclasses import dataclass
from typing import Any

from ..errors import StokerError
from .batch import Token


@dataclass(frozen=True, slots=True)
class Delta:
    """A new token and the text that it released. Only jobs that ask for deltas get them."""

    key: int
    text: str
    token: Token
    offset: int = 0  # where the token begins in the text, released or not


@dataclass(frozen=True, slots=True)
class Finished:
    key: int
    value: Any  # the whole text, or an encoder's array
    prompt_tokens: int
    completion_tokens: int = 0
    reason: str = "stop"
    cached_tokens: int = 0  # of the prompt, which the prefix cache spared computing


@dataclass(frozen=True, slots=True)
class Failed:
    key: int
    error: StokerError


Event = Delta | Finished | Failed
