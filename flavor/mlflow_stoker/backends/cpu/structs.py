"""The structs of csrc/stoker.h, field for field."""

from ctypes import POINTER, Structure, c_float, c_int64, c_void_p
from typing import Any

INTERFACE = 4
PANEL = 64
MAX_WIDTH = 576
MOST_MATRICES = 3
FORMATS = ("float32", "float16", "bfloat16", "int8", "nf4")
ACTIVATIONS = ("identity", "relu", "silu", "gelu", "gelu_tanh")


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class LoraUpdates(Structure):
    _fields_ = _fields((c_void_p, "down up bounds"))


class LoraMapping(Structure):
    _fields_ = _fields((c_void_p, "adapters narrowed"), (c_int64, "width"))


class Arithmetic(Structure):
    _fields_ = _fields((c_void_p, "packed"), (c_int64, "bfloat16"))


class Rows(Structure):
    _fields_ = _fields(
        (c_int64, "count"), (POINTER(LoraMapping), "lora"), (Arithmetic, "arithmetic")
    )


class Matrix(Structure):
    _fields_ = _fields(
        (c_void_p, "weights scales levels bias"),
        (c_int64, "inputs outputs format"),
        (LoraUpdates, "updates"),
    )


class Norm(Structure):
    _fields_ = _fields((c_void_p, "gain bias"), (c_int64, "width centred"), (c_float, "epsilon"))


class Heads(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "slot_stride head_stride width format"))


class Spans(Structure):
    _fields_ = _fields(
        (c_void_p, "query_start_loc seq_lens table"), (c_int64, "count table_width block_size")
    )


class Attention(Structure):
    _fields_ = _fields(
        (Heads, "keys values"),
        (c_void_p, "sinks"),
        (c_int64, "heads key_heads causal window bfloat16"),
        (c_float, "scale softcap"),
    )


class DecoderBlock(Structure):
    _fields_ = _fields(
        (Norm, "attention_norm query_norm key_norm mlp_norm"),
        (Matrix, "query key value output gate up down"),
        (c_int64, "activation"),
    )


class DecoderLayer(Structure):
    pass


DecoderLayer._fields_ = _fields(
    (DecoderBlock, "block"), (Attention, "attention"), (POINTER(DecoderLayer), "next")
)


class EncoderBlock(Structure):
    _fields_ = _fields(
        (Norm, "attention_norm mlp_norm"),
        (Matrix, "query key value output up down"),
        (c_int64, "activation heads"),
    )


class LinearCall(Structure):
    _fields_ = _fields(
        (POINTER(Matrix), "matrix gate"),
        (c_void_p, "input residual output"),
        (c_int64, "activation"),
        (Rows, "rows"),
    )


class GroupedCall(Structure):
    _fields_ = _fields(
        (POINTER(Matrix), "matrices gates"),
        (c_void_p, "sizes input output"),
        (c_int64, "count activation"),
        (Arithmetic, "arithmetic"),
    )


class NormCall(Structure):
    _fields_ = _fields((POINTER(Norm), "norm"), (c_void_p, "input output"), (c_int64, "rows"))


class RotaryCall(Structure):
    _fields_ = _fields((c_void_p, "states cos sin"), (c_int64, "tokens heads width"))


class AttentionCall(Structure):
    _fields_ = _fields(
        (POINTER(Attention), "attention"), (POINTER(Spans), "spans"), (c_void_p, "queries output")
    )


class StateSegments(Structure):
    _fields_ = _fields((c_void_p, "each"), (c_int64, "count"))


class ConvolutionCall(Structure):
    _fields_ = _fields(
        (StateSegments, "state_segments"),
        (c_void_p, "input taps states output"),
        (c_int64, "count channels"),
    )


class ScanCall(Structure):
    _fields_ = _fields(
        (StateSegments, "state_segments"),
        (c_void_p, "queries keys values kept strength states output"),
        (c_int64, "heads key_heads key_width value_width kept_width"),
    )


class DecoderCall(Structure):
    _fields_ = _fields(
        (POINTER(DecoderLayer), "first"),
        (POINTER(Spans), "spans"),
        (c_void_p, "hidden_states cos sin scratch"),
        (POINTER(LoraMapping), "lora"),
        (Arithmetic, "arithmetic"),
    )


class HeadPrefilter(Structure):
    _fields_ = _fields((Matrix, "matrix"), (c_void_p, "errors"))


class ModelCall(Structure):
    _fields_ = _fields(
        (DecoderCall, "blocks"),
        (c_void_p, "tokens sampled table angles"),
        (POINTER(Norm), "norm"),
        (POINTER(Matrix), "head"),
        (POINTER(HeadPrefilter), "prefilter"),
        (c_void_p, "logits"),
        (c_int64, "rows table_format"),
    )


class EncoderCall(Structure):
    _fields_ = _fields(
        (POINTER(EncoderBlock), "block"),
        (POINTER(Spans), "spans"),
        (c_void_p, "hidden_states scratch"),
        (Arithmetic, "arithmetic"),
    )
