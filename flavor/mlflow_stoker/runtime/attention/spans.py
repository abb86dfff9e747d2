"""Attention for a whole step: the decoding rows together, then each span of a prompt."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .dense import PaddedDecode, Prefill
from .layout import Layout
from .step import Options

Part = Callable[[Tensor, Tensor, Tensor, Options], list[Tensor]]


class SpanAttention:
    """With its default `decode`, this is the portable path that faster ones are checked against.

    Indices and masks are built once, for all the layers that have the same device and shape.
    """

    def __init__(self, layout: Layout, decode: Callable[..., Part] = PaddedDecode) -> None:
        self._layout = layout
        self._decode = decode
        self._parts: dict[Any, list[Part]] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
        layout, window = self._layout, options.window
        kind = (query.device, window, query.shape[1], keys.shape[1])
        if (parts := self._parts.get(kind)) is None:
            parts = [self._decode(layout, window, query, keys)] if layout.decoding else []
            prompts = range(layout.decoding, len(layout.batch))
            parts += [Prefill(layout, row, window, query) for row in prompts]
            self._parts[kind] = parts
        outputs = [output for part in parts for output in part(query, keys, values, options)]
        return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)
