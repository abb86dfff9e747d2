"""What the tasks that run an encoder share."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from ..engine.job import Job
from ..engine.request import Request
from ..errors import CheckpointError, InputError
from ..model_info.checkpoint import Checkpoint, Head, tuned_head
from ..model_info.engine_config import EngineConfig
from ..model_info.sentence_config import SentenceConfig
from ..params import TextParams
from ..preprocess.chat_template import EncoderChat
from ..preprocess.encoder_input import Encoded, EncoderInput
from ..preprocess.tokenizer import require_text
from ..preprocess.windows import WindowSplitter
from ..validation import NOT_BOOLEAN
from .task import OutputProcessor, Row
from .truncation import Truncatable


class EncoderTask(Truncatable):
    truncates = True
    takes_blanks = False  # only for the callers of an old flavor, which scored them

    def _text(self, row: Row, name: str) -> str:
        return require_text(row.get(name), name, allow_blank=self.takes_blanks)


class WindowParams(TextParams):
    stride: Annotated[int, Field(ge=0), NOT_BOOLEAN] | None = None


class Windowed(EncoderTask):
    """It reads a text of any length."""

    truncates = False
    gives_offsets: ClassVar[bool] = True

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        super().__init__(engine_config, model_name)
        self._windows = windows_of(engine_config)

    def check_params(self, params: Any) -> None:
        self._windows.check_stride(params.stride)
        if self.gives_offsets and params.template and params.truncates:
            raise InputError(
                "`truncation` would cut the cells of the `template`, and move the offsets of all "
                "that follows them. Load without it, to read long texts in windows."
            )


def windows_of(engine_config: EngineConfig) -> WindowSplitter:
    checkpoint, truncation = engine_config.checkpoint, engine_config.settings.truncation
    vocabulary = checkpoint.config.get_text_config().vocab_size
    return WindowSplitter(
        checkpoint.tokenizer, engine_config.plan.max_context, truncation, vocabulary
    )


def require_head(checkpoint: Checkpoint, head: Head, purpose: str) -> None:
    if checkpoint.architecture and tuned_head(checkpoint.architecture) != head:
        raise CheckpointError(
            f"{checkpoint.architecture} has no trained {purpose} head. Choose another task, or a "
            "checkpoint that was fine-tuned for this one."
        )


def softmax(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).softmax(-1).numpy()


def encoder_input(
    engine_config: EngineConfig, declared: SentenceConfig, *, pairs: bool
) -> EncoderInput:
    """Encoders truncate on the right unless told otherwise, as their reference libraries do."""
    tokenizer, config = engine_config.checkpoint.tokenizer, engine_config.checkpoint.config
    chat = None
    if messages := declared.messages:
        chat = EncoderChat(tokenizer, config.model_type, messages.format, messages.options)
        chat.require_read(2 if pairs else 1, declared.default_prompt)
    return EncoderInput(
        tokenizer,
        engine_config.plan.max_context,
        engine_config.settings.truncation or tokenizer.truncation_side,
        config.get_text_config().vocab_size,
        lower_case=declared.lower_case,
        chat=chat,
        restore_suffix=bool(messages and messages.restore_suffix),
    )


class Encoding(OutputProcessor):
    def __init__(
        self,
        inputs: list[Encoded],
        finish: Callable[[list[Any]], dict[str, Any]],
        unpooled: int = 0,
    ) -> None:
        """`finish` makes the answer from each input's array."""
        requests = (Request(e.tokens, segments=e.segments, unpooled=unpooled) for e in inputs)
        jobs = [Job(key, request) for key, request in enumerate(requests)]
        super().__init__(jobs, truncated=sum(encoded.truncated for encoded in inputs))
        self._finish, self._context = finish, copy_context()  # which has the call's deadline

    def result(self) -> dict[str, Any]:
        return self._context.run(self._finish, [end.value for end in self.finished])
