"""What LoRA adapters add to a linear layer, when each row of a step may have its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

T = TypeVar("T")
Pair = tuple[Tensor, Tensor]  # down [rank, inputs], and up [outputs, rank] with the scale in it


class LoraMapping:
    """The adapter of each token of the step that is running. A model's layers share one."""

    def __init__(self, adapters: int = 0, largest_rank: int = 0) -> None:
        self.adapters, self.largest_rank = adapters, largest_rank
        self.choose(None)

    def choose(self, of_tokens: Tensor | None) -> None:
        """An index for each token, or -1 for the base. None if no token has an adapter."""
        self.of_tokens = of_tokens
        self._derived: dict[object, Any] = {}

    @contextmanager
    def chosen(self, of_tokens: Tensor | None) -> Iterator[None]:
        self.choose(of_tokens)
        try:
            yield
        finally:
            self.choose(None)

    def derived(self, key: object, make: Callable[[], T]) -> T:
        """What a backend makes of them, once for all of a step's layers."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]


class LoraUpdates:
    """In plain torch, which specifies the CPU's kernel. All adapters are one pair of matrices, and
    a token keeps the ranks of its own, so that the number of launches does not grow with them."""

    def __init__(self, pairs: Sequence[Pair], lora: LoraMapping, dtype: torch.dtype) -> None:
        """A pair for each adapter, which has rank 0 if it leaves this layer alone."""
        self._lora = lora
        self._down = torch.cat([down for down, _ in pairs]).to(dtype)
        self._up = torch.cat([up for _, up in pairs], 1).to(dtype)
        ranks = torch.tensor([len(down) for down, _ in pairs])
        self._adapter_of_rank = torch.repeat_interleave(ranks)

    def add_updates(self, x: Tensor, y: Tensor) -> Tensor:
        """`y` is the layer's own output for `x`."""
        if self._down.device != (device := y.device):  # in the first step, which a check runs
            parts = self._down, self._up, self._adapter_of_rank
            self._down, self._up, self._adapter_of_rank = (part.to(device) for part in parts)
        if (of_tokens := self._lora.of_tokens) is None:
            return y
        lora = self._lora.derived(device, lambda: of_tokens.to(device))
        narrowed = F.linear(x.reshape(len(lora), -1).to(self._down), self._down)
        narrowed = torch.where(lora[:, None] == self._adapter_of_rank, narrowed, 0)
        return y + F.linear(narrowed, self._up).view(y.shape).to(y)
