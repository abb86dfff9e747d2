"""Turns operands into the library's structs. C trusts what it is given, so every size and index
is checked here. A struct holds bare addresses: its operand must outlive it."""

import threading
from array import array
from collections.abc import Iterable
from ctypes import Array, pointer
from operator import le, sub
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..kv_cache import LayerCache
from ..lora import LoraMapping
from ..metadata import AttentionMetadata
from ..operands import (
    AttentionOptions,
    DecoderBlock,
    DecoderModel,
    EncoderBlock,
    GroupedLinear,
    Matrix,
    Norm,
)
from . import structs
from .arena import Arena
from .head_prefilter import HeadPrefilter
from .matrix import PanelMatrix

_FORMATS = {torch.float32: "float32", torch.bfloat16: "bfloat16"}  # of activations and the cache
_widened: WeakKeyDictionary[object, tuple[Tensor | None, ...]] = WeakKeyDictionary()
_threads = threading.local()


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"The CPU kernels need {what}.")


def address(tensor: Tensor, shape: tuple[int, ...]) -> int:
    if not (
        tensor.shape == shape
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.is_contiguous()
    ):
        raise ValueError(
            f"The CPU kernels need a contiguous float32 tensor of shape {tuple(shape)} on the CPU, "
            f"and not {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
        )
    return tensor.data_ptr()


def wide(x: Tensor) -> Tensor:
    """Activations as the kernels take them, which is in float32 even if the model's are not."""
    return (x.float() if x.dtype is torch.bfloat16 else x).contiguous()


def _constants(owner: object, width: int, *tensors: Tensor | None) -> list[int | None]:
    """Their addresses in float32, which last as long as their owner."""
    if (own := _widened.get(owner)) is None:
        own = _widened[owner] = tuple(None if part is None else wide(part) for part in tensors)
    return [None if part is None else address(part, (width,)) for part in own]


def arithmetic(x: Tensor, rows: int, inputs: int) -> structs.Arithmetic:
    """For products with up to `inputs` inputs. The calls of a thread share their scratch memory."""
    size, packed = (6 * rows + 640) * (inputs + 64), getattr(_threads, "packed", None)
    if packed is None or packed.numel() < size:
        packed = _threads.packed = torch.empty(size, dtype=torch.uint8, device="cpu")
    return structs.Arithmetic(packed.data_ptr(), x.dtype is torch.bfloat16)


def panels(matrix: Matrix, inputs: int, outputs: int) -> PanelMatrix:
    if not isinstance(matrix, PanelMatrix) or (matrix.inputs, matrix.outputs) != (inputs, outputs):
        raise ValueError(f"The CPU kernels need a matrix of their own, {inputs} by {outputs}.")
    return matrix


def norm_struct(norm: Norm | None, width: int) -> structs.Norm:
    if norm is None:
        return structs.Norm()
    gain, bias = _constants(norm, width, norm.gain, norm.bias)
    return structs.Norm(gain, bias, width, norm.centred, norm.epsilon)


def _heads_struct(part: Tensor) -> structs.Heads:
    require(
        part.dim() == 3 and part.dtype in _FORMATS and part.is_cpu and part.stride(2) == 1,
        "keys and values in float32 or bfloat16 on the CPU, with each head's numbers together",
    )
    require(0 < part.shape[2] <= structs.MAX_WIDTH, f"heads of at most {structs.MAX_WIDTH}")
    strides = (stride * part.itemsize for stride in part.stride()[:2])
    format = structs.FORMATS.index(_FORMATS[part.dtype])
    return structs.Heads(part.data_ptr(), *strides, part.shape[2], format)


def attention_struct(heads: int, cache: LayerCache, options: AttentionOptions) -> structs.Attention:
    keys, values = _heads_struct(cache.keys), _heads_struct(cache.values)
    key_heads, window = cache.keys.shape[1], options.window or 0
    require(cache.keys.shape[:2] == cache.values.shape[:2], "as many values as keys")
    require(0 < key_heads <= heads and heads % key_heads == 0, "whole groups of heads")
    require(window >= 0, "a positive window")
    require(keys.format == values.format, "keys and values of one type")
    sinks = None if options.sinks is None else _constants(options, heads, options.sinks)[0]
    numbers = heads, key_heads, options.causal, window, cache.keys.dtype is torch.bfloat16
    return structs.Attention(keys, values, sinks, *numbers, options.scale, options.softcap or 0)


class Spans:
    """A step's metadata, checked once for all its layers.

    Reading the weights empties the processor's caches at every step, so this code runs cold. Plain
    lists then cost less than a numpy function for each check.
    """

    def __init__(self, metadata: AttentionMetadata) -> None:
        query_start_loc, seq_lens = metadata.query_start_loc.tolist(), metadata.seq_lens.tolist()
        sizes, table = list(map(sub, query_start_loc[1:], query_start_loc)), metadata.block_table
        require(0 < len(seq_lens) == len(sizes) == len(table), "whole spans")
        require(query_start_loc[0] == 0 and min(sizes) > 0, "spans that follow one another")
        self.count, self.tokens, self.longest = len(sizes), query_start_loc[-1], max(seq_lens)
        within = all(map(le, sizes, seq_lens)) and self.longest < 2**31
        require(within, "spans within their sequences")
        require(metadata.block_size > 0 and table.ndim == 2, "blocks of some size")
        self._arrays: list[array[int]] = []
        if metadata.paged:
            require(self.longest <= table.shape[1] * metadata.block_size, "a block for each token")
            blocks = table.astype(np.uint64, order="C").ravel()  # a negative one becomes too large
            self.slots = (blocks.item(blocks.argmax()) + 1) * metadata.block_size  # in the cache
        else:
            require(sizes == seq_lens, "whole sequences, where there is no cache")
            self.slots = self.tokens
        self.pointer = pointer(
            structs.Spans(
                self.kept(query_start_loc),
                self.kept(seq_lens),
                self.kept(blocks.tobytes()) if metadata.paged else None,
                self.count,
                table.shape[1],
                metadata.block_size,
            )
        )
        self._scratch: Tensor | None = None

    def kept(self, integers: list[int] | bytes) -> int | None:
        """The address of a copy in int64, which lasts as long as the spans."""
        self._arrays.append(own := array("q", integers))
        return own.buffer_info()[0] if own else None

    def scratch(self, width: int) -> int:
        """The address of `width` floats for each token, which the step's blocks use in turn."""
        if self._scratch is None or self._scratch.numel() < self.tokens * width:
            self._scratch = torch.empty(self.tokens * width, dtype=torch.float32, device="cpu")
        return self._scratch.data_ptr()


def mapping_of(matrices: Iterable[object]) -> LoraMapping | None:
    found = {each.lora for each in matrices if isinstance(each, PanelMatrix)} - {None}
    require(len(found) < 2, "the same adapters in every matrix of a call")
    return found.pop() if found else None


def mapping_pointer(lora: LoraMapping | None, rows: int) -> object:
    if lora is None or (of_tokens := lora.of_tokens) is None:
        return None
    require(of_tokens.shape == (rows,), "an adapter, or none, for each row")
    return lora.derived(_LoraStruct, lambda: _LoraStruct(lora, of_tokens)).pointer


class _LoraStruct:
    def __init__(self, lora: LoraMapping, of_tokens: Tensor) -> None:
        self._adapters = adapters = of_tokens.to("cpu", torch.int64, copy=True).contiguous()
        require(adapters.max() < lora.adapters, "adapters that exist")
        width = -(-lora.largest_rank // structs.PANEL) * structs.PANEL
        shape = structs.MOST_MATRICES, len(adapters), width
        self._narrowed = torch.empty(shape, dtype=torch.float32, device="cpu")
        self.pointer = pointer(
            structs.LoraMapping(adapters.data_ptr(), self._narrowed.data_ptr(), width)
        )


class Grouped:
    """The structs of a GroupedLinear's matrices, side by side."""

    def __init__(self, grouped: GroupedLinear) -> None:
        self.count = len(grouped.matrices)
        self.inputs, self.outputs = grouped.matrices[0].inputs, grouped.matrices[0].outputs
        self.matrices = self._array(grouped.matrices)
        self.gates = None if grouped.gates is None else self._array(grouped.gates)

    def _array(self, matrices: tuple[Matrix, ...]) -> Array[structs.Matrix]:
        require(len(matrices) == self.count, "a gate for each matrix")
        each = (panels(matrix, self.inputs, self.outputs).struct for matrix in matrices)
        return (structs.Matrix * self.count)(*each)

    def address_of(self, sizes: Tensor, rows: int) -> int:
        dense = sizes.dtype is torch.int64 and sizes.is_cpu and sizes.is_contiguous()
        require(dense and sizes.shape == (self.count,), "a size in int64 for each group")
        listed = sizes.tolist()
        require(min(listed) >= 0 and sum(listed) == rows, "groups that add up to the rows")
        return sizes.data_ptr()


def segments_struct(metadata: AttentionMetadata, tokens: int, slots: int) -> structs.StateSegments:
    """For so many tokens, and states of so many slots. It lasts as long as the metadata."""

    def checked() -> Tensor:
        each = np.array(metadata.state_segments, np.int64, order="C")
        require(each.shape[1:] == (3,) and (each[:, 0] >= 0).all(), "whole segments")
        require(each[:, 0].sum() == tokens, "a segment for each token")
        require(((each[:, 1:] >= -1) & (each[:, 1:] < slots)).all(), "states that exist")
        each[:, 1:] %= slots
        return torch.from_numpy(each)

    each = metadata.derived((structs.StateSegments, tokens, slots), checked)
    return structs.StateSegments(each.data_ptr(), len(each))


def _scratch_width(block: DecoderBlock | EncoderBlock) -> int:
    return block.query.inputs + 2 * (block.query.outputs + block.key.outputs) + block.up.outputs


def _most_inputs(block: DecoderBlock | EncoderBlock) -> int:
    return max(block.query.inputs, block.output.inputs, block.down.inputs)


class Decoder:
    """Decoder blocks that follow one another, each on its layer's cache."""

    def __init__(self, blocks: tuple[DecoderBlock, ...], caches: tuple[LayerCache, ...]) -> None:
        require(0 < len(blocks) == len(caches), "a cache for each block")
        self.blocks, self.caches = blocks, caches
        self.hidden, self.width = blocks[0].up.inputs, caches[0].keys.shape[2]
        self.slots = min(len(cache.keys) for cache in caches)
        self.scratch_width = max(map(_scratch_width, blocks))
        self.most_inputs = max(map(_most_inputs, blocks))
        self.lora = mapping_of(part for block in blocks for part in vars(block).values())
        self.first = None
        for block, cache in zip(blocks[::-1], caches[::-1], strict=True):
            self.first = pointer(structs.DecoderLayer(*self._layer(block, cache), self.first))

    def _layer(
        self, block: DecoderBlock, cache: LayerCache
    ) -> tuple[structs.DecoderBlock, structs.Attention]:
        hidden, width, inner = self.hidden, self.width, block.up.outputs
        heads, key_heads = block.query.outputs // width, cache.keys.shape[1]
        widths = {cache.keys.shape[2], cache.values.shape[2]}
        require(widths == {width} and width % 2 == 0, "heads of one even width")
        own = structs.DecoderBlock(
            norm_struct(block.attention_norm, hidden),
            norm_struct(block.query_norm, width),
            norm_struct(block.key_norm, width),
            norm_struct(block.mlp_norm, hidden),
            panels(block.query, hidden, heads * width).struct,
            panels(block.key, hidden, key_heads * width).struct,
            panels(block.value, hidden, key_heads * width).struct,
            panels(block.output, heads * width, hidden).struct,
            panels(block.gate, hidden, inner).struct,
            panels(block.up, hidden, inner).struct,
            panels(block.down, inner, hidden).struct,
            structs.ACTIVATIONS.index(block.activation),
        )
        return own, attention_struct(heads, cache, block.options)


class Ends:
    """What a DecoderModel has before its blocks, and after them."""

    def __init__(self, model: DecoderModel, blocks: Decoder, arena: Arena) -> None:
        table, format = model.table, str(model.table.dtype).removeprefix("torch.")
        dense = table.is_cpu and table.is_contiguous() and table.shape[1:] == (blocks.hidden,)
        require(dense and format in structs.FORMATS[:3], "a dense table of floats for the tokens")
        require(mapping_of([model.head]) is None, "a head with no adapters")
        self.vocabulary, self.positions = len(table), len(model.angles)
        self._angles = wide(model.angles)
        head = panels(model.head, blocks.hidden, model.head.outputs)
        self.prefilter = HeadPrefilter(head, arena) if model.prefiltered else None
        self.parts = (
            table.data_ptr(),
            address(self._angles, (self.positions, 2, blocks.width)),
            pointer(norm_struct(model.norm, blocks.hidden)),
            head.pointer,
        )
        self.table_format = structs.FORMATS.index(format)


class Encoder:
    def __init__(self, block: EncoderBlock) -> None:
        self.hidden = hidden = block.up.inputs
        inner, all_heads = block.up.outputs, block.query.outputs
        require(block.heads > 0 and all_heads % block.heads == 0, "whole heads")
        require(all_heads <= block.heads * structs.MAX_WIDTH, "narrower heads")
        self.block = pointer(
            structs.EncoderBlock(
                norm_struct(block.attention_norm, hidden),
                norm_struct(block.mlp_norm, hidden),
                panels(block.query, hidden, all_heads).struct,
                panels(block.key, hidden, all_heads).struct,
                panels(block.value, hidden, all_heads).struct,
                panels(block.output, all_heads, hidden).struct,
                panels(block.up, hidden, inner).struct,
                panels(block.down, inner, hidden).struct,
                structs.ACTIVATIONS.index(block.activation),
                block.heads,
            )
        )
        self.scratch_width, self.most_inputs = _scratch_width(block), _most_inputs(block)
