"""The list of tasks, and the choice of one for a checkpoint."""

from .errors import CheckpointError, SettingsError
from .llm_tasks import Chat, Completions, Embeddings
from .model_info.checkpoint import Checkpoint
from .model_info.compiled import is_compiled_for
from .tasks import unsupported
from .tasks.answers import QuestionAnswering
from .tasks.classify import TextClassification, TextRanking
from .tasks.decision import Decision
from .tasks.embed import FeatureExtraction, SparseEmbedding, TokenEmbedding
from .tasks.entities import TokenClassification
from .tasks.generate import TextGeneration
from .tasks.image_text import ImageTextToText
from .tasks.images import ImageClassification, ImageFeatureExtraction
from .tasks.masks import FillMask
from .tasks.multimodal import MultimodalEmbedding, ZeroShotImageClassification
from .tasks.task import Task
from .tasks.transcribe import SpeechRecognition
from .tasks.zero_shot import ZeroShotClassification
from .validation import nearest

# The first that has the name asked for, or that suits the checkpoint, is the one chosen.
TASKS: list[type[Task]] = [
    ImageClassification,
    ImageFeatureExtraction,
    MultimodalEmbedding,
    ZeroShotImageClassification,
    SpeechRecognition,
    ImageTextToText,
    TextGeneration,
    Decision,
    TextRanking,
    TextClassification,
    TokenClassification,
    QuestionAnswering,
    ZeroShotClassification,
    FillMask,
    SparseEmbedding,
    FeatureExtraction,
    TokenEmbedding,
    Chat,
    Completions,
    Embeddings,
]


def task_names() -> list[str]:
    return [task.name for task in TASKS]


def all_param_names() -> set[str]:
    return {name for task in TASKS for name in task.Params.model_fields}


def task_named(name: str) -> type[Task]:
    for task in TASKS:
        if task.name == name:
            return task
    unsupported.refuse_task(name, task_names())
    raise SettingsError(f"Unknown task {name!r}. {nearest(name, task_names())}")


def choose_task(name: str | None, checkpoint: Checkpoint) -> type[Task]:
    named = task_named(name) if name else None
    task = named or next((task for task in TASKS if task.suits(checkpoint)), None)
    if task in (FeatureExtraction, Embeddings) and checkpoint.is_dual_encoder:
        return MultimodalEmbedding if task is FeatureExtraction else Embeddings
    checked = task and is_compiled_for(checkpoint, task.head) and not checkpoint.is_dual_encoder
    if not (task and (checked or task.columns.media)):
        suited = (other.name for other in TASKS if other.columns.media and other.suits(checkpoint))
        unsupported.require_text_model(checkpoint, next(suited, None))
    if task:
        return task
    unsupported.refuse_head(checkpoint)
    raise CheckpointError(
        f"No task can be inferred for {checkpoint.architecture or 'this checkpoint'}. "
        f"Pass `task`, one of: {', '.join(task_names())}."
    )
