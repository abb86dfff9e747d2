"""Checkpoints of compressed-tensors.

Left to itself the library expands the whole model in its first forward pass, and rounds
activations, at times by looking at all the rows of a step. Here it only expands weights.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...errors import CheckpointError

METHOD = "compressed-tensors"


def _schemes(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Of the weights."""
    groups = (config.get("config_groups") or {}).values()
    return [own for group in groups if isinstance(group, dict) and (own := group.get("weights"))]


def bits(config: Mapping[str, Any]) -> float:
    def of(scheme: dict[str, Any]) -> float:
        own, group = scheme.get("num_bits", 8), scheme.get("group_size") or 0
        scale = 8 if scheme.get("type") == "float" and own == 4 else 16
        beside = scale + (0 if scheme.get("symmetric", True) else own)
        return own + (beside / group if group > 0 else 0)

    return max(map(of, _schemes(config)), default=16)


def unsupported(config: Mapping[str, Any]) -> str | None:
    """What it asks for beyond quantized weights, without which they would be misread."""
    if config.get("transform_config"):
        return "rotates its weights (`transform_config`)"
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "is stored sparse (`sparsity_config`)"
    if _schemes(config) and config.get("format", "dense") == "dense":
        return "was saved without compressing it (its `format` is 'dense')"
    return None


def require_readable_experts(config: Mapping[str, Any]) -> None:
    """transformers expands experts by itself, with one scale and no zero point."""
    for scheme in _schemes(config):
        packed = scheme.get("type", "int") == "int" and config.get("format") == "pack-quantized"
        fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        by_row = scheme.get("strategy") in ("tensor", "channel")
        if not (scheme.get("symmetric", True) and (packed or (fp8 and by_row))):
            raise CheckpointError(
                "transformers reads experts of compressed-tensors only as symmetric packed "
                "integers, or as FP8 with a scale for each row. Start from the checkpoint in full "
                "precision, and set `quantization` to 'int8' or 'nf4'."
            )


def config_for_reading(config: Mapping[str, Any]) -> dict[str, Any]:
    """Our KV cache is not quantized, and older releases called compressed weights 'frozen'."""
    own = {key: value for key, value in config.items() if key != "run_compressed"}
    return own | {"kv_cache_scheme": None, "quantization_status": "compressed", "dequantize": False}


class CompressedLinear(nn.Module):
    """Holds its weights as they are stored, and expands them for each multiplication."""

    def __init__(self, stock: nn.Linear, dtype: torch.dtype) -> None:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.config import CompressionFormat

        super().__init__()
        self.in_features, self.out_features = stock.in_features, stock.out_features
        scheme: Any = stock.quantization_scheme
        self._scheme, self._dtype = scheme, dtype
        format = CompressionFormat(scheme.format).value
        self._compressor = BaseCompressor.get_value_from_registry(format)
        own = dict(stock.named_parameters(recurse=False))
        self.bias = own.pop("bias", None)
        self.stored = nn.ParameterDict(own)

    @property
    def weight(self) -> Tensor:
        stored = {name: tensor.data for name, tensor in self.stored.items()}
        return self._compressor.decompress(stored, self._scheme)["weight"].to(self._dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def to_linear(self) -> nn.Linear:
        linear = nn.Linear(1, 1, device="meta")
        linear.weight, linear.bias = nn.Parameter(self.weight), self.bias  # type: ignore[assignment]
        linear.out_features, linear.in_features = linear.weight.shape
        return linear


def take_over(model: PreTrainedModel, *, expand: bool) -> None:
    from compressed_tensors.compressors import decompress_module

    if hook := getattr(model, "ct_decompress_hook", None):
        hook.remove()
    dtype = model.config.dtype
    for name in [
        name for name, module in model.named_modules() if hasattr(module, "quantization_scheme")
    ]:
        if isinstance(module := model.get_submodule(name), nn.Linear):
            linear = CompressedLinear(module, dtype)
            model.set_submodule(name, linear.to_linear() if expand else linear)
        else:  # a table of tokens
            decompress_module(module)
