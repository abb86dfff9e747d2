"""Reads a ModelSpec off a copy of the model whose parameters take no memory."""

from __future__ import annotations

import copy
import inspect
import threading
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..planning.footprint import Footprint
from ..planning.precision import EXPANDABLE
from . import compat
from .cached_layers import cache_obstacle, cached_layers, heads_of
from .checkpoint import Checkpoint, Head, text_prefix
from .dual_encoder import read_dual_spec
from .moe import routed_width
from .quantization.bitsandbytes import stored_quantization
from .quantization.schemes import read_scheme
from .sentence_config import read_pooling_spec, read_sentence_config, read_sparse_pooling
from .spec import Inputs, ModelSpec
from .speech import speech_footprint, writes_windows
from .tensor_parallel import read_sharding
from .units import block_classes, is_linear, outputs_of, units_of
from .vision import image_footprint

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_UNDECLARED_CONTEXT = 2048

# transformers changes torch's default dtype and device, process-wide, while it builds a model.
building = threading.RLock()


def build_meta_model(
    checkpoint: Checkpoint, head: Head, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    """The model on the meta device."""
    import_module("transformers.modeling_utils")  # or tensors that imports make would be meta
    config = copy.deepcopy(checkpoint.stock_config)
    with building, checkpoint.reading("config.json"), torch.device("meta"):
        return checkpoint.auto_class(head).from_config(
            config, dtype=dtype, trust_remote_code=checkpoint.trust_remote_code
        )


def float32_buffers(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The buffers that a float32 load would have built. A 16-bit load rounds some of them."""
    from accelerate import init_empty_weights

    with building, init_empty_weights(include_buffers=False):
        twin = type(model)(copy.deepcopy(model.config))
    stored = twin.state_dict().keys()
    return {name: buffer for name, buffer in twin.named_buffers() if name not in stored}


def read_spec(checkpoint: Checkpoint, head: Head) -> ModelSpec:
    readers = {Head.EMBED: read_pooling_spec, Head.SPARSE_EMBED: read_sparse_pooling}
    pooling = readers[head](checkpoint) if head in readers else None
    model = build_meta_model(checkpoint, head)
    if head.modality != "text" and not _generates(head, model):
        size = speech_footprint if head is Head.TRANSCRIBE else image_footprint
        return ModelSpec((), Inputs(frozenset(), 0, None), None, size(checkpoint, model))
    footprint, classes = _footprint(checkpoint, head, model), block_classes(model)
    if head is Head.EMBED and checkpoint.is_dual_encoder:
        return read_dual_spec(checkpoint, model, footprint)
    within = text_prefix(model)
    blocks = {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ in classes and name.startswith(within)
    }
    inputs = Inputs(
        frozenset(inspect.signature(model.forward).parameters),
        model.get_input_embeddings().weight.shape[0],
        getattr(model.config.get_text_config(), "pad_token_id", None),
    )
    spec = ModelSpec((), inputs, pooling, footprint)
    if not _generates(head, model):
        return spec
    caching = {
        unit.name: blocks[unit.name]
        for unit in footprint.units
        if unit.name in blocks
        and "encoder" not in unit.name.split(".")
        and _has_matrices(blocks[unit.name])
    }
    config = model.config.get_text_config()
    obstacle = _obstacle(checkpoint, inputs) or cache_obstacle(caching, config)
    spec = spec.with_layers(list(cached_layers(caching, config, absorbs=not obstacle)))
    if obstacle:
        return spec.in_micro_batches(obstacle)
    if footprint.has_source:
        return spec
    sharding = read_sharding(model, spec.layers, footprint.units)
    if (
        footprint.quantization in EXPANDABLE
        and read_scheme(checkpoint.quantization_config).permutes
    ):
        sharding = replace(sharding, groups_are_runs=False)
    return replace(spec, footprint=replace(spec.footprint, sharding=sharding))


def _generates(head: Head, model: PreTrainedModel) -> bool:
    return head is Head.GENERATE or (head is Head.TRANSCRIBE and writes_windows(model.config))


def _has_matrices(block: nn.Module) -> bool:
    """A list of norms or of projections is no list of layers."""
    parts = (part for part in block.modules() if part is not block)
    return any(isinstance(part, nn.Linear) or is_linear(part) for part in parts)


def _obstacle(checkpoint: Checkpoint, inputs: Inputs) -> str | None:
    if "logits_to_keep" not in inputs.arguments and not checkpoint.config.is_encoder_decoder:
        return "it cannot keep the logits of chosen tokens only"
    return None


def _footprint(checkpoint: Checkpoint, head: Head, model: PreTrainedModel) -> Footprint:
    configs = compat.layer_configs(model.config.get_text_config())
    config, output = configs[0], model.get_output_embeddings()
    matrices = [m for m in model.modules() if is_linear(m) and m is not output]
    halves = (config, getattr(model.config, "encoder", None))  # an EncoderDecoderModel has two
    limit = min(filter(None, (_position_limit(model, half) for half in halves)), default=None)
    tokenizer_length = (checkpoint.json("tokenizer_config.json") or {}).get("model_max_length")
    if not tokenizer_length or tokenizer_length > 10**7:
        tokenizer_length = None
    generates, seq2seq = _generates(head, model), model.config.is_encoder_decoder
    if generates:
        context = limit or tokenizer_length or _UNDECLARED_CONTEXT
    else:
        declared = read_sentence_config(checkpoint, head).max_length
        context = declared or tokenizer_length or limit or _UNDECLARED_CONTEXT
    streams = getattr(config, "altup_num_inputs", 0) * config.hidden_size  # that each block mixes
    logits = config.vocab_size if head is Head.SPARSE_EMBED else 0  # of every token
    has_logits = generates or head.suffix == Head.FILL_MASK.suffix
    return Footprint(
        units=tuple(units_of(model, checkpoint, generates=has_logits)),
        path="continuous" if generates else "encode",
        dtype=checkpoint.dtype,
        hidden=config.hidden_size,
        intermediate=max([*map(outputs_of, matrices), routed_width(model), 2 * streams, logits]),
        heads=max(map(heads_of, configs)),
        largest_matrix=max((m.weight.numel() for m in matrices), default=0),
        context=min(int(context), limit or int(context)),
        context_limit=limit,
        shared_context=min(filter(None, map(_shared_context, configs)), default=None),
        step_limit=_unscaled_tokens(config),
        explicit_scores=not compat.supports_sdpa(model)
        or bool(getattr(config, "attn_logit_softcapping", None))
        or bool(getattr(config, "relative_attention_num_buckets", None)),
        quantization=stored_quantization(checkpoint),
        has_experts=routed_width(model) > 0,
        has_source=generates and seq2seq,
        source_size=config.max_source_positions if head is Head.TRANSCRIBE else 0,
    )


def _position_limit(model: nn.Module, config: PreTrainedConfig) -> int | None:
    names = "max_position_embeddings", "max_seq_len", "max_target_positions"
    limit = next(filter(None, (getattr(config, name, None) for name in names)), None)
    if not limit or limit < 0 or config.model_type in ("t5", "mt5", "umt5"):
        return None
    body = getattr(model, "text_model", model).base_model
    table = getattr(getattr(body, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)  # RoBERTa's positions start after it
    return limit if padding is None else limit - padding - 1


def _unscaled_tokens(config: PreTrainedConfig) -> int | None:
    """Temperature tuning scales a query by its place in the step, and not in its own sequence.
    Below this many tokens the scale is 1."""
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else None


def _shared_context(config: PreTrainedConfig) -> int | None:
    """Long RoPE picks its frequencies from the longest row in a step, which would couple rows,
    and chunked attention lives in a mask that our attention never sees."""
    rope = getattr(config, "rope_parameters", None) or {}
    unscaled = _unscaled_tokens(config)  # a row's last token is generated, but never computed
    limits = [getattr(config, "attention_chunk_size", None), unscaled and unscaled + 1] + [
        spec["original_max_position_embeddings"]
        for spec in (rope, *rope.values())
        if isinstance(spec, dict) and spec.get("rope_type") == "longrope"
    ]
    return min(filter(None, limits), default=None)
