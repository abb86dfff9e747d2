"""A CPU kernel for bitsandbytes' int8 weights, several times as fast as its own.

Each row of activations is scaled on its own and split into two 7-bit digits, which go through
FBGEMM's integer kernel together. Fourteen bits leave room for outliers, and the sums are exact, so
no row affects another.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .linears import bare_operator

_DIGIT = 63  # with 7 bits, AVX2's 16-bit sums of two products cannot overflow
_BASE = 2 * _DIGIT


class Int8Linear(nn.Module):
    def __init__(self, weight: Tensor, scales: Tensor, bias: Tensor | None) -> None:
        """`weight` is int8 [out, in], and each row times its scale is the real weight."""
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.to(torch.float32, copy=True)
        # Model code asks a quantized layer's weight for its type and device, never its values.
        self.weight = torch.zeros((), dtype=torch.int8).expand(weight.shape)
        zeros = torch.zeros(len(weight), dtype=torch.long)
        steps = (scales.double() / _DIGIT).clamp_(min=1e-30)
        with warnings.catch_warnings(action="ignore"):  # quantized tensors are deprecated
            quantized = torch._make_per_channel_quantized_tensor(weight, steps, zeros, 0)
        self._packed: Any = torch.ops.quantized.linear_prepack(quantized, None)
        self._multiply = bare_operator("linear_with_input_q_dq_qweight_dq_output_fp32")

    def forward(self, x: Tensor) -> Tensor:
        peaks = x.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
        digits = x.new_empty(2, *x.shape)
        high, low = digits.unbind()
        torch.mul(x, _DIGIT / peaks, out=low)
        torch.round(low, out=high)
        low.sub_(high).mul_(_BASE)
        high, low = self._multiply(digits, 1.0, _DIGIT + 1, self._packed).unbind()
        output = torch.add(high, low, alpha=1 / _BASE).mul_(peaks)
        return output if self.bias is None else output.add_(self.bias)


@functools.cache
def int8_kernel_works() -> bool:
    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(-127, 128, (96, 256), dtype=torch.int8, generator=generator)
    weight[0], x = 127, torch.randn(1, 5, 256, generator=generator)
    x[0, 0] = 1  # with that row of weights, the largest sums there can be
    scales = torch.full((96,), 0.01)
    try:
        actual = Int8Linear(weight, scales, None)(x)
        torch.testing.assert_close(actual, x @ weight.T.float() * 0.01, atol=0.02, rtol=1e-3)
    except (RuntimeError, AttributeError, TypeError, AssertionError):
        return False
    return True
