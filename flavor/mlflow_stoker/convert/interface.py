"""How a model of `mlflow.transformers` or `mlflow.sentence_transformers` was called, and what the
arguments of its pipeline, or of `encode`, are as our params."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlflow.models import ModelSignature

from ..model_info.checkpoint import Checkpoint, Head
from ..tasks.task import Task

SENTENCES = "sentence-embedding"  # stands for the pipeline of `mlflow.sentence_transformers`
Options = Mapping[str, Any]

SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p")
# A conversion writes these into the checkpoint's generation config, from where they are obeyed.
GENERATION_RULES = (
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "no_repeat_ngram_size"),
    *("eos_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("min_length", "min_new_tokens", "length_penalty", "early_stopping"),
)
INPUT_LENGTHS = ("max_length", "max_seq_len")  # of an encoder, which become `max_context`
_RENAMED = {
    "max_new_tokens": "max_tokens",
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


@dataclass(frozen=True)
class OldInterface:
    """It is stored with a model that was converted with `compatible=True`."""

    pipeline: str  # its task, as transformers names it
    inference_task: str | None  # one of MLflow's `llm/v1` tasks
    model_name: str
    signature: dict[str, Any] | None  # as MLmodel holds it
    prompt_template: str | None = None
    config: dict[str, Any] = field(default_factory=dict)  # its `model_config`
    defaults: dict[str, Any] = field(default_factory=dict)  # the pipeline's own, beneath those

    @property
    def model_signature(self) -> ModelSignature | None:
        return ModelSignature.from_dict(self.signature) if self.signature else None

    @property
    def options(self) -> dict[str, Any]:
        """What the pipeline was given by a call that had no params."""
        params = getattr(self.model_signature, "params", None) or ()
        return self.config | {param.name: param.default for param in params}


def translated(
    options: Options, task: type[Task], checkpoint: Checkpoint, max_context: int | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The task's params, and the options that it has no way to obey."""
    given = {name: value for name, value in options.items() if value is not None}
    obeyed = dict.fromkeys(INPUT_LENGTHS, max_context)
    params: dict[str, Any] = {}
    others: dict[str, Any] = {}
    if task.head is Head.GENERATE:
        obeyed = {n: getattr(checkpoint.generation_config, n, None) for n in GENERATION_RULES}
        if given.pop("do_sample", True) is False:
            given = {n: value for n, value in given.items() if n not in SAMPLING}
            given["temperature"] = 0.0
        elif given.get("temperature") and given.get("num_beams", 1) > 1:  # our beams never sample
            others["num_beams"] = given.pop("num_beams")
    for name, value in given.items():
        if (ours := _RENAMED.get(name, name)) in task.Params.model_fields:
            params[ours] = _respelt(name, value)
        elif name not in _IDLE and value not in (_NEUTRAL.get(name), obeyed.get(name)):
            others[name] = value
    return params, others


def _respelt(name: str, value: Any) -> Any:
    if name == "candidate_labels" and isinstance(value, str):
        return [label.strip() for label in value.split(",") if label.strip()]
    return value.lower() if name == "aggregation_strategy" else value


def listed(options: Options) -> str:
    return ", ".join(f"{name}={value!r:.200}" for name, value in options.items())
