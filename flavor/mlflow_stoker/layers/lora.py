"""The pass that gives linear layers their LoRA adapters, unmerged."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backends.cpu.matrix import PanelMatrix
from ..backends.lora import LoraMapping, LoraUpdates
from ..model_info.lora import Adapter, refusal
from .tensor_parallel import ParallelLayer


def attach_adapters(
    model: PreTrainedModel, adapters: Sequence[Adapter], dtype: torch.dtype
) -> LoraMapping:
    """The runner tells the result whose each token of a step is."""
    lora = LoraMapping(
        len(adapters), max(rank for each in adapters for rank in each.ranks.values())
    )
    for name in dict.fromkeys(name for adapter in adapters for name in adapter.ranks):
        own = {adapter: adapter.pair(name) for adapter in adapters if name in adapter.ranks}
        down, up = next(iter(own.values()))
        pairs = [own.get(adapter, (down[:0], up[:, :0])) for adapter in adapters]
        if isinstance(layer := model.get_submodule(name), ParallelLayer):
            pairs = [(down[:, layer.columns], up[layer.rows]) for down, up in pairs]
            name, layer = f"{name}.inner", layer.inner
        if isinstance(matrix := getattr(layer, "matrix", None), PanelMatrix):
            matrix.adapt(pairs, lora)  # so that a graph computes them too
        else:
            base = layer.base if isinstance(layer, LoraLinear) else layer
            model.set_submodule(name, LoraLinear(base, LoraUpdates(pairs, lora, dtype)))
    return lora


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Module, updates: LoraUpdates) -> None:
        super().__init__()
        self.base, self._updates = base, updates

    @property
    def weight(self) -> Tensor | nn.Module:
        return self.base.weight

    def forward(self, x: Tensor) -> Tensor:
        return self._updates.add_updates(x, self.base(x))


def require_whole_steps(
    model: PreTrainedModel, adapters: Sequence[Adapter], run_steps: Callable[[], object]
) -> None:
    """A layer knows a token's adapter by the token's place, so it must be called on all of a step's
    tokens. The head is not, nor is a layer whose weight the model multiplies by itself."""
    layers = {name: adapter for adapter in adapters for name in adapter.ranks}
    seen: dict[nn.Module, list[int]] = defaultdict(list)

    def count(module: nn.Module, _: object, output: Tensor) -> None:
        seen[module].append(output.shape[:-1].numel())

    table = model.get_input_embeddings()
    with ExitStack() as hooks:
        for module in (table, *map(model.get_submodule, layers)):
            hooks.enter_context(module.register_forward_hook(count))
        run_steps()
    for name, adapter in layers.items():
        if seen[model.get_submodule(name)] != seen[table]:
            raise refusal(adapter.name, f"the model does not pass every token through {name}")
