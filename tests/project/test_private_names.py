"""Other libraries' private names are used in one module for each, where a test can miss them."""

import ast
import os
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers

import mlflow_stoker
from mlflow_stoker.devices.threads import openmp_entry_points
from mlflow_stoker.model_info import compat
from tests.support.engine import greedy, running
from tests.support.tiny import tiny_model

PACKAGE = Path(mlflow_stoker.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
OPTIONAL = {"_hf_hook", "_commit_hash", "_apply_post_expert_norm"}  # only some models have these
DOCUMENTED = {"_exit", "_fields", "_fields_", "_replace", "_asdict"}  # of the standard library


def private_names(source):
    """Those that it takes from something other than `self`, and does not define."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names = [str(getattr(node.args[1], "value", ""))]
        for name in names:
            private = name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED
            if private and not re.search(rf"(self\.|def ){name}\b", source):
                yield name


def test_only_the_compat_modules_use_them():
    found = {name: set(private_names(source)) for name, source in SOURCES.items()}
    assert {name: used for name, used in found.items() if used and "compat" not in name} == {}


@pytest.mark.parametrize(
    "name", sorted(set(private_names(SOURCES["model_info/compat.py"])) - OPTIONAL)
)
def test_transformers_still_has(name):
    model = tiny_model("mixtral")
    owners = (model, model.config, transformers.AutoModel, model.model.layers[0].mlp.experts)
    owners += (transformers.TextGenerationPipeline(model), transformers.GenerationConfig)
    assert any(hasattr(owner, name) for owner in (*owners, transformers.WhisperTokenizer))


def test_accelerate_still_marks_a_dispatched_model_with_hf_hook():
    from accelerate.hooks import ModelHook, add_hook_to_module

    assert not compat.is_dispatched(module := torch.nn.Linear(1, 1))
    assert compat.is_dispatched(add_hook_to_module(module, ModelHook()))


def test_torch_still_links_gomp_parallel():
    assert openmp_entry_points()


def test_the_compute_plane_never_takes_a_model_or_gives_a_result_as_any():
    plane = ("model_info", "loader", "layers", "runners", "backends", "engine")
    pattern = re.compile(r"def (?!json\b)[^)]*\) -> Any:|\b(model|module|block|output): Any\b")
    assert [n for n, text in SOURCES.items() if n.startswith(plane) and pattern.search(text)] == []


def test_loading_and_stepping_leave_the_process_as_it_was(tiny):
    def state():
        return dict(os.environ), list(warnings.filters), torch.get_num_threads()

    with running(tiny()):  # imports have their effects once
        pass
    before = state()
    with running(tiny(dtype="float16")) as scorer:
        greedy(scorer, [[5, 6]], 3)
        assert state() == before
