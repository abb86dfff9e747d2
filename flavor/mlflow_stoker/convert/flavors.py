"""Opens a model of `mlflow.transformers` or `mlflow.sentence_transformers` as a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..model_info.checkpoint import Checkpoint, Head
from ..resolve import hub
from ..resolve.in_memory import PREPARERS, add_companions, head_of
from ..resolve.logged import LoggedModel
from ..resolve.source import Source, origin_of
from ..tasks.unsupported import our_name
from .interface import SENTENCES, OldInterface


def from_sentence_flavor(logged: LoggedModel) -> Source:
    pyfunc = logged.flavors["python_function"]
    folder, task = logged.fetch(pyfunc["data"]), (pyfunc.get("config") or {}).get("task")
    name = logged.flavors["sentence_transformers"].get("source_model_name") or ""
    old = OldInterface(SENTENCES, task, name, _signature(logged))
    return Source(folder, origin_of(_label(name) or "model", None, folder), task, old=old)


def from_transformers_flavor(
    logged: LoggedModel, target: Path, config_only: bool, code: bool, head: Head | None
) -> Source:
    flavor = logged.flavors["transformers"]
    name, commit = flavor.get("source_model_name") or "", flavor.get("source_model_revision")
    task = flavor.get("inference_task") or our_name(flavor["task"])
    if (tokenizer := flavor.get("tokenizer_name") or name) != name:
        raise CheckpointError(
            f"This model refers to {name} for its weights and to {tokenizer} for its tokenizer. "
            "Load it with `mlflow.transformers.load_model`, and log that pipeline."
        )
    dtype = (flavor.get("torch_dtype") or "").removeprefix("torch.")
    settings = {"dtype": dtype} if dtype.endswith("16") else {}
    head, stored = head or head_of(task), flavor.get("model_binary")
    weights = logged.fetch(stored) if stored else None
    # A model that was logged as a reference to the Hub stores no tokenizer.
    parts = [logged.fetch("components")] if stored or "local_base_model_path" in flavor else []
    opened = Source(target, {}, task, settings, old=_interface(logged, name, parts))
    parts = [part / name for part in parts for name in PREPARERS if (part / name).is_dir()]
    if adapter := flavor.get("peft_adaptor"):
        base = str(weights) if weights else flavor.get("local_base_model_path") or name
        _link([logged.fetch(adapter), *parts], target)
        if weights and name and head is Head.EMBED:  # a base that is stored here has no modules
            opened = replace(opened, unknown_pooling=add_companions(name, commit, target, head))
        return replace(opened, origin=origin_of(_label(name), None, target), base=(base, commit))
    if weights is None:
        commit = hub.fetch(name, commit, target, config_only=config_only, code=code, head=head)
    else:
        _link([weights, *parts], target)
        if name and not (target / "modules.json").exists():
            opened = replace(opened, unknown_pooling=add_companions(name, commit, target, head))
    return replace(opened, origin=origin_of(_label(name), commit, target))


def _interface(logged: LoggedModel, name: str, components: list[Path]) -> OldInterface:
    flavor = logged.flavors["transformers"]
    config = logged.flavors.get("python_function", {}).get("config")
    for folder in components:  # where early releases of MLflow kept it
        config = Checkpoint(folder).json("inference_config.txt") or config
    template = (logged.model.metadata or {}).get("prompt_template")
    task = flavor.get("inference_task")
    return OldInterface(flavor["task"], task, name, _signature(logged), template, config or {})


def _signature(logged: LoggedModel) -> dict[str, Any] | None:
    return logged.model.signature.to_dict() if logged.model.signature else None


def _label(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() or Path(name).is_dir() else name


def _link(parts: list[Path], target: Path) -> None:
    target.mkdir()
    for path in (path for part in parts for path in part.iterdir()):
        if not (target / path.name).exists():
            (target / path.name).symlink_to(path.absolute())
