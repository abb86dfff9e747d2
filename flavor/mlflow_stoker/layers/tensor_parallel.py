"""Layers that hold one rank's part of a weight, and exchange results with the other ranks."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from ..devices.peers import Peers
from ..model_info.tensor_parallel import Section

WHOLE = slice(None)


class Collective(nn.Module):
    """An exchange among the ranks. It is a module so that a graph can record it."""

    def __init__(self, exchange: Callable[[Tensor], Tensor], name: str = "all-reduce") -> None:
        super().__init__()
        self._exchange, self.name = exchange, name

    def forward(self, x: Tensor) -> Tensor:
        return self._exchange(x)


class ParallelLayer(nn.Module):
    """`inner` holds `weight[rows][:, columns]` of the whole layer. A later pass may replace it
    with anything that is linear in the same inputs."""

    def __init__(
        self, inner: nn.Module, rows: list[int] | slice = WHOLE, columns: slice = WHOLE
    ) -> None:
        super().__init__()
        self.inner, self.rows, self.columns = inner, rows, columns

    @property
    def weight(self) -> Tensor:
        """Model code asks it for a dtype or a device."""
        return self.inner.weight  # type: ignore[return-value]


class ColumnParallelLinear(ParallelLayer):
    """Sharded by its outputs, which stay on this rank."""

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x)


class RowParallelLinear(ParallelLayer):
    """Sharded by its inputs. It may hold more `columns` than its `own`, so that groups of quantized
    weights stay whole, and those get zeros."""

    def __init__(self, inner: nn.Module, columns: slice, own: range, peers: Peers) -> None:
        super().__init__(inner, columns=columns)
        self._padding = own.start - columns.start, columns.stop - own.stop
        self._sum = Collective(peers.sum)

    def forward(self, x: Tensor) -> Tensor:
        return self._sum(self.inner(F.pad(x, self._padding) if any(self._padding) else x))


class ParallelLMHead(ParallelLayer):
    """The head, sharded by token. Every rank gets all the logits."""

    def __init__(self, inner: nn.Module, tokens: Section, peers: Peers) -> None:
        own = tokens.shard(peers.rank, peers.count)
        super().__init__(inner, slice(own.start, own.stop))
        widths = [len(tokens.shard(rank, peers.count)) for rank in range(peers.count)]
        self._gather = Collective(partial(peers.gather, widths=widths), "all-gather")

    def forward(self, x: Tensor) -> Tensor:
        return self._gather(self.inner(x))


class VocabParallelEmbedding(ParallelLayer):
    """The table of tokens. A rank gives zeros for the tokens that another holds."""

    def __init__(self, inner: nn.Module, own: range, peers: Peers) -> None:
        super().__init__(inner, slice(own.start, own.stop))
        self._own, self._sum = own, Collective(peers.sum)

    def forward(self, x: Tensor) -> Tensor:
        elsewhere = (x < self._own.start) | (x >= self._own.stop)
        found = self.inner((x - self._own.start).masked_fill(elsewhere, 0))
        return self._sum(found.masked_fill(elsewhere.unsqueeze(-1), 0))


class ParallelMoE(nn.Module):
    def __init__(self, inner: nn.Module, peers: Peers) -> None:
        super().__init__()
        self.inner, self._sum = inner, Collective(peers.sum)

    def forward(self, *arguments: object, **options: object) -> Tensor:
        return self._sum(self.inner(*arguments, **options))


class ParallelNorm(nn.Module):
    """A norm across all heads, or all of an MLP's width, needs the other ranks' parts."""

    def __init__(self, inner: nn.Module, section: Section, peers: Peers) -> None:
        super().__init__()
        self.inner, self._sum, self._size = inner, Collective(peers.sum), len(section)
        self._own = own = section.shard(peers.rank, peers.count)
        # Of several ranks with the same key head, the first gives it.
        self._gives = not peers.rank or section.shard(peers.rank - 1, peers.count) != own

    def forward(self, x: Tensor) -> Tensor:
        own, x = self._own, x if self._gives else x * 0
        whole = self._sum(F.pad(x, (own.start, self._size - own.stop)))
        return self.inner(whole).narrow(-1, own.start, len(own)).contiguous()
