"""Draws tokens at a temperature, by Gumbel-max in two levels: a group of tokens, then one of it.

The noise depends only on the row's seed and position, so neighbours and retries do not change it,
and rounding matters only in a near tie. Two levels need 2*sqrt(V) random numbers, not V.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor
from torch.nn import functional as F

from ..engine.step import SamplingInput

_RANKED_AT_ONCE = 2**22  # weights; a sort takes many times their memory


class Draws:
    """A token for each of `rows`. Its `arrays` must be sent to where their logits are."""

    def __init__(self, rules: SamplingInput, rows: np.ndarray, vocabulary: int) -> None:
        top_k, top_p, min_p = rules.top_k[rows], rules.top_p[rows], rules.min_p[rows]
        keys = zip(rules.seed[rows].tolist(), rules.generated[rows].tolist(), strict=True)
        self._generators = list(map(default_rng, keys))
        top_k, cut = np.where(top_k < vocabulary, top_k, 0), np.flatnonzero(top_p < 1)
        self._top_k = int(top_k.max())
        self._widest_nucleus = self._top_k if top_k[cut].all() else vocabulary
        self.arrays = {
            "sharpness": (math.log2(math.e) / rules.temperature[rows]).astype(np.float32),
            "noise": _noise(self._generators, _side(vocabulary)),
        }
        if self._top_k:
            self.arrays["top_k"] = top_k
        if len(cut):
            share = np.where(top_p < 1, np.maximum(top_p, 1e-30), math.inf)
            self.arrays |= {"top_p": share.astype(np.float32), "cut": cut}
        if min_p.any():
            self.arrays["min_p"] = min_p.astype(np.float32)

    def tokens(self, logits: Tensor, best: Tensor, sent: Mapping[str, Tensor]) -> Tensor:
        """`best` has the rows' largest logits, and `logits` is overwritten."""
        sharpness = sent["sharpness"].unsqueeze(1)
        weights = logits.sub_(best.unsqueeze(1)).mul_(sharpness).exp2_()  # faster than exp
        if "top_k" in sent:
            ranked = F.pad(weights.topk(self._top_k).values, (1, 0))
            _drop_below(weights, ranked.gather(1, sent["top_k"].unsqueeze(1)))
        masses, least = _group_masses(weights), sent.get("min_p")
        nucleus = sent["top_p"] * masses.sum(1) if "top_p" in sent else None
        if nucleus is not None and _sorts(weights):
            edges = _edges(weights, nucleus, sent["cut"], self._widest_nucleus)
            nucleus, least = None, edges if least is None else least.maximum(edges)
        if least is not None:
            _drop_below(weights, least.unsqueeze(1))
            masses = _group_masses(weights)
        return _draw_within(weights, masses, sent["noise"], self._generators, nucleus)


def _sorts(weights: Tensor) -> bool:
    """A GPU sorts fast, and would sit idle while the host decided which rows must draw again."""
    return weights.is_cuda


def _drop_below(weights: Tensor, least: Tensor) -> None:
    weights.mul_(torch.ge(weights, least, out=torch.empty_like(weights)))  # masks are slow on a CPU


def _edges(weights: Tensor, nucleus: Tensor, rows: Tensor, widest: int) -> Tensor:
    """top_p with a sort: the least weight that each of `rows` keeps, and 0 for the others."""
    edges = torch.zeros_like(nucleus)
    for some in rows.split(max(1, _RANKED_AT_ONCE // widest)):
        ranked = weights[some].topk(widest).values
        last = (ranked.cumsum(1) < nucleus[some].unsqueeze(1)).sum(1, keepdim=True)
        edges[some] = ranked.gather(1, last.clamp_(max=widest - 1)).squeeze(1)
    return edges


def _draw_within(
    weights: Tensor,
    masses: Tensor,
    noise: Tensor,
    generators: list[Generator],
    nucleus: Tensor | None,
) -> Tensor:
    """top_p without a sort. A token is outside if the likelier ones weigh `nucleus` or more, and
    then its row draws again from those alone. Every draw is fair among the tokens inside."""
    tokens = _gumbel_max(weights, masses, noise)
    if nucleus is None:
        return tokens
    own = weights.gather(1, tokens.unsqueeze(1))
    likelier = F.threshold(weights.div_(own), 1, 0, inplace=True)
    masses, nucleus = _group_masses(likelier), nucleus / own.squeeze(1)
    if again := (masses.sum(1) >= nucleus).nonzero().flatten().tolist():
        generators = [generators[row] for row in again]
        noise = torch.from_numpy(_noise(generators, masses.shape[1])).to(weights.device)
        tokens[again] = _draw_within(
            likelier[again], masses[again], noise, generators, nucleus[again]
        )
    return tokens


def _side(vocabulary: int) -> int:
    return math.isqrt(vocabulary - 1) + 1


def _group_masses(weights: Tensor) -> Tensor:
    """[rows, side]. The last groups may be short, or empty."""
    side = _side(weights.shape[1])
    whole = weights.unfold(1, side, side).sum(2)
    rest = weights[:, whole.shape[1] * side :].sum(1, keepdim=True)
    return F.pad(torch.cat([whole, rest], 1), (0, side - whole.shape[1] - 1))


def _noise(generators: list[Generator], side: int) -> np.ndarray:
    """Dividing a weight by exponential noise is adding Gumbel noise to its logarithm."""
    uniform = np.stack([generator.random((2, side)) for generator in generators])
    return np.maximum(-np.log(1 - uniform), 1e-30).astype(np.float32)


def _gumbel_max(weights: Tensor, masses: Tensor, noise: Tensor) -> Tensor:
    (outer, inner), side, last = noise.unbind(1), masses.shape[1], weights.shape[1] - 1
    group = (masses / outer).argmax(1, keepdim=True)
    members = group * side + torch.arange(side, device=weights.device)
    within = weights.gather(1, members.clamp(max=last)).masked_fill_(members > last, 0)
    return members.gather(1, (within / inner).argmax(1, keepdim=True))[:, 0].clamp_(max=last)
