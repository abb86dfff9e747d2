"""A layer of experts that a backend computes. Tokens are grouped by expert, so that each expert's
weights are read once in a step, and not at all if it has no token."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..backends.backend import Backend
from ..backends.operands import Activation, GroupedLinear, Matrix
from ..devices.threads import usable_threads
from ..model_info.moe import HeldExperts, held_experts, hold_experts
from .recognition import activation_of


class _Experts(nn.Module):
    def __init__(self, backend: Backend, held: HeldExperts, *, repacks: bool) -> None:
        super().__init__()

        def pack(index: int) -> list[Matrix]:
            packed = [backend.pack(weight) for weight in held.expert(index) if weight]
            if repacks:
                held.release(index)
            return packed

        with ThreadPoolExecutor(min(usable_threads(), 4)) as pool:
            *gates, ups, downs = zip(*pool.map(pack, range(held.count)), strict=True)
        self._backend, self._count, self._interleaved = backend, held.count, held.interleaved
        self._activate, self._post_norm = held.activate, held.post_norm
        self._down, self._skipped = GroupedLinear(downs), held.skipped
        self._fused = activation = self._recognise_activation(gated=held.gated)
        if activation:
            self._first = [GroupedLinear(ups, gates[0] if gates else None, activation)]
        else:
            self._first = [GroupedLinear(matrices) for matrices in (*gates, ups)]
        for name, child in held.named_children():
            self.add_module(name, child)

    def _apply_activation(self, *projected: Tensor) -> Tensor:
        """The model's own function of gate and up, or of up alone."""
        joined = torch.stack(projected, -1 if self._interleaved else -2)
        return self._activate(joined.flatten(-2))

    def _recognise_activation(self, *, gated: bool) -> Activation | None:
        def alone(gate: Tensor) -> Tensor:
            up = gate.roll(50, -1)  # its largest meet open gates, which shows if they are clipped
            return self._apply_activation(gate, up) / up

        return activation_of(alone if gated else self._apply_activation)

    def _run(self, rows: Tensor, sizes: Tensor) -> Tensor:
        projected = [self._multiply(rows, grouped, sizes) for grouped in self._first]
        inner = projected[0] if self._fused else self._apply_activation(*projected)
        return self._multiply(inner, self._down, sizes, self._skipped)

    def _multiply(
        self, x: Tensor, grouped: GroupedLinear, sizes: Tensor, before: int = 0
    ) -> Tensor:
        if spare := grouped.matrices[0].inputs - x.shape[1]:  # nf4 has whole groups of inputs
            x = F.pad(x, (before, spare - before))
        return self._backend.grouped_linear(x, grouped, sizes)


class RoutedExperts(_Experts):
    def forward(
        self,
        hidden_states: Tensor,  # [tokens, hidden]
        top_k_index: Tensor,  # [tokens, chosen]
        top_k_weights: Tensor,
    ) -> Tensor:
        tokens, chosen = top_k_index.shape
        experts, order = top_k_index.flatten().sort(stable=True)
        sizes = experts.bincount(minlength=self._count)
        rows = self._run(hidden_states.index_select(0, order // chosen), sizes)
        if self._post_norm:
            rows = self._post_norm(rows, experts)
        # Each token's rows, weighted and added up, in one pass.
        places, weights = order.argsort().view(tokens, chosen), top_k_weights.to(rows.dtype)
        return F.embedding_bag(places, rows, mode="sum", per_sample_weights=weights)


class ScaledExperts(_Experts):
    """A row of zeros is a token that did not choose the expert, and gives zeros."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        chosen = hidden_states.any(-1)  # [experts * tokens]
        output = torch.zeros_like(hidden_states)
        output[chosen] = self._run(hidden_states[chosen], chosen.view(self._count, -1).sum(1))
        return output


def pack_experts(model: nn.Module, backend: Backend, *, repacks: bool) -> None:
    """A backend that does not repack takes only quantized experts. In full, transformers' own
    layer groups their tokens."""
    waiting = hold_experts(model) if repacks else held_experts(model)
    while waiting:  # so that each is freed in its turn
        name, held = waiting.popitem()
        layer = RoutedExperts if held.routed else ScaledExperts
        model.set_submodule(name, layer(backend, held, repacks=repacks))
