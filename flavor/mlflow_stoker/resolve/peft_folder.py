"""Merges a PEFT adapter into its base, so that the result is an ordinary checkpoint."""

import copy
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from ..errors import CheckpointError
from ..logs import logger, phase
from ..model_info import compat
from ..model_info.checkpoint import Checkpoint, Head, tuned_head
from ..model_info.meta_model import building
from ..model_info.processors import declared_for_audio
from . import files
from .lora_merge import with_current_names, write_merged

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
    if base.quantization_config:
        raise CheckpointError(
            "An adapter cannot be merged exactly into a quantized base. Point "
            f"`base_model_name_or_path` in {files.ADAPTER_CONFIG} at the unquantized model, and "
            "set `quantization` when you log it."
        )
    own_config = adapter.json("config.json") is not None  # it names a classifier's labels
    config = copy.deepcopy((adapter if own_config else base).config)
    head = _head(adapter, base)
    auto = base.auto_class(head) if head else getattr(transformers, base.architecture, None)
    auto = auto or base.auto_class(Head.GENERATE)
    stored = getattr(torch, "float32" if dtype == "auto" else dtype)
    _copy_small_files(adapter, base, head, target, config_only)
    if config_only:
        if head not in (None, Head.GENERATE) and (built := compat.class_for(auto, config)):
            config.architectures = [built.__name__]
        config.dtype = stored
        config.save_pretrained(target)
        return
    with phase("Merging the adapter"), building, adapter.reading("adapter"):
        write_merged(lambda: _attach(adapter, base, auto, config), target, stored)


def _head(adapter: Checkpoint, base: Checkpoint) -> Head | None:
    """None stands for the base's own."""
    if "Pooling" in files.modules(adapter).values():
        return Head.EMBED
    config = read_config(adapter)
    trained = (config.get("auto_mapping") or {}).get("base_model_class", "")
    head = HEADS.get(config.get("task_type") or "") or tuned_head(trained)
    # PEFT has no task for audio or images, so some who train those name the nearest one for text.
    writes = head is Head.GENERATE and base.config.is_encoder_decoder
    if trained.endswith("ForCTC") or (writes and declared_for_audio(base)):
        return Head.TRANSCRIBE
    if head is not Head.CLASSIFY or compat.class_for(base.auto_class(head), base.config):
        return head
    sees = compat.class_for(base.auto_class(Head.CLASSIFY_IMAGE), base.config)
    return Head.CLASSIFY_IMAGE if sees else head


def _copy_small_files(
    adapter: Checkpoint, base: Checkpoint, head: Head | None, target: Path, config_only: bool
) -> None:
    """The adapter's files are used in place of the base's."""
    theirs, own = (
        files.small_files(
            files.listing(c.folder), config_only=config_only, code=c.trust_remote_code
        )
        for c in (base, adapter)
    )
    if files.matching(own, files.VOCABULARIES):
        theirs = [name for name in theirs if not files.matching([name], files.TOKENIZER)]
    unwanted = {*files.companions(base), *files.companions(adapter), files.ADAPTER_CONFIG}
    files.copy_files(base, [name for name in theirs if name not in unwanted], target)
    unwanted |= {"config.json", *files.matching(own, files.CARD)}  # the base's licence stays
    files.copy_files(adapter, [name for name in own if name not in unwanted], target)
    if adapter.json("modules.json"):
        files.copy_files(adapter, files.companions(adapter), target)
    elif head is None or files.companions_suit(base, head):
        files.copy_files(base, files.companions(base), target)


def _attach(adapter: Checkpoint, base: Checkpoint, auto: Any, config: Any) -> Any:
    try:
        import peft
    except ModuleNotFoundError:
        raise CheckpointError("Merging an adapter needs PEFT: pip install peft") from None
    if not files.matching(files.listing(adapter.folder), files.ADAPTER_WEIGHTS):
        raise CheckpointError(
            f"The adapter has no weights: {files.ADAPTER_WEIGHTS[0]} is missing. If it was merged "
            f"already, remove {files.ADAPTER_CONFIG}."
        )
    weights = peft.load_peft_weights(str(adapter.folder), device="cpu")
    rows = _rows(weights)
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
        folder = str(with_current_names(adapter, weights, model, Path(scratch)))
        rows = _rows(peft.load_peft_weights(folder, device="cpu"))
        if model.main_input_name == "input_ids" or model.config.is_encoder_decoder:
            _add_tokens(model, adapter, rows)
        peft_model = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        loaded = peft_model.load_adapter(folder, "default", torch_device="cpu")
    unset = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    unset = {key for key in unset - rows.keys() if not _UNREAD.search(key)}
    # PEFT saves copies that it never reads: of `modules_to_save`, and of a tied head's tokens.
    copies = {
        _plain(key).removesuffix(".default")
        for key in peft_model.state_dict()
        if ".original_module." in key or ".trainable_tokens_delta." in key
    }
    unused = {key for key in loaded.unexpected_keys if _plain(key) not in copies}
    if gaps := sorted({*unset, *loaded.missing_keys, *unused}):
        raise CheckpointError(
            f"The adapter and its base do not match at {', '.join(gaps[:5])}. Check "
            f"`base_model_name_or_path` and `task_type` in {files.ADAPTER_CONFIG}."
        )
    return peft_model


def _rows(weights: dict[str, torch.Tensor]) -> dict[str, int]:
    return {_plain(key): len(tensor) for key, tensor in weights.items() if tensor.ndim}


def _plain(key: str) -> str:
    """A weight's name in a model that has no adapter."""
    for wrapper in _WRAPPED:
        key = key.replace(wrapper, ".")
    return key.removeprefix("base_model.model.")


def _add_tokens(model: Any, adapter: Checkpoint, rows: dict[str, int]) -> None:
    """Give the base as many rows as the adapter has, or as PEFT does, as its tokenizer needs."""
    embeddings = model.get_input_embeddings()
    ends = (embeddings, model.get_output_embeddings())
    keys = [f"{name}.weight" for name, module in model.named_modules() if module in ends]
    if size := next((rows[key] for key in keys if key in rows), None):
        if size != embeddings.num_embeddings:
            model.resize_token_embeddings(size)
    elif files.matching(files.listing(adapter.folder), files.VOCABULARIES) and (
        (added := len(adapter.tokenizer) - embeddings.num_embeddings) > 0
    ):
        logger.warning(
            "The adapter's tokenizer adds %d tokens, and the adapter was saved without its "
            "embeddings. As in PEFT, the rows that it did not train start from the mean of the "
            "others. To keep the real ones, save it with `save_embedding_layers=True`.",
            added,
        )
        model.resize_token_embeddings(len(adapter.tokenizer))
