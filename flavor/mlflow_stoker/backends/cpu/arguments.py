"""Turns operands into the library's structs. C trusts what it is given, so every size and index
is checked here. A struct holds bare addresses: its operand must outlive it."""

import threading
from array import array
from collections.abc import Iterable, Sequence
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
    Matrix,
    Norm,
)
from . import structs
from .matrix import PanelMatrix
from .prefixes import find_shared_prefixes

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


def packed_bytes(*products: tuple[int, int]) -> int:
    """For the inputs of products of so many rows and inputs, in whole lines of the cache."""
    size = max(((6 * rows + 640) * (inputs + 192) for rows, inputs in products), default=1)
    return size + -size % 64


def arithmetic(bfloat16: bool, *products: tuple[int, int], copies: int = 1) -> structs.Arithmetic:
    """The calls of a thread share their scratch memory."""
    size = copies * packed_bytes(*products)
    packed = getattr(_threads, "packed", None)
    if packed is None or packed.numel() < size:
        packed = _threads.packed = torch.empty(size, dtype=torch.uint8, device="cpu")
    return structs.Arithmetic(packed.data_ptr(), bfloat16)


def panels(matrix: Matrix, inputs: int, outputs: int) -> PanelMatrix:
    if not isinstance(matrix, PanelMatrix) or (matrix.inputs, matrix.outputs) != (inputs, outputs):
        raise ValueError(f"The CPU kernels need a matrix of their own, {inputs} by {outputs}.")
    return matrix


def matrix_array(matrices: Sequence[Matrix], like: Matrix | None) -> Array[structs.Matrix]:
    """Their structs, side by side. They must all be of the shape and format of `like`, if given."""
    own = [panels(each, (like or each).inputs, (like or each).outputs).struct for each in matrices]
    if isinstance(like, PanelMatrix):
        require({each.format for each in own} == {like.struct.format}, "matrices of one format")
        require(not any(each.outlier_count for each in own), "experts with no remainders")
    return (structs.Matrix * len(own))(*own)


def bias_struct(columns: Tensor, width: int, by_key: bool) -> structs.Bias:
    dense = columns.dtype is torch.int64 and columns.is_cpu and columns.is_contiguous()
    require(dense and columns.dim() == len(columns) % 2 == 1, "a column for each distance")
    require(0 <= columns.min() <= columns.max() < width, "columns that exist")
    return structs.Bias(None, columns.data_ptr(), 0, width, len(columns) // 2, by_key)


def norm_struct(norm: Norm, width: int) -> structs.Norm:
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
        own = structs.Spans(
            self.kept(query_start_loc),
            self.kept(seq_lens),
            self.kept(blocks.tobytes()) if metadata.paged else None,
            self.count,
            table.shape[1],
            metadata.block_size,
        )
        self.pointer = pointer(own)
        if metadata.paged and self.count > 1 and (shared := find_shared_prefixes(metadata)):
            prefixes, sharers = [0] * (3 * self.count), list[int]()
            for length, spans in shared:
                for span in spans:
                    prefixes[3 * span : 3 * span + 2] = length, len(sharers)
                    sharers += range(query_start_loc[span], query_start_loc[span + 1])
                    own.longest_sharer = max(own.longest_sharer, seq_lens[span])
                prefixes[3 * spans[0] + 2] = sum(sizes[span] for span in spans)
            own.prefixes, own.sharers = self.kept(prefixes), self.kept(sharers)
            own.sharer_count = len(sharers)

    def kept(self, integers: list[int] | bytes) -> int | None:
        """The address of a copy in int64, which lasts as long as the spans."""
        self._arrays.append(own := array("q", integers))
        return own.buffer_info()[0] if own else None


def spans_of(metadata: AttentionMetadata, slots: int | None) -> Spans:
    """For keys and values of so many slots, if it has any."""
    spans = metadata.derived(Spans, lambda: Spans(metadata))
    require(slots is None or spans.slots <= slots, "blocks that exist")
    return spans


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
