"""The attention function that stock model classes call, and the step that it serves."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from torch import Tensor, nn

from ..backends.backend import Backend
from ..backends.kv_cache import CacheShape, PagedCache, StateShape
from ..backends.metadata import AttentionMetadata
from ..backends.operands import AttentionOptions, Recurrence
from ..model_info.cached_layers import mixers_of
from .mla import find_absorbed

# Two copies of this package can share a process, so each registers under its own module's name.
IMPLEMENTATION = __name__.replace(".", "_")
_IRRELEVANT = {"position_ids", "cache_position", "use_cache", "dropout", "logits_to_keep"}


class Attend(Protocol):
    def __call__(
        self,
        module: nn.Module,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        asked: AttentionOptions,
    ) -> Tensor:
        """All are [tokens, heads, width]. It reaches the model as the argument `stoker_step`."""


class Mix(Protocol):
    """What a decoder's `stoker_step` does besides, for layers with a state. See the operators."""

    def convolve(self, module: nn.Module, x: Tensor, taps: Tensor) -> Tensor: ...

    def scan(self, module: nn.Module, recurrence: Recurrence) -> Tensor: ...


@dataclass(frozen=True)
class AttentionLayer:
    """One call of attention in a forward pass. Its index among them is its layer id."""

    name: str  # of its module
    heads: int
    shape: CacheShape
    options: AttentionOptions


@dataclass(frozen=True)
class StateLayer:
    """One convolution or scan in a forward pass."""

    name: str
    shape: StateShape
    operands: Tensor | Recurrence  # a sample, for its sizes and type


class Survey:
    """Notes what each layer asks of the cache, and computes nothing."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._names = {module: name for name, module in model.named_modules()} if model else {}
        self.layers: list[AttentionLayer] = []
        self.states: list[StateLayer] = []
        self._owners: dict[object, int] = {}

    @property
    def window(self) -> int:
        """The widest of its sliding layers', or 0."""
        return max((layer.options.window or 0 for layer in self.layers), default=0)

    def __call__(
        self,
        module: nn.Module,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        asked: AttentionOptions,
    ) -> Tensor:
        given = (asked.window, *((t.untyped_storage(), t.storage_offset()) for t in (keys, values)))
        shape = CacheShape(
            *(keys.shape[1], keys.shape[2], values.shape[2], keys.dtype, keys.device),
            sliding=bool(asked.window),
            latent=find_absorbed(module) is not None,
            owner=self._owners.get(given),
        )
        self._owners.setdefault(given, len(self.layers))
        self.layers.append(AttentionLayer(self._names[module], queries.shape[1], shape, asked))
        return queries.new_zeros(*queries.shape[:2], values.shape[2])

    def convolve(self, module: nn.Module, x: Tensor, taps: Tensor) -> Tensor:
        shape = StateShape((len(taps) - 1, x.shape[1]), x.device)
        self.states.append(StateLayer(self._names[module], shape, x))
        return taps.new_zeros(x.shape)

    def scan(self, module: nn.Module, recurrence: Recurrence) -> Tensor:
        values = recurrence.values
        shape = values.shape[1], recurrence.keys.shape[2], values.shape[2]
        state = StateShape(shape, values.device)
        self.states.append(StateLayer(self._names[module], state, recurrence))
        return values.new_zeros(values.shape)


def layer_ids(
    model: nn.Module, *kinds: Iterable[AttentionLayer | StateLayer]
) -> dict[nn.Module, list[int]]:
    """Each call's index among those of its kind. A module may make several in a pass."""
    ids = defaultdict(list)
    for layers in kinds:
        for index, layer in enumerate(layers):
            ids[model.get_submodule(layer.name)].append(index)
    return dict(ids)


class ForwardContext:
    """One forward pass over the paged cache."""

    def __init__(
        self,
        backend: Backend,
        cache: PagedCache,
        metadata: AttentionMetadata,
        ids: Mapping[nn.Module, list[int]],
    ) -> None:
        self.backend, self.cache, self.metadata = backend, cache, metadata
        self._ids = ids
        self._calls: Counter[nn.Module] = Counter()

    def __call__(
        self,
        module: nn.Module,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        asked: AttentionOptions,
    ) -> Tensor:
        cache, metadata = (
            self.cache.layers[self._next(module)],
            self.metadata.of_layer(asked.window),
        )
        cache.store(metadata, keys, values)
        return self.backend.attention(queries, cache, metadata, asked)

    def convolve(self, module: nn.Module, x: Tensor, taps: Tensor) -> Tensor:
        return self.backend.convolution(
            x, taps, self.cache.states[self._next(module)], self.metadata
        )

    def scan(self, module: nn.Module, recurrence: Recurrence) -> Tensor:
        return self.backend.scan(recurrence, self.cache.states[self._next(module)], self.metadata)

    def _next(self, module: nn.Module) -> int:
        self._calls[module] += 1
        return self._ids[module][self._calls[module] - 1]


class StepDropped(NotImplementedError):
    """`stoker_step` did not reach the attention function."""


def call_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,  # [1, key heads, tokens, width], after RoPE
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    stoker_step: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    causal: bool = True,  # ours, and False only for whole sequences
    **others: object,
) -> tuple[Tensor, None]:
    if stoker_step is None:
        raise StepDropped("the model does not pass extra arguments on to its attention")
    unknown = [k for k, v in others.items() if k not in _IRRELEVANT and isinstance(v, Tensor)]
    if unknown or attention_mask is not None or is_causal is False:
        raise NotImplementedError(f"its attention needs {(unknown or ['a mask of its own'])[0]}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    queries, keys, values = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    options = AttentionOptions(scale, sliding_window, softcap, s_aux, causal)
    attend = partial(stoker_step, module, keys=keys, values=values, asked=options)
    latent = find_absorbed(module)
    return (latent.around(attend, queries) if latent else attend(queries)).unsqueeze(0), None


def propagate_context(model: nn.Module) -> None:
    """Attention modules and mixers get the step of the model's call that is under way."""
    context: dict[str, object] = {}

    def take(_: nn.Module, __: object, options: dict[str, object]) -> None:
        context.update({name: options[name] for name in options.keys() & {"stoker_step"}})

    model.register_forward_pre_hook(take, with_kwargs=True)
    model.register_forward_hook(lambda *_: context.clear(), always_call=True)
    attending = (module for module in model.modules() if getattr(module, "is_causal", False))
    for module in (*attending, *mixers_of(model).values()):
        module.register_forward_pre_hook(
            lambda _, arguments, options: (arguments, options | context), with_kwargs=True
        )
