"""Saving and logging."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlflow
from mlflow.models import Model
from mlflow.models.model import ModelInfo
from safetensors import SafetensorError

from ..api.frames import as_frame
from ..convert.pyfunc_model import model_config
from ..errors import CheckpointError, SettingsError
from ..logs import logger, phase
from ..mlflow_compat import patches
from ..model_info.checkpoint import Checkpoint
from ..preprocess.media_cells import serialize_cell
from ..resolve import checksums, files
from ..resolve.adapters import store_adapters
from ..resolve.logged import require_client
from ..resolve.manifest import CHECKPOINT, CONSENT, FLAVOR, FORMAT_VERSION, Manifest, code_in
from ..resolve.store import store_checkpoint
from ..version import __version__
from .draft import store_draft
from .environment import carry_code, checkpoint_requirements, default_requirements
from .pyfunc import ARTIFACT
from .registry import annotate, check_alias, check_name
from .save_spec import SaveSpec, prepare
from .signature import signature_of
from .validate_saved import validate_saved


def save_model(
    source: Any,
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    task: str | None = None,
    revision: str | None = None,
    base: Any = None,
    merge: bool = True,
    compatible: bool | None = None,
    labels: Sequence[str] | Mapping[int, str] | None = None,
    pooling: str | None = None,
    drop: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    metadata: dict[str, Any] | None = None,
    input_example: Any = None,
    pip_requirements: list[str] | str | None = None,
    extra_pip_requirements: list[str] | str | None = None,
    conda_env: dict[str, Any] | str | None = None,
    **settings: Any,
) -> None:
    """Write an MLflow model to the folder `path`, which must be new or empty.

    `source` is a Hub id, a folder, a pipeline, a model in memory, or the URI of a logged model.
    `tokenizer` is for a source that has none, and replaces any that it has. `settings` are the
    model's settings, and the defaults of its params, such as `max_tokens=64`.

    A LoRA adapter is merged into `base`, which is otherwise the one that it names. With
    `merge=False` it is stored alone, with the version of its base.

    `compatible=True` keeps the inputs and outputs of a model of `mlflow.transformers` or
    `mlflow.sentence_transformers`.

    `labels` names a classifier's classes, in the order of their ids. `pooling` is an embedder's,
    such as "mean" or "cls". `drop` names the arguments of a pipeline, an old model or a registered
    prompt that are to be left behind. `include` names more files of the source's folder to store,
    such as those that its own code reads, and takes patterns.
    """
    target = Path(path).expanduser().absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SettingsError(f"{target} already exists and is not empty. Choose another path.")
    environment = _environment(pip_requirements, extra_pip_requirements, conda_env)
    with _writing(target), tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        save_spec = prepare(
            source,
            Path(scratch),
            task,
            revision,
            settings,
            tokenizer=tokenizer,
            base=base,
            merge=merge,
            compatible=compatible,
            labels=labels,
            pooling=pooling,
            drop=drop,
            include=include,
        )
        target.parent.mkdir(parents=True, exist_ok=True)
        # Built beside its place and then renamed, so that a half-written model never looks whole.
        with tempfile.TemporaryDirectory(prefix=".stoker-", dir=target.parent) as staging:
            _write(
                Path(staging, "model"),
                Model(metadata=metadata),
                save_spec,
                input_example,
                environment,
            )
            Path(staging, "model").replace(target)


def log_model(
    source: Any,
    *,
    name: str = "model",
    tokenizer: Any = None,
    task: str | None = None,
    revision: str | None = None,
    base: Any = None,
    merge: bool = True,
    compatible: bool | None = None,
    labels: Sequence[str] | Mapping[int, str] | None = None,
    pooling: str | None = None,
    drop: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    registered_model_name: str | None = None,
    alias: str | None = None,
    metadata: dict[str, Any] | None = None,
    tags: dict[str, Any] | None = None,
    params: dict[str, Any] | None = None,
    step: int = 0,
    prompts: list[Any] | None = None,
    input_example: Any = None,
    pip_requirements: list[str] | str | None = None,
    extra_pip_requirements: list[str] | str | None = None,
    conda_env: dict[str, Any] | str | None = None,
    **settings: Any,
) -> ModelInfo:
    """Log a model to the tracking server, and register it if `registered_model_name` is given.

    `alias` then points at the new version. `tags`, `params`, `step` and `prompts` are MLflow's own
    records. The other arguments are those of `save_model`.
    """
    check_alias(alias)
    if registered_model_name is not None:
        check_name(registered_model_name)
    if alias and registered_model_name is None:
        raise SettingsError("`alias` names a registered version. Give `registered_model_name` too.")
    environment = _environment(pip_requirements, extra_pip_requirements, conda_env)
    require_client(patches.artifact_location())
    with _writing("the artifact store"), tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        save_spec = prepare(
            source,
            Path(scratch),
            task,
            revision,
            settings,
            tokenizer=tokenizer,
            base=base,
            merge=merge,
            compatible=compatible,
            labels=labels,
            pooling=pooling,
            drop=drop,
            include=include,
        )
        if mistaken := sorted(
            {*(params or ())} & {*save_spec.task.Params.model_fields} - {*settings}
        ):
            logger.warning(
                "`params` are only recorded in MLflow, and change no answer. To make %s the "
                "model's defaults, give each as an argument of its own.",
                ", ".join(mistaken),
            )

        def save(path: Path, model: Model) -> None:
            _write(path, model, save_spec, input_example, environment)

        with phase("Logging to the tracking store"):
            info = patches.log(
                FLAVOR,
                save,
                name=name,
                registered_model_name=registered_model_name,
                metadata=metadata,
                tags=tags,
                params=params,
                step=step,
                prompts=prompts,
            )
    if registered_model_name is not None:
        version, consent = info.registered_model_version, save_spec.settings.trust_remote_code
        annotate(info.model_uri, registered_model_name, version, alias, consent)
    return info


@contextmanager
def _writing(place: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        of_tokenizers = type(error) is Exception and "(os error " in str(error)
        if not (of_tokenizers or isinstance(error, OSError | SafetensorError)):
            raise
        cause = str(error)[-400:]  # a failed `copytree` lists every file
        raise CheckpointError(
            f"Cannot write the model to {place}, by way of {tempfile.gettempdir()}: {cause}"
        ) from error


def _environment(pip: Any, extra: Any, conda: Any) -> dict[str, Any]:
    if sum(given is not None for given in (pip, extra, conda)) > 1:
        raise SettingsError(
            "Give only one of `pip_requirements`, `extra_pip_requirements` and `conda_env`."
        )
    if conda is not None:
        return {"conda_env": conda}
    if pip is not None:
        return {"pip_requirements": pip}
    extras = [f"-r {extra}"] if isinstance(extra, str | os.PathLike) else list(extra or [])
    return {"pip_requirements": default_requirements(), "extras": extras}


def _add_requirements(path: Path, needed: list[str], extras: list[str] | None) -> None:
    """`extras` is None if the user wrote the whole environment, which is then left as it is."""
    if extras is not None:
        for requirements in filter(None, (needed, extras)):  # so the user's own version wins
            mlflow.models.update_model_requirements(str(path), "add", requirements)
        return
    listed = (path / "requirements.txt").read_text(encoding="utf-8").lower().replace("_", "-")
    if missing := [line for line in needed if line.partition("==")[0] not in listed]:
        logger.warning(
            "This checkpoint needs %s, which the requirements that you gave do not name.",
            ", ".join(missing),
        )


def _write(
    path: Path, model: Model, save_spec: SaveSpec, input_example: Any, environment: dict[str, Any]
) -> None:
    task, old, arguments = save_spec.task, save_spec.compatible, dict(environment)
    extras = arguments.pop("extras", None)
    if not task.tabular:  # how MLflow and Databricks recognise an OpenAI-shaped model
        model.metadata = {"task": task.name, **(model.metadata or {})}
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*An input example was not provided")
        loader, code = carry_code(Path(scratch))
        # MLflow would copy the weights twice, so it gets an empty folder, filled below.
        (placeholder := Path(scratch, ARTIFACT)).mkdir()
        (placeholder / "config.json").touch()
        mlflow.pyfunc.save_model(
            str(path),
            mlflow_model=model,
            python_model=str(loader),
            code_paths=[str(code)],
            artifacts={ARTIFACT: str(placeholder)},
            signature=(old.model_signature or False)
            if old
            else signature_of(task, save_spec.params, save_spec.settings.truncation),
            input_example=input_example if old else _example(input_example, save_spec),
            model_config=model_config(old),
            streamable=task.streams and not old,
            **arguments,
        )

    folder = path / CHECKPOINT
    with phase("Writing the checkpoint"):
        stored = save_spec.checkpoint
        if save_spec.adapter:
            (folder / "config.json").unlink()  # the placeholder
        else:
            files.copy_files(stored, list(save_spec.included), folder)
            store_checkpoint(stored, task.head, save_spec.quantization, folder)
            stored = Checkpoint(folder, trust_remote_code=stored.trust_remote_code)
        validate_saved(stored, task)
        settings = store_adapters(save_spec.settings, save_spec.adapter, folder)
        base = save_spec.checkpoint.folder if save_spec.adapter else None
        settings, draft = store_draft(settings, folder, base)
        settings.pop(CONSENT, None)
        sizes = {
            n: size for n, size in checksums.sizes_in(folder).items() if not checksums.is_litter(n)
        }
        sums = checksums.compute(folder, sizes)
    checkpoints = [stored, draft] if draft else [stored]
    needed = {line for each in checkpoints for line in checkpoint_requirements(each)}
    _add_requirements(path, sorted(needed), extras)
    remote_code = any(each.trust_remote_code and files.own_code(each) for each in checkpoints)
    Manifest(
        task.name,
        settings,
        save_spec.params.given(),
        save_spec.origin,
        sizes,
        sums,
        old,
        remote_code=remote_code,
        included=list(save_spec.included),
        carried=checksums.compute(path, [loader.name, *code_in(path)]),
    ).write(folder)
    patches.forget_temporary_paths(model, loader.name, {ARTIFACT: CHECKPOINT})
    model.add_flavor(
        FLAVOR,
        format_version=FORMAT_VERSION,
        stoker_version=__version__,
        task=task.name,
        source=save_spec.origin,
        unmerged=save_spec.adapter is not None,
        quantization=save_spec.quantization,
        settings=settings,
        compatible=bool(old),
        remote_code=remote_code,
    )
    model.model_size_bytes = sum(sizes.values())
    model.save(path / "MLmodel")


def _example(example: Any, save_spec: SaveSpec) -> Any:
    """In a form that MLflow can check against the signature. It may come as (data, params)."""
    if isinstance(example, tuple):
        return _example(example[0], save_spec), example[1]
    if example is None or (isinstance(example, dict) and not save_spec.task.tabular):
        return example
    frame = as_frame(
        example, save_spec.task, save_spec.task.inputs(save_spec.params)
    ).infer_objects()
    media = (name for name in save_spec.task.media if name in frame)
    return frame.assign(**{name: frame[name].map(serialize_cell) for name in media})
