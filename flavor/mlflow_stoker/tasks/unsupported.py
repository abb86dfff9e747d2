"""Kinds of task and model that we know of and do not run. They are refused as what they are, and
not as misspellings or broken checkpoints."""

import re
from collections.abc import Iterable

from ..errors import CheckpointError, SettingsError
from ..model_info.checkpoint import IMAGE_AND_TEXT, Checkpoint, classes_for

_OTHER_NAMES = {  # transformers' and the Hub's names for tasks that we have
    "text2text-generation|summarization|translation.*|conversational": "text-generation",
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "asr|speech-to-text|speech-recognition|transcription": "automatic-speech-recognition",
    "zero-shot": "zero-shot-classification",
    "sentence-similarity": "feature-extraction",
    "rerank(er|ing)?": "text-ranking",
}
_TASKS = {  # found in a task's name
    "image|visual|vqa|document-|object-|keypoint|depth|mask-generation": "this use of images",
    "video": "video",
    "audio|speech": "this use of audio",
    "table-": "questions about tables",
}
_INPUTS = {  # a model class's main input
    "pixel_values": "another use of images",
    "flattened_patches": "another use of images",
    "pixel_values_videos": "video",
    "input_values": "another use of audio",
    "input_features": "another use of audio",
}


def our_name(task: str) -> str:
    """For a task as transformers or the Hub names it."""
    return next((ours for name, ours in _OTHER_NAMES.items() if re.fullmatch(name, task)), task)


def refuse_task(name: str, tasks: Iterable[str]) -> None:
    spelt = str(name).lower().replace("_", "-")
    if (ours := our_name(spelt)) != spelt:
        raise SettingsError(f"Unknown task {name!r}. Here that is {ours!r}.")
    for pattern, kind in _TASKS.items():
        if re.search(pattern, spelt):
            raise SettingsError(
                f"The task {name!r} is not supported: there is none for {kind}. The tasks are "
                f"{', '.join(tasks)}. Log this model with `mlflow.transformers`."
            )


def refuse_head(checkpoint: Checkpoint) -> None:
    if checkpoint.architecture.endswith("ForMultipleChoice"):
        raise _unsupported(checkpoint, "multiple choice")


def require_text_model(checkpoint: Checkpoint, own_task: str | None) -> None:
    import transformers

    model = getattr(transformers, checkpoint.architecture, None)
    if kind := _INPUTS.get(getattr(model, "main_input_name", "")):
        if own_task:
            raise CheckpointError(f"{checkpoint.architecture} reads no text. Use {own_task}.")
        raise _unsupported(checkpoint, kind)
    if checkpoint.is_dual_encoder:
        raise CheckpointError(
            f"{checkpoint.architecture} embeds texts and images. Use feature-extraction, or "
            "zero-shot-image-classification."
        )
    if checkpoint.architecture in classes_for(IMAGE_AND_TEXT).values():
        raise _unsupported(checkpoint, "another use of images")


def _unsupported(checkpoint: Checkpoint, kind: str) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.architecture} is not supported: it is a model for {kind}, and there is no "
        "such task. Log it with `mlflow.transformers`."
    )
