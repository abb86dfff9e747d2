"""Shows, on the user's own model, that continuous batching gives what each row gives alone."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..backends.backend import Backend
from ..backends.lora import LoraMapping
from ..backends.operands import DecoderModel
from ..engine.batch import Span
from ..engine.kv_cache.manager import CacheSize
from ..engine.request import Request
from ..layers.attention import IMPLEMENTATION, AttentionLayer, StepDropped, Survey
from ..layers.direct import whole_model
from ..layers.forward_context import propagate_context
from ..layers.fusing import fuse_decoder, fuse_norms
from ..layers.lora import adapt, require_whole_steps
from ..layers.mamba import adopt_mixers
from ..layers.mla import absorb_expansions
from ..model_info import compat
from ..model_info.cached_layers import mixers_of
from ..model_info.lora import Adapter
from ..model_info.spec import LayerSpec, ModelSpec
from ..runners.decoder import DecoderRunner
from ..runners.padded import input_device
from .verify import Disagreement, own_states, passes, random_rows, require_close_logits, step_of

_LENGTHS = (13, 6, 9)
# For each step, the (row, start, end) of its spans: whole prompts, chunks, and decoding rows
# beside prompts and beside each other.
_STEPS = (
    ((0, 0, 5), (1, 0, 4)),
    ((1, 4, 5), (2, 0, 8), (0, 5, 12)),
    ((0, 12, 13), (1, 5, 6), (2, 8, 9)),
)


def survey(model: PreTrainedModel) -> Survey:
    """What each layer asks of the cache. From here on the model calls our attention function."""
    compat.use_attention(model, IMPLEMENTATION)
    adopt_mixers(model)
    absorb_expansions(model, IMPLEMENTATION)
    tokens, found = torch.zeros(1, 2, dtype=torch.long, device=input_device(model)), Survey()
    positions = torch.arange(2, device=tokens.device)[None]
    run = partial(model, input_ids=tokens, position_ids=positions, use_cache=False)
    try:
        run(stoker_step=found)
        dropped = set(mixers_of(model).values()) != {each.module for each in found.states}
    except StepDropped:
        dropped = True
    if dropped:
        propagate_context(model)
        run(stoker_step=(found := Survey()))
    if not (found.layers or found.states):
        raise Disagreement("it never calls a registered attention function")
    return found


def observed(
    model: PreTrainedModel, found: Survey, spec: ModelSpec, max_context: int
) -> list[LayerSpec]:
    """The layers as they are, which may not be as the config implies."""
    # A window that lives only in the mask is too wide for a short row to show.
    narrow = any(layer.window and layer.window < max_context for layer in spec.layers)
    if narrow and not any(layer.options.window for layer in found.layers):
        raise Disagreement("it does not tell its attention function about its sliding window")
    names = {module: name for name, module in model.named_modules()}
    states = [LayerSpec(names[each.module], state=prod(each.shape.shape)) for each in found.states]
    # A state may sway a short row too little to show.
    if sum(layer.state for layer in states) < sum(layer.state for layer in spec.layers):
        raise Disagreement("it has a kind of recurrent layer for which our cache holds no state")
    return states + [
        LayerSpec(
            names[layer.module],
            layer.heads,
            layer.shape.heads,
            layer.shape.key_width,
            layer.shape.value_width,
            layer.options.window,
            latent=layer.shape.latent,
            borrows=layer.shape.owner is not None,
        )
        for layer in found.layers
    ]


def _most_faithful(model: PreTrainedModel, layers: Sequence[AttentionLayer]) -> str:
    """Of transformers' attention functions. Eager alone honours soft caps and sinks, but it holds
    scores in the model's type, and a healthy model's can be too large for 16 bits."""
    plain = not any(layer.options.softcap or layer.options.sinks is not None for layer in layers)
    narrow = model.dtype != torch.float32
    return "sdpa" if plain and narrow and compat.supports_sdpa(model) else "eager"


class DecoderCheck:
    def __init__(
        self,
        model: PreTrainedModel,
        spec: ModelSpec,
        found: Survey,
        backend: Backend,
        block_size: int,
    ) -> None:
        self._model, self._spec, self._layers = model, spec, found.layers
        self._rows = random_rows(spec.inputs, _LENGTHS)
        blocks = len(_LENGTHS) * -(-max(_LENGTHS) // block_size)
        self._runner = DecoderRunner(
            model, found, backend, CacheSize(blocks, block_size, states=len(_LENGTHS))
        )

    def require_stock_logits(self) -> None:
        model, device = self._model, self._runner.device
        compat.use_attention(model, _most_faithful(model, self._layers))
        alone = [model(torch.tensor([row], device=device)).logits[0] for row in self._rows]
        compat.use_attention(model, IMPLEMENTATION)
        expected = torch.stack([alone[row][end - 1] for step in _STEPS for row, _, end in step])
        require_close_logits(self._logits(), expected, model)

    def adapt(self, adapters: Sequence[Adapter], dtype: torch.dtype) -> LoraMapping:
        """From here on, the check's rows have adapters too."""
        if adapters:
            require_whole_steps(self._model, adapters, self._logits)
            self._runner.lora = adapt(self._model, adapters, dtype)
        return self._runner.lora

    def fuse(self, max_context: int, also: Callable[[], None], *, calls_layers: bool) -> bool:
        """Compared at the far end of the context, where some models begin to scale queries.
        `also` is another check that fused blocks must pass."""
        model, shift = self._model, max(0, max_context - max(_LENGTHS))
        expected = self._logits(shift) if self._spec.blocks else None
        fuse_norms(model, self._runner.backend)
        if expected is None:
            return False
        if not (undo := fuse_decoder(model, self._spec, self._layers, calls_layers=calls_layers)):
            return False
        if passes(
            "fused blocks", lambda: require_close_logits(self._logits(shift), expected, model)
        ) and passes("fused blocks", also):
            return True
        undo()
        return False

    def whole(self, max_context: int) -> DecoderModel | None:
        """For a model whose blocks are fused. The same operators run, so the logits must be the
        same to the bit."""

        def compare() -> None:
            expected = self._logits().float()
            prefiltered = self._spec.footprint.prefiltered
            self._runner.whole = whole_model(self._model, max_context, prefiltered=prefiltered)
            if not torch.equal(self._logits(), expected):
                raise Disagreement("the model does more than call its parts")
            if not all(map(torch.equal, self._logits(greedy=True).max(1), expected.max(1))):
                raise Disagreement("the prefilter of its head misses the largest logit")

        return self._runner.whole if passes("direct calls", compare) else None

    def _logits(self, shift: int = 0, *, greedy: bool = False) -> Tensor:
        """Those at the end of each span. The rows' blocks are interleaved, as they are in use."""
        tables = [[*range(row, self._runner.cache.blocks, len(_LENGTHS))] for row in range(3)]
        steps = (
            step_of(
                own_states(
                    Span(
                        row,
                        Request((), max_tokens=1, adapter=min(row, self._runner.lora.adapters) - 1),
                        self._rows[row][:end],
                        start,
                        end,
                        tables[row],
                    )
                    for row, start, end in spans
                )
            )
            for spans in _STEPS
        )
        return torch.cat([self._runner.logits(step, shift, greedy=greedy) for step in steps])
