"""An int8 copy of a head, with which csrc/head_prefilter.h finds the largest logit in half the
reading."""

from ctypes import pointer

import torch

from ..operands import Weight
from . import structs
from .arena import Arena
from .matrix import PanelMatrix
from .structs import PANEL

_PANELS_AT_ONCE = 8


class HeadPrefilter:
    def __init__(self, head: PanelMatrix, arena: Arena) -> None:
        panels = -(-head.outputs // PANEL)
        codes = torch.empty(head.outputs, head.inputs, dtype=torch.int8)
        scales, biases = torch.empty(head.outputs, 1, dtype=torch.float32), []
        self._errors = arena.empty((panels * PANEL,), torch.float32).zero_()
        for first in range(0, panels, _PANELS_AT_ONCE):
            part = head.unpacked(first, _PANELS_AT_ONCE)
            exact = part.dequantized(torch.float32)
            rows = slice(first * PANEL, first * PANEL + len(exact))
            scales[rows] = exact.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
            codes[rows] = rounded = (exact / scales[rows]).round_()
            # By Cauchy and Schwarz. The second term covers the rounding of both float32 sums.
            lost = rounded.mul_(scales[rows]).sub_(exact).norm(dim=1)
            self._errors[rows] = lost + exact.norm(dim=1) * (head.inputs + 16) * 2**-22
            biases += [] if part.bias is None else [part.bias]
        bias = torch.cat(biases) if biases else None
        self._matrix = PanelMatrix(Weight(codes, bias, scales), arena)
        self.pointer = pointer(structs.HeadPrefilter(self._matrix.struct, self._errors.data_ptr()))
