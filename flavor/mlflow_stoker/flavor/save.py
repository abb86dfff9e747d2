"""Saving and logging."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlflow
from mlflow.models import Model
from mlflow.models.model import ModelInfo
from safetensors import SafetensorError

from ..api.frames import as_frame
from ..catalog import task_named
from ..convert.interface import PipelineInterface
from ..convert.pyfunc_model import model_config
from ..errors import CheckpointError, SettingsError
from ..layers.pooling import Pooler
from ..loader.compiling import write_graphs
from ..loader.weights import from_pretrained
from ..logs import logger, phase, quiet_libraries
from ..mlflow_compat import patches
from ..model_info import lora
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.compiled import write_spec
from ..model_info.engine_config import draft_checkpoint, naming_the_draft
from ..model_info.quantization.bitsandbytes import stored_quantization
from ..model_info.sentence_config import read_pooling_spec
from ..planning.precision import EXPANDABLE
from ..preprocess.media_cells import serialize_cell
from ..resolve import checksums, files, manifest
from ..resolve.adapters import OWN
from ..resolve.logged import require_client
from ..resolve.manifest import CHECKPOINT, CONSENT, DRAFT, FLAVOR, FORMAT_VERSION, Manifest
from ..resolve.source import Resolved
from ..resolve.store import store_checkpoint
from ..tasks.task import Task
from ..version import __version__
from .calibrate import Sample
from .entrypoint import add_entrypoint, has_entrypoint, packs_environment
from .environment import (
    SERVER_SCRIPT,
    carry_code,
    checkpoint_requirements,
    default_requirements,
    server_requirements,
    write_server_script,
)
from .pyfunc import ARTIFACT
from .registry import (
    annotate_version,
    check_alias,
    check_name,
    create_version,
    describe_version,
    name_parent,
)
from .save_spec import SaveSpec, SourceOptions, Tokenizer, prepare
from .signature import signature_of


@quiet_libraries()
def save_model(
    source: Any,
    path: str | os.PathLike[str],
    *,
    tokenizer: Tokenizer | None = None,
    task: str | None = None,
    revision: str | None = None,
    base: Any = None,
    merge: bool = True,
    compatible: bool | None = None,
    labels: Sequence[str] | Mapping[int, str] | None = None,
    pooling: str | None = None,
    drop: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    calibration: Any = None,
    targets: str | None = None,
    entrypoint: bool = False,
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

    `calibration` is a DataFrame of rows whose right labels are in the column `targets`. They are
    scored here, and the fit is stored, so that the scores of a classifier or of `choices` are
    probabilities. The rows are not stored.

    `entrypoint=True` adds the command with which Databricks' custom LLM serving starts our server.
    """
    target = Path(path).expanduser().absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SettingsError(f"{target} already exists and is not empty. Choose another path.")
    environment = _choose_environment(pip_requirements, extra_pip_requirements, conda_env)
    reading = tokenizer, task, revision, base, merge, compatible, labels, pooling, drop, include
    options = SourceOptions(*reading, calibration, targets)
    with _writing(target), prepare(source, options, settings, entrypoint=entrypoint) as spec:
        metadata = add_entrypoint(metadata, spec.task) if entrypoint else metadata
        target.parent.mkdir(parents=True, exist_ok=True)
        # Built beside its place and then renamed, so that a half-written model never looks whole.
        with tempfile.TemporaryDirectory(prefix=".stoker-", dir=target.parent) as staging:
            folder = Path(staging, "model")
            _write(spec, input_example, environment, folder, Model(metadata=metadata))
            folder.replace(target)


@quiet_libraries()
def log_model(
    source: Any,
    *,
    name: str = "model",
    tokenizer: Tokenizer | None = None,
    task: str | None = None,
    revision: str | None = None,
    base: Any = None,
    merge: bool = True,
    compatible: bool | None = None,
    labels: Sequence[str] | Mapping[int, str] | None = None,
    pooling: str | None = None,
    drop: Sequence[str] | None = None,
    include: Sequence[str] | None = None,
    calibration: Any = None,
    targets: str | None = None,
    entrypoint: bool = False,
    registered_model_name: str | None = None,
    alias: str | None = None,
    metadata: dict[str, Any] | None = None,
    tags: dict[str, Any] | None = None,
    params: dict[str, object] | None = None,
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
    # MLflow can pack an environment only as it registers a model that is logged already.
    packed = entrypoint and registered_model_name is not None and packs_environment()
    environment = _choose_environment(pip_requirements, extra_pip_requirements, conda_env)
    require_client(patches.artifact_location())
    reading = tokenizer, task, revision, base, merge, compatible, labels, pooling, drop, include
    options = SourceOptions(*reading, calibration, targets)
    with (
        _writing("the artifact store"),
        prepare(source, options, settings, entrypoint=entrypoint) as spec,
    ):
        if mistaken := sorted({*(params or ())} & {*spec.task.Params.model_fields} - {*settings}):
            logger.warning(
                "`params` are only recorded in MLflow, and change no answer. To make %s the "
                "model's defaults, give each as an argument of its own.",
                ", ".join(mistaken),
            )
        metadata = add_entrypoint(metadata, spec.task) if entrypoint else metadata
        parent = name_parent(spec.model.source)
        with phase("Logging to the tracking store"):
            info = patches.log(
                FLAVOR,
                partial(_write, spec, input_example, environment),
                name=name,
                registered_model_name=None if packed else registered_model_name,
                metadata=metadata,
                tags={f"stoker_{key}": value for key, value in parent.items()} | (tags or {}),
                params=params,
                step=step,
                prompts=prompts,
            )
    if registered_model_name is not None:
        if packed:
            version = create_version(info.model_uri, registered_model_name, tags)
            info.registered_model_version = version
        consent = spec.model.settings.trust_remote_code
        _, facts, plan = describe_version(info.model_uri, None, consent)
        annotate_version(registered_model_name, info.registered_model_version, facts, plan, alias)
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


def _choose_environment(pip: Any, extra: Any, conda: Any) -> dict[str, Any]:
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
            "This model needs %s, which the requirements that you gave do not name.",
            ", ".join(missing),
        )


def _write(
    spec: SaveSpec, example: object, environment: dict[str, Any], path: Path, model: Model
) -> None:
    task, compatible, arguments = spec.task, spec.model.defaults.compatible, dict(environment)
    interface = PipelineInterface.from_stored(compatible) if compatible else None
    if interface:
        signature = interface.model_signature
    else:
        signature = signature_of(task, spec.params, spec.model.settings.truncation)
        example = _prepare_example(example, spec)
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
            signature=signature or False,
            input_example=example,
            model_config=model_config(interface),
            streamable=task.streams and not interface,
            **arguments,
        )
        scripts, needed = [loader.name], set()
        if has_entrypoint(model):
            write_server_script(path, code)
            scripts, needed = [loader.name, SERVER_SCRIPT], {*server_requirements()}

    folder = path / CHECKPOINT
    with phase("Writing the checkpoint"):
        checkpoints, settings = _write_checkpoint(spec, folder)
        remote_code = any(c.trust_remote_code and files.list_own_code(c) for c in checkpoints)
        if not (remote_code or spec.model.is_unmerged):  # an adapter runs on its base's
            write_spec(checkpoints[0], task.head)
            for draft in checkpoints[1:]:
                write_spec(draft, Head.GENERATE)
            write_graphs(checkpoints[0], task.head, spec.model.chosen)
        sizes = checksums.list_sizes(folder)
        sizes = {name: size for name, size in sizes.items() if not checksums.is_litter(name)}
        sums = checksums.compute(folder, sizes)
    drafted_by = spec.model.draft.origin.label if spec.model.draft else ""
    origin = replace(spec.model.source.origin, draft_model=drafted_by or None)
    needed |= {line for each in checkpoints for line in checkpoint_requirements(each)}
    _add_requirements(path, sorted(needed), extras)
    stored = Manifest(
        task.name,
        settings,
        dict(spec.params.given()),
        origin,
        sizes,
        sums,
        compatible,
        remote_code=remote_code,
        included=list(spec.included),
        carried=checksums.compute(path, [*scripts, *manifest.list_code(path)]),
    )
    if isinstance(calibration := spec.calibration, Sample):
        replace(stored, params=stored.params | {"calibrated": False}).write(folder)
        with phase("Calibrating"):
            calibration = calibration.fit(folder, spec.model.chosen)
    replace(stored, calibration=calibration).write(folder)
    patches.forget_temporary_paths(model, loader.name, {ARTIFACT: CHECKPOINT})
    model.add_flavor(
        FLAVOR,
        format_version=FORMAT_VERSION,
        stoker_version=__version__,
        task=task.name,
        source=origin.to_dict(),
        **name_parent(spec.model.source),
        unmerged=spec.model.is_unmerged,
        quantization=spec.quantization,
        settings=settings,
        compatible=bool(compatible),
        remote_code=remote_code,
        calibrated=calibration is not None,
    )
    model.model_size_bytes = sum(sizes.values())
    model.save(path / "MLmodel")


def _write_checkpoint(spec: SaveSpec, folder: Path) -> tuple[list[Checkpoint], dict[str, Any]]:
    """Returns the checkpoints that a load will read, and the settings to store."""
    model, stored = spec.model, spec.model.checkpoint
    if model.is_unmerged:
        (folder / "config.json").unlink()  # the placeholder
    else:
        files.copy_files(stored, spec.included, folder)
        stored = store_checkpoint(stored, spec.task.head, spec.quantization, folder)
    validate_saved(stored, spec.task)
    settings = {k: v for k, v in model.chosen.given().items() if k not in ("adapters", CONSENT)}
    if places := _write_adapters(model, folder):
        settings["adapters"] = places
    if (draft := draft_checkpoint(model.settings)) is None:
        return [stored], settings
    if model.is_unmerged and draft.folder == model.base.folder.absolute() / DRAFT:
        del settings["draft_model"]  # it stays with the base
        return [stored, draft], settings
    with naming_the_draft():
        draft = store_checkpoint(draft, Head.GENERATE, "none", folder / DRAFT)
        validate_saved(draft, task_named("text-generation"))
    return [stored, draft], settings | {"draft_model": DRAFT}


def _write_adapters(model: Resolved, folder: Path) -> dict[str, str]:
    """Returns their places. One that is logged alone takes the checkpoint's own, and is not among
    them."""
    places: dict[str, str] = {}
    for index, (name, adapter) in enumerate(model.adapters.items()):
        alone, own = model.is_unmerged and name == OWN, Checkpoint(adapter.folder)
        place = "." if alone else places.setdefault(name, f"adapters/{index}")
        configs = files.list_present(own, [lora.CONFIG, lora.GENERATION])
        files.copy_files(own, [*configs, lora.WEIGHTS], folder / place)
    if model.is_unmerged and model.base.address:
        own = Checkpoint(model.source.folder)
        files.copy_files(own, files.select(files.list_files(own.folder), files.CARD), folder)
        uri, commit = model.base.address
        config = own.json(lora.CONFIG) | {"base_model_name_or_path": uri, "revision": commit}
        (folder / lora.CONFIG).write_text(json.dumps(config, indent=2), "utf-8")
    return places


def validate_saved(stored: Checkpoint, task: type[Task]) -> None:
    """Opens it as a load would, so that whatever saves, loads. On the meta device, the weights'
    names and shapes are matched and no memory is taken."""
    task.check(stored)
    stored.tensors()
    if task.head is Head.EMBED:
        Pooler(stored, read_pooling_spec(stored))
    # transformers' quantizers need real tensors, and often a GPU.
    if stored_quantization(stored) in ("none", *EXPANDABLE):
        from_pretrained(stored, task.head, {"": "meta"}, "auto", "none")


def _prepare_example(example: Any, spec: SaveSpec) -> Any:
    """In a form that MLflow can check against the signature. It may come as (data, params)."""
    if isinstance(example, tuple):
        return _prepare_example(example[0], spec), example[1]
    if example is None or (isinstance(example, dict) and not spec.task.tabular):
        return example
    frame = as_frame(example, spec.task, spec.task.inputs(spec.params)).infer_objects()
    media = (name for name in spec.task.columns.media if name in frame)
    return frame.assign(**{name: frame[name].map(serialize_cell) for name in media})
