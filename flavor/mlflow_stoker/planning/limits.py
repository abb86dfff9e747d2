"""The limits of a step and the range of cache sizes worth trying, where the user gave none."""

from bisect import bisect_right
from dataclasses import replace

from ..errors import SettingsError
from ..settings import Settings
from .cache_sizes import Limits
from .costs import Costs
from .footprint import Footprint
from .hardware import Hardware
from .precision import BYTES, Precision

_LEAST_CONTEXT = 2048  # rather than go below this unasked, the planner refuses
_USUAL_CONTEXT = 8192
_TOKENS_PER_THREAD = 64
_CPU_CACHE = 2 * 1024**3  # host memory is shared, so the default cache is modest


def _step_size(
    footprint: Footprint, precision: Precision, hardware: Hardware, settings: Settings
) -> tuple[int, int]:
    """The most rows, and the most tokens."""
    rows, tokens = {
        "continuous": (256, 4096) if hardware.gpus else (64, 512),
        "generate": (64, 8192) if hardware.gpus else (32, 4096),
        "encode": (1024, 16384) if hardware.gpus else (256, 1024),
    }[footprint.path]
    if footprint.held_by_row:
        rows = 16 if hardware.gpus else 4
        tokens = (settings.max_sequences or rows) * footprint.context
    rows = settings.max_sequences or rows
    if footprint.path != "continuous":
        return rows, settings.max_batch_tokens or tokens
    if precision.backend.name == "cpu":
        # Its kernels reach full speed on a short step, and every stream waits for a long one.
        tokens = max(2 * rows, min(_TOKENS_PER_THREAD * hardware.cpu_threads, 2048))
    tokens = settings.max_batch_tokens or tokens
    return rows, min(tokens, footprint.step_limit or tokens)


def choose_limits(
    footprint: Footprint, precision: Precision, hardware: Hardware, settings: Settings
) -> Limits:
    """`hardware` has only the GPUs that may be used."""
    on_gpu = any(gpu.name != "mps" for gpu in hardware.gpus)  # and so has memory to itself
    context = settings.max_context or footprint.context
    if footprint.context_limit and context > footprint.context_limit:
        raise SettingsError(
            f"max_context={context} is more than the model's {footprint.context_limit} positions."
        )
    if settings.max_draft_tokens and footprint.path != "continuous":
        raise SettingsError(
            "`max_draft_tokens` needs continuous batching, and this model runs in micro-batches. "
            "Leave it out."
        )
    if settings.max_draft_tokens and footprint.state:
        raise SettingsError(
            "`max_draft_tokens` does not apply: this model has recurrent layers, whose state "
            "cannot go back after a rejected draft token. Leave it out."
        )
    rows, tokens = _step_size(footprint, precision, hardware, settings)
    if footprint.state and not (on_gpu or settings.max_sequences):
        rows = max(1, min(rows, _CPU_CACHE // (footprint.state * BYTES["float32"])))
    base = Costs(footprint, precision, context, tokens, rows, 0)
    block = precision.backend.block_size
    if not (footprint.kv or footprint.state):
        if settings.kv_cache_memory is not None:
            raise SettingsError("`kv_cache_memory` does not apply: this model has no KV cache.")
        return Limits(base, block)

    least = settings.max_context or min(context, _LEAST_CONTEXT)
    busy = rows * min(context, 1024 if on_gpu else 256)
    if footprint.kv and not on_gpu:
        busy = min(busy, _CPU_CACHE // (footprint.kv * BYTES[precision.dtype]))
    usual = max(busy, settings.max_context or min(context, _USUAL_CONTEXT))
    stages = rows if (footprint.state or footprint.window) and not settings.max_sequences else 0
    if settings.kv_cache_memory is not None:
        least = settings.max_context or 2
    least, usual = -(-least // block), -(-usual // block)
    limits = Limits(base, block, least, usual + stages, least, usual, stages)
    return limits if settings.kv_cache_memory is None else _within(limits, settings.kv_cache_memory)


def _within(limits: Limits, memory: int) -> Limits:
    """The one size that takes the most of this memory."""

    def taken(size: int) -> int:
        costs = limits.costs(size)
        return sum(map(costs.cache, costs.footprint.units))

    # Blocks that cost nothing are of no use once every row has the whole context.
    base, model = limits.base, limits.base.footprint
    costly = model.kv > model.sliding_kv
    more = memory if costly else -(-base.max_context // limits.block) * base.max_sequences
    sizes = range(limits.least, limits.wanted + more + 1)
    if not (fitting := bisect_right(sizes, memory, key=taken)):
        raise SettingsError(
            f"kv_cache_memory={memory} is too little for one row. Raise it to "
            f"{taken(limits.least)}, or lower `max_context`"
            + (" or `max_sequences`." if model.state and not limits.stages else ".")
        )
    return replace(limits, least=sizes[fitting - 1], wanted=sizes[fitting - 1])
