"""Merges a LoRA adapter into its base, from PEFT's files or in memory, and proves that no answer
changed."""

import copy
import inspect
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..devices.memory import release_unused
from ..errors import CheckpointError
from ..logs import logger, phase
from ..model_info import compat
from ..model_info.checkpoint import (
    IMAGE_TEXT,
    Checkpoint,
    Head,
    classes_for,
    is_generating,
    tuned_head,
)
from ..model_info.lora import CONFIG, WEIGHTS, by_pattern, current_names
from ..model_info.meta_model import build_meta_model, building
from ..model_info.processors import audio_processor, declared_for_audio
from ..model_info.vision import largest
from . import files

HEADS: dict[str, Head] = {
    "CAUSAL_LM": Head.GENERATE,
    "SEQ_2_SEQ_LM": Head.GENERATE,
    "SEQ_CLS": Head.CLASSIFY,
    "TOKEN_CLS": Head.TOKEN_CLASSIFY,
    "QUESTION_ANS": Head.ANSWER,
    "FEATURE_EXTRACTION": Head.EMBED,
}
# Where PEFT puts a module's own weight, by the way in which it wrapped the module.
_WRAPPED = (".token_adapter.base_layer.", ".base_layer.", ".original_module.", ".modules_to_save.")
_UNREAD = re.compile(r"^pooler\.|masked_spec_embed$")  # only training would miss these
_WRAPPER = "base_model.model."
# A module's name, and what PEFT adds to it in the name of a weight.
_KEY = re.compile(r"(.+?)\.((?:lora_|base_layer\.|token_adapter\.).*|[^.]+)$")


def read_config(adapter: Checkpoint) -> dict[str, Any]:
    config = adapter.json(files.ADAPTER_CONFIG)
    if (kind := config.get("peft_type")) != "LORA":
        raise CheckpointError(
            f"The adapter's type is {kind}, and only LORA is merged here. If PEFT can merge it, "
            "log the result of `merge_and_unload()`."
        )
    if (task := config.get("task_type")) and task not in HEADS:
        raise CheckpointError(f"The adapter's task is {task}. These work: {', '.join(HEADS)}.")
    if config.get("megatron_config"):  # PEFT would import whatever module `megatron_core` names
        raise CheckpointError(
            "An adapter with a `megatron_config` is not supported. Log the result of "
            "`merge_and_unload()`."
        )
    return config


def merge(
    adapter: Checkpoint, base: Checkpoint, target: Path, dtype: str, *, config_only: bool
) -> None:
    """Write the merged checkpoint. It is float32 unless `dtype` says otherwise, because rounding
    to 16 bits loses much of a small update."""
    import transformers

    if base.quantization_config:
        raise CheckpointError(
            "An adapter cannot be merged exactly into a quantized base. Point "
            f"`base_model_name_or_path` in {files.ADAPTER_CONFIG} at the unquantized model, and "
            "set `quantization` when you log it."
        )
    own_config = adapter.json("config.json") is not None  # it names a classifier's labels
    config = copy.deepcopy((adapter if own_config else base).stock_config)
    head = _choose_head(adapter, base)
    auto = base.auto_class(head) if head else getattr(transformers, base.architecture, None)
    auto = auto or base.auto_class(Head.GENERATE)
    stored = getattr(torch, "float32" if dtype == "auto" else dtype)
    _copy_small_files(adapter, base, head, target, config_only)
    if config_only:
        if head not in (None, Head.GENERATE) and (built := compat.class_for(auto, config)):
            config.architectures = [built.__name__]
        if _unties(adapter, base, head):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        config.dtype = stored
        config.save_pretrained(target)
        return
    with phase("Merging the adapter"), building, adapter.reading("adapter"):
        write_merged(lambda: _attach(adapter, base, auto, config), target, stored)


def _unties(adapter: Checkpoint, base: Checkpoint, head: Head | None) -> bool:
    """Whether it trains a generator's table of tokens or its head, which then differ."""
    own = read_config(adapter)
    generates = head is Head.GENERATE or (head is None and is_generating(base.architecture))
    if own.get("ensure_weight_tying") or not generates:
        return False
    model = build_meta_model(base, Head.GENERATE, torch.float32)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    targets = own.get("target_modules") or []
    patterns = [targets] if isinstance(targets, str) else [*map(re.escape, targets)]
    patterns += map(re.escape, own.get("modules_to_save") or [])
    names = (name for name, module in model.named_modules() if module in ends)
    return any(by_pattern(dict.fromkeys(patterns, 1), name, 0) for name in names)


def _choose_head(adapter: Checkpoint, base: Checkpoint) -> Head | None:
    """None stands for the base's own."""
    if "Pooling" in files.read_modules(adapter).values():
        return Head.EMBED
    config = read_config(adapter)
    trained = (config.get("auto_mapping") or {}).get("base_model_class", "")
    head = HEADS.get(config.get("task_type") or "") or tuned_head(trained)
    # PEFT has no task for audio or images, so some who train those name the nearest one for text.
    writes = head is Head.GENERATE and base.config.is_encoder_decoder
    if trained.endswith("ForCTC") or (writes and declared_for_audio(base)):
        return Head.TRANSCRIBE
    if head is not Head.CLASSIFY or compat.class_for(base.auto_class(head), base.stock_config):
        return head
    sees = compat.class_for(base.auto_class(Head.CLASSIFY_IMAGE), base.stock_config)
    return Head.CLASSIFY_IMAGE if sees else head


def _copy_small_files(
    adapter: Checkpoint, base: Checkpoint, head: Head | None, target: Path, config_only: bool
) -> None:
    """The adapter's files are used in place of the base's."""
    theirs, own = (
        files.list_small_files(files.list_files(c.folder), config_only, code=c.trust_remote_code)
        for c in (base, adapter)
    )
    if files.select(own, files.VOCABULARIES):
        theirs = [name for name in theirs if not files.select([name], files.TOKENIZER)]
    unwanted = {*files.list_companions(base), *files.list_companions(adapter), files.ADAPTER_CONFIG}
    files.copy_files(base, [name for name in theirs if name not in unwanted], target)
    unwanted |= {"config.json", *files.select(own, files.CARD)}  # the base's licence stays
    files.copy_files(adapter, [name for name in own if name not in unwanted], target)
    if adapter.json("modules.json"):
        files.copy_files(adapter, files.list_companions(adapter), target)
    elif head is None or files.companions_suit(base, head):
        files.copy_files(base, files.list_companions(base), target)


def _attach(adapter: Checkpoint, base: Checkpoint, auto: Any, config: Any) -> Any:
    import transformers

    try:
        import peft
    except ModuleNotFoundError:
        raise CheckpointError("Merging an adapter needs PEFT: pip install peft") from None
    if not files.select(files.list_files(adapter.folder), files.ADAPTER_WEIGHTS):
        raise CheckpointError(
            f"The adapter has no weights: {files.ADAPTER_WEIGHTS[0]} is missing. If it was merged "
            f"already, remove {files.ADAPTER_CONFIG}."
        )
    weights = peft.load_peft_weights(str(adapter.folder), device="cpu")
    rows = _count_rows(weights)
    for key in ("score.weight", "classifier.weight", "classifier.out_proj.weight"):
        if key in rows and rows[key] != config.num_labels:
            config.num_labels = rows[key]
    if adapter.json("config.json") and hasattr(base.config, "vocab_size"):
        config.vocab_size = base.config.vocab_size  # it grows below, once the base is read
    if auto is transformers.AutoModelForCTC:  # its letters are the adapter's own
        config.vocab_size = rows.get("lm_head.weight", config.vocab_size)
    with base.reading("base model"):
        model, report = auto.from_pretrained(
            base.folder,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are in the report, and refused below
            key_mapping={r"\.base_layer\.": "."},  # as `mlflow.transformers` stores a base
            **base.options,
        )
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        folder = str(rename_layers(adapter, weights, model, Path(scratch)))
        rows = _count_rows(peft.load_peft_weights(folder, device="cpu"))
        if model.main_input_name == "input_ids" or model.config.is_encoder_decoder:
            _add_tokens(model, adapter, rows)
        peft_model = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        loaded = peft_model.load_adapter(folder, "default", torch_device="cpu")
    unset = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    unset = {key for key in unset - rows.keys() if not _UNREAD.search(key)}
    # PEFT saves copies that it never reads: of `modules_to_save`, and of a tied head's tokens.
    copies = {
        _unwrap_key(key).removesuffix(".default")
        for key in peft_model.state_dict()
        if ".original_module." in key or ".trainable_tokens_delta." in key
    }
    unused = {key for key in loaded.unexpected_keys if _unwrap_key(key) not in copies}
    if gaps := sorted({*unset, *loaded.missing_keys, *unused}):
        raise CheckpointError(
            f"The adapter and its base do not match at {', '.join(gaps[:5])}. Check "
            f"`base_model_name_or_path` and `task_type` in {files.ADAPTER_CONFIG}."
        )
    return peft_model


def _count_rows(weights: dict[str, torch.Tensor]) -> dict[str, int]:
    return {_unwrap_key(key): len(tensor) for key, tensor in weights.items() if tensor.ndim}


def _unwrap_key(key: str) -> str:
    """A weight's name in a model that has no adapter."""
    for wrapper in _WRAPPED:
        key = key.replace(wrapper, ".")
    return key.removeprefix(_WRAPPER)


def _add_tokens(model: Any, adapter: Checkpoint, rows: dict[str, int]) -> None:
    """Give the base as many rows as the adapter has, or as PEFT does, as its tokenizer needs."""
    embeddings = model.get_input_embeddings()
    ends = (embeddings, model.get_output_embeddings())
    keys = [f"{name}.weight" for name, module in model.named_modules() if module in ends]
    if size := next((rows[key] for key in keys if key in rows), None):
        if size != embeddings.num_embeddings:
            model.resize_token_embeddings(size)
    elif files.has_vocabulary(adapter) and (
        (added := len(adapter.tokenizer) - embeddings.num_embeddings) > 0
    ):
        logger.warning(
            "The adapter's tokenizer adds %d tokens, and the adapter was saved without its "
            "embeddings. As in PEFT, the rows that it did not train start from the mean of the "
            "others. To keep the real ones, save it with `save_embedding_layers=True`.",
            added,
        )
        model.resize_token_embeddings(len(adapter.tokenizer))


def has_adapter(model: Any) -> bool:
    """PEFT wraps a model, and transformers puts PEFT's layers inside one."""
    return isinstance(model, torch.nn.Module) and bool(getattr(model, "peft_config", None))


def unwrap_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def rename_layers(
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
    import transformers

    model = build().eval()
    inputs = _make_probe(unwrap_model(model), Checkpoint(target))
    expected = _run_probe(unwrap_model(model), inputs)
    model = _merge(model)
    _require_same(expected, _run_probe(model, inputs))

    kept = target / "generation_config.json"
    content = kept.read_bytes() if kept.is_file() else None
    if model.can_generate():  # it would be checked more strictly than at load
        model.generation_config = transformers.GenerationConfig()
    # The original format would undo `key_mapping`.
    model.to(dtype).save_pretrained(target, save_original_format=False)
    kept.unlink(missing_ok=True)
    if content is not None:
        kept.write_bytes(content)
    kind = type(model)
    del model
    release_unused()
    if dtype == torch.float32:  # reading ties weights again, by rules that differ between families
        _require_same(expected, _run_probe(kind.from_pretrained(target, dtype=dtype), inputs))
        release_unused()


def _make_probe(model: Any, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """One input of each kind that the model cannot do without."""
    taken, noise = inspect.signature(model.forward).parameters, torch.Generator().manual_seed(0)
    inputs: dict[str, torch.Tensor] = {}
    if model.main_input_name in ("input_features", "input_values"):
        rate = (extractor := audio_processor(checkpoint)).sampling_rate
        waveform = torch.randn(rate, generator=noise).numpy()
        inputs |= extractor(waveform, sampling_rate=rate, return_tensors="pt")
    elif "input_ids" in taken:
        inputs["input_ids"] = _probe_tokens(model)
    if (
        "pixel_values" in taken
        and model.config.model_type not in classes_for(IMAGE_TEXT)
        and not model.can_generate()
    ):
        tower = getattr(model.config, "vision_config", model.config)
        side = largest(getattr(tower, "image_size", 224))
        channels = getattr(tower, "num_channels", 3)
        inputs["pixel_values"] = torch.randn(1, channels, side, side, generator=noise)
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = _probe_tokens(model)
    return inputs


def _probe_tokens(model: Any) -> torch.Tensor:
    """From both ends of the vocabulary, since added ones come last."""
    size = model.config.get_text_config().vocab_size
    ids = torch.tensor([[*range(3, 11), *range(size - 4, size)]])
    if isinstance(end := getattr(model.config, "eos_token_id", None), int) and end < size:
        ids[0, 7] = end  # where BART's classifier reads its answer
    return ids


@torch.no_grad()
def _run_probe(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**{name: ids.to(model.device) for name, ids in inputs.items()})[0].cpu()


def _require_same(expected: torch.Tensor, found: torch.Tensor) -> None:
    tolerance = 1e-3 * expected.abs().max()
    if found.shape != expected.shape or not (found - expected).abs().max() <= tolerance:
        raise CheckpointError(
            "Merging this adapter changes the model's answers, so it cannot be served as one "
            "checkpoint. Train it as a plain LoRA."
        )


def _merge(model: Any) -> Any:
    plain = unwrap_model(model)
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
