"""Gives a loaded model its runner and scheduler, once each faster piece has passed its check."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedModel

from ..backends.backend import Backend
from ..devices.memory import memory_errors
from ..engine.batch import Scheduler
from ..engine.kv_cache.manager import CacheManager, CacheSize
from ..engine.micro_batcher import MicroBatcher, Padding
from ..engine.scheduler import TokenScheduler
from ..engine.step import Runner
from ..errors import SettingsError
from ..layers.fusing import fuse_norms
from ..layers.pooling import Pooler
from ..logs import logger, phase
from ..model_info import compat, generation_defaults
from ..model_info.checkpoint import Head
from ..model_info.engine_config import EngineConfig
from ..model_info.spec import ModelSpec
from ..planning.backends import BACKENDS
from ..planning.costs import ATTENDED_PER_SLOT
from ..planning.placement import is_gpu
from ..runners.cuda_graph import graphs_for
from ..runners.decoder import DecoderRunner
from ..runners.encoder import EncoderRunner
from ..runners.hf_generate import GenerateRunner
from ..runners.image_encoder import ImageCheck, ImageRunner
from ..runners.image_features import ImageFeatures
from ..runners.speech import FrameRunner, WindowCheck, WindowRunner
from .backend_check import BackendFailure, check_decoder, first_that_passes
from .decoder_check import DecoderCheck, observed, survey
from .encoder_check import EncoderCheck, framed
from .generate_check import generate_batching
from .packing import pack_linears
from .verify import Batching, cause_of
from .vision_check import VisionCheck
from .warm_up import warm_up_continuous, warm_up_padded

_DRAFT_TOKENS = 11  # with the row itself, two of the CPU's linear kernel's tiles


@dataclass(frozen=True)
class Replica:
    scheduler: Scheduler
    runner: Runner
    max_rows: int
    kernels: list[str]  # how it computes, in words
    overlaps: bool = False  # the engine may schedule a step while the one before runs


class NotAsPlanned(Exception):
    """The model is not what its config implied, and needs a plan for what it is."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec


def assemble(
    engine_config: EngineConfig, model: PreTrainedModel, backend: Backend, devices: set[str]
) -> Replica:
    if engine_config.head.modality == "image":
        return _encoding_images(engine_config, model, backend, devices)
    if engine_config.head is Head.TRANSCRIBE:
        return _transcribing(engine_config, model, backend, devices)
    paths = {"continuous": _continuous, "generate": _generating, "encode": _encoding}
    return paths[engine_config.footprint.path](engine_config, model, backend, devices)


def _continuous(
    engine_config: EngineConfig, model: PreTrainedModel, backend: Backend, devices: set[str]
) -> Replica:
    plan, spec, settings = engine_config.plan, engine_config.spec, engine_config.settings
    traits = BACKENDS[plan.backend]
    with phase("Checking the model"):
        with _or_in_micro_batches(model, spec):
            found = survey(model)
            seen = observed(model, found, spec, plan.max_context)
            backend = first_that_passes(
                plan.backend, partial(check_decoder, layers=found.layers, traits=traits)
            )
            check = DecoderCheck(model, spec, found, backend, traits.block_size)
            check.require_stock_logits()
        if (actual := spec.with_layers(seen)).footprint != spec.footprint:
            raise NotAsPlanned(actual)
        new_runner = partial(DecoderRunner, model, found, backend)
        images, check_images = _with_images(engine_config, model, new_runner)
        lora = check.adapt(engine_config.adapters, getattr(torch, plan.dtype))
        fused = traits.fuses and check.fuse(
            plan.max_context, check_images, calls_layers=not traits.repacks
        )
        whole = check.whole(plan.max_context) if fused and traits.repacks else None

    size = CacheSize(
        plan.kv_tokens // traits.block_size,
        traits.block_size,
        plan.window_tokens // traits.block_size,
        max((layer.window or 0 for layer in seen), default=0),
        plan.states,
    )
    runner = new_runner(size)
    runner.images, runner.lora, runner.whole = images, lora, whole
    if traits.queues and len(devices) == plan.tensor_parallel == 1:
        runner.graphs = graphs_for(runner, plan)
    with phase("Warming up"):
        warm_up_continuous(runner, plan, size, on_gpu=any(map(is_gpu, devices)))
    manager = CacheManager(size, prefix_cache=settings.prefix_cache)
    drafts = settings.max_draft_tokens
    if drafts is None:
        drafts = _DRAFT_TOKENS if plan.backend == "cpu" or plan.draft else 0
    scheduler = TokenScheduler(manager, ATTENDED_PER_SLOT * plan.kv_tokens, drafts)
    kernels = ["continuous batching", backend.description, *["fused blocks"] * fused]
    kernels += ["CUDA graphs"] * bool(runner.graphs)
    return Replica(scheduler, runner, plan.max_sequences, kernels, overlaps=traits.queues)


def _with_images(
    engine_config: EngineConfig,
    model: PreTrainedModel,
    new_runner: Callable[[CacheSize], DecoderRunner],
) -> tuple[ImageFeatures | None, Callable[[], None]]:
    """What encodes the model's images, and the check that it has passed with one."""
    if engine_config.spec.vision is None:
        return None, lambda: None
    try:
        with memory_errors():
            check = VisionCheck(model, engine_config)
            block_size = BACKENDS[engine_config.plan.backend].block_size
            size = CacheSize(2 * -(-check.length // block_size), block_size, states=2)
            compare = partial(check.require_stock_logits, new_runner(size))
            compare()
    except (MemoryError, SettingsError):
        raise
    except Exception as error:
        cause = f"it failed the check at load ({cause_of(error)})"
        logger.warning("%s will refuse images: %s.", type(model).__name__, cause)
        raise NotAsPlanned(engine_config.spec.without_images(cause)) from None
    return check.features, compare


@contextmanager
def _or_in_micro_batches(model: PreTrainedModel, spec: ModelSpec) -> Iterator[None]:
    stock = compat.attention_of(model)
    try:
        with memory_errors():
            yield
    except Exception as error:
        compat.use_attention(model, stock)
        if isinstance(error, MemoryError | BackendFailure):
            raise
        cause = f"it failed the check at load ({cause_of(error)})"
        raise NotAsPlanned(spec.in_micro_batches(cause)) from None


def _encoding(
    engine_config: EngineConfig, model: PreTrainedModel, backend: Backend, devices: set[str]
) -> Replica:
    plan, spec, tokenizer = (
        engine_config.plan,
        engine_config.spec,
        engine_config.checkpoint.tokenizer,
    )
    traits, dtype = BACKENDS[plan.backend], getattr(torch, plan.dtype)
    pooler = Pooler(engine_config.checkpoint, spec.pooling) if spec.pooling else None
    if pooler and traits.repacks:
        pack_linears(pooler, backend, traits, dtype)
    runner = EncoderRunner(
        model, engine_config.head, spec.inputs, pooler, engine_config.checkpoint.answers
    )
    with phase("Checking the model"):
        check = EncoderCheck(runner, spec, tokenizer, plan.max_context, dtype)
        if traits.repacks and not check.fuse(backend):
            fuse_norms(model, backend)
        batching = _reported(check.batching(), model)
    rows = 1 if batching is Batching.ALONE else plan.max_sequences
    with phase("Warming up"):
        frame = partial(framed, tokenizer)
        warm_up_padded(runner, plan, rows, frame, on_gpu=any(map(is_gpu, devices)))
    padding = (
        Padding(share=1.0) if runner.fused else Padding(equal_prompts=batching is Batching.EQUAL)
    )
    kernels = [f"micro-batches of {batching.value}", backend.description]
    return Replica(MicroBatcher(padding), runner, rows, kernels + ["fused blocks"] * runner.fused)


def _encoding_images(
    engine_config: EngineConfig, model: PreTrainedModel, backend: Backend, devices: set[str]
) -> Replica:
    plan = engine_config.plan
    runner = ImageRunner(
        model, getattr(torch, plan.dtype), embeds=engine_config.head is Head.EMBED_IMAGE
    )
    with phase("Checking the model"):
        check = ImageCheck(runner, engine_config)
        fused = BACKENDS[plan.backend].repacks and check.fuse(backend)
        batching = Batching.PADDED if fused else _reported(check.batching(), model)
    rows = 1 if batching is Batching.ALONE else plan.max_sequences
    if any(map(is_gpu, devices)):
        with phase("Warming up"):
            runner.forward(
                check.images[:1] * min(rows, plan.max_batch_tokens // plan.max_context or 1)
            )
    kernels = ["micro-batches of images", backend.description, *["fused blocks"] * fused]
    return Replica(MicroBatcher(Padding()), runner, rows, kernels)


def _transcribing(
    engine_config: EngineConfig, model: PreTrainedModel, backend: Backend, devices: set[str]
) -> Replica:
    plan, dtype = engine_config.plan, getattr(torch, engine_config.plan.dtype)
    if not model.config.is_encoder_decoder:
        kernels = ["one chunk of audio at a time", backend.description]
        return Replica(MicroBatcher(Padding()), FrameRunner(model, dtype), 1, kernels)
    runner = WindowRunner(model, engine_config.checkpoint.generation_config, dtype)
    with phase("Checking the model"):
        check = WindowCheck(runner, engine_config)
        fused, shared = BACKENDS[plan.backend].repacks and check.fuse(backend), check.share()
    kernels = ["micro-batches of windows", backend.description, *["fused blocks"] * fused]
    kernels += ["shared cross-attention"] * shared
    rows = plan.max_sequences if shared else 1  # as planned, each beam has no keys of its own
    return Replica(MicroBatcher(Padding()), runner, rows, kernels)


def _generating(
    engine_config: EngineConfig, model: PreTrainedModel, backend: Backend, devices: set[str]
) -> Replica:
    plan, spec, checkpoint = engine_config.plan, engine_config.spec, engine_config.checkpoint
    if spec.obstacle:
        logger.warning(
            "%s runs through length-sorted `generate` micro-batches, without continuous batching "
            "or the prefix cache: %s.",
            type(model).__name__,
            spec.obstacle,
        )
    if BACKENDS[plan.backend].repacks:
        fuse_norms(model, backend)
    runner = GenerateRunner(model, checkpoint)
    with ExitStack() as on_failure:
        on_failure.callback(runner.close)
        with phase("Checking the model"):
            special = [
                *checkpoint.tokenizer.all_special_ids,
                *generation_defaults.end_of_text(checkpoint),
            ]
            batching = generate_batching(runner, spec.inputs, special, getattr(torch, plan.dtype))
        rows = 1 if _reported(batching, model) is Batching.ALONE else plan.max_sequences
        with phase("Warming up"):
            warm_up_padded(runner, plan, rows, None, on_gpu=any(map(is_gpu, devices)))
        on_failure.pop_all()
    seq2seq, rules = model.config.is_encoder_decoder, generation_defaults.rules(checkpoint)
    padding = Padding(
        share=0.25,
        max_length=None if seq2seq else plan.max_context,
        max_cached=plan.kv_tokens or None,
        # The checkpoint's rules, and long RoPE, would count padding as tokens.
        equal_prompts=batching is Batching.EQUAL
        or plan.max_context > (spec.footprint.shared_context or plan.max_context)
        or (bool(rules) and not seq2seq),
        equal_limits="forced_eos_token_id" in rules,
    )
    kernels = ["`generate` micro-batches", backend.description]
    return Replica(MicroBatcher(padding), runner, rows, kernels)


def _reported(batching: Batching, model: PreTrainedModel) -> Batching:
    if batching is not Batching.PADDED:
        logger.warning(
            "%s is given only %s at a time, which is slower: a wider batch could not be shown to "
            "give each row the result that it gets alone.",
            type(model).__name__,
            batching.value,
        )
    return batching
