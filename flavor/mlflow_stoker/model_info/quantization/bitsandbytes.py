"""bitsandbytes: reading what a checkpoint holds, configuring int8 and nf4, and making its layers
one at a time, with the values that a load gives them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from importlib.metadata import version
from typing import TYPE_CHECKING

import torch
from torch import nn

from ...backends.operands import NF4_GROUP, Weight
from ...errors import CheckpointError
from ...planning.precision import EXPANDABLE
from .. import compat
from ..checkpoint import Checkpoint
from ..moe import HeldExperts
from .rounding import keep_remainders, refine
from .schemes import unsupported

if TYPE_CHECKING:
    import transformers

# Some quantizers describe their work only in a file of their own, which transformers never reads.
_SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
BITSANDBYTES = ("int8", "nf4", "fp4")
EXPERTS_TOO = "quantized_experts"  # our key in the `quantization_config` of bitsandbytes
FULL_PRECISION = "the checkpoint in full precision, and set `quantization` to 'int8' or 'nf4'."
_REMEDY = f"Start from {FULL_PRECISION}"


def stored_quantization(checkpoint: Checkpoint) -> str:
    """The checkpoint's method. Refuses one that would be misread."""
    config = checkpoint.quantization_config
    if not config:
        if side := next((name for name in _SIDE_FILES if checkpoint.path(name).is_file()), None):
            raise CheckpointError(
                f"The checkpoint's {side} says that it is quantized, but config.json has no "
                f"`quantization_config`, so its weights would be misread. {_REMEDY}"
            )
        return "none"
    if config.get("load_in_8bit"):
        return "int8"
    if config.get("load_in_4bit"):
        return config.get("bnb_4bit_quant_type", "fp4")
    method = str(config.get("quant_method", "unknown"))
    if method not in EXPANDABLE and not compat.reads_quantization(method):
        raise CheckpointError(
            f"The checkpoint is quantized with {method!r} (`quant_method` in config.json), which "
            f"transformers {version('transformers')} cannot read. {_REMEDY}"
        )
    if method in EXPANDABLE and (what := unsupported(method, config)):
        raise CheckpointError(f"The checkpoint {what}, which is not supported. {_REMEDY}")
    return method


def quantization_config(quantization: str) -> transformers.BitsAndBytesConfig:
    import transformers

    if quantization == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


def refining_int8() -> AbstractContextManager[None]:
    """For the layers that `from_pretrained` quantizes meanwhile."""

    def then(
        layer: nn.Module, exact: torch.Tensor, codes: torch.Tensor, peaks: torch.Tensor
    ) -> None:
        keep_remainders(layer, refine(Weight(codes, None, peaks.unsqueeze(1) / 127), exact))

    return compat.after_rounding_to_int8(then)


def quantizes_experts(checkpoint: Checkpoint) -> bool:
    """Whether int8 and nf4 cover its experts. bitsandbytes passes over them, so a checkpoint that
    someone else quantized with it holds them in full."""
    config = checkpoint.quantization_config
    return not config or bool(config.get(EXPERTS_TOO))


def configure_layers(model: nn.Module, dtype: torch.dtype, threshold: float) -> None:
    """Set how quantized layers compute, whatever the checkpoint was saved with.

    An outlier threshold above 0 picks columns by looking at all the rows in a step.
    """
    import bitsandbytes

    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear8bitLt):
            module.state.threshold = threshold
        elif isinstance(module, bitsandbytes.nn.Linear4bit):
            module.compute_dtype, module.compute_type_is_set = dtype, True
            # That repacking, on some processors, computes in bfloat16 whatever was asked for.
            module.support_avx512bf16_for_cpu = False


def quantized_weight(module: nn.Module) -> Weight | None:
    """The weights of one of bitsandbytes' layers, if they alone say what it computes."""
    if not type(module).__module__.startswith("bitsandbytes."):
        return None
    import bitsandbytes

    if isinstance(module, bitsandbytes.nn.Linear8bitLt) and not module.state.threshold:
        peaks = module.state.SCB if module.weight.SCB is None else module.weight.SCB
        more = vars(module).get("remainders", {})
        return Weight(module.weight.data, module.bias, peaks.unsqueeze(1) / 127, **more)
    if not isinstance(module, bitsandbytes.nn.Linear4bit):
        return None
    state, outputs = module.weight.quant_state, module.out_features
    if state.blocksize != NF4_GROUP or module.in_features % NF4_GROUP:
        return None
    scales = state.absmax
    if state.nested:  # the scales are quantized too
        scales = bitsandbytes.functional.dequantize_blockwise(scales, state.state2) + state.offset
    codes = module.weight.data.flatten().view(torch.uint8).view(outputs, -1)
    return Weight(codes, module.bias, scales.view(outputs, -1), state.code)


def quantize_weight(weight: Weight, quantization: str) -> Weight:
    from bitsandbytes import functional

    if quantization == "int8":
        codes, peaks, _ = functional.int8_vectorwise_quant(weight.values.half())
        rounded = Weight(codes, weight.bias, peaks.unsqueeze(1) / 127)
        refine(rounded, weight.values)  # its remainders have no place in experts or shards
        return rounded
    codes, state = functional.quantize_4bit(weight.values, blocksize=NF4_GROUP, quant_type="nf4")
    rows = weight.outputs
    return Weight(codes.view(rows, -1), weight.bias, state.absmax.view(rows, -1), state.code)


def quantize_experts(experts: HeldExperts, quantization: str, device: torch.device | str) -> None:
    def quantize(values: torch.Tensor) -> Weight:
        padding = -values.shape[1] % NF4_GROUP if quantization == "nf4" else 0
        whole = nn.functional.pad(values.to(device), (0, padding)).contiguous()
        return quantize_weight(Weight(whole), quantization)

    experts.convert(quantize)


def make_layer(weight: Weight) -> nn.Module:
    """The inverse of `quantized_weight`."""
    import bitsandbytes as bnb

    assert weight.scales is not None
    shape, codes = (weight.inputs, weight.outputs), weight.values.contiguous()
    if weight.format == "int8":
        layer = bnb.nn.Linear8bitLt(*shape, bias=False, has_fp16_weights=False, device="meta")
        peaks = weight.scales.flatten() * 127
        layer.weight = bnb.nn.Int8Params(codes, requires_grad=False, CB=codes, SCB=peaks)
    else:
        layer = bnb.nn.Linear4bit(*shape, bias=False, quant_type="nf4", device="meta")
        layer.quant_state = bnb.functional.QuantState(
            weight.scales.flatten(),
            torch.Size(shape[::-1]),
            weight.levels,
            NF4_GROUP,
            "nf4",
            torch.float32,
        )
        layer.weight = bnb.nn.Params4bit(
            codes.view(-1, 1),
            quant_state=layer.quant_state,
            compress_statistics=False,
            quant_type="nf4",
            module=layer,
            bnb_quantized=True,
        )
    if weight.bias is not None:
        layer.bias = nn.Parameter(weight.bias, requires_grad=False)
    return layer.eval()
