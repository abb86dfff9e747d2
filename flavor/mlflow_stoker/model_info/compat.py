"""Every private or undocumented name of transformers and accelerate that we use."""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import Pipeline, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def attention_of(model: PreTrainedModel) -> str:
    return model.config.get_text_config()._attn_implementation


def use_attention(model: PreTrainedModel, implementation: str) -> None:
    """`set_attn_implementation` declines, with a warning, on a guess from the class's source.
    A tower for images or audio keeps the attention that it has."""
    model.config._attn_implementation = {"": implementation}
    model.config.get_text_config()._attn_implementation = implementation


@contextmanager
def attending_with(model: nn.Module, implementation: str) -> Iterator[None]:
    """For a while, and in every tower."""
    from transformers import PreTrainedConfig

    configs = (getattr(module, "config", None) for module in model.modules())
    own = {id(each): each for each in configs if isinstance(each, PreTrainedConfig)}
    before = [(config, config._attn_implementation) for config in own.values()]
    try:
        for config, _ in before:
            config._attn_implementation = {"": implementation}
        yield
    finally:
        for config, name in before:
            config._attn_implementation = {"": name}


@contextmanager
def after_rounding_to_int8(
    then: Callable[[nn.Module, Tensor, Tensor, Tensor], None],
) -> Iterator[None]:
    """In loads that this thread starts meanwhile, `then` gets each layer, with its exact weights,
    its codes and its rows' peaks."""
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    quantizer, thread = AUTO_QUANTIZER_MAPPING["bitsandbytes_8bit"], threading.current_thread()
    stock = quantizer.get_quantize_ops

    def convert(
        rounds: Callable, given: Mapping[str, Any], model: nn.Module, **more: Any
    ) -> object:
        made = rounds(given, model=model, **more)
        for name, own in made.items():
            layer = model.get_submodule(name.rpartition(".")[0])
            exact = given[name][0] if isinstance(given[name], list) else given[name]
            if own.SCB is not None:
                turned = not issubclass(cast(type, layer.source_cls), nn.Linear)
                then(layer, exact.T if turned else exact, own.data, own.SCB)
        return made

    def operation(self: object) -> object:
        own = stock(self)
        if threading.current_thread() is thread:
            own.convert = partial(convert, own.convert)
        return own

    quantizer.get_quantize_ops = operation
    try:
        yield
    finally:
        quantizer.get_quantize_ops = stock


@contextmanager
def scoring_the_last_token(model: PreTrainedModel) -> Iterator[None]:
    """For a while, a decoder that classifies does not look for the last that is not padding."""
    fields = vars(model.config.get_text_config()) if hasattr(model, "score") else {}
    before, fields["pad_token_id"] = fields.get("pad_token_id"), None
    try:
        yield
    finally:
        fields["pad_token_id"] = before


def is_attention(config: PreTrainedConfig, implementation: str) -> bool:
    return config._attn_implementation == implementation


def looks_up_attention(block: nn.Module) -> bool:
    """Whether its code could call a registered attention function."""
    files = {inspect.getmodule(type(module)) for module in block.modules()}
    return any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in files)


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """One for each layer if they differ, and then `config` refuses to say what they differ in."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def latent_expansion(module: nn.Module) -> Callable[..., tuple[Tensor, Tensor]] | None:
    """What makes keys and values of a latent, in a layer of latent attention."""
    return getattr(module, "expand_kv", None)


def latent_expansion_size(module: nn.Module) -> int:
    """The weights of that expansion, or 0 if the module has none."""
    return module.get_parameter("kv_b_proj.weight").numel() if latent_expansion(module) else 0


def replace_latent_expansion(module: nn.Module, expand: Callable[..., object]) -> None:
    vars(module)["expand_kv"] = expand


def replace_helpers(module: nn.Module, helpers: Mapping[str, Callable[..., object]]) -> None:
    """In this one module's `forward`, the global functions of these names become `helpers`, each
    of which is given the stock function first. Its class is left alone."""

    def rebuild(function: FunctionType) -> FunctionType:
        names, cells = function.__globals__, function.__closure__
        if inner := getattr(function, "__wrapped__", None):  # a decorator, which is kept
            cells = tuple(
                CellType(rebuild(inner)) if cell.cell_contents is inner else cell
                for cell in cells or ()
            )
        else:
            names = names | {n: partial(own, names[n]) for n, own in helpers.items() if n in names}
        copy = FunctionType(function.__code__, names, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    forward = MethodType(rebuild(cast(FunctionType, type(module).forward)), module)
    setattr(module, "_old_forward" if is_dispatched(module) else "forward", forward)


def supports_sdpa(model: PreTrainedModel) -> bool:
    return bool(model._supports_sdpa)


def unsplittable_classes(model: PreTrainedModel) -> set[str]:
    return set(model._no_split_modules or ())


def float32_modules(model: PreTrainedModel) -> set[str]:
    """Those that stay in float32 in a float16 model."""
    return set(model._keep_in_fp32_modules or ())


def unquantized_modules(model: PreTrainedModel) -> set[str]:
    """A subclass of a linear layer is never replaced by a quantized one, unless it is one."""
    from transformers.quantizers.base import get_keys_to_not_convert

    linears = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    subclassed = (
        name
        for name, m in linears.items()
        if type(m) is not nn.Linear and not type(m).__module__.startswith("bitsandbytes.")
    )
    return {*get_keys_to_not_convert(model), *subclassed}


def reads_quantization(method: str) -> bool:
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    return method in AUTO_QUANTIZER_MAPPING


def class_for(auto_class: type, config: PreTrainedConfig) -> type | None:
    """The class that an auto class would build."""
    return auto_class._model_mapping.get(type(config), None)  # type: ignore[attr-defined]


def commit_of(config: PreTrainedConfig) -> str | None:
    """The commit on the Hub that it was read from, in the versions that keep one."""
    return getattr(config, "_commit_hash", None)


def pipeline_arguments(pipeline: Pipeline) -> dict[str, object]:
    """What it was made with, as it keeps them: some are renamed, and some grouped in a dict."""
    from transformers import GenerationConfig

    generation = getattr(pipeline, "_generate_kwargs", {})
    if config := vars(pipeline).get("generation_config"):  # earlier versions merge them into this
        known = GenerationConfig._get_default_generation_params()
        for defaults in (pipeline._default_generation_config, pipeline.model.generation_config):
            known |= defaults.to_diff_dict() if defaults else {}
        generation = {n: v for n, v in config.to_diff_dict().items() if known.get(n) != v}
    steps = pipeline._preprocess_params | pipeline._forward_params | pipeline._postprocess_params
    return {name: value for name, value in (generation | steps).items() if name[0] != "_"}


def decode_speech(
    tokenizer: PreTrainedTokenizerBase, tokens: list[int], precision: float, timed: bool
) -> tuple[str, list[dict]]:
    """The pipeline's `text` and `chunks`. A step of a timestamp is `precision` seconds."""
    text, more = tokenizer._decode_asr(
        [{"tokens": np.array([tokens], np.int64)}],
        return_timestamps=timed,
        return_language=False,
        time_precision=precision,
    )
    return text, more.get("chunks", [])


def is_dispatched(model: nn.Module) -> bool:
    """Whether accelerate moves its inputs and weights between devices."""
    return hasattr(model, "_hf_hook")


def inherit_dispatch(module: nn.Module, replaced: nn.Module) -> None:
    """Its inputs are brought to the device to which those of the module that it replaces were."""
    if is_dispatched(replaced):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(module, replaced._hf_hook)


def activation_of_experts(experts: nn.Module) -> Callable[[Tensor], Tensor]:
    """What it applies to the output of its first projection."""
    if not getattr(experts, "has_gate", True):
        return experts.act_fn  # type: ignore[return-value]

    def usual(joined: Tensor) -> Tensor:
        gate, up = joined.chunk(2, -1)
        return experts.act_fn(gate) * up  # type: ignore[operator]

    return getattr(experts, "_apply_gate", usual)


def norm_after_experts(experts: nn.Module) -> Callable[[Tensor, Tensor], Tensor] | None:
    """It takes the experts' outputs, and the expert of each."""
    return getattr(experts, "_apply_post_expert_norm", None)


class Destination(NamedTuple):
    name: str  # of the model's tensor
    part: int  # of that tensor, if it is joined from several
    steps: tuple[str, ...]  # of the conversion: stack, join, orient or other


def destinations(
    model: PreTrainedModel, keys: Iterable[str], names: Iterable[str]
) -> Iterator[tuple[str, Destination]]:
    """The checkpoint's keys that `from_pretrained` would read into one of `names`, in its order."""
    from transformers import core_model_loading as conversions
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, places = get_model_conversion_mapping(model), dict.fromkeys(names, True)
    renamings = [each for each in transforms if isinstance(each, conversions.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, conversions.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    for key in sorted(keys, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key)):
        name, pattern = conversions.rename_source_key(
            key, renamings, converters, model.base_model_prefix, places
        )
        if name not in places:
            if key in places:
                yield key, Destination(key, 0, ())
        elif converter := by_pattern.get(pattern):
            steps = tuple(map(_step, converter.operations))
            yield key, Destination(name, converter.source_patterns.index(pattern), steps)
        else:
            yield key, Destination(name, 0, ())


def _step(operation: object) -> str:
    from transformers import core_model_loading as conversions

    match operation:
        case conversions.MergeModulelist(dim=0):
            return "stack"
        case conversions.Concatenate(dim=1):
            return "join"
        case conversions.Transpose(dim0=1, dim1=2, check_dims=True):
            return "orient"
    return "other"
