"""Folds the LoRA layers of a model in memory into its weights, and proves that nothing changed."""

import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from ..devices.memory import release_unused
from ..errors import CheckpointError
from ..model_info.checkpoint import IMAGE_TEXT, Checkpoint
from ..model_info.lora import CONFIG, WEIGHTS, by_pattern, current_names
from ..model_info.processors import audio_processor
from ..model_info.vision import largest

_WRAPPER = "base_model.model."
# A module's name, and what PEFT adds to it in the name of a weight.
_KEY = re.compile(r"(.+?)\.((?:lora_|base_layer\.|token_adapter\.).*|[^.]+)$")


def has_adapter(model: Any) -> bool:
    """PEFT wraps a model, and transformers puts PEFT's layers inside one."""
    return isinstance(model, torch.nn.Module) and bool(getattr(model, "peft_config", None))


def without_wrapper(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def with_current_names(
    adapter: Checkpoint, weights: dict[str, torch.Tensor], model: Any, scratch: Path
) -> Path:
    """A folder from which PEFT finds the adapter's layers in this model. Experts that have been
    fused since are left to PEFT, which converts those."""
    parts = {key: _KEY.findall(key.removeprefix(_WRAPPER))[0] for key in weights if "." in key}
    names = current_names(model, {f"{module}.weight" for module, _ in parts.values()})
    modules = {own.removesuffix(".weight"): n.removesuffix(".weight") for own, n in names.items()}
    updated = {module for module, rest in parts.values() if rest.startswith("lora_")}
    if updated - modules.keys() or all(own == name for own, name in modules.items()):
        return adapter.folder
    config = adapter.json(CONFIG) | dict.fromkeys(("layers_to_transform", "layers_pattern"))
    config |= {"target_modules": [modules[own] for own in updated], "exclude_modules": None}
    for option, usual in (("rank_pattern", config["r"]), ("alpha_pattern", config["lora_alpha"])):
        config[option] = {modules[n]: by_pattern(config.get(option), n, usual) for n in updated}
    (scratch / CONFIG).write_text(json.dumps(config), "utf-8")
    keys = {key: f"{_WRAPPER}{modules.get(own, own)}.{rest}" for key, (own, rest) in parts.items()}
    save_file({keys[key]: weights[key].clone() for key in keys}, scratch / WEIGHTS)
    return scratch


def write_merged(build: Callable[[], Any], target: Path, dtype: torch.dtype) -> None:
    """`build` makes a float32 model with an adapter, which is used up here and freed early.
    `target` has the model's processor. A generation config there is left as it is."""
    model = build().eval()
    inputs = _probe(without_wrapper(model), Checkpoint(target))
    expected = _answer(without_wrapper(model), inputs)
    model = _merge(model)
    _require_same(expected, _answer(model, inputs))

    kept = target / "generation_config.json"
    content = kept.read_bytes() if kept.is_file() else None
    if model.can_generate():  # it would be checked more strictly than at load
        model.generation_config = transformers.GenerationConfig()
    model.to(dtype).save_pretrained(
        target, save_original_format=False
    )  # or `key_mapping` is undone
    kept.unlink(missing_ok=True)
    if content is not None:
        kept.write_bytes(content)
    kind = type(model)
    del model
    release_unused()
    if dtype == torch.float32:  # reading ties weights again, by rules that differ between families
        _require_same(expected, _answer(kind.from_pretrained(target, dtype=dtype), inputs))
        release_unused()


def _probe(model: Any, files: Checkpoint) -> dict[str, torch.Tensor]:
    """One input of each kind that the model cannot do without."""
    taken, noise = inspect.signature(model.forward).parameters, torch.Generator().manual_seed(0)
    inputs: dict[str, torch.Tensor] = {}
    if model.main_input_name in ("input_features", "input_values"):
        rate = (extractor := audio_processor(files)).sampling_rate
        waveform = torch.randn(rate, generator=noise).numpy()
        inputs |= extractor(waveform, sampling_rate=rate, return_tensors="pt")
    elif "input_ids" in taken:
        inputs["input_ids"] = _tokens(model)
    if (
        "pixel_values" in taken
        and model.config.model_type not in IMAGE_TEXT
        and not model.can_generate()
    ):
        tower = getattr(model.config, "vision_config", model.config)
        side, channels = (
            largest(getattr(tower, "image_size", 224)),
            getattr(tower, "num_channels", 3),
        )
        inputs["pixel_values"] = torch.randn(1, channels, side, side, generator=noise)
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = _tokens(model)
    return inputs


def _tokens(model: Any) -> torch.Tensor:
    """From both ends of the vocabulary, since added ones come last."""
    size = model.config.get_text_config().vocab_size
    ids = torch.tensor([[*range(3, 11), *range(size - 4, size)]])
    if isinstance(end := getattr(model.config, "eos_token_id", None), int) and end < size:
        ids[0, 7] = end  # where BART's classifier reads its answer
    return ids


@torch.no_grad()
def _answer(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**{name: ids.to(model.device) for name, ids in inputs.items()})[0].cpu()


def _require_same(expected: torch.Tensor, found: torch.Tensor) -> None:
    if found.shape != expected.shape or not (found - expected).abs().max() <= (
        1e-3 * expected.abs().max()
    ):
        raise CheckpointError(
            "Merging this adapter changes the model's answers, so it cannot be served as one "
            "checkpoint. Train it as a plain LoRA."
        )


def _merge(model: Any) -> Any:
    plain = without_wrapper(model)
    untied = _untie(plain)
    if plain is model:
        _merge_layers(model)
        model.delete_adapter(list(model.peft_config))
    else:
        plain = model.merge_and_unload(safe_merge=True)
    if untied:
        embeddings, head = plain.get_input_embeddings(), plain.get_output_embeddings()
        tied = torch.equal(embeddings.weight, head.weight)
        if tied:
            head.weight = embeddings.weight
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = tied
    return plain


def _merge_layers(parent: Any) -> None:
    """What `merge_and_unload` does. A model that transformers gave its adapter has no such call."""
    for name, child in parent.named_children():
        if hasattr(child, "unload_and_optionally_merge_module"):
            plain = child.unload_and_optionally_merge_module(
                merge=True, safe_merge=True, adapter_names=None
            )
        elif hasattr(child, "base_layer"):
            child.merge(safe_merge=True)
            plain = child.get_base_layer()
        else:
            _merge_layers(plain := child)
        setattr(parent, name, plain)


def _untie(model: Any) -> bool:
    """An update to the embeddings must not reach a head that shares their weights, nor back."""
    head = model.get_output_embeddings()
    if head is None or not getattr(model.config.get_text_config(), "tie_word_embeddings", False):
        return False
    embeddings = model.get_input_embeddings()
    if not any(type(end).__module__.startswith("peft.") for end in (embeddings, head)):
        return False
    shared = {weight.data_ptr() for weight in embeddings.parameters()}
    for module in head.modules():
        if isinstance(module, torch.nn.Linear) and module.weight.data_ptr() in shared:
            module.weight = torch.nn.Parameter(module.weight.detach().clone())
    return True
