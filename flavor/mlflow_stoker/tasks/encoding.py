"""What the tasks that run an encoder share."""

from collections.abc import Callable
from typing import Annotated, ClassVar, TypeVar

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field

from ..errors import InputError
from ..model_info.checkpoint import Checkpoint, tuned_head
from ..model_info.engine_config import EngineConfig
from ..params import TextParams
from ..preprocess.tokenizer import require_text
from ..preprocess.windows import WindowSplitter
from ..services.encoding import require_head
from ..services.output_processor import Result, Row
from ..validation import NOT_BOOLEAN
from .text import P, TextTask


class EncoderTask(TextTask[P]):
    required: ClassVar[tuple[str, ...]] = ("text",)
    example: ClassVar[Row] = {"text": "Hi"}
    truncates = True
    takes_blanks = False  # only for the callers of an old flavor, which scored them

    def _text(self, row: Row, name: str) -> str:
        return require_text(row.get(name), name, allow_blank=self.takes_blanks)


class WindowParams(TextParams):
    stride: Annotated[int, Field(ge=0), NOT_BOOLEAN] | None = None


W = TypeVar("W", bound=WindowParams)


class Windowed(EncoderTask[W]):
    """It reads a text of any length."""

    truncates = False

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        super().__init__(engine_config, model_name)
        self._windows = make_splitter(engine_config)

    def check_params(self, params: W) -> None:
        self._windows.check_stride(params.stride)


class SpanTask(Windowed[W]):
    """It finds spans of a text, with a head that was trained for just that."""

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return tuned_head(checkpoint.architecture) is cls.head

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require_head(checkpoint, cls.head, cls.name.replace("-", " "))

    def check_params(self, params: W) -> None:
        super().check_params(params)
        if params.template and self.may_truncate(self.services.config.settings.truncation):
            raise InputError(
                "`truncation` would cut the cells of the `template`, and move the offsets of all "
                "that follows them. Load without it, to read long texts in windows."
            )


def make_splitter(engine_config: EngineConfig) -> WindowSplitter:
    checkpoint, truncation = engine_config.checkpoint, engine_config.settings.truncation
    vocabulary = checkpoint.config.get_text_config().vocab_size
    return WindowSplitter(
        checkpoint.tokenizer, engine_config.plan.max_context, truncation, vocabulary
    )


def top_schema(name: str, top_k: int | None) -> pa.Schema:
    more = {f"{name}s": pa.list_(pa.string()), "scores": pa.list_(pa.float64())} if top_k else {}
    return pa.schema({name: pa.string(), "score": pa.float64(), **more})


def pick_top(
    name: str, scores: torch.Tensor, top_k: int | None, spell: Callable[[int], str]
) -> Result:
    """The best label or token, and with `top_k` a list of the best."""
    values, ids = (part.tolist() for part in scores.topk(min(top_k or 1, len(scores))))
    names = list(map(spell, ids))
    more = {f"{name}s": names, "scores": values} if top_k else {}
    return {name: names[0], "score": values[0], **more}


def softmax(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).softmax(-1).numpy()
