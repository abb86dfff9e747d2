"""One pass of a model that embeds texts and images in one space. A step has only one kind."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ..engine.step import EncodeBatch, TokenVectors, Vectors
from ..model_info.checkpoint import Head
from ..model_info.spec import Inputs
from .encoder import EncoderRunner, ImageRunner
from .inputs import pad

Finder = Callable[[np.ndarray], Any]  # from a row's tokens, the place of the one that is read


class FixedLength(NamedTuple):
    """The padding with which a model was trained, and which is part of what it reads."""

    length: int
    token: int
    left: bool
    masked: bool  # no token attends to it

    def fill(self, step: EncodeBatch) -> EncodeBatch:
        """The token types of the result are its mask, if there is one."""
        sizes, host = np.diff(step.query_start_loc), torch.device("cpu")
        padded = pad(step.tokens, sizes, self.token, host, left=self.left, least=self.length)
        tokens, mask = (each.flatten().numpy() for each in padded)
        starts = np.arange(len(sizes) + 1) * padded[0].shape[1]
        return EncodeBatch(tokens, mask if self.masked else mask[:0], starts, step.unpooled)


class DualRunner(EncoderRunner):
    """Its model's `forward` gives the features of texts."""

    def __init__(self, model: PreTrainedModel, inputs: Inputs, fixed: FixedLength | None) -> None:
        super().__init__(model, Head.EMBED, inputs, None)
        self.by_row, self.fixed = True, fixed
        self.images: ImageRunner | None = None
        self.finder: Finder | None = None  # if the model looks for the token that ends a text

    def result(self, output: ModelOutput) -> Tensor:
        return output.pooler_output

    def start(self, step: EncodeBatch) -> Callable[[], Vectors | TokenVectors]:
        if step.media and self.images:
            vectors = self.images.execute(step)
            return lambda: vectors
        return super().start(self.fixed.fill(step) if self.fixed else step)

    def _selected(self, step: EncodeBatch) -> np.ndarray | None:
        if not (self.finder and self.graph):
            return super()._selected(step)
        rows = np.split(step.tokens, step.query_start_loc[1:-1])
        return step.query_start_loc[:-1] + [self.finder(row) if len(row) else 0 for row in rows]

    def _run_stock(self, step: EncodeBatch) -> Tensor:
        tokens, mask = pad(step.tokens, np.diff(step.query_start_loc), 0, self.device)
        if self.fixed and len(step.token_types):
            mask = torch.from_numpy(step.token_types).to(mask).view_as(mask)
        assert self.model
        return self.result(self.model(input_ids=tokens, attention_mask=mask))
