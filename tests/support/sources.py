"""What the tests of sources share."""

import json
import shutil
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import save_file

import mlflow_stoker as stoker
from mlflow_stoker.resolve import checksums
from mlflow_stoker.resolve.manifest import CHECKPOINT, MANIFEST, Manifest

TEXTS = ["Hello there", "a much longer row, " * 4]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_stored(model, name=None, **changes):
    """Changes a file, or else the manifest, and mends the checksums as whoever meant it would."""
    manifest = Manifest.read(folder := model / CHECKPOINT)
    if name:
        edit(folder / name, **changes)
    sizes = checksums.list_sizes(folder)
    del sizes[MANIFEST]
    manifest = replace(manifest, files=sizes, checksums=checksums.compute(folder, sizes))
    replace(manifest, **{} if name else changes).write(folder)


def as_format(model, version, **changes):
    """Leaves in the manifest only what a format before 4 had."""
    content = json.loads((path := model / CHECKPOINT / MANIFEST).read_text())
    known = ["task", "settings", "params", "source", "files", *["checksums"] * (version > 1)]
    path.write_text(
        json.dumps({k: content[k] for k in known} | changes | {"format_version": version})
    )


def answer(uri, prompt="Hello", **settings):
    with stoker.load_model(uri, **settings) as model:
        return model.predict(prompt, {"max_tokens": 8, "ignore_eos": True}).text[0]


def vectors(uri):
    with stoker.load_model(uri) as model:
        return np.stack(model.predict(TEXTS).embedding)


def write_embedder(encoder, folder):
    """CLS pooling, then Dense and Normalize, in folders that are not named as usual."""
    shutil.copytree(encoder, folder)
    kinds = {"": "Transformer", "pool": "Pooling", "head": "Dense", "norm": "Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(kinds.items())
    ]
    pooling = {"word_embedding_dimension": 64, "pooling_mode": "cls"}
    for name, content in {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": 128},
        "pool/config.json": pooling,
        "head/config.json": {"in_features": 64, "out_features": 16},
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    torch.manual_seed(0)
    dense = {"linear.weight": torch.randn(16, 64) / 8, "linear.bias": torch.randn(16) / 8}
    save_file(dense, folder / "head/model.safetensors")
    return folder
