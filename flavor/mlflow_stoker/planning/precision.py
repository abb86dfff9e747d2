"""The types in which a model is computed and held, and the backend that computes it."""

from dataclasses import dataclass, replace

from ..errors import SettingsError
from ..settings import Settings
from .backends import Traits, choose_backend
from .footprint import Footprint
from .hardware import Hardware

BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
# The methods that we read ourselves, and so can expand into plain weights.
EXPANDABLE = ("compressed-tensors", "gptq", "awq", "fp8", "mxfp8", "mxfp4")
# How many times as fast as in float32 each instruction set multiplies, in bfloat16 and in integers.
_GAINS = {
    "amx": (4, 4),
    "avx512bf16": (2, 4),
    "avx512vnni": (1, 4),
    "avx512": (1, 1.7),
    "avxvnni": (1, 4),
    "avx2": (1, 1.7),
    "neoni8mm": (1, 4),
    "neondot": (1, 3),
    "neon": (1, 1),
}


@dataclass(frozen=True)
class Precision:
    dtype: str  # of the arithmetic and the KV cache
    weight_dtype: str  # of embeddings and unquantized linear layers
    quantization: str
    backend: Traits
    backend_note: str | None  # why that is not the device's own
    draft: "Precision | None" = None


def choose_precision(
    footprint: Footprint, hardware: Hardware, settings: Settings, *, offloaded: bool
) -> Precision:
    """`hardware` has only the GPUs that may be used."""
    quantization = _quantization(footprint, hardware, settings)
    method = footprint.quantization if quantization == "none" else quantization
    if offloaded and method != "none":
        raise SettingsError(
            f"Quantized ({method}) layers cannot be offloaded. Drop `offload` and any 'cpu' or "
            "'disk' entries of `device_map`, or use a checkpoint in full precision."
        )
    dtype: str = settings.dtype
    if dtype == "bfloat16" and (lacking := hardware.without_bfloat16):
        raise SettingsError(f"{lacking[0]} has no bfloat16. Set `dtype` to 'float16' or 'auto'.")
    has_bfloat16 = bool(hardware.gpus) and all(gpu.bfloat16 for gpu in hardware.gpus)
    if dtype == "auto":
        dtype = footprint.dtype if hardware.gpus else "float32"
        if dtype == "bfloat16" and not has_bfloat16:
            dtype = "float16"
    if dtype == "float16" and footprint.overflows:
        dtype = "bfloat16" if has_bfloat16 else "float32"
        if settings.dtype == "float16":
            raise SettingsError(
                "This model's numbers pass the largest float16, so it would answer nothing. Leave "
                f"`dtype` out, or set it to {dtype!r}."
            )
    held = replace(footprint, quantization=quantization)
    backend, note = choose_backend(held, hardware, settings, dtype, offloaded=offloaded)
    if settings.dtype == "auto" and _prefers_integers(held, hardware, settings, backend):
        dtype = "bfloat16"
    # A code times its scale needs more than 16 bits, unless the scale is a power of two.
    rounded = quantization == "none" and method in EXPANDABLE and not method.startswith("mx")
    as_stored = backend.repacks and dtype == "float32" and not rounded
    weight_dtype = footprint.dtype if as_stored else dtype
    draft = None
    if footprint.draft:  # it keeps its own weights, and computes as the model does
        same = Settings.of({"dtype": dtype, "backend": backend.name})
        draft = choose_precision(footprint.draft, hardware, same, offloaded=False)
    return Precision(dtype, weight_dtype, quantization, backend, note, draft)


def multiplies_integers(backend: str, quantization: str, dtype: str) -> bool:
    """Whether linear layers round their inputs to integers."""
    return backend == "cpu" and quantization in ("int8", "nf4") and dtype == "bfloat16"


def _prefers_integers(
    footprint: Footprint, hardware: Hardware, settings: Settings, backend: Traits
) -> bool:
    """They come with bfloat16, in which torch's own operators are slow unless the processor has
    it. So a model that runs mostly in torch takes them only there."""
    in_torch = footprint.path == "generate" or footprint.held_by_row
    native = _GAINS[hardware.instruction_set or "avx2"][0] > 1
    return (
        multiplies_integers(backend.name, footprint.quantization, "bfloat16")
        and not settings.int8_threshold
        and (native or not in_torch)
    )


def about_speed(precision: Precision, hardware: Hardware) -> list[str]:
    """What the CPU's arithmetic is, or what another would gain."""
    if multiplies_integers(precision.backend.name, precision.quantization, precision.dtype):
        return ["Linear layers round their inputs to integers; dtype='float32' keeps them exact."]
    if (precision.backend.name, precision.dtype) != ("cpu", "float32"):
        return []
    if precision.quantization != "none" or not hardware.instruction_set:
        return []
    narrow, integers = (
        f"up to {gain} times as fast" if gain > 1 else "no faster"
        for gain in _GAINS[hardware.instruction_set]
    )
    return [f"Here dtype='bfloat16' would multiply {narrow}, and quantization='int8' {integers}."]


def _quantization(footprint: Footprint, hardware: Hardware, settings: Settings) -> str:
    stored, asked = footprint.quantization, settings.quantization
    expands = asked == "none" if asked else _expands(stored, hardware, settings)
    if stored in EXPANDABLE and expands:
        stored = "none"
    if stored != "none" and asked not in (None, stored):
        raise SettingsError(
            f"quantization={asked!r} cannot be obeyed: the checkpoint's weights are already "
            f"{stored}. Leave `quantization` out, or start from a checkpoint in full precision."
        )
    quantization = asked or stored
    if settings.int8_threshold and quantization != "int8":
        raise SettingsError("`int8_threshold` applies only with quantization='int8'.")
    return quantization


def _expands(method: str, hardware: Hardware, settings: Settings) -> bool:
    if not hardware.gpus:
        return settings.backend != "reference"
    return hardware.gpus[0].name == "mps" and method.endswith("fp8")  # it has no such type


def about_weights(footprint: Footprint, precision: Precision, hardware: Hardware) -> list[str]:
    """Why a quantized checkpoint takes the memory or the time that it does."""
    method = footprint.quantization
    if method not in EXPANDABLE:
        return []
    if precision.quantization == "none":
        keeping = "an NVIDIA GPU, or backend='reference'"
        return [
            f"The {method} weights are expanded as they are read. Keeping them takes {keeping}."
        ]
    if precision.backend.name != "reference":
        return []
    return [
        f"The {method} weights are expanded at every step, which is slow. With "
        "quantization='none' they are expanded once, and take more memory."
    ]
