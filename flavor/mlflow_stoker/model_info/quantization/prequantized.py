"""Checkpoints that come quantized: which matrices are, how large, and what reads them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...errors import CheckpointError
from ...planning.precision import EXPANDABLE
from .. import compat
from ..checkpoint import FLOATS, Checkpoint, text_prefix
from .bitsandbytes import BITSANDBYTES, FULL_PRECISION, quantizes_experts, stored_quantization
from .schemes import read_scheme
from .stored import StoredWeights

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PACKAGES = {  # through which transformers reads each method that we do not
    "aqlm": ("aqlm",),
    "auto-round": ("auto-round",),
    "fbgemm_fp8": ("fbgemm-gpu-genai",),
    "hqq": ("hqq",),
    "quanto": ("optimum-quanto",),
    "quark": ("amd-quark",),
    "torchao": ("torchao",),
}
_EXCLUDING = ("modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules")


def packages_for(checkpoint: Checkpoint) -> tuple[str, ...]:
    return _PACKAGES.get(stored_quantization(checkpoint), ())


def require_reader(checkpoint: Checkpoint) -> None:
    method, needed = stored_quantization(checkpoint), packages_for(checkpoint)
    if missing := [name for name in needed if not any(metadata.distributions(name=name))]:
        raise CheckpointError(
            f"The checkpoint is quantized with {method}, and reading that needs a package that is "
            f"not installed. Run `pip install {' '.join(missing)}`. Or start from {FULL_PRECISION}"
        )


def formats_of(checkpoint: Checkpoint, quantization: str) -> frozenset[str]:
    """Of the Weights that hold its matrices, in a plan with this quantization."""
    if quantization in EXPANDABLE:
        return read_scheme(checkpoint.quantization_config).formats
    return frozenset({"nf4" if quantization == "fp4" else quantization})


def packed_bytes(
    checkpoint: Checkpoint, model: PreTrainedModel, matrices: Mapping[str, Tensor]
) -> dict[str, int]:
    """The size of each of the model's `matrices` that stays quantized once it is read. It comes
    from the weight files' headers, or else from the config's description of them."""
    method, config = stored_quantization(checkpoint), checkpoint.quantization_config
    if checkpoint.has_weights and method in EXPANDABLE:
        with checkpoint.reading("weights"):
            sizes = StoredWeights(checkpoint, model, matrices).sizes()
    elif checkpoint.has_weights:
        sizes = _from_headers(checkpoint.tensors(), model, matrices)
    else:
        bits = _bits(method, config)
        sizes = {
            name: int(matrices[name].numel() * bits / 8)
            for name in _find_described(method, config, model, matrices)
        }
    experts = {name for name, matrix in matrices.items() if matrix.dim() == 3}
    if method in BITSANDBYTES:  # transformers holds their experts in full
        sizes = {name: size for name, size in sizes.items() if name not in experts}
    ours = experts if quantizes_experts(checkpoint) else ()
    return sizes | {name: int(matrices[name].numel() * _bits(method, config) / 8) for name in ours}


def _from_headers(
    tensors: Mapping[str, Tensor], model: PreTrainedModel, matrices: Mapping[str, Tensor]
) -> dict[str, int]:
    """Codes, scales and zero points lie beside where the plain matrix would."""
    sizes: Counter[str] = Counter()
    narrow = set()
    for key, tensor in tensors.items():
        plain = re.sub(r"\.weight\..*|\.(?!bias$)\w+$", ".weight", key)
        sizes[plain] += tensor.nbytes
        if tensor.dtype not in FLOATS:
            narrow.add(plain)
    found: Counter[str] = Counter()
    for plain, place in compat.destinations(model, narrow, matrices):
        found[place.name] += sizes[plain]
    return dict(found)


def _find_described(
    method: str, config: Mapping[str, Any], model: PreTrainedModel, matrices: Mapping[str, Tensor]
) -> list[str]:
    listed = [entry for key in _EXCLUDING for entry in config.get(key) or ()]
    excluded = re.compile("|".join(map(_pattern, [*listed, *compat.unquantized_modules(model)])))
    within = text_prefix(model) if method in ("gptq", "awq") else ""  # they need sample text
    return [
        name
        for name, matrix in matrices.items()
        if name.startswith(within)
        and not excluded.search(name.rpartition(".")[0])
        and (method != "mxfp4" or matrix.dim() == 3)
    ]


def _pattern(entry: str) -> str:
    """An entry is a regular expression after `re:`, or else whole parts of a module's name."""
    if entry.startswith("re:"):
        return f"(?:{entry.removeprefix('re:')})"
    return r"(?:^|\.)" + ".*".join(map(re.escape, entry.split("*"))) + r"(?:\.|$)"


def _bits(method: str, config: Mapping[str, Any]) -> float:
    """For each weight, with its share of the scales and zero points."""
    if method in EXPANDABLE:
        return read_scheme(config).held_bits
    known = {"int8": 8, "nf4": 4.5, "fp4": 4.5}
    return known.get(method) or (config.get("bits") or (4 if method.endswith("fp4") else 8)) + 1
