"""The types in which a model is computed and held."""

from dataclasses import dataclass

from ..errors import SettingsError
from ..settings import Settings
from .footprint import Footprint
from .hardware import Hardware

BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class Precision:
    dtype: str  # of the arithmetic and the KV cache
    weight_dtype: str  # of embeddings and unquantized linear layers
    quantization: str
    prepacked: bool  # linear layers are rearranged for the CPU's vector kernels


def choose_precision(
    footprint: Footprint, hardware: Hardware, settings: Settings, *, offloaded: bool
) -> Precision:
    """`hardware` has only the GPUs that may be used."""
    quantization = _quantization(footprint, settings)
    if offloaded and quantization != "none":
        raise SettingsError(
            f"Quantized ({quantization}) layers cannot be offloaded. Drop `offload` and any 'cpu' "
            "or 'disk' entries of `device_map`, or use a checkpoint in full precision."
        )
    lacking = [gpu.name for gpu in hardware.gpus if not gpu.bfloat16]
    dtype: str = settings.dtype
    if dtype == "bfloat16" and lacking and not hardware.described:
        raise SettingsError(f"{lacking[0]} has no bfloat16. Set `dtype` to 'float16' or 'auto'.")
    if dtype == "auto":
        dtype = footprint.dtype if hardware.gpus else "float32"
        if dtype == "bfloat16" and lacking:
            dtype = "float16"
    prepacked = (
        not hardware.gpus and not offloaded and dtype == "float32" and not footprint.quantized_bits
    )
    weight_dtype = footprint.dtype if prepacked and hardware.packs_16_bits else dtype
    return Precision(dtype, weight_dtype, quantization, prepacked)


def _quantization(footprint: Footprint, settings: Settings) -> str:
    stored, asked = footprint.quantization, settings.quantization
    if stored != "none" and asked not in (None, stored):
        raise SettingsError(
            f"quantization={asked!r} cannot be obeyed: the checkpoint's weights are already "
            f"{stored}. Leave `quantization` out, or start from a checkpoint in full precision."
        )
    quantization = asked or stored
    if settings.int8_threshold and quantization != "int8":
        raise SettingsError("`int8_threshold` applies only with quantization='int8'.")
    return quantization
