"""Writes a checkpoint as a logged model holds it: in safetensors, and with no spare file."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from ..devices.memory import release_unused
from ..errors import CheckpointError
from ..logs import phase
from ..model_info.checkpoint import WEIGHTS, Checkpoint, Head, Kind
from ..model_info.quantization.prequantized import require_reader
from ..model_info.quantization.rounding import write_remainders
from ..model_info.stored_tokenizer import probe_tokenizer
from . import files


def store_checkpoint(source: Checkpoint, head: Head, quantization: str, target: Path) -> Checkpoint:
    """Safetensors are copied unread. Only quantizing, or converting a pickle, loads a model."""
    require_reader(source)
    weights = files.list_weights(source)
    if not weights:
        raise CheckpointError(
            f"The checkpoint has no weights: {files.list_weight_entries(source)[0]} is missing."
        )
    source.tensors()  # refuses a missing or truncated file, by name
    _refuse_code_from_elsewhere(source)
    small = files.list_small_files(files.list_files(source.folder))
    small += files.list_own_code(source) if source.trust_remote_code else []
    later = files.list_spare_vocabularies(small)
    files.copy_files(source, [name for name in small if name not in later], target)
    if head.has_tokenizer:
        _complete_tokenizer(source, later, target)

    quantize = quantization != "none" and not source.quantization_config
    if quantize or files.PICKLED in weights[0]:
        with phase(f"Quantizing to {quantization}" if quantize else "Converting to safetensors"):
            _rewrite(source, head, quantization, target)
    else:
        files.copy_files(source, weights, target)
    for name in files.list_companions(source):
        if name.endswith(files.PICKLED):
            (target / name).parent.mkdir(exist_ok=True)
            with source.reading(name):
                tensors = read_pickle(source.path(name))
            save_file(tensors, (target / name).with_name(WEIGHTS))
        else:
            files.copy_files(source, [name], target)
    return Checkpoint(target, trust_remote_code=source.trust_remote_code)


def read_pickle(path: Path) -> dict[str, torch.Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True)


def _complete_tokenizer(source: Checkpoint, vocabularies: list[str], target: Path) -> None:
    """Store the first of these that reads back as the source's tokenizer: the files as they are,
    transformers' own tokenizer.json, or that with the spare `vocabularies`."""
    expected = probe_tokenizer(source.tokenizer)

    def same() -> bool:
        stored = Checkpoint(target, trust_remote_code=source.trust_remote_code)
        try:
            return probe_tokenizer(stored.tokenizer) == expected
        except CheckpointError:
            return False

    declared = source.json("tokenizer_config.json") or {}
    versions = [n for n in declared.get("fast_tokenizer_files") or () if source.path(n).is_file()]
    files.copy_files(source, versions, target)
    if (target / "tokenizer.json").is_file() and same():
        return
    before = set(files.list_files(target))
    source.tokenizer.save_pretrained(target)
    for name in files.select(set(files.list_files(target)) - before, files.NEED_A_LIBRARY):
        (target / name).unlink()
    if same():
        return
    files.copy_files(source, vocabularies, target)
    if not same():
        raise CheckpointError(
            f"{type(source.tokenizer).__name__} does not read back as it was saved, so a logged "
            "model would tokenize differently. Use a checkpoint that has a tokenizer.json."
        )


def _rewrite(source: Checkpoint, head: Head, quantization: str, target: Path) -> None:
    from ..loader.weights import from_pretrained  # it imports transformers' modelling code

    model = from_pretrained(source, head, {"": "cpu"}, "auto", quantization)
    # It would be checked more strictly than at load, and the source's own is already in place.
    model.generation_config = type(source.generation_config)()
    model.save_pretrained(target)
    write_remainders(model, target)
    del model
    (target / "generation_config.json").unlink(missing_ok=True)
    if source.kind(head) is not Kind.ENCODER:
        source.generation_config.to_json_file(target / "generation_config.json")
    release_unused()


def _refuse_code_from_elsewhere(source: Checkpoint) -> None:
    elsewhere = [name for name in files.list_own_classes(source) if "--" in name]
    if source.trust_remote_code and elsewhere:
        raise CheckpointError(
            f"The checkpoint's code is in another repository ({elsewhere[0]}), and a logged model "
            "may not need the network. Copy that code into a folder with the checkpoint, and "
            "point `auto_map` at it, in config.json and tokenizer_config.json."
        )
