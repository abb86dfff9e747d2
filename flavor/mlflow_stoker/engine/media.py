"""An image or audio, as the model's processor has prepared it, and its place in a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Self

import numpy as np

NO_TOKEN = -1  # in the ids that go to, or come from, a model of speech


@dataclass(frozen=True, eq=False, slots=True)
class Media:
    digest: bytes  # cryptographic: a collision would answer one caller about another's picture
    arrays: Mapping[str, np.ndarray]  # the model's arguments
    # The tokens of the prompt that stand for it, in order.
    places: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    bidirectional: bool = False  # those tokens attend both ways, so no step may end among them

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        digest = blake2b(digest_size=16)
        for array in arrays.values():
            digest.update(repr(array.shape).encode())
            digest.update(array.data)
        return cls(digest.digest(), arrays)

    @property
    def start(self) -> int:
        return int(self.places[0])

    @property
    def end(self) -> int:
        return int(self.places[-1]) + 1

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


def runs_of(places: np.ndarray) -> list[np.ndarray]:
    """Those that follow one another, such as the tokens of one tile."""
    return np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
