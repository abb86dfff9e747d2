"""The fixtures that earlier releases wrote."""

import json
import tarfile
from pathlib import Path


def unpack(name, folder):
    with tarfile.open(Path(__file__).parents[1] / f"stored/{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def read(path):
    return json.loads(path.read_bytes())
