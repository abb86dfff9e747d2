"""Products with int8 weights, whose activations are not rounded to 8 bits as bitsandbytes' are.

A few rows are bound by reading the weights, and a kernel widens them as it multiplies. For many
rows the weights are widened once, and cuBLAS multiplies. Either way up to three matrices with one
input share a launch, and their outputs lie side by side.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from ..operands import Weight
from .card import has_tensor_cores, launch, require

_MOST_MATRICES = 3


@triton.jit
def _pick(matrix, first, second, third):
    return tl.where(matrix == 0, first, tl.where(matrix == 1, second, third))


@triton.jit
def _outputs_of(tile, size_0, size_1, size_2, OUTPUTS: tl.constexpr):
    """The tile's matrix, its outputs there, which of them exist, and their joined columns."""
    second = tl.cdiv(size_0, OUTPUTS)
    third = second + tl.cdiv(size_1, OUTPUTS)
    matrix = (tile >= second).to(tl.int32) + (tile >= third).to(tl.int32)
    own = (tile - _pick(matrix, 0, second, third)) * OUTPUTS + tl.arange(0, OUTPUTS)
    present = own < _pick(matrix, size_0, size_1, size_2)
    return matrix, own, present, own + _pick(matrix, 0, size_0, size_0 + size_1)


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x,  # [rows, inputs]
    output,  # [rows, the three sizes together]
    codes_0, scales_0, bias_0, size_0,  # [size, inputs], [size], and [size] or None
    codes_1, scales_1, bias_1, size_1,
    codes_2, scales_2, bias_2, size_2,
    rows, inputs,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):
    matrix, own, present, column = _outputs_of(tl.program_id(1), size_0, size_1, size_2, OUTPUTS)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    x_rows = x + row * inputs
    code_rows = _pick(matrix, codes_0, codes_1, codes_2) + own.to(tl.int64)[:, None] * inputs
    if ROWS == 1:
        sums = tl.full([OUTPUTS, INPUTS], 0.0, tl.float32)
    else:
        sums = tl.full([ROWS, OUTPUTS], 0.0, tl.float32)
    for start in range(0, inputs, INPUTS):
        at = start + tl.arange(0, INPUTS)[None, :]
        part = tl.load(x_rows + at, (row < rows) & (at < inputs), 0.0)
        codes = tl.load(code_rows + at, present[:, None] & (at < inputs), 0)
        if ROWS == 1:
            sums += codes.to(tl.float32) * part.to(tl.float32)
        else:
            sums = tl.dot(part, tl.trans(codes.to(part.dtype)), sums)
    y = tl.sum(sums, 1)[None, :] if ROWS == 1 else sums
    y *= tl.load(_pick(matrix, scales_0, scales_1, scales_2) + own, present, 0.0)[None, :]
    if bias_0 is not None:
        y += tl.load(_pick(matrix, bias_0, bias_1, bias_2) + own, present, 0.0)[None, :]
    targets = output + row * (size_0 + size_1 + size_2) + column[None, :]
    tl.store(targets, y.to(output.dtype.element_ty), (row < rows) & present[None, :])


@triton.jit
def _widen(
    wide,  # [the three sizes together, inputs]
    biases,  # [the three sizes together], or None
    codes_0, scales_0, bias_0, size_0,
    codes_1, scales_1, bias_1, size_1,
    codes_2, scales_2, bias_2, size_2,
    inputs,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):
    matrix, own, present, column = _outputs_of(tl.program_id(0), size_0, size_1, size_2, OUTPUTS)
    at = tl.program_id(1) * INPUTS + tl.arange(0, INPUTS)[None, :]
    within = present[:, None] & (at < inputs)
    code_rows = _pick(matrix, codes_0, codes_1, codes_2) + own.to(tl.int64)[:, None] * inputs
    scales = tl.load(_pick(matrix, scales_0, scales_1, scales_2) + own, present, 0.0)
    weights = tl.load(code_rows + at, within, 0).to(tl.float32) * scales[:, None]
    targets = wide + column.to(tl.int64)[:, None] * inputs + at
    tl.store(targets, weights.to(wide.dtype.element_ty), within)
    if biases is not None:
        bias = tl.load(_pick(matrix, bias_0, bias_1, bias_2) + own, present, 0.0)
        first = present & (tl.program_id(1) == 0)
        tl.store(biases + column, bias.to(biases.dtype.element_ty), first)
# fmt: on


def prepare_weight(weight: Weight) -> Weight:
    """As the kernels read it. The codes are not copied, unless they are a part of wider rows."""
    require(weight.scales is not None and weight.scales.shape[1] == 1, "a scale for each output")
    bias, scales = (
        None if part is None else part.detach().float().contiguous()
        for part in (weight.bias, weight.scales)
    )
    return Weight(weight.values.contiguous(), bias, scales)


def can_join(weights: Sequence[Weight]) -> bool:
    return len(weights) <= _MOST_MATRICES and len({w.bias is None for w in weights}) == 1


def product(x: Tensor, weights: Sequence[Weight]) -> Tensor:
    """[rows, inputs] times `prepared` weights that `can_join`."""
    (rows, inputs), first = x.shape, weights[0]
    require(all(weight.inputs == inputs for weight in weights), "a weight for each input")
    operands = [part for w in weights for part in (w.values, w.scales, w.bias, w.outputs)]
    operands += [first.values, first.scales, first.bias, 0] * (_MOST_MATRICES - len(weights))
    outputs = sum(weight.outputs for weight in weights)

    def tiles(size: int) -> int:
        return sum(-(-weight.outputs // size) for weight in weights)

    if tile := _tile(x):
        output = x.new_empty((rows, outputs))
        grid = -(-rows // tile[0]), tiles(tile[1])
        launch(_multiply, grid, x.contiguous(), output, *operands, rows, inputs, *tile)
        return output
    wide = x.new_empty((outputs, inputs))
    biases = None if first.bias is None else x.new_empty(outputs)
    launch(_widen, (tiles(8), -(-inputs // 512)), wide, biases, *operands, inputs, 8, 512)
    return F.linear(x, wide, biases)


def _tile(x: Tensor) -> tuple[int, int, int] | None:
    """Rows, outputs and inputs, or None if cuBLAS should multiply."""
    rows, fast = x.shape[0], has_tensor_cores(x)
    if rows <= (1 if fast else 8):
        return 1, 8, 512
    if not fast or rows > 256:
        return None
    return (16, 32, 256) if rows <= 16 else (64, 64, 64)
