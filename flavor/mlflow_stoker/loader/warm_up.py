"""Runs the largest step that a plan allows, so that a shortage of memory shows at start-up.

On a CPU it runs a small one. There the largest takes many seconds and proves nothing: the system
grants memory first and kills later.
"""

from collections.abc import Callable

from ..engine.batch import Span, StateSegment
from ..engine.kv_cache.manager import CacheSize
from ..engine.request import Request, Sampling
from ..engine.step import Runner
from ..planning.plan import Plan
from .verify import step_of

_TOKEN = 5  # any ordinary id
_SAMPLING = Sampling(temperature=1.0, top_k=8)


def warm_up_continuous(runner: Runner, plan: Plan, size: CacheSize, *, on_gpu: bool) -> None:
    """A full row of decoding beside the end of the longest prompt, then decoding alone."""
    tokens = plan.max_batch_tokens if on_gpu else 2
    rows, longest = min(plan.max_sequences, tokens), plan.max_context if on_gpu else 2
    blocks = list(range(-(-longest // size.block_size)))
    windows = [block % size.window_blocks for block in blocks] if size.window_blocks else []

    def span(row: int, start: int, end: int) -> Span:
        own = (StateSegment(end - start, -1, row % size.states),) if size.states else ()
        request = Request((_TOKEN,) * end, 1, _SAMPLING)
        return Span(row, request, [_TOKEN] * end, start, end, blocks, False, windows, own)

    each = max(1, min(longest, plan.kv_tokens // rows)) if on_gpu else 1
    decoding = [span(row, each - 1, each) for row in range(rows)]
    mixed, budget = decoding[:-1], tokens - rows + 1
    while budget and len(mixed) < 2 * rows:
        mixed.append(span(len(mixed), max(0, longest - budget) if on_gpu else 0, longest))
        budget = max(0, budget - mixed[-1].size)
    for batch in (mixed, decoding, decoding[:1]):
        runner.execute(step_of(batch))


def warm_up_padded(
    runner: Runner,
    plan: Plan,
    max_rows: int,
    frame: Callable[[list[int], int], list[int]] | None,
    *,
    on_gpu: bool,
) -> None:
    """The most rows, and the longest. `frame` adds an encoder's special tokens."""
    if not on_gpu:  # the check at load was a small step
        return
    tokens, longest = plan.max_batch_tokens, max(1, plan.max_context - 1)
    rows = min(max_rows, tokens)
    widest = min(rows, tokens // longest or 1)
    for count, width in {(rows, min(tokens // rows, longest)), (widest, longest)}:
        row = frame([_TOKEN] * width, width) if frame else [_TOKEN] * width
        requests = (  # each with its own salt, or an encoder would compute them once
            Request(tuple(row), 0 if frame else 1, _SAMPLING, cache_salt=b"%d" % id)
            for id in range(count)
        )
        runner.execute(step_of(Span(id, r, row, 0, len(row), []) for id, r in enumerate(requests)))
