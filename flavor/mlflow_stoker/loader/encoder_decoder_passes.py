"""The passes of an encoder-decoder that is batched continuously. Its stock decoder counts its own
positions, and so cannot take a flat batch: it runs as a graph, or else through `generate`."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from ..engine.request import Source
from ..graph.record import record_encoder
from ..graph.record_cross import record_cross_decoder
from ..model_info import compat
from ..model_info.checkpoint import Head
from ..runners.decoder import DecoderRunner
from ..runners.encoder import EncoderRunner
from ..runners.inputs import as_tensors, input_device
from ..runners.sources import Encode, SourceEncoder
from .cache_passes import check_attention_kernels
from .decoder_passes import or_micro_batches
from .decoder_probes import (
    SOURCES,
    DecoderLoad,
    pick_span_ends,
    probe_cross_cache,
    probe_cross_logits,
    require_largest,
    rows_and_steps,
)
from .micro_batch_passes import compile_checked, made_up_source, tower_of, within_rounding
from .passes import Finding
from .probes import (
    Disagreement,
    random_rows,
    require_close_logits,
    require_recordable,
    unrounded_logits,
)


def compile_halves(load: DecoderLoad) -> Finding | None:
    model, plan, found = load.model, load.plan, list[Finding | None]()
    footprint = load.spec.footprint
    longest = footprint.longest_source(plan.max_context)

    @cache
    def made_up(size: int) -> Source:
        inputs = load.spec.inputs
        return made_up_source(load, *random_rows(inputs, [size], avoid=[inputs.pad_token or 0]))

    def compile_and_compare() -> None:
        require_recordable(model)
        sizes = [1] if footprint.source_size else [min(size, longest) for size in SOURCES]
        sources = [*map(made_up, sizes)]
        encode = _audio_encoder(load, sources[0]) if footprint.source_size else _text_encoder(load)
        encoded = _compare_encoder(load, encode, sources)
        stores, decoder, survey = record_cross_decoder(model, encoded[:1], plan.max_context)
        runner = load.runner = DecoderRunner(model, survey, load.backend, probe_cross_cache(load))
        found.append(check_attention_kernels(load))
        if found[0]:
            return
        runner.graph = load.compile_graph(decoder, selects=True, prefiltered=footprint.prefiltered)
        # Until the decoder is checked, a source names rows of what has been encoded already.
        runner.sources = SourceEncoder(
            lambda own: encoded[[row for source in own for row in source.tokens]],
            load.compile_graph(stores),
            (lambda _: sources[0]) if footprint.source_size else made_up,
            longest,
        )
        _compare_decoder(load, encoded)
        runner.sources.encode = encode
        load.note_compiled(runner.sources.graph.graph, runner.graph.graph)

    return or_micro_batches(load, compile_and_compare) or found[0]


def _text_encoder(load: DecoderLoad) -> Encode:
    model, longest = load.model.get_encoder(), load.plan.max_context
    runner = EncoderRunner(model, Head.TOKEN_EMBED, load.spec.inputs, None)
    graph = record_encoder(model, runner.result, longest, device=runner.device, typed=False)
    runner.graph = compile_checked(load, graph, selects=False)
    load.note_compiled(runner.graph.graph)
    return runner.encode


def _audio_encoder(load: DecoderLoad, sample: Source) -> Encode:
    """A window at a time, which is as fast and takes less memory."""
    model, dtype = load.model.get_encoder(), load.dtype
    tower = tower_of(load, model, partial(_run_stock, model, dtype, sample))
    load.note_compiled(tower.graph)
    return lambda sources: torch.cat(
        [tower(partial(_run_stock, model, dtype, source))[0] for source in sources]
    )


def _run_stock(encoder: PreTrainedModel, dtype: torch.dtype, source: Source) -> Tensor:
    (given,) = as_tensors([{"": source.values[None]}], input_device(encoder), dtype).values()
    return encoder(given).last_hidden_state


def _compare_encoder(load: DecoderLoad, encode: Encode, sources: Sequence[Source]) -> Tensor:
    """Returns its output."""
    model = load.model
    expected = torch.cat([_run_stock(model.get_encoder(), load.dtype, own)[0] for own in sources])
    within_rounding(load, 1e-3)(encode(sources), expected)
    return expected.to(input_device(model))


def _compare_decoder(load: DecoderLoad, encoded: Tensor) -> None:
    """Rows in shared steps against the stock model on each alone. It cannot be given positions, so
    the far end of the context need only have an answer."""
    model, inputs = load.model, load.spec.inputs
    sources = [Source.of(np.arange(size, 2 * size) % len(encoded)) for size in SOURCES]
    rows, steps = rows_and_steps(inputs, load.plan.max_context)
    logits = partial(probe_cross_logits, load.runner, sources, rows, steps)
    with unrounded_logits(model), compat.attending_with(model, "eager"):
        alone = [
            model(
                encoder_outputs=BaseModelOutput(encoded[None, source.tokens]),
                decoder_input_ids=torch.tensor([row], device=encoded.device),
                use_cache=False,
            ).logits[0]
            for source, row in zip(sources, rows, strict=True)
        ]
    expected = pick_span_ends(alone, steps)
    require_close_logits(actual := logits(), expected, model, load.arithmetic)
    require_largest(logits(greedy=True), actual)
    if not logits(load.plan.max_context - len(rows[0])).isfinite().all():
        raise Disagreement("it has no answer at the end of its context")
