"""The made-up steps on which a decoder is checked at load."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..engine.batch import Span, StateSegment
from ..engine.kv_cache.groups import CacheConfig
from ..engine.request import Request, Source
from ..engine.step import StepInput
from ..model_info.spec import Inputs
from ..planning.backends import BACKENDS
from ..runners.decoder import DecoderRunner
from .passes import Load
from .probes import Disagreement, random_rows, step_of

LENGTHS = (13, 6, 9)
# For each step, the (row, start, end) of its spans: whole prompts, chunks, and decoding rows
# beside prompts and beside each other.
STEPS = (
    ((0, 0, 5), (1, 0, 4)),
    ((1, 4, 5), (2, 0, 8), (0, 5, 12)),
    ((0, 12, 13), (1, 5, 6), (2, 8, 9)),
)
SOURCES = (9, 35, 2)  # the sizes of the sources of the rows in `STEPS`

DecoderLoad = Load[DecoderRunner]
Steps = Sequence[Sequence[tuple[int, int, int]]]


def probe_cache(load: DecoderLoad, length: int = 0) -> CacheConfig:
    block, rows = BACKENDS[load.plan.backend].block_size, len(LENGTHS)
    return CacheConfig.of(rows * -(-max(length, *LENGTHS) // block), block, states=rows)


def probe_step(
    runner: DecoderRunner, spans: Iterable[tuple[int, Request, list[int], int]]
) -> StepInput:
    """Of each row's request, its tokens so far and the first of them to compute. The rows' blocks
    are interleaved, as they are in use, and each has its state in the slot of its number."""

    def span(row: int, request: Request, tokens: list[int], start: int) -> Span:
        blocks = [*range(row, runner.cache.config.blocks(), len(LENGTHS))]
        state = StateSegment(len(tokens) - start, row if start else -1, row)
        return Span(row, request, tokens, start, len(tokens), {"full": blocks}, (state,))

    return step_of(span(*each) for each in spans)


def probe_logits(
    runner: DecoderRunner,
    inputs: Inputs,
    shift: int = 0,
    *,
    greedy: bool = False,
    steps: Steps = STEPS,
) -> Tensor:
    """Those at the end of each span."""
    rows = random_rows(inputs, LENGTHS)
    requests = [Request((), 1, adapter=min(row, runner.lora.adapters) - 1) for row in range(3)]
    flat = (
        probe_step(runner, ((r, requests[r], rows[r][:end], start) for r, start, end in spans))
        for spans in steps
    )
    return torch.cat([runner.logits(step, shift, greedy=greedy) for step in flat])


def pick_span_ends(alone: Sequence[Tensor], steps: Steps = STEPS) -> Tensor:
    """Of each row's logits for all its tokens, those that the steps give."""
    return torch.stack([alone[row][end - 1] for step in steps for row, _, end in step])


def probe_cross_cache(load: DecoderLoad) -> CacheConfig:
    block = BACKENDS[load.plan.backend].block_size
    blocks = 2 * len(LENGTHS) * -(-max(*LENGTHS, *SOURCES) // block)
    return CacheConfig.of(blocks, block).with_cross()


def rows_and_steps(inputs: Inputs, max_context: int) -> tuple[list[list[int]], Steps]:
    """For an encoder-decoder, whose positions end with its context."""
    rows = [
        row[:max_context] for row in random_rows(inputs, LENGTHS, avoid=[inputs.pad_token or 0])
    ]
    steps = [[(r, first, end) for r, first, end in step if end <= len(rows[r])] for step in STEPS]
    return rows, [*filter(None, steps)]


def probe_cross_logits(
    runner: DecoderRunner,
    sources: Sequence[Source],
    rows: list[list[int]],
    steps: Steps,
    shift: int = 0,
    *,
    greedy: bool = False,
) -> Tensor:
    """The rows' blocks are interleaved, as they are in use."""

    def span(row: int, start: int, end: int) -> Span:
        blocks = range(row, runner.cache.config.blocks(), len(rows))
        request = Request((), 1, source=sources[row])
        own = Span(row, request, rows[row][:end], start, end, source_is_cached=start > 0)
        own.block_tables = {"full": blocks[::2], "cross": blocks[1::2]}
        return own

    flat = (step_of(span(*each) for each in spans) for spans in steps)
    return torch.cat([runner.logits(step, shift, greedy=greedy) for step in flat])


def require_largest(prefiltered: Tensor, exact: Tensor) -> None:
    if not all(map(torch.equal, prefiltered.max(1), exact.max(1))):
        raise Disagreement("the prefilter of its head misses the largest logit")
