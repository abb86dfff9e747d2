"""Reads weights onto their devices. None is left randomly initialised, and none ignored."""

import copy
import re
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from logging import LogRecord
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from transformers import PreTrainedModel

from ..devices.memory import memory_errors, trim_heap
from ..errors import CheckpointError
from ..layers.linear import make_linear
from ..logs import phase
from ..model_info import compat
from ..model_info.checkpoint import FLOATS, WEIGHTS, Checkpoint, Head
from ..model_info.meta_model import build_meta_model, building
from ..model_info.moe import HeldExperts, expert_matrices, held_experts, hold_experts
from ..model_info.quantization.bitsandbytes import (
    BITSANDBYTES,
    EXPERTS_TOO,
    configure_layers,
    quantization_config,
    quantize_experts,
    quantizes_experts,
    refining_int8,
    stored_quantization,
)
from ..model_info.quantization.bitsandbytes_import import import_bitsandbytes
from ..model_info.quantization.prequantized import require_reader
from ..model_info.quantization.rounding import read_remainders
from ..model_info.quantization.stored import StoredLinear, StoredWeights
from ..model_info.units import WeightFormats, matrices_of
from ..planning.footprint import is_within
from ..planning.precision import EXPANDABLE
from .passes import Load

_Read = tuple[PreTrainedModel, dict[str, Any]]  # with the report of what was missing or left over
_BETWEEN_TRIMS = 2**24  # bytes of weights. The pages that a trim frees must be touched again


def read_weights(load: Load[Any]) -> None:
    config, plan = load.config, load.plan
    form = config.checkpoint, config.head, load.device_map, plan.weight_dtype, plan.quantization
    with phase("Reading weights"):
        load.model = from_pretrained(*form, for_packing=plan.prepacked, safetensors_only=True)
        with config.checkpoint.reading("weights"), memory_errors():
            _read_stored(load)
        if plan.prepacked and plan.dtype == "float32":
            undo_rounding(load.model, config.checkpoint)
    if load.spec.dual:  # so that it is checked and recorded as any encoder of text is
        load.model.forward = load.model.get_text_features
    if plan.quantization in BITSANDBYTES:
        configure_layers(load.model, load.dtype, config.settings.int8_threshold)


def _read_stored(load: Load[Any]) -> None:
    """The matrices that `from_pretrained` left in the checkpoint, each onto its device."""
    model, usual, order = load.model, getattr(torch, load.plan.weight_dtype), None
    formats = WeightFormats(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, HeldExperts) and module.read:
            module.load(_device_of(name, load.device_map), usual)
        elif isinstance(module, StoredLinear):
            weight = module.take(_device_of(name, load.device_map))
            if not _are_equal(order, weight.order):  # layers with one input can share a launch
                order = weight.order
            linear = make_linear(
                load.backend, replace(weight, order=order), formats.dtype(name, usual)
            )
            compat.inherit_dispatch(linear, module)
            model.set_submodule(name, linear)


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return False
    return first.device == second.device and torch.equal(first, second)


def _device_of(name: str, device_map: dict[str, str]) -> str:
    return device_map[max(key for key in device_map if is_within(name, key))]


def from_pretrained(
    checkpoint: Checkpoint,
    head: Head,
    device_map: dict[str, str],
    dtype: str,
    quantization: str,
    *,
    for_packing: bool = False,
    safetensors_only: bool = False,
) -> PreTrainedModel:
    """A model that is read `for_packing` cannot run until a backend has taken its weights. Nor can
    one of a method that we read ourselves, whose matrices are left in the checkpoint. With no
    `quantization`, those will be expanded."""
    stored, devices = stored_quantization(checkpoint), set(device_map.values())
    if (safetensors_only or stored in EXPANDABLE) and not checkpoint.weight_files():
        raise CheckpointError(f"The weight file {WEIGHTS} is missing.")
    require_reader(checkpoint)
    options = checkpoint.options | ({"use_safetensors": True} if safetensors_only else {})
    if {quantization, stored_quantization(checkpoint)} & {*BITSANDBYTES}:
        import_bitsandbytes()  # before transformers does
    options["config"] = copy.deepcopy(checkpoint.stock_config)
    if quantizing := quantization != "none" and stored == "none":
        options["quantization_config"] = quantization_config(quantization)
    # Weights are quantized from their stored type, as they are when a model is logged.
    first = checkpoint.dtype if quantizing and for_packing else dtype
    places = {"": min(devices)} if len(devices) == 1 and "disk" not in devices else device_map

    def read(kind: Any = None, source: object = checkpoint.folder, **more: object) -> _Read:
        folder = tempfile.mkdtemp(prefix="stoker-offload-") if "disk" in devices else None
        model, report = (kind or checkpoint.auto_class(head)).from_pretrained(
            source,
            dtype=first if first == "auto" else getattr(torch, first),
            device_map={name: _index(device) for name, device in places.items()},
            offload_folder=folder,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are in the report, and refused
            use_kernels=False,  # they would be fetched from the Hub
            **options | more,
        )
        if folder:
            weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
        return model, report

    with building, checkpoint.reading("weights"), memory_errors(), _own_report(), refining_int8():
        if stored in EXPANDABLE:
            plain = getattr(torch, checkpoint.dtype if dtype == "auto" else dtype)
            twin = build_meta_model(checkpoint, head, plain)
            model, report = _without_matrices(read, checkpoint, twin, quantization == "none")
        elif stored != "none" and quantizes_experts(checkpoint):
            with _replacing_modules(partial(_hold_experts, stored)):
                model, report = read()
        elif stored == "none" and (quantizing or for_packing):
            with _trimming_heap() if quantizing else nullcontext():
                model, report = _without_copying_experts(read, checkpoint) or read()
        else:
            model, report = read()
        _refuse_gaps(model, report, head)
        read_remainders(model, checkpoint.folder)
        if stored in BITSANDBYTES and dtype != "auto":
            _convert_the_rest(model, getattr(torch, checkpoint.dtype), getattr(torch, dtype))
        for name, experts in hold_experts(model).items() if quantizing else ():
            quantize_experts(experts, quantization, _device_of(name, device_map))
            setattr(model.config.quantization_config, EXPERTS_TOO, True)
        if first != dtype:
            _convert_the_rest(model, getattr(torch, first), getattr(torch, dtype))
            wanted = dict(build_meta_model(checkpoint, head, getattr(torch, dtype)).named_buffers())
            for name, buffer in model.named_buffers():
                buffer.data = buffer.to(wanted.get(name, buffer).dtype)
    return model.eval().requires_grad_(False)


def _without_matrices(
    read: Callable[..., _Read], checkpoint: Checkpoint, twin: PreTrainedModel, expands: bool
) -> _Read:
    """transformers reads the rest as a plain checkpoint. `twin` is the model on the meta device."""
    found = StoredWeights(checkpoint, twin, matrices_of(twin), expands=expands)
    for config in (twin.config, twin.config.get_text_config()):
        vars(config).pop("quantization_config", None)

    def set_aside(parent: nn.Module, name: str, child: nn.Module) -> nn.Module | None:
        if type(parent) is not type(twin):  # only the model knows its modules' whole names
            return None
        for path, module in list(child.named_modules())[1:]:
            if (own := found.stand_in(f"{name}.{path}", module)) is not None:
                child.set_submodule(path, own)
        return found.stand_in(name, child)

    with _replacing_modules(set_aside):
        return read(type(twin), None, config=twin.config, state_dict=found.the_rest(twin.dtype))


def _without_copying_experts(read: Callable[[], _Read], checkpoint: Checkpoint) -> _Read | None:
    """`from_pretrained` would join each layer's in a copy on its device. Here they stay views of
    the mapped checkpoint. None if only transformers knows how they are stored."""
    with _replacing_modules(partial(_hold_experts, "none")):
        model, report = read()
    if (found := _find_sources(model, checkpoint.tensors())) is None:
        return None
    prefix = f"{model.base_model_prefix}."
    found = {name.removeprefix(prefix) for name in found}
    unused = [key for key in report["unexpected_keys"] if key.removeprefix(prefix) not in found]
    return model, {**report, "unexpected_keys": unused}


def _trimming_heap() -> AbstractContextManager[object]:
    """While weights are quantized. Their codes come to lie between the holes that their wider
    copies leave, and those would grow to twice the size of the codes."""
    untrimmed = 0

    def trim(module: nn.Module, name: str, weight: Tensor) -> None:
        nonlocal untrimmed
        untrimmed += weight.nbytes if weight.is_cpu else 0
        if untrimmed >= _BETWEEN_TRIMS:
            untrimmed = 0
            trim_heap()

    return register_module_parameter_registration_hook(trim)


def _convert_the_rest(model: PreTrainedModel, stored: torch.dtype, wanted: torch.dtype) -> None:
    """transformers leaves the other weights of a quantized checkpoint in their stored type."""
    formats = WeightFormats(model)
    for name, weight in model.named_parameters():
        if type(weight) is torch.nn.Parameter and weight.dtype == stored:
            weight.data = weight.data.to(formats.dtype(name, wanted))


def undo_rounding(model: PreTrainedModel, checkpoint: Checkpoint) -> None:
    """For arithmetic in float32, of the few tensors that are stored in another type than most."""
    weights, usual = dict(model.named_parameters()), {getattr(torch, checkpoint.dtype)}
    odd = {k: t for k, t in checkpoint.tensors().items() if t.dtype in FLOATS.keys() - usual}
    for key, place in compat.destinations(model, odd, weights):
        weight = weights[place.name]
        if not place.steps and weight.dtype in usual and weight.shape == odd[key].shape:
            weight.data = odd[key].float()


def _index(device: str) -> str | int:
    return int(device.removeprefix("cuda:")) if device.startswith("cuda:") else device


@contextmanager
def _own_report() -> Iterator[None]:
    """transformers' report says that missing weights were initialised; we refuse them instead."""
    logger = transformers.logging.get_logger("transformers.modeling_utils")

    def keep(record: LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def _refuse_gaps(model: PreTrainedModel, report: dict[str, Any], head: Head) -> None:
    name = type(model).__name__
    # Only training masks frames of audio, and older checkpoints do not have that vector.
    missing = {key for key in report["missing_keys"] if not key.endswith("masked_spec_embed")}
    if head.body_only and any(key.startswith("pooler.") for key in missing):
        missing = {key for key in missing if not key.startswith("pooler.")}
        model.pooler = None  # embeddings never read it
    misshapen = {entry[0] for entry in report["mismatched_keys"]}
    for keys, fault in ((missing, "are missing"), (misshapen, "have the wrong shape")):
        if keys:
            raise CheckpointError(
                f"These weights of {name} {fault} in the checkpoint: {_some(keys)}. It is "
                "incomplete, or was not trained for this task."
            )
    if unused := _find_unexpected_keys(report["unexpected_keys"], model, head):
        raise CheckpointError(
            f"The checkpoint has tensors that {name} does not use: {_some(unused)}. Without them "
            "its answers may be wrong. Check that config.json describes these weights, with their "
            "layers and quantization. If they are not needed, open the checkpoint with "
            "transformers and log the (model, tokenizer) pair."
        )


def _some(keys: set[str]) -> str:
    return ", ".join(sorted(keys)[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")


@contextmanager
def _replacing_modules(
    other: Callable[[nn.Module, str, nn.Module], nn.Module | None],
) -> Iterator[None]:
    """In a model that this thread builds meanwhile, as each is given to its parent."""
    builder = threading.current_thread()

    def hook(parent: nn.Module, name: str, module: nn.Module | None) -> nn.Module | None:
        ours = threading.current_thread() is builder
        return other(parent, name, module) if ours and module is not None else None

    with register_module_module_registration_hook(hook):  # type: ignore[arg-type]
        yield


def _hold_experts(stored_as: str, _: nn.Module, name: str, module: nn.Module) -> nn.Module | None:
    """They have no place for their matrices, or have places for them in the quantization that they
    are `stored_as`."""
    if not expert_matrices(module):
        return None
    held = HeldExperts(module)
    held.sources = {}
    if stored_as != "none":
        held.make_room(stored_as, "meta")
    return held


def _find_sources(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> set[str] | None:
    """Shows the experts that were set aside where they are among the checkpoint's `tensors`.
    Returns the names that those would have had, or None if some are not stored in a plain way."""
    held = held_experts(model)
    wanted = {f"{name}.{own}": (each, own) for name, each in held.items() for own in each.shapes}
    if not wanted:
        return set()
    found: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    steps = {}
    for key, place in compat.destinations(model, tensors, wanted):
        found[place.name][place.part].append(tensors[key])
        steps[place.name] = place.steps
    for name, (each, own) in wanted.items():
        parts = [found[name][part] for part in sorted(found[name])]
        if not parts or not (sources := _by_expert(parts, steps[name], each, each.shapes[own])):
            return None
        each.sources[own] = sources
    return set(wanted)


def _by_expert(
    parts: list[list[Tensor]], steps: tuple[str, ...], held: HeldExperts, shape: torch.Size
) -> list[tuple[Tensor, ...]]:
    count, rows, columns = shape
    shapes = {tensor.shape for part in parts for tensor in part}
    if any(tensor.dtype not in FLOATS for part in parts for tensor in part):
        return []
    if steps == ("stack", "join")[: len(parts)] and not (held.transposed or held.interleaved):
        apart = shapes == {(rows / len(parts), columns)} and {*map(len, parts)} == {count}
        return list(zip(*parts, strict=True)) if apart else []
    if steps == () and shapes == {shape}:
        return [(one,) for one in parts[0][0]]
    if steps == ("orient",) and shapes in ({shape}, {(count, columns, rows)}):
        return [(one if shapes == {shape} else one.T,) for one in parts[0][0]]
    return []


# Tables that the model now computes, scales for a quantized KV cache, which ours is not, and the
# vector with which training masks frames of audio.
_RECOMPUTED = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|cos_cached|sin_cached|masked_bias|causal_mask"
    r"|_float_tensor|(attn|attention|crossattention)\.bias|embed_positions\.weights?"
    r"|(k|v|kv|q|prob)_scale|masked_spec_embed)$"
)
# Modules beside the model that only training, drafting or other kinds of input use.
_BESIDE = re.compile(
    r"pooler|cls|lm_head|lm_predictions|mask_predictions|predictions|sop_classifier|lm_loss"
    r"|vocab_(transform|layer_norm|projector)|(discriminator|generator)_\w+|(v|value)_head"
    r"|multiple_choice_head|mtp\w*|medusa_head|visual|\w*(vision|audio|image|multi_modal)\w*"
)
_NEXT_SENTENCE = "cls.seq_relationship."  # pretraining's other head, inside that for masks


def _find_unexpected_keys(names: Iterable[str], model: PreTrainedModel, head: Head) -> set[str]:
    """Of those that `from_pretrained` found no place for. Most mean that the model is not the one
    that was trained: the scales of an unknown quantization, or layers beyond the config's count."""
    prefix, config = f"{model.base_model_prefix}.", model.config.get_text_config()
    own = {name for part in (model, model.base_model) for name, _ in part.named_children()}
    # An embedder runs the body of a checkpoint that has a head, or the encoder of a pair.
    declared = (model.config.architectures or [type(model).__name__])[0]
    runs_a_part = head.body_only and declared != type(model).__name__
    layers, drafting = (
        getattr(config, key, 0) or 0 for key in ("num_hidden_layers", "num_nextn_predict_layers")
    )
    drafts = tuple(f"layers.{layers + index}." for index in range(drafting))

    def harmless(name: str) -> bool:
        path = name.removeprefix(prefix)
        top = path.partition(".")[0]
        return bool(
            _RECOMPUTED.search(path)
            or path.startswith((*drafts, _NEXT_SENTENCE))
            or (top not in own and (runs_a_part or _BESIDE.fullmatch(top)))
        )

    return {name for name in names if not harmless(name)}
