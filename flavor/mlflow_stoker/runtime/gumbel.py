"""Draws a token at a temperature, by Gumbel-max in two levels: a group of tokens, then one of it.

The noise depends only on the row's seed and position, so neighbours, retries and devices do not
change it, and rounding matters only in a near tie. Two levels need 2*sqrt(V) random numbers, not V.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..scheduling.request import Sampling

_SHORTLIST = 512  # top_p usually ends within this many tokens, which spares sorting the rest


def _side(vocabulary: int) -> int:
    return math.isqrt(vocabulary - 1) + 1


def _noise(rule: Sampling, position: int, side: int) -> np.ndarray:
    return np.random.default_rng((rule.seed % 2**64, position)).gumbel(size=(2, side))


def draw_row(logits: np.ndarray, rule: Sampling, position: int) -> int:
    """For a CPU, where one row stays in the cache through all its passes. It overwrites it."""
    side = _side(len(logits))
    groups = np.zeros((side, side), np.float32)
    with np.errstate(all="ignore"):  # the caller reports a row that is not finite
        logits -= logits.max()
        logits *= math.log2(math.e) / rule.temperature
        weights = groups.ravel()[: len(logits)]
        torch.exp2(torch.from_numpy(logits), out=torch.from_numpy(weights))  # faster than exp
        least = _least_weight(weights, rule)
        outer, inner = _noise(rule, position, side).astype(np.float32)
        if least:
            weights *= weights >= least
        group = int((np.log(np.einsum("ij->i", groups)) + outer).argmax())
        within = int((np.log(groups[group]) + inner).argmax())
    return min(group * side + within, len(logits) - 1)


def _least_weight(weights: np.ndarray, rule: Sampling) -> float:
    """The lowest that top_k, top_p and min_p keep, in that order. The highest weight is 1."""
    least = 0.0
    if 0 < rule.top_k < len(weights):
        weights = np.partition(weights, -rule.top_k)[-rule.top_k :]
        least = weights.min()
    if rule.top_p < 1 and np.isfinite(total := weights.sum()):
        # Tokens under this weight cannot add up to what top_p leaves out, so they need no sorting.
        ranked = np.sort(np.compress(weights >= (1 - rule.top_p) * total / len(weights), weights))
        if len(ranked := ranked[::-1]):
            least = ranked[
                min(ranked.cumsum(dtype=float).searchsorted(rule.top_p * total), len(ranked) - 1)
            ]
    return max(least, rule.min_p)


def draw_batch(logits: Tensor, rules: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    """For a GPU: the same tokens, for all rows at once. It overwrites `logits`."""
    logits -= logits.amax(-1, keepdim=True)
    logits /= logits.new_tensor([[rule.temperature] for rule in rules])
    if any(rule.top_k or rule.top_p < 1 or rule.min_p for rule in rules):
        logits.masked_fill_(logits < _floor(logits, rules), -math.inf)
    rows, vocabulary = logits.shape
    side = _side(vocabulary)
    groups = F.pad(logits, (0, side * side - vocabulary), value=-math.inf).view(rows, side, side)
    noise = np.stack([_noise(*pair, side) for pair in zip(rules, positions, strict=True)])
    outer, inner = torch.from_numpy(noise).to(logits).unbind(1)
    weights = groups.exp_()
    group = (weights.sum(-1).log() + outer).argmax(-1)
    within = (weights[torch.arange(rows, device=logits.device), group].log() + inner).argmax(-1)
    return (group * side + within).clamp_(max=vocabulary - 1)


def _floor(logits: Tensor, rules: Sequence[Sampling]) -> Tensor:
    """The lowest logit that each row keeps under top_k, top_p and min_p, in that order."""
    vocabulary = logits.shape[1]
    floor = logits.new_tensor([[rule.min_p] for rule in rules]).log()
    if not any(rule.top_k or rule.top_p < 1 for rule in rules):
        return floor
    top_k = torch.tensor([[min(r.top_k or vocabulary, vocabulary)] for r in rules]).to(
        logits.device
    )
    top_p = logits.new_tensor([[rule.top_p] for rule in rules])
    whole = logits.exp().sum(-1, keepdim=True)
    shortlist = max(_SHORTLIST, *(rule.top_k for rule in rules))
    for width in (min(shortlist, vocabulary), vocabulary):
        ranked = logits.topk(width).values
        mass = ranked.exp().cumsum(-1)
        last = (top_k - 1).clamp(max=width - 1)
        total = torch.where(top_k <= width, mass.gather(1, last), whole)
        end = torch.where(top_p < 1, (mass < top_p * total).sum(-1, keepdim=True), vocabulary)
        end = torch.minimum(end, top_k - 1)
        unlimited = (top_k == vocabulary) & (top_p >= 1)
        if width == vocabulary or bool(((end < width) | unlimited).all()):
            break
    cut = ranked.gather(1, end.clamp(max=width - 1)).masked_fill(unlimited, -math.inf)
    return torch.maximum(floor, cut)
