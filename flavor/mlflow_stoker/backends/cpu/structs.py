"""The structs of csrc/stoker.h, field for field."""

from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_float, c_int64, c_void_p
from typing import Any

INTERFACE = 8
PANEL = 64
MAX_WIDTH = 576
MOST_MATRICES = 3
MOST_BIASES = 2
MOST_OPERANDS = 5
MOST_INPUTS = 4
KEYS_IN_CHUNK = 64
OWN_BYTES = 1 << 20
COMMON_BYTES = 3 << 20
FORMATS = ("float32", "float16", "bfloat16", "int8", "nf4")
ACTIVATIONS = ("identity", "relu", "silu", "gelu", "gelu_tanh")
FUNCTIONS = (
    *ACTIVATIONS,
    *("neg", "abs", "exp", "log", "log1p", "sqrt", "sigmoid", "tanh", "erf", "sin", "cos"),
    *("floor", "trunc", "add", "sub", "mul", "div", "pow", "maximum", "minimum"),
    *("eq", "ne", "lt", "le", "where"),
)
KINDS = (
    *("pointwise", "copy", "sum", "maximum", "top_k", "take", "scatter", "embedding", "norm"),
    *("rotary", "store", "select"),
    *("linear", "routed_linear", "attention", "convolution", "scan", "span_sum"),
)
SPAN_SUMS = ("running", "total", "mean")
SPACES = ("local", "constants", "scratch", "output", "inputs")


def arity(function: str) -> int:
    return 1 + (FUNCTIONS.index(function) >= FUNCTIONS.index("add")) + (function == "where")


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
        (c_int64, "inputs outputs format segment"),
        (LoraUpdates, "updates"),
        (c_void_p, "outliers remainders"),
        (c_int64, "outlier_count"),
    )


class Norm(Structure):
    _fields_ = _fields((c_void_p, "gain bias"), (c_int64, "width centred"), (c_float, "epsilon"))


class Heads(Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "slot_stride head_stride width format"))


class Spans(Structure):
    _fields_ = _fields(
        (c_void_p, "query_start_loc seq_lens table"),
        (c_int64, "count table_width block_size"),
        (c_void_p, "prefixes sharers"),
        (c_int64, "sharer_count longest_sharer"),
    )


class Bias(Structure):
    _fields_ = _fields((c_void_p, "values columns"), (c_int64, "stride width reach by_key"))


class Attention(Structure):
    _fields_ = _fields(
        (Heads, "keys values"),
        (c_void_p, "sinks"),
        (c_int64, "heads key_heads causal window bfloat16"),
        (c_float, "scale softcap"),
    )


class LinearCall(Structure):
    _fields_ = _fields(
        (POINTER(Matrix), "matrix gate"),
        (c_void_p, "input residual output"),
        (c_int64, "activation"),
        (Rows, "rows"),
    )


class RoutedCall(Structure):
    _fields_ = _fields(
        (POINTER(Matrix), "matrices gates"),
        (c_void_p, "input choices output scratch"),
        (c_int64, "count tokens chosen shared activation choice_stride"),
        (Arithmetic, "arithmetic"),
    )


class NormCall(Structure):
    _fields_ = _fields((POINTER(Norm), "norm"), (c_void_p, "input output"), (c_int64, "rows"))


class AttentionCall(Structure):
    _fields_ = _fields(
        (POINTER(Attention), "attention"),
        (POINTER(Spans), "spans"),
        (c_void_p, "queries output"),
        (Bias * MOST_BIASES, "biases"),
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
        (c_void_p, "queries keys values kept rates strength states output"),
        (c_int64, "heads key_heads key_width value_width kept_width"),
    )


class HeadPrefilter(Structure):
    _fields_ = _fields((Matrix, "matrix"), (c_void_p, "errors"))


class Operand(Structure):
    _fields_ = _fields((c_int64, "space offset stride width"))


class Node(Structure):
    _fields_ = _fields(
        (c_int64, "kind function count size selected feeds"),
        (POINTER(Matrix), "matrices gates"),
        (POINTER(Norm), "norm"),
        (POINTER(Attention), "attention"),
        (POINTER(Bias), "biases"),
        (POINTER(HeadPrefilter), "prefilter"),
        (c_void_p, "data states"),
        (Operand * MOST_MATRICES, "outputs"),
        (Operand * MOST_OPERANDS, "inputs"),
    )


Trace = CFUNCTYPE(None, c_char_p, c_int64)


class ThreadConfig(Structure):
    _fields_ = _fields(
        (c_void_p, "parallel thread_num num_threads workspace"),
        (c_int64, "threads"),
        (Trace, "trace"),
    )


class GraphCall(Structure):
    _fields_ = _fields(
        (POINTER(Node), "nodes"),
        (POINTER(Spans), "spans window_spans cross_spans"),
        (c_void_p, "groups selected"),
        (StateSegments, "state_segments"),
        (c_void_p * (len(SPACES) - 1 + MOST_INPUTS), "spaces"),
        (c_int64, "count group_count capacity local_width selects greedy banned_count"),
        (c_void_p, "banned"),
        (POINTER(LoraMapping), "lora"),
        (Arithmetic, "arithmetic"),
        (c_int64, "own_scratch own_packed"),
    )
