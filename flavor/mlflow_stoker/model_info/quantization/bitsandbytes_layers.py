"""Makes bitsandbytes' layers one at a time, with the values that `from_pretrained` gives them."""

import torch
from torch import nn

from ...backends.operands import NF4_GROUP, Weight


def quantized(weight: Weight, quantization: str) -> Weight:
    from bitsandbytes import functional

    if quantization == "int8":
        codes, peaks, _ = functional.int8_vectorwise_quant(weight.values.half())
        return Weight(codes, weight.bias, peaks.unsqueeze(1) / 127)
    codes, state = functional.quantize_4bit(weight.values, blocksize=NF4_GROUP, quant_type="nf4")
    rows = weight.outputs
    return Weight(codes.view(rows, -1), weight.bias, state.absmax.view(rows, -1), state.code)


def holding(weight: Weight) -> nn.Module:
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
