"""Weights in panels, the order in which the linear kernel reads them."""

from collections.abc import Sequence
from ctypes import pointer

import torch
from torch import Tensor
from torch.nn import functional as F

from ..lora import LoraMapping, Pair
from ..operands import MOST_OUTLIERS, NF4_GROUP, Weight
from . import structs
from .arena import Arena
from .integers import round_levels, segment_length
from .structs import PANEL

# For the formats whose words hold several values: their type, and the multiple they are padded to.
_WORDS = {"bfloat16": (torch.int32, 32), "int8": (torch.int32, 64), "nf4": (torch.int16, 2)}
_SIGN_BITS = 0x80808080 - 2**32  # flipping them adds 128 to each byte, as x86's dot products need


def _to_panels(rows: Tensor, arena: Arena) -> Tensor:
    """A copy of [outputs, n] as [panels, n, PANEL], with zeros for the outputs that it lacks."""
    whole, rest = divmod(len(rows), PANEL)
    panels = arena.empty((whole + bool(rest), rows.shape[1], PANEL), rows.dtype)
    panels[:whole] = rows[: whole * PANEL].unflatten(0, (whole, PANEL)).mT
    if rest:
        panels[whole] = F.pad(rows[whole * PANEL :].T, (0, PANEL - rest))
    return panels


def _join_parts(parts: list[Tensor], arena: Arena) -> Tensor:
    whole = torch.cat([part.flatten() for part in parts])
    return arena.empty(whole.shape, torch.float32).copy_(whole)


class PanelMatrix:
    """It holds copies, so the checkpoint's tensors can be dropped."""

    def __init__(self, weight: Weight, arena: Arena) -> None:
        _check(weight)
        self.inputs, self.outputs = weight.inputs, weight.outputs
        values, self._dtype = weight.values, weight.values.dtype
        word, depth = _WORDS.get(weight.format, (None, 2))
        if self.inputs % depth:
            values = F.pad(values, (0, -self.inputs % depth))
        if word:
            aligned = values.is_contiguous() and values.data_ptr() % 4 == 0
            values = values if aligned else values.clone(memory_format=torch.contiguous_format)
            values = values.view(word)
        self._values = _to_panels(values, arena)
        if weight.format == "int8":
            self._values ^= _SIGN_BITS
        self._scales = None if weight.scales is None else _to_panels(weight.scales.float(), arena)
        self._levels = None
        if weight.levels is not None:
            whole, unit = round_levels(weight.levels)
            as_bytes = (whole + 128).to(torch.uint8).view(torch.float32)
            self._levels = torch.cat([weight.levels.float(), unit[None], as_bytes])
        self._bias = (
            None if weight.bias is None else _to_panels(weight.bias.float()[:, None], arena)
        )
        tensors = self._values, self._scales, self._levels, self._bias
        self.struct = structs.Matrix(
            *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
            self.inputs,
            self.outputs,
            structs.FORMATS.index(weight.format),
            segment_length(weight),
        )
        self._outliers = self._remainders = None
        if weight.outliers is not None and weight.remainders is not None:
            self._outliers = weight.outliers.flatten().to(torch.int64, copy=True)
            self._remainders = _to_panels(weight.remainders.bfloat16(), arena)
            self.struct.outliers = self._outliers.data_ptr()
            self.struct.remainders = self._remainders.data_ptr()
            self.struct.outlier_count = len(self._outliers)
        self.pointer = pointer(self.struct)
        self.lora: LoraMapping | None = None
        self._arena = arena

    def adapt(self, pairs: Sequence[Pair], lora: LoraMapping) -> None:
        """From now on each row gets its adapter's update too, as from `low_rank.LoraUpdates`."""
        ranks = [len(down) for down, _ in pairs]
        shapes = [((rank, self.inputs), (self.outputs, rank)) for rank in ranks]
        if (
            [(down.shape, up.shape) for down, up in pairs] != shapes
            or len(ranks) != lora.adapters
            or max(ranks) > lora.largest_rank
        ):
            raise ValueError("The CPU kernels need a pair in the layer's shape for each adapter.")
        padding = -self.outputs % PANEL
        downs = [*(down.T for down, _ in pairs), torch.zeros(PANEL)]
        ups = [
            F.pad(up, (0, 0, 0, padding)).unflatten(0, (-1, PANEL)).mT
            for _, up in pairs
            if up.numel()
        ]
        bounds = torch.tensor([0, *ranks]).cumsum(0)
        self._updates = _join_parts(downs, self._arena), _join_parts(ups, self._arena), bounds
        self.struct.updates = structs.LoraUpdates(*(tensor.data_ptr() for tensor in self._updates))
        self.lora = lora

    def take_rows(self, outputs: Tensor) -> Tensor:
        """The weights of these outputs, of a matrix that is not quantized."""
        if outputs.numel() and not 0 <= outputs.min() <= outputs.max() < self.outputs:
            raise IndexError("index out of range in self")
        words = self._values[outputs // PANEL, :, outputs % PANEL]
        return words.contiguous().view(self._dtype)[..., : self.inputs]

    def unpacked(self, first: int = 0, count: int | None = None) -> Weight:
        """All of it, or `count` panels from the `first`."""

        def rows(panels: Tensor) -> Tensor:
            return panels[first:][:count].mT.flatten(0, 1)[: self.outputs - first * PANEL]

        words = rows(self._values).contiguous()
        words = words ^ _SIGN_BITS if self._dtype is torch.int8 else words
        return Weight(
            words.view(self._dtype)[:, : self.inputs],
            None if self._bias is None else rows(self._bias)[:, 0],
            None if self._scales is None else rows(self._scales),
            None if self._levels is None else self._levels[:16],
            outliers=self._outliers,
            remainders=None if self._remainders is None else rows(self._remainders),
        )


def _check(weight: Weight) -> None:
    inputs, outputs, nf4 = weight.inputs, weight.outputs, weight.format == "nf4"
    scales = (outputs, inputs / NF4_GROUP if nf4 else 1) if weight.format in ("int8", "nf4") else ()
    parts = (weight.values, weight.bias, weight.scales, weight.levels, weight.remainders)
    outliers = [] if weight.outliers is None else weight.outliers.flatten().tolist()
    remainders = (outputs, 0) if weight.remainders is None else weight.remainders.shape
    if not (
        weight.format in structs.FORMATS
        and weight.values.dim() == 2
        and weight.values.numel()
        and all(part is None or part.is_cpu for part in parts)
        and (weight.bias is None or weight.bias.shape == (outputs,))
        and tuple(() if weight.scales is None else weight.scales.shape) == scales
        and (weight.levels is None or weight.levels.shape == (16,))
        and remainders == (outputs, len(outliers))
        and len(outliers) <= MOST_OUTLIERS * (weight.format == "int8")
        and all(0 <= column < inputs for column in outliers)
        and (not nf4 or weight.values.dtype == torch.uint8)
    ):
        raise ValueError(f"The CPU kernels cannot take this {weight.format} weight.")
