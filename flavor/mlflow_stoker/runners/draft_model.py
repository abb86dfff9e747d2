"""Speculative decoding with a draft model, which follows a few rows in a cache of its own.

It samples by each row's own rules and with the row's own noise, so the two models tend to choose
alike. Nothing here can change an answer: a draft token is kept only if it is the row's next token.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..engine.batch import Span
from ..engine.flatten import FlatBatch
from ..engine.kv_cache.manager import CacheManager
from ..engine.request import Sequence
from ..engine.spec_decode.budget import DraftBudget
from ..engine.spec_decode.proposals import break_even_chance, repeats_itself
from ..engine.step import Runner, SampledTokens
from ..errors import describe
from ..logs import logger
from ..planning.plan import Plan

_CATCHING_UP = 16  # tokens; a longer span counts as reading: of a prompt, or of what it has missed


@dataclass(eq=False)
class _DraftRow:
    """A row in the draft model's cache."""

    sequence: Sequence  # it shares the row's list of tokens
    draft_tokens: list[int] = field(default_factory=list)  # all but the last are computed
    midway: bool = False  # through reading


@dataclass
class _Round:
    """A step in flight."""

    budget: DraftBudget
    rows: list[Sequence]
    known: int  # their tokens before it
    began: float
    plain: bool
    proposed: bool = False
    reading: float = 0.0  # seconds


class DraftModelProposer:
    def __init__(
        self,
        runner: Runner,
        cache: CacheManager,
        plan: Plan,
        vocabulary: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`plan` is the draft model's, and `vocabulary` counts the tokens that both models have."""
        self._runner, self._cache, self._plan = runner, cache, plan
        self._vocabulary, self._clock = vocabulary, clock
        self._draft_rows: dict[int, _DraftRow] = {}
        self._budgets = defaultdict[int, DraftBudget](DraftBudget)  # by the rows in a step
        self._round: _Round | None = None
        self._failed = self._has_paused = False

    def propose(self, rows: list[Sequence], most: int) -> dict[int, list[int]]:
        self._round = None
        if self._failed or not most or len(rows) > self._plan.max_sequences:
            return {}
        budget, known = self._budgets[len(rows)], sum(len(row.tokens) for row in rows)
        self._round = round = _Round(budget, rows, known, self._clock(), budget.needs_timing)
        if round.plain:
            return {row.id: [] for row in rows}
        if not (budget.may_propose and (budget.may_read or self._draft_rows)):
            self._tell_of_pause(len(rows))
            return {}
        try:
            return self._draft(round, most)
        except Exception as error:
            self._failed, self._round = True, None
            logger.warning("The draft model failed, and is no longer used: %s", describe(error))
            return {}

    def record_step(self) -> None:
        if (round := self._round) is None:
            return
        seconds = self._clock() - round.began
        if round.plain:
            round.budget.record_plain_step(seconds)
        elif round.proposed:
            tokens = (sum(len(row.tokens) for row in round.rows) - round.known) / len(round.rows)
            round.budget.record_step(tokens, seconds - round.reading, round.reading)
        else:
            round.budget.record_step()

    def forget(self, row: Sequence) -> None:
        if draft_row := self._draft_rows.pop(row.id, None):
            self._cache.release(draft_row.sequence)

    def _draft(self, round: _Round, most: int) -> dict[int, list[int]]:
        limits = {
            draft_row: limit
            for row in round.rows
            if (limit := self._limit(row, most)) > 0
            and (draft_row := self._follow(row, round.budget))
            and self._cache.grow(draft_row.sequence, limit - 1)
        }
        spans, chances = self._schedule_unread(list(limits)), dict.fromkeys(limits, 1.0)
        round.proposed = bool(spans)
        while spans:
            began = self._clock()
            output = self._runner.execute(FlatBatch(list(spans.values())).input)
            assert isinstance(output, SampledTokens)
            seconds = self._clock() - began
            if any(span.size > _CATCHING_UP for span in spans.values()):
                round.reading = seconds
            # One more costs the draft model a step, and the target a row. About half are accepted.
            least = 2 * (seconds / round.budget.plain_seconds + break_even_chance(len(round.rows)))
            sampled, spans = [(row, span) for row, span in spans.items() if span.samples], {}
            for (draft_row, span), token, logprob in zip(
                sampled, output.tokens.tolist(), output.logprobs.tolist(), strict=True
            ):
                if not 0 <= token < self._vocabulary:
                    continue
                draft_row.draft_tokens.append(token)
                chances[draft_row] *= math.exp(logprob / 2)  # they agree more often than it is sure
                if len(draft_row.draft_tokens) < limits[draft_row] and chances[draft_row] > least:
                    history = [*span.history, token]
                    spans[draft_row] = replace(
                        span, history=history, start=span.end, end=len(history), draft=True
                    )
        return {row.sequence.id: list(row.draft_tokens) for row in limits if row.draft_tokens}

    def _limit(self, row: Sequence, most: int) -> int:
        """How many draft tokens the model may make for the row."""
        request, rules = row.request, row.request.sampling
        if request.media or rules.constraint or rules.forced or repeats_itself(row):
            return 0
        if rules.logit_bias and rules.logit_bias.tokens.max(initial=0) >= self._vocabulary:
            return 0
        left = request.max_tokens - row.generated - 1
        return min(most, left, self._plan.max_context - len(row.tokens))

    def _follow(self, row: Sequence, budget: DraftBudget) -> _DraftRow | None:
        """With its accepted tokens counted as computed. None if the model cannot take the row."""
        draft_row = self._draft_rows.get(row.id) or (self._admit(row) if budget.may_read else None)
        if draft_row is None:
            return None
        own, end = draft_row.sequence, draft_row.sequence.computed
        for draft, token in zip(draft_row.draft_tokens[:-1], own.tokens[end:-1], strict=False):
            if draft != token:
                break
            end += 1
        self._cache.publish(own, end)
        self._cache.advance(own, end)
        draft_row.draft_tokens = []
        if own.pending > _CATCHING_UP and not (budget.may_read or draft_row.midway):
            return None
        return draft_row if max(own.tokens[end:]) < self._vocabulary else None

    def _admit(self, row: Sequence) -> _DraftRow | None:
        rules = replace(row.request.sampling, logprobs=0)
        own = Sequence(row.id, row.caller, replace(row.request, sampling=rules))
        own.tokens = row.tokens
        prefix = self._cache.cached_prefix(own)
        if not self._cache.has_room(own, prefix, 0):
            return None
        self._cache.admit(own, prefix, ())
        return self._draft_rows.setdefault(row.id, _DraftRow(own))

    def _schedule_unread(self, draft_rows: list[_DraftRow]) -> dict[_DraftRow, Span]:
        """The tokens that the model has yet to see, the shortest runs first. A long prompt takes
        several rounds, so that no stream waits for all of it."""
        spans, budget = {}, self._plan.max_batch_tokens
        for draft_row in sorted(draft_rows, key=lambda each: each.sequence.pending):
            if count := min(draft_row.sequence.pending, budget):
                span = spans[draft_row] = self._cache.schedule(draft_row.sequence, count)[0]
                self._cache.advance(draft_row.sequence, span.end)
                draft_row.midway, budget = not span.samples, budget - count
        return spans

    def _tell_of_pause(self, rows: int) -> None:
        if not self._has_paused:
            self._has_paused = True
            logger.info(
                "The draft model takes more time than it saves in steps of %d row(s). Where that "
                "is so it is paused, and tried again now and then.",
                rows,
            )
