"""What logging works out with transformers' modelling code, so that a load needs none of it.

It is data, in the folder `compiled` of a logged checkpoint. docs/format.md gives the format.
"""

import json
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from .checkpoint import FLOATS, FOLDER, SPEC, Checkpoint, Head
from .facts import ConfigFacts, Facts
from .meta_model import read_spec
from .sentence_config import MODES
from .spec import ModelSpec
from .stored_tokenizer import store_tokenizer

VERSION = 1  # of all that the folder holds. A release that has another ignores the folder
_LARGEST = 2**53
_POSITIVE = ("hidden", "context")


def write_spec(checkpoint: Checkpoint, head: Head) -> Path:
    """Returns the folder, which it makes."""
    (folder := checkpoint.path(FOLDER)).mkdir(exist_ok=True)
    # A processor goes by the class of its tokenizer, and by the arguments that it was made with.
    plain = head.modality == "text" and not checkpoint.is_image_text
    facts = Facts(
        ConfigFacts.of(checkpoint.config),
        checkpoint.is_dual_encoder,
        checkpoint.is_image_text,
        store_tokenizer(checkpoint.tokenizer, checkpoint.folder) if plain else None,
    )
    spec = TypeAdapter(ModelSpec).dump_python(read_spec(checkpoint, head), mode="json")
    spec["inputs"]["arguments"].sort()
    content = {
        "version": VERSION,
        "head": head.name,
        "spec": spec,
        "facts": TypeAdapter(Facts).dump_python(facts, mode="json"),
    }
    checkpoint.path(SPEC).write_text(json.dumps(content), encoding="utf-8")
    return folder


def find_compiled(folder: Path) -> Path | None:
    """The compiled folder of a checkpoint whose files have been checked, if it is of use."""
    content = Checkpoint(folder).json(SPEC)
    known = isinstance(content, dict) and content.get("version") == VERSION
    return folder / FOLDER if known else None


def is_compiled_for(checkpoint: Checkpoint, head: Head) -> bool:
    """Whether it was logged with this head. A load may ask for another."""
    return bool(checkpoint.compiled) and checkpoint.json(SPEC).get("head") == head.name


def spec_of(checkpoint: Checkpoint, head: Head) -> ModelSpec:
    if not is_compiled_for(checkpoint, head):
        return read_spec(checkpoint, head)
    with checkpoint.reading(SPEC):
        spec = TypeAdapter(ModelSpec).validate_python(checkpoint.json(SPEC)["spec"])
        for name in _out_of_range(spec) if spec.footprint.units else ["units"]:
            raise ValueError(f"`{name}` is out of range. Log the model again")
    return spec


def _out_of_range(value: Any, name: str = "") -> Iterator[str]:
    if is_dataclass(value):
        for field, each in vars(value).items():
            yield from _out_of_range(each, field)
    elif isinstance(value, tuple) and value:
        for each in value:
            yield from _out_of_range(each, name)
    elif isinstance(value, int | float):
        least = -_LARGEST if name == "pad_token" else int(name in _POSITIVE)
        yield from () if least <= value <= _LARGEST else (name,)
    elif known := {"dtype": FLOATS.values(), "modes": (*MODES.values(), "sum")}.get(name):
        yield from () if value in known else (name,)
