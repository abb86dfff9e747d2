"""A LoRA adapter that runs beside its base, read from PEFT's files without PEFT."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open

from ..backends.lora import Pair
from ..errors import CheckpointError, SettingsError
from ..planning.footprint import is_within
from . import compat
from .checkpoint import Checkpoint, Head, text_prefix
from .meta_model import build_meta_model
from .spec import ModelSpec
from .units import is_linear, outputs_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
GENERATION = "generation_config.json"
_MERGE_IT = (
    "Log the adapter merged into its base, which `log_model` does unless it is given merge=False."
)

_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Options that are obeyed, or that only say how the weights were trained. PEFT keeps adding kinds of
# LoRA that compute something else, so any other option must be off.
_UNDERSTOOD = frozenset(
    """alpha_pattern auto_mapping base_model_name_or_path ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode layers_pattern layers_to_transform lora_alpha
    lora_dropout megatron_core peft_version qalora_group_size r rank_pattern revision runtime_config
    target_modules use_rslora""".split()  # noqa: SIM905
)
_PLAIN: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others change the base
}


def refusal(name: str, cause: str) -> CheckpointError:
    return CheckpointError(f"The adapter {name!r} cannot run unmerged: {cause}. {_MERGE_IT}")


def current_names(model: PreTrainedModel, keys: Collection[str]) -> dict[str, str]:
    """The model's name for each weight that it has. An adapter has those of the class that it was
    trained through, which may be an older one, or that for the model's text alone."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    found = {key: key for key in keys if key in weights}
    moved = compat.destinations(model, [key for key in keys if key not in found], weights)
    found |= {key: place.name for key, place in moved if not place.steps}
    within = {key: text_prefix(model) + key.removeprefix("model.") for key in keys}
    return {key: name for key, name in within.items() if name in weights} | found


def by_pattern(patterns: Mapping[str, float] | None, layer: str, default: float) -> float:
    """As PEFT reads `alpha_pattern` and `rank_pattern`."""
    own = (value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", layer))
    return next(own, default)


class Adapter:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self._files = name, Checkpoint(folder)
        if (config := self._files.json(CONFIG)) is None:
            raise CheckpointError(f"The adapter {name!r} has no {CONFIG}, so it is not PEFT's.")
        self._config = config
        for option, value in config.items():
            if value and option not in _UNDERSTOOD and value not in _PLAIN.get(option, ()):
                raise refusal(self.name, f"it sets {option}={value!r}")
        self._layers: dict[str, str] = {}  # the model's name for each, and the adapter's own

    def over(self, base: Checkpoint) -> Checkpoint:
        """The base under this adapter's generation config, if it has one, as when it is merged."""
        if not self._files.json(GENERATION):
            return base
        tuned = copy.copy(base)
        tuned.generation_config = self._files.generation_config
        return base if tuned.generation_config == base.generation_config else tuned

    @cached_property
    def _keys(self) -> dict[str, dict[str, tuple[str, list[int]]]]:
        """By its own name for a linear layer, the key and shape of its A and its B."""
        found: dict[str, dict[str, tuple[str, list[int]]]] = {}
        with self._files.reading(WEIGHTS), safe_open(self._files.path(WEIGHTS), "pt") as file:
            for key in file.keys():  # noqa: SIM118
                if not (match := _KEY.fullmatch(key)):
                    raise refusal(
                        self.name, f"it trains {key}, which is no update of a linear layer"
                    )
                found.setdefault(match[1], {})[match[2]] = key, file.get_slice(key).get_shape()
        if not found or any(len(halves) != 2 for halves in found.values()):
            raise CheckpointError(f"The adapter {self.name!r} lacks weights in {WEIGHTS}.")
        return found

    @cached_property
    def ranks(self) -> dict[str, int]:
        """By the name of each linear layer that it updates, once it is bound."""
        return {layer: self._keys[own]["A"][1][0] for layer, own in self._layers.items()}

    def bind(self, meta_model: PreTrainedModel) -> dict[str, int]:
        """Finds its layers in the model, and returns how many numbers it adds to each. Raises
        unless they fit the model's own."""
        modules, sizes = dict(meta_model.named_modules()), {}
        names = current_names(meta_model, [f"{own}.weight" for own in self._keys])
        for own, halves in self._keys.items():
            layer = names.get(f"{own}.weight", own).removesuffix(".weight")
            self._layers[layer] = own
            (rank, *inputs), (outputs, *again) = (halves[half][1] for half in "AB")
            if layer in modules and not is_linear(modules[layer]):
                raise refusal(self.name, f"{layer} is not a plain linear layer")
            if layer in modules and modules[layer] is meta_model.get_output_embeddings():
                raise refusal(self.name, f"{layer} is the model's head")
            if layer not in modules or (*inputs, outputs, *again) != (
                *_shape(modules[layer]),
                rank,
            ):
                raise CheckpointError(
                    f"The adapter {self.name!r} is for another base: this model has no {layer} of "
                    "its shape. Load it with the model that it was trained on."
                )
            sizes[layer] = rank * (inputs[0] + outputs)
        return sizes

    def pair(self, layer: str) -> Pair:
        """In float32, scaled as PEFT scales it."""
        own = self._layers[layer]
        with self._files.reading(WEIGHTS), safe_open(self._files.path(WEIGHTS), "pt") as file:
            down, up = (file.get_tensor(self._keys[own][half][0]).float() for half in "AB")
            alpha = by_pattern(self._config.get("alpha_pattern"), own, self._config["lora_alpha"])
        rank = len(down)
        up = up * (alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))
        if not (torch.isfinite(down).all() and torch.isfinite(up).all()):
            raise CheckpointError(f"The adapter {self.name!r} has NaN or infinity in {layer}.")
        return down, up


def _shape(linear: Any) -> tuple[int, int]:
    return linear.weight.numel() // outputs_of(linear), outputs_of(linear)


def read_adapters(folders: Mapping[str, str] | None) -> tuple[Adapter, ...]:
    """From the `adapters` setting, once each of its sources has become a folder. A request names
    one by its place here."""
    return tuple(Adapter(name, Path(folder)) for name, folder in (folders or {}).items())


def with_adapters(
    spec: ModelSpec, checkpoint: Checkpoint, adapters: Sequence[Adapter]
) -> ModelSpec:
    """Each adapter's weights are counted in the units that hold its layers."""
    require_continuous(spec)
    meta_model = build_meta_model(checkpoint, Head.GENERATE)
    sizes = [each for adapter in adapters for each in adapter.bind(meta_model).items()]

    units = tuple(
        replace(unit, adapters=sum(n for at, n in sizes if is_within(at, unit.name)))
        for unit in spec.footprint.units
    )
    return replace(spec, footprint=replace(spec.footprint, units=units))


def require_continuous(spec: ModelSpec) -> None:
    if spec.footprint.path != "continuous" or spec.footprint.has_source:
        cause = spec.obstacle or "it is not a decoder that generates text"
        raise SettingsError(
            "`adapters` and merge=False need a decoder that is batched continuously, and this one "
            f"is not: {cause}. {_MERGE_IT}"
        )
