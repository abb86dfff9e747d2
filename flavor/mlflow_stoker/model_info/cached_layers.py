"""What each block of a decoder caches, as its config and modules describe it. The check at load
corrects this by what the layers do."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from math import prod
from typing import TYPE_CHECKING

from torch import nn

from . import compat
from .spec import LayerSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_RECURRENT = {"conv", "mamba", "linear_attention", "recurrent"}
_FEED_FORWARD = {"mlp", "moe"}
# The attributes whose product is the size of a scan's state, for each way to spell them.
_SCANS = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("intermediate_size", "ssm_state_size"),
    ("num_heads", "head_dim", "head_dim"),
)


def heads_of(config: PreTrainedConfig) -> int:
    return getattr(config, "num_attention_heads", None) or 1


def cached_layers(
    blocks: Mapping[str, nn.Module], config: PreTrainedConfig, *, absorbs: bool
) -> Iterator[LayerSpec]:
    """Unless it `absorbs`, latent attention is counted with its heads expanded."""
    kinds, modes, configs = (
        dict(enumerate(each or ()))
        for each in (
            getattr(config, "layer_types", None),
            getattr(config, "kv_sharing_modes", None),
            compat.layer_configs(config),
        )
    )
    for order, (name, block) in enumerate(blocks.items()):
        number = name.rpartition(".")[2]
        index = int(number) if number.isdigit() else order
        own, mixers = configs.get(index, configs[0]), mixers_of(block)
        kind = kinds.get(index, "recurrent" if mixers else None)
        if kind not in _RECURRENT | _FEED_FORWARD:
            latent = absorbs and any(map(compat.latent_expansion, block.modules()))
            slides = kind is None or "sliding" in kind
            yield LayerSpec(
                name,
                heads_of(own),
                *_shape(block, own, latent=latent),
                window=(getattr(own, "sliding_window", None) or None) if slides else None,
                latent=latent,
                borrows=modes.get(index) == "reuse",
            )
        if mixers or kind in _RECURRENT:
            yield LayerSpec(name, state=sum(map(state_size, mixers.values())))


def _shape(block: nn.Module, config: PreTrainedConfig, *, latent: bool) -> tuple[int, int, int]:
    """The key heads, and the widths of a key and a value."""
    heads = heads_of(config)
    if latent:
        return 1, config.kv_lora_rank + config.qk_rope_head_dim, config.kv_lora_rank
    if hasattr(config, "qk_nope_head_dim"):
        return heads, config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    declared = (
        getattr(module, "out_features", 0) // width
        if name.endswith(".k_proj")
        else getattr(module, "num_kv_heads", None)
        for name, module in block.named_modules()
    )
    key_heads = next(filter(None, declared), getattr(config, "num_key_value_heads", None))
    return key_heads or heads, width, getattr(config, "v_head_dim", None) or width


def cache_obstacle(blocks: Mapping[str, nn.Module], config: PreTrainedConfig) -> str | None:
    """Why our cache cannot serve these layers, where that shows without running them."""
    layers = list(cached_layers(blocks, config, absorbs=True))
    if any(layer.kind == "recurrent" and not layer.state for layer in layers):
        return "our cache holds no state for its kind of recurrent layer"
    if any(name.endswith("indexer") for b in blocks.values() for name, _ in b.named_modules()):
        return "its attention picks tokens with an indexer, for which our cache holds nothing"
    attending = (blocks[layer.name] for layer in layers if layer.heads)
    if not all(map(compat.looks_up_attention, attending)):
        return "it does not support registered attention functions"
    return None


def _convolutions(module: nn.Module) -> list[nn.Conv1d]:
    children = (child for child in module.children() if isinstance(child, nn.Conv1d))
    return [child for child in children if child.groups == child.in_channels]


def mixers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Those that take a cache, and convolve each channel over time."""
    return {
        name: module
        for name, module in model.named_modules()
        if _convolutions(module)
        and {"cache", "cache_params", "past_key_values"}
        & inspect.signature(type(module).forward).parameters.keys()
    }


def state_size(mixer: nn.Module) -> int:
    """Numbers for each row. The check at load corrects it by what the mixer does."""
    scans = (names for names in _SCANS if all(hasattr(mixer, name) for name in names))
    scanned = prod(getattr(mixer, name) for name in names) if (names := next(scans, ())) else 0
    return scanned + sum(c.in_channels * (c.kernel_size[0] - 1) for c in _convolutions(mixer))
