"""The passes that give a decoder its cache and make it ready, with or without its stock class."""

from dataclasses import replace
from math import prod

from ..backends.backend import Backend
from ..backends.cuda.capture import NeedsTheHost
from ..engine.batch import Span, StateSegment
from ..engine.kv_cache.groups import CacheConfig
from ..engine.kv_cache.manager import CacheManager
from ..engine.request import Request
from ..engine.scheduler import TokenScheduler
from ..logs import logger, phase
from ..model_info.spec import LayerSpec
from ..planning.costs import ATTENDED_PER_SLOT
from ..runners.cuda_graph import DecodeGraphs
from .backend_check import check_decoder, choose_backend
from .decoder_probes import DecoderLoad
from .passes import Finding
from .probes import ANY_TOKEN, WARM_UP_SAMPLING, cause_of, require_close_logits, step_of
from .recurrence_check import check_recurrences

_DRAFT_TOKENS = 11  # with the row itself, two of the CPU's linear kernel's tiles


def check_attention_kernels(load: DecoderLoad) -> Finding | None:
    def check(backend: Backend) -> None:
        check_decoder(backend, load.runner.survey.layers, load.runner.cache.block_size)
        check_recurrences(backend, load.runner.survey.states)

    finding = choose_backend(load, check)
    load.runner.backend = load.backend
    return finding


def check_cache_size(load: DecoderLoad) -> Finding | None:
    """The layers may not be as the config implies."""
    found = load.runner.survey
    states = [LayerSpec(each.name, state=prod(each.shape.shape)) for each in found.states]
    attention = [
        LayerSpec(
            layer.name,
            layer.heads,
            layer.shape.heads,
            layer.shape.key_width,
            layer.shape.value_width,
            layer.options.window,
            latent=layer.shape.latent,
            borrows=layer.shape.owner is not None,
        )
        for layer in found.layers
    ]
    if (actual := load.spec.with_layers(states + attention)).footprint == load.spec.footprint:
        return None
    return Finding("the planned cache", "it is not of the size that the config implies", actual)


def allocate_cache(load: DecoderLoad) -> None:
    plan, settings, block = load.plan, load.config.settings, load.runner.cache.block_size
    window = load.runner.survey.window
    size = CacheConfig.of(
        plan.kv_tokens // block, block, plan.window_tokens // block, window, plan.states
    )
    load.runner.allocate(size := size.with_cross() if load.runner.sources else size)
    if (drafts := settings.max_draft_tokens) is None:
        drafts = _DRAFT_TOKENS if plan.backend == "cpu" or plan.draft else 0
    manager = CacheManager(size, prefix_cache=settings.prefix_cache)
    load.scheduler = TokenScheduler(manager, ATTENDED_PER_SLOT * plan.kv_tokens, drafts)


def capture_cuda_graphs(load: DecoderLoad) -> None:
    """Here even a lack of memory is no reason to give up the load."""
    if len(set(load.device_map.values())) > 1 or load.plan.tensor_parallel > 1:
        return
    try:
        with phase("Capturing CUDA graphs"):
            graphs = DecodeGraphs(load.runner, load.plan)
            for replayed, expected in graphs.probe(load.runner):
                require_close_logits(replayed, expected, load.model, load.dtype)
    except NeedsTheHost as cause:
        load.reject("CUDA graphs", str(cause))
    except Exception as error:
        load.rejected["CUDA graphs"] = cause_of(error)
        logger.warning("CUDA graphs are off, so decoding is slower: %s", cause_of(error))
    else:
        load.runner.graphs = graphs
        load.note(cuda_graphs=True)


def overlap_steps(load: DecoderLoad) -> None:
    load.overlaps = True


def warm_up(load: DecoderLoad) -> None:
    """A full step of decoding beside the end of the longest prompt, then decoding alone, so that a
    shortage of memory shows now. A CPU runs a small step: there the largest takes many seconds
    and proves nothing, since the system grants memory first and kills later."""
    plan, size, on_gpu = load.plan, load.runner.cache.config, load.on_gpu
    tokens = plan.max_batch_tokens if on_gpu else 2
    rows, longest = min(plan.max_sequences, tokens), plan.max_context if on_gpu else 2
    held = max(longest, load.spec.footprint.source_size)
    blocks, states = range(-(-held // size.block_size)), size.blocks("state")
    tables = {kind: [block % count for block in blocks] for kind, count in size.paged.items()}

    def span(row: int, start: int, end: int) -> Span:
        own = (StateSegment(end - start, -1, row % states),) if states else ()
        source = load.runner.sources.made_up(end) if load.runner.sources else None
        request = Request((ANY_TOKEN,) * end, 1, WARM_UP_SAMPLING, source=source)
        made = Span(row, request, [ANY_TOKEN] * end, start, end, {**tables}, own)
        return replace(made, source_is_cached=not on_gpu or row < rows - 1 or made.size == 1)

    each = max(1, min(longest, plan.kv_tokens // rows)) if on_gpu else 1
    decoding = [span(row, each - 1, each) for row in range(rows)]
    mixed, budget = decoding[:-1], tokens - rows + 1
    while budget and len(mixed) < 2 * rows:
        mixed.append(span(len(mixed), max(0, longest - budget) if on_gpu else 0, longest))
        budget = max(0, budget - mixed[-1].size - mixed[-1].encoded)
    for batch in (mixed, decoding, decoding[:1]):
        load.runner.execute(step_of(batch))
