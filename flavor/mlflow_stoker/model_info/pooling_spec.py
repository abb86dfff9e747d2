"""The modules that a sentence-transformers checkpoint runs after its transformer."""

from dataclasses import dataclass
from typing import Any

import torch

from ..errors import CheckpointError
from .checkpoint import Checkpoint
from .sentence_config import read_sentence_config, require_known, unsupported_module

MODES = {  # the older spelling of each mode, in the order in which modes are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
_KEYS = {
    "Pooling": {
        *MODES,
        "pooling_mode",
        "include_prompt",
        "embedding_dimension",
        "word_embedding_dimension",
    },
    "Dense": {"in_features", "out_features", "bias", "activation_function"},
    "Normalize": set(),
}
_FIXED: dict[str, Any] = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}


@dataclass(frozen=True)
class Layer:
    kind: str  # Dense or Normalize
    folder: str
    config: dict[str, Any]


@dataclass(frozen=True)
class PoolingSpec:
    modes: tuple[str, ...]
    include_prompt: bool = True
    layers: tuple[Layer, ...] = ()

    @property
    def normalized(self) -> bool:
        return bool(self.layers) and self.layers[-1].kind == "Normalize"

    def width(self, hidden: int) -> int:
        dense = [layer.config["out_features"] for layer in self.layers if layer.kind == "Dense"]
        return dense[-1] if dense else hidden * len(self.modes)


def activation(path: str) -> torch.nn.Module:
    """One of torch's own activations by its dotted name. Nothing is imported by name."""
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _ACTIVATIONS:
        raise CheckpointError(
            f"The checkpoint's activation {path} is not supported: only torch's "
            f"{', '.join(_ACTIVATIONS)} are."
        )
    return getattr(torch.nn, name)()


def ranking_activation(checkpoint: Checkpoint) -> torch.nn.Module:
    """The function that sentence-transformers' CrossEncoder applies to the logit."""
    config = checkpoint.json("config.json")
    return activation(
        read_sentence_config(checkpoint, "classify").activation
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )


def read_pooling_spec(checkpoint: Checkpoint) -> PoolingSpec:
    """Refuses by name whatever we would not compute as sentence-transformers does."""
    causal = checkpoint.architecture.endswith("ForCausalLM")
    modes = ["lasttoken" if causal and getattr(checkpoint.config, "is_causal", True) else "mean"]
    include_prompt, layers = True, []
    for index, (path, folder) in enumerate(read_sentence_config(checkpoint, "embed").modules, 1):
        kind, file = path.rpartition(".")[2], f"{folder}/config.json"
        if kind not in (("Pooling",) if index == 1 else ("Dense", "Normalize")):
            raise unsupported_module(path, index)
        config = checkpoint.json(file)
        if config is None and kind != "Normalize":
            raise CheckpointError(f"The checkpoint's {file} is missing.")
        with checkpoint.reading(file):
            require_known(checkpoint, file, config := config or {}, _KEYS[kind], **_FIXED)
            if kind == "Pooling":
                modes, include_prompt = _modes(config), config.get("include_prompt", True)
            else:
                activation(config.get("activation_function", "torch.nn.Tanh"))
                layers.append(Layer(kind, folder, config))
    return PoolingSpec(tuple(modes), include_prompt, tuple(layers))


def _modes(config: dict[str, Any]) -> list[str]:
    declared = config.get("pooling_mode") or [MODES[key] for key in MODES if config.get(key)]
    modes = [declared] if isinstance(declared, str) else declared or ["mean"]
    if unknown := set(modes) - set(MODES.values()):
        raise CheckpointError(f"The pooling mode {unknown.pop()!r} is not supported.")
    return modes
