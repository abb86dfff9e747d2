"""The two kinds of model that transcribe, and their size for the planner.

One writes the text of a fixed window of audio, a token at a time, as Whisper does. The other labels
every frame of a clip in one pass, as those trained with CTC do.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..errors import CheckpointError
from ..planning.footprint import Footprint
from .checkpoint import Checkpoint
from .processors import declared_for_audio
from .vision import encoder_footprint

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

USUAL_BEAMS = 5  # as in transformers' pipeline
CHUNK_SECONDS = 30  # the most that a CTC model is given at once


def end_tokens(config: GenerationConfig) -> list[int]:
    """First the one that parts text from special tokens, which is also the padding."""
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return sorted(ends, key=lambda token: token != config.pad_token_id)


def writes_windows(config: PreTrainedConfig) -> bool:
    names = ("num_mel_bins", "max_source_positions", "max_target_positions")
    return config.is_encoder_decoder and all(hasattr(config, name) for name in names)


def labels_frames(checkpoint: Checkpoint) -> bool:
    timed = hasattr(checkpoint.config, "inputs_to_logits_ratio")
    return checkpoint.architecture.endswith("ForCTC") and timed


def transcribes(checkpoint: Checkpoint) -> bool:
    writes = checkpoint.architecture.endswith("ForConditionalGeneration")
    return (writes and writes_windows(checkpoint.config)) or labels_frames(checkpoint)


def require_transcriber(checkpoint: Checkpoint) -> None:
    if not transcribes(checkpoint):
        raise CheckpointError(
            f"{checkpoint.architecture or 'This model'} cannot transcribe here, which takes a "
            "model like Whisper, or one with a CTC head like wav2vec2. Choose another task, or "
            "log it with `mlflow.transformers`."
        )


def speech_footprint(checkpoint: Checkpoint, model: PreTrainedModel) -> Footprint:
    """Of a CTC model. Its context is the frames of one chunk."""
    config = model.config
    samples = CHUNK_SECONDS * (declared_for_audio(checkpoint) or {}).get("sampling_rate", 16000)
    # The first convolution's output, as it is normalized and activated.
    channels, stride = (getattr(config, n, [1])[0] for n in ("conv_dim", "conv_stride"))
    frames, held = samples // config.inputs_to_logits_ratio, 3 * channels * samples // stride
    return encoder_footprint(checkpoint, model, config, frames, held_by_row=held)
