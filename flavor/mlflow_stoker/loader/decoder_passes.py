"""The passes of a decoder that is batched continuously. Each faster way is shown, on the user's
own model, to give what the stock model gives a row alone."""

from functools import partial
from itertools import pairwise
from math import prod

import torch
from transformers import AttentionInterface, PreTrainedModel

from ..engine.request import Request
from ..errors import SettingsError
from ..graph.executor import Executor
from ..graph.record import record_decoder
from ..layers.attention import (
    IMPLEMENTATION,
    StepDropped,
    Survey,
    call_attention,
    propagate_context,
)
from ..layers.lora import attach_adapters, require_whole_steps
from ..layers.mamba import adopt_mixers
from ..layers.mla import absorb_expansions
from ..layers.recognition import fuse_norms
from ..logs import logger
from ..model_info import compat
from ..model_info.cached_layers import mixers_of
from ..preprocess.multimodal import MultiModalProcessor
from ..runners.decoder import DecoderRunner
from ..runners.image_features import ImageFeatures
from ..runners.inputs import input_device
from .decoder_probes import (
    LENGTHS,
    DecoderLoad,
    pick_span_ends,
    probe_cache,
    probe_logits,
    probe_step,
    require_largest,
)
from .passes import Finding
from .probes import (
    Check,
    Disagreement,
    failure_of,
    probe,
    random_rows,
    require_close_logits,
    require_recordable,
    unrounded_logits,
    widen_coarse_logits,
)

AttentionInterface.register(IMPLEMENTATION, call_attention)


def _survey_layers(model: PreTrainedModel) -> Survey:
    """What each layer asks of the cache. From here on the model calls our attention function."""
    compat.use_attention(model, IMPLEMENTATION)
    adopt_mixers(model)
    absorb_expansions(model, IMPLEMENTATION)
    tokens, found = torch.zeros(1, 2, dtype=torch.long, device=input_device(model)), Survey(model)
    positions = torch.arange(2, device=tokens.device)[None]
    run = partial(model, input_ids=tokens, position_ids=positions, use_cache=False)
    try:
        run(stoker_step=found)
        dropped = {*mixers_of(model).values()} != {
            model.get_submodule(s.name) for s in found.states
        }
    except StepDropped:
        dropped = True
    if dropped:
        propagate_context(model)
        run(stoker_step=(found := Survey(model)))
    return found


def survey_attention(load: DecoderLoad) -> Finding | None:
    """Learns what each layer asks of the cache, and gives the model a runner for the probes."""
    model, planned = load.model, load.spec.layers
    load.on_failure.callback(compat.use_attention, model, compat.attention_of(model))

    def survey() -> None:
        found = _survey_layers(model)
        if not (found.layers or found.states):
            raise Disagreement("it never calls a registered attention function")
        # A window that lives only in the mask is too wide for a short row to show.
        narrow = any(layer.window and layer.window < load.plan.max_context for layer in planned)
        if narrow and not found.window:
            raise Disagreement("it does not tell its attention function about its sliding window")
        # A state may sway a short row too little to show.
        if sum(prod(each.shape.shape) for each in found.states) < sum(p.state for p in planned):
            raise Disagreement(
                "it has a kind of recurrent layer for which our cache holds no state"
            )
        load.runner = DecoderRunner(model, found, load.backend, probe_cache(load))

    return or_micro_batches(load, survey)


def check_continuous_batching(load: DecoderLoad) -> Finding | None:
    model, runner, inputs = load.model, load.runner, load.spec.inputs
    # Eager attention alone honours soft caps and sinks, but it holds scores in the model's type,
    # and a healthy model's can be too large for 16 bits.
    options = [layer.options for layer in runner.survey.layers]
    plain = not any(each.softcap or each.sinks is not None for each in options)
    sdpa = plain and model.dtype != torch.float32 and compat.supports_sdpa(model)

    @unrounded_logits(model)
    def compare() -> None:
        compat.use_attention(model, "sdpa" if sdpa else "eager")
        rows = random_rows(inputs, LENGTHS)
        given = [torch.tensor([row], device=runner.device) for row in rows]
        alone = [model(row).logits[0] for row in given]
        if widen_coarse_logits(model, torch.cat(alone)):
            alone = [model(row).logits[0] for row in given]
        compat.use_attention(model, IMPLEMENTATION)
        expected = pick_span_ends(alone)
        require_close_logits(probe_logits(runner, inputs), expected, model, load.arithmetic)

    return or_micro_batches(load, compare)


def check_images(load: DecoderLoad) -> Finding | None:
    def compare() -> None:
        load.checks.append(check := _probe_image(load))
        check()

    if load.spec.vision is None or not (failure := failure_of(compare, SettingsError)):
        return None
    cause = f"it failed the check at load ({failure})"
    logger.warning("%s will refuse images: %s.", type(load.model).__name__, cause)
    return Finding("images", cause, load.spec.without_images(cause))


def attach_lora(load: DecoderLoad) -> None:
    """From here on, the probes' rows have adapters too."""
    if adapters := load.config.adapters:
        require_whole_steps(
            load.model, adapters, partial(probe_logits, load.runner, load.spec.inputs)
        )
        load.runner.lora = attach_adapters(load.model, adapters, load.dtype)


def compile_decoder(load: DecoderLoad) -> None:
    """Compared at the far end of the context, where some models begin to scale queries."""
    model, runner, spec = load.model, load.runner, load.spec
    logits = partial(
        probe_logits, runner, spec.inputs, max(0, load.plan.max_context - max(LENGTHS))
    )
    with unrounded_logits(model):
        check = probe(logits, partial(require_close_logits, model=model, dtype=load.arithmetic))

    def make(*, embedded: bool = False) -> Executor:
        require_recordable(model)
        graph = record_decoder(model, runner.device, axes=runner.axes, embedded=embedded)
        options = {"adapted": bool(load.config.adapters), "prefiltered": spec.footprint.prefiltered}
        return load.compile_graph(graph, selects=True, **options)

    def check_prefilter() -> None:
        if spec.footprint.prefiltered:
            require_largest(logits(greedy=True), logits())

    compiled = load.compile(runner, "graph", make, check, check_prefilter, *load.checks)
    if compiled and runner.images and runner.images.only_embeds:
        load.compile(runner, "graph_for_images", partial(make, embedded=True), *load.checks)
    if runner.images or not compiled:
        fuse_norms(model, load.backend)


def or_micro_batches(load: DecoderLoad, check: Check) -> Finding | None:
    if not (failure := failure_of(check)):
        return None
    cause = f"it failed the check at load ({failure})"
    return Finding("continuous batching", cause, load.spec.in_micro_batches(cause))


def _probe_image(load: DecoderLoad) -> Check:
    """A prompt with an image, in several steps beside another row, against the stock model."""
    model, runner, vision = load.model, load.runner, load.spec.require_vision()
    processor = MultiModalProcessor(load.config, vision)
    text = f"Look:\n{processor.marker}\nWhat is in it?"
    stock = dict(processor.stock_inputs(text))
    prompt = processor.expand_markers(text, [processor.sample])
    tokens = load.config.checkpoint.tokenizer.encode(prompt, add_special_tokens=False)
    if tokens != stock["input_ids"][0].tolist():
        raise Disagreement("its processor does more to a prompt than put each image in its place")
    (image,), positions = processor.locate_images(tokens, [processor.sample])
    request = Request((), 1, media=(image,), positions=positions)
    stops = (image.start + 1, (image.start + image.end) // 2, image.end + 1, len(tokens) - 1)
    ends = sorted({*(request.uncut(stop).stop for stop in stops), len(tokens)})
    (beside,) = random_rows(load.spec.inputs, [len(ends)])

    runner.allocate(probe_cache(load, len(tokens)))
    runner.images = ImageFeatures(model, vision, load.dtype)
    runner.axes = 0 if positions is None else len(positions)
    names = (n for n in stock if n in load.spec.inputs.arguments and not n.startswith("pixel"))
    arguments = {name: stock[name].to(runner.device) for name in names}
    arguments["mm_encoder_outputs"] = {"image": runner.images.encode(image)}
    compat.use_attention(model, "eager")
    expected = model(**arguments, logits_to_keep=[end - 1 for end in ends]).logits[0]
    compat.use_attention(model, IMPLEMENTATION)

    def check() -> None:
        """Each step is held to the tolerance on its own: only some show a wrong mask."""
        for at, (start, end) in enumerate(pairwise([0, *ends])):
            spans = (0, Request((), 1), beside[: at + 1], at), (1, request, tokens[:end], start)
            actual = runner.logits(probe_step(runner, spans))
            require_close_logits(actual[1:], expected[at : at + 1], model, load.arithmetic)

    return check
