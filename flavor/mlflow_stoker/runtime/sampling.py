"""Chooses the next token of every row in a step, each by its own rules."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import EngineError, StokerError
from ..scheduling.batch import Token
from ..scheduling.request import Sampling

_SHORTLIST = 512  # top_p usually ends within this many tokens, which spares sorting the rest
_COLDEST = 1e-5  # a lower temperature is greedy; dividing by it could overflow


@dataclass(frozen=True, slots=True)
class Draw:
    sampling: Sampling
    history: list[int]
    prompt_length: int

    @property
    def generated(self) -> list[int]:
        return self.history[self.prompt_length :]


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[Token | StokerError]:
    """`logits` is [rows, vocabulary], and is overwritten."""
    logits = logits.float()
    reported = [row for row, draw in enumerate(draws) if draw.sampling.logprobs is not None]
    logprobs = logits[reported].log_softmax(-1) if reported else None
    _penalize(logits, draws)
    failures = _constrain(logits, draws)
    best, chosen = _argmax(logits)
    if warm := [row for row, draw in enumerate(draws) if draw.sampling.temperature >= _COLDEST]:
        chosen[warm] = _draw(logits[warm], [draws[row] for row in warm])
    tokens = torch.where(best.isfinite(), chosen, -1).tolist()  # the step's one synchronisation
    results: list[Token | StokerError] = [
        failures.get(row) or (Token(token) if token >= 0 else not_finite())
        for row, token in enumerate(tokens)
    ]
    if logprobs is not None:
        most = min(max(draws[row].sampling.logprobs or 0 for row in reported), logits.shape[1])
        own = logprobs.gather(1, chosen[reported, None])[:, 0].tolist()
        values, ids = (part.tolist() for part in logprobs.topk(most))
        for at, row in enumerate(reported):
            if isinstance(results[row], Token):
                others = tuple(zip(ids[at], values[at], strict=True))
                results[row] = Token(tokens[row], own[at], others[: draws[row].sampling.logprobs])
    return results


def not_finite() -> EngineError:
    return EngineError(
        "The model's output for this row is NaN or infinite. If it runs in float16, load it with "
        "`dtype` set to 'bfloat16' or 'float32'."
    )


def _argmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest logit and its index. A NaN counts as the largest."""
    if logits.device.type != "cpu":
        return logits.max(-1)
    chosen = torch.from_numpy(logits.numpy().argmax(-1))  # vectorised, unlike torch's
    return logits.gather(1, chosen[:, None])[:, 0], chosen


def _penalize(logits: Tensor, draws: Sequence[Draw]) -> None:
    rows: list[int] = []
    tokens: list[int] = []
    factors: list[float] = []
    shifts: list[float] = []
    for row, draw in enumerate(draws):
        rule = draw.sampling
        shift = dict(rule.logit_bias)
        if rule.frequency_penalty or rule.presence_penalty:
            for token, count in Counter(draw.generated).items():
                penalty = count * rule.frequency_penalty + rule.presence_penalty
                shift[token] = shift.get(token, 0.0) - penalty
        seen = set(draw.history) if rule.repetition_penalty != 1 else set()
        for token in seen.union(shift):
            rows.append(row)
            tokens.append(token)
            factors.append(rule.repetition_penalty if token in seen else 1.0)
            shifts.append(shift.get(token, 0.0))
    if rows:
        where = tuple(torch.tensor([rows, tokens]).to(logits.device))
        factor, offset = torch.tensor([factors, shifts]).to(logits)
        values = logits[where]
        logits[where] = torch.where(values < 0, values * factor, values / factor) + offset


def _constrain(logits: Tensor, draws: Sequence[Draw]) -> dict[int, StokerError]:
    failures: dict[int, StokerError] = {}
    masks: dict[int, np.ndarray] = {}
    for row, draw in enumerate(draws):
        if draw.sampling.constraint is not None:
            try:
                bits = draw.sampling.constraint(draw.generated)
            except StokerError as error:
                failures[row] = error
            else:
                masks[row] = np.unpackbits(bits, count=logits.shape[1], bitorder="little")
    if masks:
        banned = torch.from_numpy(np.stack(list(masks.values())) == 0).to(logits.device)
        logits[list(masks)] = logits[list(masks)].masked_fill_(banned, -math.inf)
    return failures


def _draw(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Gumbel-max in two levels: first a group of tokens, then a token within it.

    The noise depends only on the row's seed and position, so neighbours, retries and devices do
    not change it, and rounding matters only in a near tie. Two levels need 2*sqrt(V) random
    numbers, not V.
    """
    rules = [draw.sampling for draw in draws]
    logits -= logits.amax(-1, keepdim=True)
    logits /= logits.new_tensor([[rule.temperature] for rule in rules])
    if any(rule.top_k or rule.top_p < 1 or rule.min_p for rule in rules):
        logits.masked_fill_(logits < _floor(logits, rules), -math.inf)
    rows, vocabulary = logits.shape
    side = math.isqrt(vocabulary - 1) + 1
    groups = F.pad(logits, (0, side * side - vocabulary), value=-math.inf).view(rows, side, side)
    seeds = ((d.sampling.seed % 2**64, len(d.history) - d.prompt_length) for d in draws)
    noise = np.stack([np.random.default_rng(seed).gumbel(size=(2, side)) for seed in seeds])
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
