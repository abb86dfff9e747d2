"""The operators, each as one call of the compiled library. Given bfloat16, they may round the
inputs of their products to it, and answer in it."""

from ctypes import pointer
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..backend import OptionalPass
from ..kv_cache import LayerCache
from ..metadata import AttentionMetadata
from ..operands import (
    Activation,
    AttentionOptions,
    DecoderBlock,
    DecoderModel,
    EncoderBlock,
    GroupedLinear,
    Matrix,
    Norm,
    Recurrence,
    Weight,
)
from ..reference import ReferenceBackend
from . import structs
from .arena import Arena
from .arguments import (
    Decoder,
    Encoder,
    Ends,
    Grouped,
    Spans,
    address,
    arithmetic,
    attention_struct,
    mapping_of,
    mapping_pointer,
    norm_struct,
    panels,
    require,
    segments_struct,
    wide,
)
from .library import Kernels
from .matrix import PanelMatrix


class CpuBackend(ReferenceBackend):
    passes: tuple[OptionalPass, ...] = "fuse_norms", "fuse_encoder", "fuse_decoder", "call_directly"

    def __init__(self, kernels: Kernels) -> None:
        self.description = f"compiled {kernels.instruction_set} kernels"
        self._run = kernels.run
        self._arena = Arena()
        self._decoder: Decoder | None = None
        self._ends: WeakKeyDictionary[DecoderModel, Ends] = WeakKeyDictionary()
        self._encoders: WeakKeyDictionary[EncoderBlock, Encoder] = WeakKeyDictionary()
        self._groups: WeakKeyDictionary[GroupedLinear, Grouped] = WeakKeyDictionary()

    def pack(self, weight: Weight) -> Matrix:
        return PanelMatrix(weight, self._arena)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        gate: Matrix | None = None,
        activation: Activation = "identity",
        residual: Tensor | None = None,
    ) -> Tensor:
        given, sizes = wide(x), (x.shape[-1], matrix.outputs)
        y = given.new_empty((*x.shape[:-1], matrix.outputs))
        rows, residual = y.numel() // matrix.outputs, None if residual is None else wide(residual)
        call = structs.LinearCall(
            panels(matrix, *sizes).pointer,
            None if gate is None else panels(gate, *sizes).pointer,
            address(given, x.shape),
            None if residual is None else address(residual, y.shape),
            y.data_ptr(),
            structs.ACTIVATIONS.index(activation),
        )
        if rows:
            lora = mapping_pointer(mapping_of((matrix, gate)), rows)
            call.rows = structs.Rows(rows, lora, arithmetic(x, rows, matrix.inputs))
            self._run("linear", call)
        return y.to(x.dtype)

    def grouped_linear(self, x: Tensor, grouped: GroupedLinear, sizes: Tensor) -> Tensor:
        if (own := self._groups.get(grouped)) is None:
            own = self._groups[grouped] = Grouped(grouped)
        given = wide(x)
        y = given.new_empty((len(x), own.outputs))
        call = structs.GroupedCall(
            own.matrices,
            own.gates,
            own.address_of(sizes, len(x)),
            address(given, (len(x), own.inputs)),
            y.data_ptr(),
            own.count,
            structs.ACTIVATIONS.index(grouped.activation),
            arithmetic(x, len(x), own.inputs),
        )
        self._run("grouped_linear", call)
        return y.to(x.dtype)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        given, width = wide(x), x.shape[-1]
        y, own = given.new_empty(x.shape), pointer(norm_struct(norm, width))
        call = structs.NormCall(own, address(given, x.shape), y.data_ptr(), x.numel() // width)
        self._run("norm", call, alone=x.numel() < 2**15)
        return y.to(x.dtype)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        tokens, _, width = x.shape
        require(width % 2 == 0, "heads of an even width")
        y, cos, sin = wide(x).clone(), wide(cos), wide(sin)
        angles = (address(table, (tokens, width)) for table in (cos, sin))
        self._run("rotary", structs.RotaryCall(address(y, x.shape), *angles, *x.shape))
        return y.to(x.dtype)

    def attention(
        self,
        queries: Tensor,
        cache: LayerCache,
        metadata: AttentionMetadata,
        options: AttentionOptions,
    ) -> Tensor:
        if max(cache.keys.shape[2], cache.values.shape[2]) > structs.MAX_WIDTH:
            return super().attention(queries, cache, metadata, options)
        given, spans = wide(queries), _spans(metadata, len(cache.keys))
        shape = spans.tokens, queries.shape[1]
        output = given.new_empty((*shape, cache.values.shape[2]))
        call = structs.AttentionCall(
            pointer(attention_struct(shape[1], cache, options)),
            spans.pointer,
            address(given, (*shape, cache.keys.shape[2])),
            output.data_ptr(),
        )
        self._run("attention", call)
        return output.to(queries.dtype)

    def convolution(
        self, x: Tensor, taps: Tensor, states: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        x, taps, (tokens, channels) = x.contiguous(), taps.contiguous(), x.shape
        y = x.new_empty(x.shape)
        call = structs.ConvolutionCall(
            segments_struct(metadata, tokens, len(states)),
            address(x, x.shape),
            address(taps, (len(taps), channels)),
            address(states, (len(states), len(taps) - 1, channels)),
            y.data_ptr(),
            *taps.shape,
        )
        self._run("convolution", call)
        return y

    def scan(self, recurrence: Recurrence, states: Tensor, metadata: AttentionMetadata) -> Tensor:
        if recurrence.rates is not None:  # its heads are one number wide, and fill no vector
            return super().scan(recurrence, states, metadata)
        queries, keys, values = (part.contiguous() for part in recurrence[:3])
        kept, strength = recurrence.decay.exp().contiguous(), recurrence.strength
        strength = None if strength is None else strength.contiguous()
        (tokens, heads, value_width), (_, key_heads, key_width) = values.shape, keys.shape
        require(key_heads and heads % key_heads == 0, "whole groups of heads")
        require(kept.shape[2] in (1, key_width), "a decay for each head, or each number of a key")
        y = values.new_empty(values.shape)
        call = structs.ScanCall(
            segments_struct(metadata, tokens, len(states)),
            *(address(part, (tokens, key_heads, key_width)) for part in (queries, keys)),
            address(values, values.shape),
            address(kept, (tokens, heads, kept.shape[2])),
            None if strength is None else address(strength, (tokens, heads, 1)),
            address(states, (len(states), heads, key_width, value_width)),
            y.data_ptr(),
            *(heads, key_heads, key_width, value_width, kept.shape[2]),
        )
        self._run("scan", call)
        return y

    def decoder_blocks(
        self,
        hidden_states: Tensor,
        blocks: tuple[DecoderBlock, ...],
        caches: tuple[LayerCache, ...],
        metadata: AttentionMetadata,
        cos: Tensor,
        sin: Tensor,
    ) -> Tensor:
        own = self._structs_of(blocks, caches)
        spans, given, cos, sin = (
            _spans(metadata, own.slots),
            wide(hidden_states),
            wide(cos),
            wide(sin),
        )
        call = structs.DecoderCall(
            own.first,
            spans.pointer,
            address(given, (spans.tokens, own.hidden)),
            address(cos, (spans.tokens, own.width)),
            address(sin, (spans.tokens, own.width)),
            spans.scratch(own.scratch_width),
            mapping_pointer(own.lora, spans.tokens),
            arithmetic(hidden_states, spans.tokens, own.most_inputs),
        )
        self._run("decoder_blocks", call)
        return given.to(hidden_states.dtype)

    def decoder_model(
        self,
        tokens: list[int],
        sampled: list[int],
        model: DecoderModel,
        caches: tuple[LayerCache, ...],
        metadata: AttentionMetadata,
        *,
        greedy: bool = False,
    ) -> Tensor:
        own = self._structs_of(model.blocks, caches)
        if (ends := self._ends.get(model)) is None:
            ends = self._ends[model] = Ends(model, own, self._arena)
        spans, count, rows = _spans(metadata, own.slots), len(tokens), len(sampled)
        require(count == spans.tokens, "an id for each token")
        require(0 <= min(tokens) <= max(tokens) < ends.vocabulary, "tokens that exist")
        require(spans.longest <= ends.positions, "angles for each position")
        known = not rows or 0 <= min(sampled) <= max(sampled) < spans.count
        require(known and rows <= spans.count, "spans that exist, to sample from")
        scratch = spans.scratch(own.scratch_width + own.hidden + 2 * own.width)
        hidden_states = scratch + 4 * count * own.scratch_width
        cos = hidden_states + 4 * count * own.hidden
        logits = torch.empty(rows, model.head.outputs, dtype=torch.float32, device="cpu")
        blocks = structs.DecoderCall(
            *(own.first, spans.pointer, hidden_states, cos, cos + 4 * count * own.width, scratch),
            mapping_pointer(own.lora, count),
            arithmetic(model.angles, count, own.most_inputs),
        )
        prefilter = ends.prefilter.pointer if greedy and ends.prefilter else None
        given = blocks, spans.kept(tokens), spans.kept(sampled), *ends.parts
        call = structs.ModelCall(*given, prefilter, logits.data_ptr(), rows, ends.table_format)
        self._run("decoder_model", call)
        return logits

    def encoder_blocks(
        self, hidden_states: Tensor, blocks: tuple[EncoderBlock, ...], metadata: AttentionMetadata
    ) -> Tensor:
        require(not metadata.paged, "an encoder's rows whole, with no block table")
        spans, given = _spans(metadata, len(hidden_states)), wide(hidden_states)
        for block in blocks:
            if (own := self._encoders.get(block)) is None:
                own = self._encoders[block] = Encoder(block)
            call = structs.EncoderCall(
                own.block,
                spans.pointer,
                address(given, (spans.tokens, own.hidden)),
                spans.scratch(own.scratch_width),
                arithmetic(hidden_states, spans.tokens, own.most_inputs),
            )
            self._run("encoder_block", call)
        return given.to(hidden_states.dtype)

    def _structs_of(
        self, blocks: tuple[DecoderBlock, ...], caches: tuple[LayerCache, ...]
    ) -> Decoder:
        own = self._decoder
        if own is None or own.blocks is not blocks or own.caches is not caches:
            own = self._decoder = Decoder(blocks, caches)
        return own


def _spans(metadata: AttentionMetadata, slots: int) -> Spans:
    spans = metadata.derived(Spans, lambda: Spans(metadata))
    require(spans.slots <= slots, "blocks that exist")
    return spans
