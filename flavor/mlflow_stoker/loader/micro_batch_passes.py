"""The passes of models that run in micro-batches: encoders of text, images and audio, and
whatever goes through `generate`. Some cannot ignore padding, or even another row."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..engine.batch import Span
from ..engine.micro_batcher import EncodeBatcher, MicroBatcher, NoPadding, Padding
from ..engine.request import Request, Sampling, Source
from ..engine.step import EncodeBatch
from ..graph.executor import Executor
from ..graph.ops import Graph
from ..graph.record import record_encoder
from ..graph.tower import Run, Tower
from ..layers import recognition
from ..logs import logger, phase
from ..model_info import compat, generation_defaults
from ..model_info.checkpoint import Head, Kind
from ..model_info.processors import audio_processor
from ..preprocess.image import ImageInputs, dummy_image
from ..runners.encoder import EncoderRunner, ImageRunner
from ..runners.encoder_graphs import EncodeGraphs
from ..runners.hf_generate import GenerateRunner
from ..runners.speech import FrameRunner
from .backend_check import check_whole_attention
from .packing import read_pooler
from .passes import Load, Undo, assign
from .probes import (
    ANY_TOKEN,
    WARM_UP_SAMPLING,
    cause_of,
    failure_of,
    probe,
    random_rows,
    require_close,
    require_close_logits,
    require_recordable,
    step_of,
    tolerance_for,
)
from .report import Batching

# Of made-up rows, of which the first two are equally long.
_ENCODED = (7, 7, 23, 2)  # without special tokens
_PROMPTS = (5, 5, 13, 2)
_STEPS = 3  # the prompt, and two that read the cache


def choose_batching(load: Load[Any]) -> None:
    """The widest that gives each row what it gets alone. A graph has shown that already."""
    if load.report.compiled:
        return
    for batching, name in ((Batching.ANY_LENGTH, "padding"), (Batching.ONE_LENGTH, "batches")):
        if not (cause := failure_of(partial(load.check_rows, batching))):
            break
        load.reject(name, cause)
    else:
        batching = Batching.ALONE
    load.note(batching=batching)
    if batching is not Batching.ANY_LENGTH:
        logger.warning(
            "%s is given only %s at a time, which is slower: a wider batch could not be shown to "
            "give each row the result that it gets alone.",
            type(load.model).__name__,
            batching.value,
        )


def fuse_norms(load: Load[Any]) -> None:
    if not load.report.compiled:
        recognition.fuse_norms(load.model, load.backend)


def _probe_rows(
    run: Callable[[Sequence[int]], Sequence[Tensor]],
    compare: Callable[[Tensor, Tensor], None],
    count: int,
) -> Callable[[Batching], None]:
    """`run` gives tensors in which the chosen rows lie end to end. Each row is run alone now."""
    alone = [run([row]) for row in range(count)]

    def check(batching: Batching) -> None:
        rows = range(count if batching is Batching.ANY_LENGTH else 2)
        for together, *apart in zip(run(rows), *(alone[row] for row in rows), strict=False):
            compare(together, torch.cat(apart))

    return check


def within_rounding(load: Load[Any], in_float32: float) -> Callable[[Tensor, Tensor], None]:
    tolerance = tolerance_for(load.model, load.arithmetic, in_float32=in_float32)
    return partial(require_close, tolerance=tolerance)


def compile_checked(load: Load[Any], graph: Graph, *, selects: bool) -> Executor:
    """The model's own checks have only short rows."""
    if "check_blocks" in load.backend.passes:
        check_whole_attention(load.backend, graph)
    return load.compile_graph(graph, selects=selects)


def tower_of(load: Load[Any], model: PreTrainedModel, run: Run) -> Tower:
    require_recordable(model)
    return Tower(model, run, partial(compile_checked, load))


def _largest_steps(load: Load[Any]) -> set[tuple[int, int]]:
    """The count and length of the most rows and of the longest, so that a shortage of memory
    shows now. On a CPU they would prove nothing, and the check was a small step."""
    tokens, longest = load.plan.max_batch_tokens, max(1, load.plan.max_context - 1)
    rows = min(load.max_rows, tokens)
    steps = {(rows, min(tokens // rows, longest)), (min(rows, tokens // longest or 1), longest)}
    return steps if load.on_gpu else set()


# Encoders of text


def probe_encoder(load: Load[EncoderRunner]) -> None:
    checkpoint, spec, model = load.config.checkpoint, load.spec, load.model
    pooler = read_pooler(load)
    runner = EncoderRunner(model, load.config.head, spec.inputs, pooler, checkpoint.answers)
    probe_runner(load, runner)


def made_up_rows(load: Load[EncoderRunner]) -> list[list[int]]:
    tokenizer = load.config.checkpoint.tokenizer
    rows = random_rows(load.spec.inputs, _ENCODED, avoid=tokenizer.all_special_ids)
    return [add_special_tokens(tokenizer, row, load.plan.max_context) for row in rows]


def probe_runner(load: Load[EncoderRunner], runner: EncoderRunner) -> None:
    model, rows = load.model, made_up_rows(load)

    def run(chosen: Sequence[int]) -> list[Tensor]:
        """The results, and the states of the real tokens. A head that is sure of itself hides a
        difference that the states show."""
        own = [rows[id] for id in chosen]
        step = EncodeBatch.of(own)
        seen: list[Tensor] = []
        with model.base_model.register_forward_hook(lambda _, __, output: seen.append(output[0])):
            results = torch.from_numpy(runner.execute(step).values).flatten()
        if not seen or seen[0].shape[:2] != (len(own), max(map(len, own))):
            return [results]
        return [results, torch.cat([seen[0][at, : len(row)] for at, row in enumerate(own)])]

    load.runner, load.check_rows = runner, _probe_rows(run, within_rounding(load, 1e-4), len(rows))


def compile_encoder(load: Load[EncoderRunner]) -> None:
    runner, inputs, longest = load.runner, load.spec.inputs, load.plan.max_context
    tokenizer = load.config.checkpoint.tokenizer
    typed = "token_type_ids" in tokenizer.model_input_names
    record = partial(record_encoder, device=runner.device, typed=typed)

    def make() -> Executor:
        require_recordable(load.model)
        with compat.scoring_the_last_token(load.model):  # the runner says which that is
            graph = record(load.model, runner.result, longest)
        return compile_checked(load, graph, selects=runner.selects(graph))

    def check_padding_tokens() -> None:
        """A text may hold them, and some models count positions or find a row's end by them.
        A head's logits are taken together, since rounding is large beside those of a row on which
        it is undecided. Each row has padding in the same places, so a fault shows in all."""
        pad, graph, steps = inputs.pad_token or 0, runner.graph, []
        for row in random_rows(inputs, [3] * 5):
            row = add_special_tokens(tokenizer, [row[0], pad, *row], longest)
            steps.append(EncodeBatch.of([[*row[: longest - 1], pad]]))

        def run() -> Tensor:
            results = torch.cat([torch.from_numpy(runner.execute(step).values) for step in steps])
            return results.flatten() if load.config.head is Head.CLASSIFY else results

        runner.graph = None
        check = probe(run, within_rounding(load, 1e-4))
        runner.graph = graph
        check()

    def check_hidden_states() -> None:
        """A head that is sure of itself hides a difference that these show."""
        if (body := load.model.base_model) is load.model:
            return
        plain, length = (
            EncoderRunner(body, Head.TOKEN_EMBED, inputs, None),
            min(max(_ENCODED), longest),
        )
        step = EncodeBatch.of(random_rows(inputs, [length]))
        check = probe(
            lambda: torch.from_numpy(plain.execute(step).values), within_rounding(load, 1e-4)
        )
        plain.graph = load.compile_graph(record(body, plain.result, length))
        check()

    check_rows = partial(load.check_rows, Batching.ANY_LENGTH)
    load.compile(runner, "graph", make, check_rows, check_padding_tokens, check_hidden_states)


def warm_up_encoder(load: Load[EncoderRunner]) -> None:
    equal = load.report.batching is Batching.ONE_LENGTH
    padding = NoPadding() if load.report.compiled else Padding(equal_prompts=equal)
    load.scheduler = EncodeBatcher(padding)
    for count, length in _largest_steps(load):
        row = add_special_tokens(load.config.checkpoint.tokenizer, [ANY_TOKEN] * length, length)
        load.runner.execute(EncodeBatch.of([row] * count))


def capture_encoder(load: Load[EncoderRunner]) -> None:
    """Here even a lack of memory is no reason to give up the load."""
    runner, plan = load.runner, load.plan
    if not load.report.compiled or len(set(load.device_map.values())) > 1:
        return
    lengths = [min(length, plan.max_context) for length in _ENCODED[1:]][: plan.max_sequences]
    step, compare = (
        EncodeBatch.of(random_rows(load.spec.inputs, lengths)),
        within_rounding(load, 1e-4),
    )

    width = load.spec.footprint.hidden
    if load.config.head is Head.SPARSE_EMBED:  # a graph would keep the logits of all its tokens
        width = isqrt(width * load.spec.inputs.vocabulary)

    def capture() -> Undo:
        graphs, expected = EncodeGraphs(runner, plan, width), runner.compute(step)
        for replayed in graphs.probe(runner, step):
            compare(replayed, expected)
        return assign(runner, "graphs", graphs)

    try:
        with phase("Capturing CUDA graphs"):
            load.note(cuda_graphs=load.verify("CUDA graphs", capture))
    except MemoryError as error:
        load.reject("CUDA graphs", cause_of(error))


def add_special_tokens(
    tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int], limit: int
) -> list[int]:
    """Those that a text has around it, for which some heads look."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, special = encoded.input_ids, encoded.special_tokens_mask
    start = special.index(0) if 0 in special else len(ids) // 2
    after = [id for id, is_special in zip(ids[start:], special[start:], strict=True) if is_special]
    return [*ids[:start], *tokens[: max(1, limit - start - len(after))], *after]


# Encoders of images


def probe_image_encoder(load: Load[ImageRunner]) -> None:
    runner = ImageRunner(load.model, load.dtype, embeds=load.config.head.body_only)
    images = list(map(ImageInputs(load.config.checkpoint), map(dummy_image, range(2))))

    def run(chosen: Sequence[int]) -> list[Tensor]:
        return [runner.forward([images[id] for id in chosen])]

    load.runner, load.check_rows = runner, _probe_rows(run, within_rounding(load, 1e-4), 2)
    load.scheduler = EncodeBatcher(Padding())


def compile_image_encoder(load: Load[ImageRunner]) -> None:
    image = ImageInputs(load.config.checkpoint)(dummy_image(0))
    make = partial(tower_of, load, load.model, partial(load.runner.run_stock, [image]))
    load.compile(load.runner, "graph", make, partial(load.check_rows, Batching.ANY_LENGTH))


def warm_up_image_encoder(load: Load[ImageRunner]) -> None:
    if load.on_gpu:
        patches = load.spec.dual.patches if load.spec.dual else load.plan.max_context
        rows = min(load.max_rows, load.plan.max_batch_tokens // patches or 1)
        load.runner.forward([ImageInputs(load.config.checkpoint)(dummy_image(0))] * rows)


# Speech


def start_ctc(load: Load[FrameRunner]) -> None:
    load.runner, load.scheduler = FrameRunner(load.model, load.dtype), EncodeBatcher(Padding())
    load.note(batching=Batching.ALONE)


# `generate`


def probe_generate(load: Load[GenerateRunner]) -> None:
    checkpoint, model = load.config.checkpoint, load.model
    if load.spec.obstacle:
        logger.warning(
            "%s runs through length-sorted `generate` micro-batches, without continuous batching "
            "or the prefix cache: %s.",
            type(model).__name__,
            load.spec.obstacle,
        )
        load.rejected["continuous batching"] = load.spec.obstacle
    load.runner = runner = GenerateRunner(model, checkpoint)
    load.on_failure.callback(runner.close)
    special = [*checkpoint.tokenizer.all_special_ids, *generation_defaults.end_of_text(checkpoint)]
    rows = random_rows(load.spec.inputs, [length + _STEPS for length in _PROMPTS], avoid=special)
    sampling = Sampling(logprobs=2**31)
    requests = [_request_of(load, row[:-_STEPS], _STEPS + 1, sampling) for row in rows]
    rows = [[*own.tokens, *row[-_STEPS:]] for own, row in zip(requests, rows, strict=True)]

    def run(chosen: Sequence[int]) -> list[Tensor]:
        """Log-probabilities, [rows * steps, vocabulary]. Each row is fed its own made-up tokens."""
        steps = []
        for step in range(_STEPS):
            ends = {id: len(requests[id].tokens) + step for id in chosen}
            spans = (
                Span(id, requests[id], rows[id][:end], end - 1 if step else 0, end)
                for id, end in ends.items()
            )
            output = runner.execute(step_of(spans))
            steps.append(np.take_along_axis(output.top_logprobs, output.top_tokens.argsort(1), 1))
        logprobs = torch.from_numpy(np.stack(steps, 1)).flatten(0, 1)
        return [logprobs.nan_to_num(torch.nan, neginf=0)]  # for banned tokens

    compare = partial(require_close_logits, model=model, dtype=load.arithmetic)
    load.check_rows = _probe_rows(run, compare, len(rows))


def warm_up_generate(load: Load[GenerateRunner]) -> None:
    plan, seq2seq = load.plan, load.report.kind is Kind.ENCODER_DECODER
    padding = Padding(
        share=0.25,
        max_length=None if seq2seq else plan.max_context,
        max_cached=plan.kv_tokens or None,
        # Long RoPE would count padding as tokens.
        equal_prompts=load.report.batching is Batching.ONE_LENGTH
        or plan.max_context > (load.spec.footprint.shared_context or plan.max_context),
    )
    load.scheduler = MicroBatcher(padding)
    for count, length in _largest_steps(load):
        request = _request_of(load, [ANY_TOKEN] * length, 1, WARM_UP_SAMPLING)
        row = [*request.tokens]
        load.runner.execute(step_of(Span(id, request, row, 0, len(row)) for id in range(count)))


def _request_of(load: Load[Any], prompt: list[int], limit: int, sampling: Sampling) -> Request:
    if load.report.kind is Kind.DECODER:
        return Request(tuple(prompt), limit, sampling)
    start = generation_defaults.decoder_start(load.config.checkpoint) or 0
    return Request((start,), limit, sampling, source=made_up_source(load, prompt))


def made_up_source(load: Load[Any], tokens: Sequence[int]) -> Source:
    """For a model of speech, noise that follows from the tokens."""
    if not (size := load.spec.footprint.source_size):
        return Source.of(np.array(tokens))
    processor = audio_processor(load.config.checkpoint)
    noise = np.random.default_rng(tokens).normal(0, 0.1, processor.sampling_rate)
    return Source.of(
        processor(noise, sampling_rate=processor.sampling_rate).input_features[0], size
    )
