"""How a model of `mlflow.transformers` or `mlflow.sentence_transformers` was called, and what the
arguments of its pipeline, or of `encode`, are as our params."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from ..errors import CheckpointError, SettingsError, describe
from ..model_info import compat
from ..model_info.checkpoint import Checkpoint, Head
from ..model_info.tokenizer import language_ids
from ..resolve.manifest import MANIFEST
from ..tasks.unsupported import our_name

if TYPE_CHECKING:
    from mlflow.models import ModelSignature

    from ..tasks.task import Task

SENTENCES = "sentence-embedding"  # stands for the pipeline of `mlflow.sentence_transformers`
SEQ2SEQ_TASK = re.compile(r"summarization|translation(_\w+_to_\w+)?")  # names that logging takes
Options = Mapping[str, Any]

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p")
# A conversion writes these into the checkpoint's generation config, from where they are obeyed.
GENERATION_RULES = (
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "no_repeat_ngram_size"),
    *("eos_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("min_length", "min_new_tokens", "length_penalty", "early_stopping"),
)
_INPUT_LENGTHS = ("max_length", "max_seq_len")  # of an encoder, which become `max_context`
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "src_lang": "source_language",
    "tgt_lang": "target_language",
    "stop_strings": "stop",
    "stop_sequence": "stop",
    "candidate_labels": "choices",
    "doc_stride": "stride",
    "normalize_embeddings": "normalize",
    "return_timestamps": "timestamps",
}
_IDLE = {  # they tune speed, or have become a setting
    *("batch_size", "num_workers", "padding", "pad_token_id", "show_progress_bar", "use_cache"),
    *("truncation", "assistant_model", "assistant_tokenizer", "timeout"),
}
_NEUTRAL = {
    "convert_to_numpy": True,
    "ignore_labels": ["O"],
    "is_split_into_words": False,
    "n": 1,
    "num_return_sequences": 1,
    "precision": "float32",
    "stream": False,
    "task": "transcribe",
    "top_k": 1,
}
# The defaults of transformers' pipelines, which yield to the checkpoint's.
_DECODER = {"do_sample": True, "temperature": 0.7, "top_k": 50}
_SEQ2SEQ = {"do_sample": False, "temperature": 1.0, "top_k": 50, "num_beams": 4}
_DECLARED = (*_DECODER, "num_beams", "max_new_tokens", "max_length")
_GROUPS = ("generate_kwargs", "generation_config", "tokenizer_kwargs", "tokenizer_params")
# What a pipeline derives from its other arguments, and what only shapes its result.
_DERIVED = (
    *("tokenizer", "prefix_length", "return_overflowing_tokens", "transformers_version"),
    "return_tensors",
)


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class PipelineInterface:
    """It is stored with a model that was converted with `compatible=True`."""

    pipeline: str  # its task, as transformers names it
    inference_task: str | None  # one of MLflow's `llm/v1` tasks
    model_name: str
    signature: dict[str, Any] | None  # as MLmodel holds it
    prompt_template: str | None = None
    config: dict[str, Any] = field(default_factory=dict)  # its `model_config`
    defaults: dict[str, Any] = field(default_factory=dict)  # the pipeline's own, beneath those

    @classmethod
    def from_stored(cls, stored: Options) -> Self:
        try:
            return TypeAdapter(cls).validate_python(stored)
        except ValidationError as error:
            raise CheckpointError(
                f"Cannot read the checkpoint's {MANIFEST}: {describe(error)}"
            ) from error

    @property
    def task(self) -> str:
        """The one of ours that gives its answers."""
        renamed = {SENTENCES: "feature-extraction", "feature-extraction": "token-embedding"}
        return self.inference_task or renamed.get(self.pipeline) or our_name(self.pipeline)

    @property
    def model_signature(self) -> ModelSignature | None:
        from mlflow.models import ModelSignature

        return ModelSignature.from_dict(self.signature) if self.signature else None

    @property
    def options(self) -> dict[str, Any]:
        """What the pipeline was given by a call that had no params."""
        params = getattr(self.model_signature, "params", None) or ()
        return self.config | {param.name: param.default for param in params}


def translate_options(
    options: Options, task: type[Task], checkpoint: Checkpoint, max_context: int | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The task's params, and the options that it has no way to obey."""
    given = {name: value for name, value in options.items() if value is not None}
    obeyed = dict.fromkeys(_INPUT_LENGTHS, max_context)
    params: dict[str, object] = {}
    others: dict[str, Any] = {}
    if task.head is Head.GENERATE:
        obeyed = {n: getattr(checkpoint.generation_config, n, None) for n in GENERATION_RULES}
        given = {n: value for n, value in given.items() if value != obeyed.get(n)}
        if given.pop("do_sample", True) is False:
            given = {n: value for n, value in given.items() if n not in _SAMPLING}
            given["temperature"] = 0.0
        elif given.get("temperature") and given.get("num_beams", 1) > 1:  # our beams never sample
            others["num_beams"] = given.pop("num_beams")
    for name, value in given.items():
        if (ours := _RENAMED.get(name, name)) in task.Params.model_fields:
            params[ours] = _translate_value(name, value)
        elif name not in _IDLE and value not in (_NEUTRAL.get(name), obeyed.get(name)):
            others[name] = value
    return params, others


def _translate_value(name: str, value: Any) -> Any:
    if name == "candidate_labels" and isinstance(value, str):
        return [label.strip() for label in value.split(",") if label.strip()]
    return value.lower() if name == "aggregation_strategy" else value


def format_options(options: Options) -> str:
    return ", ".join(f"{name}={value!r:.200}" for name, value in options.items())


def is_pipeline(source: object) -> bool:
    """Nothing is one until that slow module has been imported."""
    return isinstance(source, getattr(sys.modules.get("transformers.pipelines"), "Pipeline", ()))


def pipeline_arguments(source: Any) -> dict[str, Any]:
    """Those that a pipeline in memory was made with, as its caller would spell them."""
    if not is_pipeline(source):
        return {}
    found: dict[str, Any] = compat.pipeline_arguments(source)
    for group in [found.pop(name) or {} for name in _GROUPS if name in found]:
        found = (group if isinstance(group, dict) else group.to_diff_dict()) | found
    found = {n: v.name.lower() if isinstance(v, Enum) else v for n, v in found.items()}
    if found.get("return_type") in ("new_text", "full_text"):
        del found["return_type"]  # a table has the prompt in its own column
    if (ids := found.pop("target_ids", None)) is not None:
        found["targets"] = source.tokenizer.convert_ids_to_tokens(ids.tolist())
    if found.get("top_k", 0) is None and not source.model.can_generate():
        found["top_k"] = source.model.config.num_labels
    return {name: value for name, value in found.items() if name not in _DERIVED}


def pipeline_defaults(checkpoint: Checkpoint, interface: PipelineInterface) -> dict[str, Any]:
    """Those of a pipeline that generates."""
    declared = checkpoint.generation_config.to_diff_dict()
    defaults = {name: declared[name] for name in _DECLARED if declared.get(name) is not None}
    config = checkpoint.json("config.json")
    if prefix := config.get("prefix"):
        defaults["prefix"] = prefix
    if not checkpoint.config.is_encoder_decoder:
        return _DECODER | defaults
    specific = (config.get("task_specific_params") or {}).get(interface.pipeline, {})
    pair = re.fullmatch(r"translation_(\w+)_to_(\w+)", interface.pipeline)
    if pair and language_ids(checkpoint.tokenizer):
        defaults |= {"src_lang": pair[1], "tgt_lang": pair[2]}
    return _SEQ2SEQ | defaults | specific


def choose_pipeline(name: str, checkpoint: Checkpoint) -> str:
    """The one whose defaults apply, for the task `summarization` or `translation`."""
    if not checkpoint.config.is_encoder_decoder:
        raise SettingsError(
            f"The task {name!r} is for an encoder-decoder model. With this one, use "
            "'text-generation', and ask for it in a `template`."
        )
    specific = checkpoint.json("config.json").get("task_specific_params") or ()
    pairs = [key for key in specific if key.startswith("translation")]
    if name == "summarization" or name in pairs or not pairs:
        return name
    if name == "translation" and len(pairs) == 1:
        return pairs[0]
    raise SettingsError(f"This model has prompts for these tasks: {', '.join(pairs)}. Name one.")


def translate_settings(options: Options, kind: type[Task]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    windows = options.get("stride") is not None or kind.head is Head.ANSWER
    if options.get("truncation") not in (None, False, "do_not_truncate") and not windows:
        settings["truncation"] = "right"
    for name in _INPUT_LENGTHS:
        if options.get(name) and kind.head is not Head.GENERATE:
            settings["max_context"] = options[name]
    return settings


def translate_defaults(
    options: Options,
    interface: PipelineInterface,
    kind: type[Task],
    checkpoint: Checkpoint,
    max_context: int | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The new model's default params, and the options that have no place among them."""
    options = {name: value for name, value in options.items() if value is not None}
    if options.keys() & _SAMPLING:
        sampling = (n for n in ("do_sample", "temperature") if n in interface.defaults)
        options = {name: interface.defaults[name] for name in sampling} | options
    for name in ("return_full_text", "include_prompt"):  # a table has the prompt in its own column
        options.pop(name, None)
    generates = kind.head is Head.GENERATE
    if generates and checkpoint.config.is_encoder_decoder and "max_length" in options:
        options.setdefault("max_new_tokens", options.pop("max_length") - 1)  # less the start token
    if generates and "max_new_tokens" in options:
        options.pop("max_length", None)  # which yields to it
    prefix, prompt = options.pop("prefix", ""), interface.prompt_template
    params, others = translate_options(options, kind, checkpoint, max_context)
    if prefix or prompt:
        template = _translate_template(prefix, prompt or "{prompt}", kind.columns.required[-1])
        if "template" not in kind.Params.model_fields or not template:
            lost = {"prefix": prefix, "prompt_template": prompt}
            return params, others | {name: text for name, text in lost.items() if text}
        # The pipeline applied no chat template, so any markup of turns is in this one.
        params |= {"template": template} | ({"raw": True} if generates else {})
    return params, others


def _translate_template(prefix: str, template: str, column: str) -> str | None:
    before, found, after = (prefix + template.format(prompt="\0")).partition("\0")
    before, after = (text.replace("{", "{{").replace("}", "}}") for text in (before, after))
    return f"{before}{{{column}}}{after}" if found else None
