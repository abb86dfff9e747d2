"""What the tasks that run an encoder share."""

from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from ..errors import InputError
from ..model_info.engine_config import EngineConfig
from ..params import TextParams
from ..preprocess.tokenizer import require_text
from ..preprocess.windows import WindowSplitter
from ..services.output_processor import Row
from ..validation import NOT_BOOLEAN
from .text import TextTask


class EncoderTask(TextTask):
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


def softmax(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).softmax(-1).numpy()
