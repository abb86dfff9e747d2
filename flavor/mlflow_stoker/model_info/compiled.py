"""What logging works out with transformers' modelling code, so that a load needs none of it.

It is data, in the folder `compiled` of a logged checkpoint. docs/format.md gives the format.
"""

import json
from pathlib import Path

from pydantic import TypeAdapter

from .checkpoint import Checkpoint, Head
from .meta_model import read_spec
from .spec import ModelSpec

VERSION = 1  # of all that the folder holds. A release that has another ignores the folder
FOLDER = "compiled"
SPEC = f"{FOLDER}/spec.json"


def write_spec(checkpoint: Checkpoint, head: Head) -> Path:
    """Returns the folder, which it makes."""
    spec = TypeAdapter(ModelSpec).dump_python(read_spec(checkpoint, head), mode="json")
    (folder := checkpoint.path(FOLDER)).mkdir(exist_ok=True)
    content = {"version": VERSION, "head": head.name, "spec": spec}
    checkpoint.path(SPEC).write_text(json.dumps(content), encoding="utf-8")
    return folder


def find_compiled(folder: Path) -> Path | None:
    """The compiled folder of a checkpoint whose files have been checked, if it is of use."""
    checkpoint = Checkpoint(folder)
    with checkpoint.reading(SPEC):
        return folder / FOLDER if checkpoint.json(SPEC).get("version") == VERSION else None
