"""The list of tasks, and the choice of one for a checkpoint. Each is imported when it is used."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from .errors import CheckpointError, SettingsError
from .model_info.checkpoint import Checkpoint, Head
from .model_info.compiled import is_compiled_for
from .tasks import unsupported
from .validation import nearest

if TYPE_CHECKING:
    from .tasks.task import Task


class Entry(NamedTuple):
    head: Head  # all that a plan needs of a task
    module: str
    class_name: str


# If none is named, the first that suits the checkpoint is chosen.
TASKS = {
    "image-classification": Entry(Head.CLASSIFY_IMAGE, ".tasks.images", "ImageClassification"),
    "image-feature-extraction": Entry(Head.EMBED_IMAGE, ".tasks.images", "ImageFeatureExtraction"),
    "multimodal-embedding": Entry(Head.EMBED, ".tasks.multimodal", "MultimodalEmbedding"),
    "zero-shot-image-classification": Entry(
        Head.EMBED, ".tasks.multimodal", "ZeroShotImageClassification"
    ),
    "automatic-speech-recognition": Entry(
        Head.TRANSCRIBE, ".tasks.transcribe", "SpeechRecognition"
    ),
    "image-text-to-text": Entry(Head.GENERATE, ".tasks.image_text", "ImageTextToText"),
    "text-generation": Entry(Head.GENERATE, ".tasks.generate", "TextGeneration"),
    "decision": Entry(Head.GENERATE, ".tasks.decision", "Decision"),
    "text-ranking": Entry(Head.CLASSIFY, ".tasks.classify", "TextRanking"),
    "text-classification": Entry(Head.CLASSIFY, ".tasks.classify", "TextClassification"),
    "token-classification": Entry(Head.TOKEN_CLASSIFY, ".tasks.entities", "TokenClassification"),
    "question-answering": Entry(Head.ANSWER, ".tasks.answers", "QuestionAnswering"),
    "zero-shot-classification": Entry(Head.CLASSIFY, ".tasks.zero_shot", "ZeroShotClassification"),
    "fill-mask": Entry(Head.FILL_MASK, ".tasks.masks", "FillMask"),
    "sparse-embedding": Entry(Head.SPARSE_EMBED, ".tasks.embed", "SparseEmbedding"),
    "feature-extraction": Entry(Head.EMBED, ".tasks.embed", "FeatureExtraction"),
    "token-embedding": Entry(Head.TOKEN_EMBED, ".tasks.embed", "TokenEmbedding"),
    "llm/v1/chat": Entry(Head.GENERATE, ".llm_tasks", "Chat"),
    "llm/v1/completions": Entry(Head.GENERATE, ".llm_tasks", "Completions"),
    "llm/v1/embeddings": Entry(Head.EMBED, ".llm_tasks", "Embeddings"),
}


def all_tasks() -> Iterator[type[Task]]:
    return map(task_named, TASKS)


def all_param_names() -> set[str]:
    return {name for task in all_tasks() for name in task.Params.model_fields}


def task_entry(name: str) -> Entry:
    if name not in list(TASKS):  # it may be anything, even a list
        unsupported.refuse_task(name, TASKS)
        raise SettingsError(f"Unknown task {name!r}. {nearest(name, TASKS)}")
    return TASKS[name]


def task_named(name: str) -> type[Task]:
    entry = task_entry(name)
    return getattr(import_module(entry.module, __package__), entry.class_name)


def choose_task(name: str | None, checkpoint: Checkpoint) -> type[Task]:
    named = task_named(name) if name else None
    task = named or next((task for task in all_tasks() if task.suits(checkpoint)), None)
    embeds = task and task.name in ("feature-extraction", "llm/v1/embeddings")
    if task and embeds and checkpoint.is_dual_encoder:
        return task_named("multimodal-embedding") if task.tabular else task
    checked = task and is_compiled_for(checkpoint, task.head) and not checkpoint.is_dual_encoder
    if not (task and (checked or task.columns.media)):
        suited = (
            each.name for each in all_tasks() if each.columns.media and each.suits(checkpoint)
        )
        unsupported.require_text_model(checkpoint, next(suited, None))
    if task:
        return task
    unsupported.refuse_head(checkpoint)
    raise CheckpointError(
        f"No task can be inferred for {checkpoint.architecture or 'this checkpoint'}. "
        f"Pass `task`, one of: {', '.join(TASKS)}."
    )
