"""`choices`: the probability of each as the model's whole reply, which is its tokens and an end."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np

from ..engine.batch import Token
from ..engine.job import Probe, Strategy
from ..engine.request import Sampling
from ..errors import EngineError, InputError

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class _Branch:
    """The nodes of one choice that no choice before it has. A node is known by its depth."""

    choice: int
    first: int
    forks: dict[int, list[int]] = field(default_factory=dict)  # where later choices leave it


class Choices:
    """The choices make a tree of tokens. Each of its nodes is computed once, and tells the
    log-probability of every token that may follow it."""

    def __init__(self, labels: Sequence[str], spelt: Sequence[Tokens], ends: Collection[int]):
        self._labels, self._spelt, self.ends = labels, spelt, sorted(ends)
        self.longest = max(map(len, spelt))
        counts, ending = Counter(spelt), set(ends)
        for label, tokens in zip(labels, spelt, strict=True):
            if not tokens or counts[tokens] > 1 or not ending.isdisjoint(tokens):
                raise InputError(
                    f"To this model, {label!r} in `choices` is nothing, or the same as another, or "
                    "has a token that ends a reply. Reword it."
                )
        self._branches: list[_Branch] = []
        path: list[_Branch] = []  # from the root to the latest choice
        for choice in sorted(range(len(spelt)), key=spelt.__getitem__):
            tokens, depth = spelt[choice], -1
            if path:  # sorted, each has the most in common with the one before it
                same = map(eq, spelt[path[-1].choice], tokens)
                depth = sum(takewhile(bool, same))
                while path[-1].first > depth:
                    path.pop()
                path[-1].forks.setdefault(depth, []).append(tokens[depth])
            path.append(_Branch(choice, depth + 1))
            self._branches.append(path[-1])

    def strategy(self, columns: dict[str, Any]) -> Strategy:
        """It ends by putting the label and the scores in `columns`."""
        totals, best, reply = np.empty(len(self._spelt)), (-math.inf, 0), []
        after: list[dict[int, float]] = []  # for each node of the latest choice
        for branch in self._branches:
            tokens = self._spelt[branch.choice]
            own = (*zip(tokens), tuple(self.ends))
            watched = tuple((*each, *branch.forks.get(at, ())) for at, each in enumerate(own))
            sampling = Sampling(logprobs=0, forced=tokens, watched=watched)
            found = yield Probe(tokens[: branch.first], len(own), sampling)
            after[branch.first :] = (
                dict(zip(following, token.watched, strict=True))
                for following, token in zip(watched[branch.first :], found, strict=True)
            )
            ending = float(np.logaddexp.reduce([after[-1][end] for end in self.ends]))
            logprobs = [*(after[at][token] for at, token in enumerate(tokens)), ending]
            totals[branch.choice] = total = sum(logprobs)
            if (total, -branch.choice) > best:
                best = total, -branch.choice
                reply = list(map(Token, (*tokens, self.ends[0]), logprobs))
        if not math.isfinite(totals.max()):
            raise EngineError("The model gives no probability to any of the `choices`.")
        scores = np.exp(totals - np.logaddexp.reduce(totals)).tolist()
        label = self._labels[-best[1]]
        columns |= {"text": label, "label": label, "score": scores[-best[1]], "scores": scores}
        return reply
