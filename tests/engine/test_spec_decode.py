"""A draft model is used where it saves time, and paused where it does not. Time is made up."""

import numpy as np
import pytest

from mlflow_stoker.engine.flatten import FlatBatch
from mlflow_stoker.engine.kv_cache.groups import CacheConfig
from mlflow_stoker.engine.kv_cache.manager import CacheManager
from mlflow_stoker.engine.request import Request, Sequence
from mlflow_stoker.engine.scheduler import TokenScheduler
from mlflow_stoker.engine.step import SampledTokens
from mlflow_stoker.runners.draft_model import DraftModelProposer

SIZE, VOCABULARY = CacheConfig.of(2048, 4), 50_000


class Counting:
    """A model whose next token is its last plus one, unless it errs."""

    def __init__(self, world, step_cost, token_cost, errs=lambda token: False):
        self.world, self.costs, self.errs = world, (step_cost, token_cost), errs

    def execute(self, step):
        self.world.now += self.costs[0] + self.costs[1] * len(step.tokens)
        last = step.tokens[step.query_start_loc[step.sampled + 1] - 1].tolist()
        tokens = np.array([0 if self.errs(token) else token + 1 for token in last], np.int64)
        nothing = np.zeros((len(last), 0))
        return SampledTokens(tokens, np.full(len(last), -0.4), nothing, nothing)


class World:
    max_sequences, max_context, max_batch_tokens = 8, 4096, 256  # as the draft model's plan

    def __init__(self, draft_cost=None, errs=lambda token: False):
        self.now, self.model = 0.0, Counting(self, 1.0, 0.05)
        self.scheduler = TokenScheduler(CacheManager(SIZE), 10**6, 11)
        self.cache = CacheManager(SIZE)
        if draft_cost:
            self.draft = Counting(self, draft_cost, 0.004, errs)
            self.scheduler.proposer = DraftModelProposer(
                self.draft, self.cache, self, VOCABULARY, lambda: self.now
            )

    def seconds(self, prompt=8, output=300, rows=1, calls=1):
        began = self.now
        for call in range(calls):
            starts = (1 + 10 * call + 3000 * row for row in range(rows))
            requests = (Request(tuple(range(at, at + prompt)), output) for at in starts)
            self.serve({id: Sequence(id, 0, request) for id, request in enumerate(requests)})
        assert self.cache.blocks.available == SIZE.blocks()
        return self.now - began

    def serve(self, running):
        for sequence in running.values():
            self.scheduler.add(sequence)
        while running:
            flat = FlatBatch(batch := self.scheduler.next_batch(64, 2048))
            for results in flat.results(self.model.execute(flat.input)):
                for id, token in results.items():
                    assert token.id == running[id].tokens[-1] + 1
                    running[id].tokens.append(token.id)
                    if running[id].generated == running[id].request.max_tokens:
                        self.scheduler.remove(running.pop(id))
            self.scheduler.commit(batch)


def every_fifth(token):
    return token % 5 == 0


@pytest.mark.parametrize("work", [{}, {"rows": 3}, {"prompt": 2500, "output": 600}])
def test_a_cheap_model_that_is_mostly_right_saves_time(work):
    assert World(0.05, every_fifth).seconds(**work) < 0.8 * World().seconds(**work)


@pytest.mark.parametrize(
    ("cost", "errs", "work"),
    [
        (0.1, lambda token: True, {"output": 1000}),
        (1.5, lambda token: False, {"output": 1000}),
        (0.05, every_fifth, {"prompt": 2000, "output": 8, "calls": 12}),
    ],
    ids=["wrong", "slow", "long prompts"],
)
def test_a_model_that_loses_costs_little(cost, errs, work, logs):
    assert World(cost, errs).seconds(**work) < 1.03 * World().seconds(**work)
    assert sum("it is paused" in message for message in logs) == 1


def test_a_paused_model_comes_back_when_it_would_win():
    world, plain = World(0.1, lambda token: True), World().seconds()
    assert world.seconds() > plain
    world.draft.errs = every_fifth
    assert world.seconds() < 0.7 * plain


def test_a_full_step_is_left_alone():
    assert World(0.05).seconds(rows=9, output=20) == World().seconds(rows=9, output=20)


def test_a_model_that_fails_is_dropped_with_a_warning(logs):
    World(0.05, lambda token: 1 / (token < 50) < 0).seconds()
    assert sum("draft model failed" in message for message in logs) == 1
