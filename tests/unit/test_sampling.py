import itertools
import math

import pytest
import torch
import transformers

from mlflow_stoker import EngineError
from mlflow_stoker.runtime.gumbel import _floor, draw_batch, draw_row
from mlflow_stoker.runtime.sampling import Draw, sample
from mlflow_stoker.scheduling.request import Sampling


def draw(history=(0,), prompt_length=1, **rules):
    return Draw(Sampling(**rules), list(history), prompt_length)


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def test_tokens_follow_the_distribution():
    logits, rows = randn(11), 20_000
    tokens = sample(logits.repeat(rows, 1), [draw(temperature=0.7, seed=s) for s in range(rows)])
    shares = torch.bincount(torch.tensor([token.id for token in tokens]), minlength=11) / rows
    assert (shares - (logits / 0.7).softmax(0)).abs().max() < 0.012


def test_filters_keep_what_transformers_keeps():
    cases = [
        (0, 1, 0),
        (5, 1, 0),
        (0, 0.3, 0),
        (0, 0.95, 0),
        (700, 0.9, 0),
        (50, 0.8, 0.2),
        (9999, 1, 0.01),
    ]
    logits = randn(len(cases), 3000) * 2
    logits -= logits.amax(-1, keepdim=True)
    for rows in ([0, 1, 2], range(len(cases))):  # within the shortlist, and beyond it
        rules = [Sampling(top_k=cases[r][0], top_p=cases[r][1], min_p=cases[r][2]) for r in rows]
        kept = logits[list(rows)] >= _floor(logits[list(rows)], rules)
        for row, rule in zip(rows, rules, strict=True):
            scores = transformers.TopKLogitsWarper(rule.top_k or 3000)(None, logits[row : row + 1])
            scores = transformers.TopPLogitsWarper(rule.top_p)(None, scores)
            scores = transformers.MinPLogitsWarper(rule.min_p)(None, scores)
            assert kept[row].tolist() == scores[0].isfinite().tolist()


def test_a_seed_is_indifferent_to_neighbours():
    logits, seeded = randn(3, 500), draw(temperature=1.0, seed=7)
    crowd = sample(logits.clone(), [draw(temperature=2.0, top_k=3), seeded, draw()])
    assert crowd[1] == sample(logits[1:2].clone(), [seeded])[0]
    assert crowd[2].id == logits[2].argmax()


@pytest.mark.parametrize(
    ("rules", "winner"),
    [
        ({}, 0),
        ({"repetition_penalty": 2.0}, 3),  # the prompt counts too
        ({"presence_penalty": 1.5}, 1),  # only the output does
        ({"presence_penalty": 0.3}, 0),
        ({"frequency_penalty": 0.3}, 1),
        ({"logit_bias": {2: 10.0}}, 2),
    ],
)
def test_penalties(rules, winner):
    logits = torch.tensor([[3.0, 2.5, -1.0, 2.0]])
    assert sample(logits, [draw([1, 0, 0], **rules)])[0].id == winner


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_nan_fails_its_own_row_only(temperature):
    logits = torch.tensor([[0.0, math.nan, 1.0], [0.0, 99.0, 1.0]])
    bad, good = sample(logits, [draw(temperature=temperature, top_p=0.9)] * 2)
    assert isinstance(bad, EngineError)
    assert good.id == 1


def test_logprobs_are_the_models_own():
    logits = randn(1, 50)
    expected = logits[0].log_softmax(0)
    (token,) = sample(logits.clone(), [draw(logprobs=2, logit_bias={4: 100.0})])
    assert (token.id, token.logprob) == (4, pytest.approx(float(expected[4])))
    assert [id for id, _ in token.alternatives] == expected.topk(2).indices.tolist()


@pytest.mark.parametrize("spread", [0.5, 4.0])
def test_the_cpus_way_and_the_gpus_way_draw_the_same_tokens(spread):
    limits = itertools.product([0, 1, 40, 5000], [1.0, 0.9, 0.3, 1e-9], [0.0, 0.05], [0.3, 1.5])
    rules = [
        Sampling(temperature=t, top_k=k, top_p=p, min_p=m, seed=seed)
        for seed, (k, p, m, t) in enumerate(list(limits) * 4)
    ]
    logits = spread * torch.randn(len(rules), 3001, generator=torch.Generator().manual_seed(0))
    logits[:, ::7] = -torch.inf
    alone = [
        draw_row(row.numpy(), rule, 3) for row, rule in zip(logits.clone(), rules, strict=True)
    ]
    assert alone == draw_batch(logits, rules, [3] * len(rules)).tolist()
