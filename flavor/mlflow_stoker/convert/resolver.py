"""Opens a model of `mlflow.transformers` or `mlflow.sentence_transformers`, or a pipeline, and
converts what was around its checkpoint: a template, defaults and, if asked, its whole interface."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..catalog import TASKS, choose_task, task_named
from ..errors import CheckpointError, SettingsError
from ..model_info.checkpoint import Checkpoint, Head
from ..resolve import files, hub
from ..resolve.in_memory import PREPARERS, add_companions
from ..resolve.logged import LoggedModel
from ..resolve.manifest import FLAVOR, Origin
from ..resolve.overrides import pooling_files
from ..resolve.resolver import Resolver
from ..resolve.source import Defaults, Resolved, Source
from ..settings import Settings
from ..tasks.unsupported import our_name
from .interface import (
    GENERATION_RULES,
    SENTENCES,
    SEQ2SEQ_TASK,
    Options,
    PipelineInterface,
    choose_pipeline,
    format_options,
    is_pipeline,
    pipeline_arguments,
    pipeline_defaults,
    translate_defaults,
    translate_settings,
)

if TYPE_CHECKING:
    from ..tasks.task import Task

# Those of a pipeline's defaults that say what it is to do.
_OF_A_SEQ2SEQ = (
    *("prefix", "src_lang", "tgt_lang", "num_beams", "max_length", "max_new_tokens"),
    *GENERATION_RULES,
)
_ANSWER_WINDOW = 384


@dataclass(frozen=True, kw_only=True)
class _PipelineSource(Source):
    interface: PipelineInterface


class ConvertingResolver(Resolver):
    """The resolver that knows tasks, and so can convert."""

    def __init__(
        self,
        given: Settings | None = None,
        task: str | None = None,
        *,
        compatible: bool | None = None,
        drop: Collection[str] = (),
        **options: Any,
    ) -> None:
        """`task` is the one that the user named. A model that is compatible already stays so,
        unless `compatible` is False. `drop` names the pipeline's options to leave behind."""
        super().__init__(given, **options)
        self._pipeline = task if SEQ2SEQ_TASK.fullmatch(str(task)) else None
        task = our_name(self._pipeline) if self._pipeline else task
        self._task, self._compatible, self._drop = task, compatible, drop
        if task:
            self.head, self.needed = task_named(task).head, task_named(task).files

    def was_checked(self, model: Resolved) -> bool:
        """Whether logging found that these very files can do this task. Asking again would take
        transformers' modelling code."""
        return bool(model.checkpoint.compiled) and model.source is model.base and not self._task

    def name_task(self, model: Resolved) -> str:
        named = model.defaults.task
        if named and self.was_checked(model):
            return named
        return choose_task(named, model.checkpoint).name

    def require_nothing_to_convert(self, reference: object) -> None:
        """For merge=False, before anything is fetched."""
        if self._compatible:
            raise SettingsError("compatible=True cannot be combined with merge=False.")
        if lost := [name for name in pipeline_arguments(reference) if name not in self._drop]:
            raise SettingsError(
                f"merge=False cannot carry over the pipeline's arguments. Pass drop={lost}, and "
                "give those that you need again as params."
            )

    def _open_in_memory(self, reference: Any, head: Head | None, config_only: bool) -> Source:
        if not is_pipeline(reference):
            return super()._open_in_memory(reference, head, config_only)
        task = our_name(reference.task)
        source = super()._open_in_memory(reference, head or _head_of(task), config_only)
        source = replace(source, defaults=Defaults(task))
        if not (arguments := pipeline_arguments(reference)):
            return source
        interface = PipelineInterface(reference.task, None, "", None, config=arguments)
        return _PipelineSource(**vars(source), interface=interface)

    def _open_logged(self, logged: LoggedModel, head: Head | None, config_only: bool) -> Source:
        if FLAVOR not in logged.flavors and "transformers" in logged.flavors:
            return self._open_transformers(logged, head, config_only)
        if FLAVOR not in logged.flavors and "sentence_transformers" in logged.flavors:
            return _open_sentence_transformers(logged)
        return super()._open_logged(logged, head, config_only)

    def _open_transformers(
        self, logged: LoggedModel, head: Head | None, config_only: bool
    ) -> Source:
        flavor, target = logged.flavors["transformers"], self.new_folder()
        name, commit = flavor.get("source_model_name") or "", flavor.get("source_model_revision")
        task = flavor.get("inference_task") or our_name(flavor["task"])
        if (tokenizer := flavor.get("tokenizer_name") or name) != name:
            raise CheckpointError(
                f"This model refers to {name} for its weights and to {tokenizer} for its tokenizer."
                " Load it with `mlflow.transformers.load_model`, and log that pipeline."
            )
        head, stored = head or _head_of(task), flavor.get("model_binary")
        weights, base, unknown = logged.fetch(stored) if stored else None, None, None
        # A model that was logged as a reference to the Hub stores no tokenizer.
        parts = [logged.fetch("components")] if stored or "local_base_model_path" in flavor else []
        interface = _read_interface(logged, name, parts)
        parts = [part / name for part in parts for name in PREPARERS if (part / name).is_dir()]
        if adapter := flavor.get("peft_adaptor"):
            _link_parts([logged.fetch(adapter), *parts], target)
            if weights and name and head is Head.EMBED:  # a base that is stored here has no modules
                unknown = add_companions(name, commit, target, head)
            base = str(weights or flavor.get("local_base_model_path") or name), commit
            commit = None  # it is the base's
        elif weights:
            _link_parts([weights, *parts], target)
            if name and not (target / "modules.json").exists():
                unknown = add_companions(name, commit, target, head)
        else:
            commit = hub.fetch(
                name, commit, target, config_only=config_only, code=self._code, head=head
            )
        dtype = (flavor.get("torch_dtype") or "").removeprefix("torch.")
        defaults = Defaults(task, {"dtype": dtype} if dtype.endswith("16") else {})
        origin = Origin.from_card(target, _shorten_name(name), commit)
        return _PipelineSource(
            target, origin, defaults, base=base, unknown_pooling=unknown, interface=interface
        )

    def _convert(self, source: Source) -> Source:
        if self._pipeline and not self._compatible:
            name = choose_pipeline(self._pipeline, source.checkpoint(self._code))
            interface = getattr(source, "interface", PipelineInterface(name, None, "", None))
            fields: dict[str, Any] = {"interface": replace(interface, pipeline=name)}
            source = _PipelineSource(**vars(source) | fields)
        # A pipeline in memory has no callers to be compatible with.
        if isinstance(source, _PipelineSource) and (source.address or not self._compatible):
            source = self._convert_pipeline(source)
        elif self._compatible and not source.defaults.compatible:
            raise SettingsError(
                "compatible=True is for a logged model of `mlflow.transformers` or "
                "`mlflow.sentence_transformers`, and this source is neither. Leave it out."
            )
        kept, task = source.defaults.compatible, source.defaults.task
        kept = None if self._compatible is False else kept
        if kept and self._task not in (None, task):
            raise SettingsError(f"A compatible model keeps its task, {task}. Leave out `task`.")
        defaults = replace(source.defaults, task=self._task or task, compatible=kept)
        return replace(source, defaults=defaults)

    def _convert_pipeline(self, source: _PipelineSource) -> Source:
        interface, drop, compatible = source.interface, self._drop, bool(self._compatible)
        if source.is_adapter:
            if interface.prompt_template or interface.options:
                raise SettingsError(
                    "merge=False cannot carry over the old model's template and defaults. Leave it "
                    "out."
                )
            return source
        if compatible and drop:
            raise SettingsError("A compatible model keeps all its options. Leave out `drop`.")
        checkpoint = Checkpoint(source.folder, trust_remote_code=self._code)
        task = interface.task if compatible else self._task or source.defaults.task
        kind = choose_task(task, checkpoint)
        if kind.head is Head.GENERATE:
            interface = replace(interface, defaults=pipeline_defaults(checkpoint, interface))
        if "prompt_template" in drop:
            interface = replace(interface, prompt_template=None)
        kept = _OF_A_SEQ2SEQ if checkpoint.config.is_encoder_decoder else ("prefix",)
        options = {n: v for n, v in interface.defaults.items() if n in kept} | interface.options
        options = {name: value for name, value in options.items() if name not in drop}
        # Such a pipeline read no file of sentence-transformers.
        plain = compatible and interface.pipeline != SENTENCES
        rules = {name: options.get(name) for name in GENERATION_RULES}
        if self._pipeline and not compatible:  # so they give way to sampling, as a checkpoint's do
            rules["num_beams"] = options.pop("num_beams", None)
        checkpoint = _write_overlay(checkpoint, self.new_folder(), kind, rules, plain)
        settings = source.defaults.settings | translate_settings(options, kind)
        context = settings.get("max_context")
        params, others = translate_defaults(options, interface, kind, checkpoint, context)
        params = source.defaults.params | params
        defaults = replace(source.defaults, task=kind.name, params=params, settings=settings)
        if compatible:
            defaults = _keep_interface(defaults, interface, checkpoint)
            return replace(
                source, folder=checkpoint.folder, defaults=defaults, unknown_pooling=None
            )
        if others and not self._config_only:  # a plan gives no answers
            raise SettingsError(
                f"The source was given {format_options(others)}, which {kind.name} cannot obey, so "
                f"its answers would change. To accept that, log it with drop={list(others)}, or "
                f"--drop {' --drop '.join(others)}."
            )
        return replace(source, folder=checkpoint.folder, defaults=defaults)


def _open_sentence_transformers(logged: LoggedModel) -> Source:
    pyfunc = logged.flavors["python_function"]
    folder, task = logged.fetch(pyfunc["data"]), (pyfunc.get("config") or {}).get("task")
    name = logged.flavors["sentence_transformers"].get("source_model_name") or ""
    interface = PipelineInterface(SENTENCES, task, name, _read_signature(logged))
    origin = Origin.from_card(folder, _shorten_name(name) or "model", None)
    return _PipelineSource(folder, origin, Defaults(task), interface=interface)


def _read_interface(logged: LoggedModel, name: str, components: list[Path]) -> PipelineInterface:
    flavor = logged.flavors["transformers"]
    config = logged.flavors.get("python_function", {}).get("config")
    for folder in components:  # where early releases of MLflow kept it
        config = Checkpoint(folder).json("inference_config.txt") or config
    template = (logged.model.metadata or {}).get("prompt_template")
    task, signature = flavor.get("inference_task"), _read_signature(logged)
    return PipelineInterface(flavor["task"], task, name, signature, template, config or {})


def _read_signature(logged: LoggedModel) -> dict[str, Any] | None:
    return logged.model.signature.to_dict() if logged.model.signature else None


def _head_of(task: str) -> Head | None:
    return TASKS[task].head if task in TASKS else None


def _shorten_name(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() or Path(name).is_dir() else name


def _link_parts(parts: list[Path], target: Path) -> None:
    for path in (path for part in parts for path in part.iterdir()):
        if not (target / path.name).exists():
            (target / path.name).symlink_to(path.absolute())


def _write_overlay(
    source: Checkpoint, target: Path, kind: type[Task], rules: Options, plain: bool
) -> Checkpoint:
    """Links to the source's files, but for those that must differ."""
    written: dict[str, Any] = {}
    rules = {name: value for name, value in rules.items() if value is not None}
    if rules and kind.head is Head.GENERATE:
        written["generation_config.json"] = config = source.generation_config.to_diff_dict() | rules
        config.pop("_from_model_config", None)
    if plain and kind.head is Head.EMBED:
        written |= pooling_files("cls")  # as `llm/v1/embeddings` did
    files.overlay(source.folder, target, written, files.list_companions(source) if plain else [])
    return Checkpoint(target, trust_remote_code=source.trust_remote_code)


def _keep_interface(
    defaults: Defaults, interface: PipelineInterface, checkpoint: Checkpoint
) -> Defaults:
    from .pipelines import pipeline_for  # transformers' pipelines are slow to import

    remedy, name = "Convert it without `compatible`, and change its callers.", interface.pipeline
    inputs = getattr(interface.model_signature, "inputs", None)
    joins_columns = name == "text2text-generation" and inputs and inputs.has_input_names()
    own_code = name in (checkpoint.json("config.json").get("custom_pipelines") or ())
    if (pipeline := pipeline_for(interface)) is None or joins_columns or own_code:
        raise SettingsError(f"compatible=True cannot keep this {name} pipeline. {remedy}")
    settings = dict(defaults.settings)
    if defaults.task == "question-answering":
        length = min(_ANSWER_WINDOW, checkpoint.tokenizer.model_max_length)
        settings.setdefault("max_context", length)
    elif pipeline.truncates and interface.options.get("stride") is None:
        settings["truncation"] = "right"
    if others := pipeline.refused_options(interface, checkpoint, settings.get("max_context")):
        raise SettingsError(
            f"compatible=True cannot keep the old model's {format_options(others)}. {remedy}"
        )
    return replace(defaults, settings=settings, compatible=asdict(interface))
