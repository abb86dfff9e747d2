"""Causal attention that reads the paged cache in place, for prefill and decode in one launch.

A tile is some (token, query head) pairs of one span that share a key head, so a decoding row reads
each key once for its whole group. When a step has too few tiles to fill the GPU, each tile's keys
are split among several programs, and a second launch merges their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..kv_cache import LayerCache
from ..operands import AttentionOptions
from .card import has_tensor_cores, launch, multiprocessors, power_of_two, require
from .indices import Indices

_MOST_SPLITS = 32
_NO_WINDOW = 2**30
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are kept in base 2, which a GPU raises to faster
_LOWEST = tl.constexpr(-1e30)  # the peak before any key is seen; minus infinity would give NaN


@triton.jit
def _span_of(tile, query_start_loc, spans, GROUP: tl.constexpr, PAIRS: tl.constexpr):
    """A span's tiles begin at `offset * GROUP // PAIRS + span`, which leaves each enough."""
    low = 0
    high = spans
    while high - low > 1:
        middle = (low + high) // 2
        begun = tl.load(query_start_loc + middle) * GROUP // PAIRS + middle <= tile
        low = tl.where(begun, middle, low)
        high = tl.where(begun, high, middle)
    return low


@triton.jit
def _load(rows, present, START: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """[rows, TILE] from column START on, with zeros for whatever is not there."""
    columns = START + tl.arange(0, TILE)[None, :]
    return tl.load(rows[:, None] + columns, present[:, None] & (columns < WIDTH), 0.0)


@triton.jit(
    do_not_specialize=["spans", "table_stride"], do_not_specialize_on_alignment=["block_table"]
)
def _attend(
    queries,  # [tokens, heads, KEY_WIDTH]
    keys,  # [slots, key heads, KEY_WIDTH]
    values,  # [slots, key heads, VALUE_WIDTH]
    sinks,  # [heads], or None
    output,  # [tokens, heads, splits, VALUE_WIDTH]
    log_masses,  # [tokens, heads, splits], or None if there is one split
    query_start_loc,  # [spans + 1]
    seq_lens,  # [spans], with 0 for a span to leave alone
    block_table,  # [blocks, spans]
    spans,
    table_stride,
    scale,
    softcap,  # or None
    window,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_SLOT_STRIDE: tl.constexpr,
    KEY_HEAD_STRIDE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_SLOT_STRIDE: tl.constexpr,
    VALUE_HEAD_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,  # these five are the sizes of tiles
    KEYS: tl.constexpr,
    KEY_FRONT: tl.constexpr,  # a key is read in two parts, so that 576 is not padded to 1,024
    KEY_REST: tl.constexpr,
    VALUE: tl.constexpr,
):
    tile, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    span = _span_of(tile, query_start_loc, spans, GROUP, PAIRS)
    offset = tl.load(query_start_loc + span)
    size = tl.load(query_start_loc + span + 1) - offset
    length = tl.load(seq_lens + span)
    first_pair = (tile - offset * GROUP // PAIRS - span) * PAIRS
    if (first_pair >= size * GROUP) | (length == 0):
        return

    pair = first_pair + tl.arange(0, PAIRS)
    real = pair < size * GROUP
    head = key_head * GROUP + pair % GROUP
    position = length - size + pair // GROUP
    row = (offset + pair // GROUP).to(tl.int64) * tl.num_programs(1) * GROUP + head
    query = _load(queries + row * KEY_WIDTH, real, 0, KEY_FRONT, KEY_WIDTH)
    if KEY_REST > 0:
        query_rest = _load(queries + row * KEY_WIDTH, real, KEY_FRONT, KEY_REST, KEY_WIDTH)

    # The keys that any pair of the tile sees, and then this split's share of them.
    low = tl.maximum(length - size + first_pair // GROUP + 1 - window, 0)
    high = tl.minimum(length - size + (first_pair + PAIRS - 1) // GROUP + 1, length)
    share = tl.cdiv(high - low, tl.num_programs(2) * KEYS) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)

    peak = tl.full([PAIRS], _LOWEST, tl.float32)
    mass = tl.full([PAIRS], 0.0, tl.float32)
    sums = tl.full([PAIRS, VALUE], 0.0, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * _LOG2_E
        peak = tl.where(split == 0, tl.maximum(sink, peak), peak)
        mass = tl.where(split == 0, tl.exp2(sink - peak), mass)

    for start in range(low, high, KEYS):
        key_position = start + tl.arange(0, KEYS)
        seen = key_position < high  # others' slots are never read: they may hold NaN
        block = tl.load(block_table + key_position // BLOCK_SIZE * table_stride + span, seen, 0)
        slot = block.to(tl.int64) * BLOCK_SIZE + key_position % BLOCK_SIZE
        key_rows = keys + slot * KEY_SLOT_STRIDE + key_head * KEY_HEAD_STRIDE
        key = _load(key_rows, seen, 0, KEY_FRONT, KEY_WIDTH)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if KEY_REST > 0:
            key_rest = _load(key_rows, seen, KEY_FRONT, KEY_REST, KEY_WIDTH)
            scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
        scores *= scale
        if softcap is not None:
            scores = softcap * (1 - 2 / (1 + tl.exp(scores * (2 / softcap))))  # tanh
        behind = position[:, None] - key_position[None, :]
        visible = seen[None, :] & (behind >= 0) & (behind < window)
        scores = tl.where(visible, scores * _LOG2_E, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        value_rows = values + slot * VALUE_SLOT_STRIDE + key_head * VALUE_HEAD_STRIDE
        value = _load(value_rows, seen, 0, VALUE, VALUE_WIDTH)
        sums = tl.dot(weights.to(value.dtype), value, sums * fade[:, None], input_precision="ieee")
        mass = mass * fade + tl.sum(weights, 1)
        peak = new_peak

    mass = tl.where(mass == 0, 1.0, mass)  # a split with no keys
    row = row * tl.num_programs(2) + split
    columns = tl.arange(0, VALUE)[None, :]
    result = (sums / mass[:, None]).to(output.dtype.element_ty)
    within = real[:, None] & (columns < VALUE_WIDTH)
    tl.store(output + row[:, None] * VALUE_WIDTH + columns, result, within)
    if log_masses is not None:
        tl.store(log_masses + row, peak + tl.log2(mass), real)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts,  # [rows, splits, WIDTH]
    log_masses,  # [rows, splits]
    output,  # [rows, WIDTH]
    splits,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
):
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)
    log_mass = tl.load(log_masses + row * splits + split, split < splits, float("-inf"))
    weights = tl.exp2(log_mass - tl.max(log_mass, 0))
    part = _load(parts + (row * splits + split) * WIDTH, split < splits, 0, TILE, WIDTH)
    merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    columns = tl.arange(0, TILE)
    tl.store(output + row * WIDTH + columns, merged.to(output.dtype.element_ty), columns < WIDTH)


def attend(
    queries: Tensor,
    cache: LayerCache,
    indices: Indices,
    block_size: int,
    options: AttentionOptions,
) -> Tensor:
    """Its launches depend on the numbers of tokens and spans alone, as a CUDA graph needs."""
    keys, values, sinks = cache.keys, cache.values, options.sinks
    (tokens, heads, key_width), (_, key_heads, value_width) = queries.shape, values.shape
    require(keys.shape[1:] == (key_heads, key_width), "keys as wide as the queries")
    require(heads % key_heads == 0, "as many query heads for each key head")
    require(queries.dtype == keys.dtype == values.dtype, "queries, keys and values of one type")
    require(keys.stride(2) == values.stride(2) == 1, "each key and value in one piece")
    require(tokens == indices.slot_mapping.shape[0], "a query for each token of the step")
    require(sinks is None or sinks.shape == (heads,), "a sink for each head")

    spans, group = indices.seq_lens.shape[0], heads // key_heads
    tiles = _tiles(queries, value_width, group if tokens == spans else None)
    splits = 1
    if tokens == spans:
        programs = spans * key_heads * -(-group // tiles["PAIRS"])
        splits = min(max(2 * multiprocessors(queries) // programs, 1), _MOST_SPLITS)
    output = parts = queries.new_empty((tokens, heads, value_width))
    log_masses = None
    if splits > 1:
        parts = queries.new_empty((tokens, heads, splits, value_width), dtype=torch.float32)
        log_masses = parts.new_empty((tokens, heads, splits))
    launch(
        _attend,
        (tokens * group // tiles["PAIRS"] + spans, key_heads, splits),
        queries.contiguous(),
        keys,
        values,
        None if sinks is None else sinks.to(queries.device).contiguous(),
        parts,
        log_masses,
        indices.query_start_loc,
        indices.seq_lens,
        indices.block_table,
        spans,
        indices.block_table.stride(0),
        float(options.scale),
        float(options.softcap) if options.softcap else None,
        min(options.window or _NO_WINDOW, _NO_WINDOW),
        group,
        block_size,
        key_width,
        *keys.stride()[:2],
        value_width,
        *values.stride()[:2],
        **tiles,
    )
    if splits > 1:
        sizes = value_width, _MOST_SPLITS, tiles["VALUE"]
        launch(_merge, (tokens * heads,), parts, log_masses, output, splits, *sizes)
    return output


def _tiles(queries: Tensor, value_width: int, pairs_of_a_span: int | None) -> dict[str, int]:
    """Sizes that fit the shared memory of every card: 64 KiB on a T4, and 99 KiB on an A10."""
    key_width, fast = queries.shape[2], has_tensor_cores(queries)
    front = max(16, power_of_two(key_width + 1) // 2)
    rest = max(16, power_of_two(key_width - front)) if key_width > front else 0
    value = max(16, power_of_two(value_width))
    token_bytes = (front + rest + value) * queries.element_size()
    if fast:
        pairs, keys = (64, 64) if token_bytes <= 512 else (32, 32) if value <= 256 else (16, 16)
    else:
        pairs, keys = (16, 32) if front + rest + value <= 256 else (4, 16)
    if pairs_of_a_span:
        pairs = min(pairs, max(power_of_two(pairs_of_a_span), 16 if fast else 4))
    sizes = {"PAIRS": pairs, "KEYS": keys, "KEY_FRONT": front, "KEY_REST": rest, "VALUE": value}
    return sizes | {"num_warps": 4, "num_stages": 2 if fast else 1}
