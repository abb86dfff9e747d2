"""Records a graph from a model's own class, by tracing one short forward pass.

Linear layers, norms, activations, attention and recurrences are leaves, which become one node each.
What lies between them is traced operator by operator. Whether the graph is right is for the check
at load to say.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ..backends.operands import AttentionOptions, Matrix, Recurrence
from ..layers.attention import call_attention
from ..layers.linear import Linear, TiedLookup
from ..layers.lora import LoraLinear
from ..layers.moe import RoutedLinear
from ..layers.recognition import activation_of, norm_of
from ..layers.tensor_parallel import Collective
from ..model_info import compat
from ..model_info.units import is_linear
from . import ops
from .inline_attention import Distances, InlineAttentionTracer, NeedsDistances, with_distances
from .shadow import Rows, Unsupported
from .trace import Exports, Tracer, Unknown

_DECODED = 3  # tokens of the pass that is recorded
ENCODED = 7  # room for a class token and registers, and a count that no size of a model is like
ANY_TOKEN = 5
IMPLEMENTATION = __name__.replace(".", "_")
_recorder: ContextVar["Recorder | Distances"] = ContextVar("stoker_recorder")


def record_decoder(
    model: PreTrainedModel, device: torch.device, *, axes: int = 0, embedded: bool = False
) -> ops.Graph:
    """From token ids, or their embeddings, and positions to logits. The model calls our attention
    function already. Some models have a position on each of several `axes`."""
    recorder = Recorder(Tracer(_DECODED, whole=False))
    tokens = torch.arange(_DECODED, device=device)[None] + ANY_TOKEN
    first = model.get_input_embeddings()(tokens) if embedded else tokens
    positions = torch.arange(_DECODED, device=device).repeat(*[axes] * bool(axes), 1, 1)
    arguments = {
        "inputs_embeds" if embedded else "input_ids": recorder.add_input(first, 1),
        "position_ids": recorder.add_input(positions, -1),
    }
    recorder.tracer.positions = recorder.inputs[1]
    with recorder.tracing(model):
        logits = model(**arguments, use_cache=False, logits_to_keep=0, stoker_step=recorder).logits
    return recorder.finish(logits)


def record_encoder(
    model: PreTrainedModel,
    result: Callable[[Any], Tensor],
    max_length: int,
    *,
    device: torch.device,
    typed: bool,
) -> ops.Graph:
    """From token ids, positions and token types to the `result` of the model's output. Its rows
    have types if it is `typed`. To a model with a table of types, none is the same as type 0."""
    names = set(inspect.signature(model.forward).parameters)
    if not (typed or hasattr(model.config, "type_vocab_size")):
        names.discard("token_type_ids")

    def run(tokens: Tensor, types: Tensor, mask: Tensor) -> Tensor:
        more = {"token_type_ids": types, "use_cache": False}
        given = {name: value for name, value in more.items() if name in names}
        return result(model(input_ids=tokens, attention_mask=mask, **given))

    def made_up(length: int) -> list[Tensor]:
        return [torch.full((1, length), number, device=device) for number in (ANY_TOKEN, 0, 1)]

    def record(distances: Distances | None) -> ops.Graph:
        recorder = Recorder(tracer := InlineAttentionTracer(ENCODED, distances), distances)
        tokens, types, mask = made_up(ENCODED)
        for each in (tokens, torch.arange(ENCODED, device=device)[None], types):
            recorder.add_input(each, 1)
        tracer.positions, rows = recorder.inputs[1], Rows(tracer.shadows.tokens(tokens))
        tracer.shadows.define(mask, rows, ops.Pointwise("abs"), tracer.shadows.read(1, rows))
        with recorder.tracing(model):
            output = run(tokens, types, mask)
        recorder.require_known_masks(max_length)
        return recorder.finish(output)

    measure = partial(measure_distances, model, lambda length: run(*made_up(length)), max_length)
    with compat.attending_with(model, IMPLEMENTATION):
        return with_distances(record, measure)


def measure_distances(
    model: PreTrainedModel, run: Callable[[int], object], reach: int
) -> Distances:
    linears = (m for m in model.modules() if isinstance(m, Linear) or _is_library_linear(m))
    with (
        patch_methods({m: partial(_zeros, m) for m in linears if hasattr(m, "out_features")}),
        Distances(reach) as distances,
        _attending(distances),
    ):
        run(distances.length)
    return distances


@contextmanager
def _attending(function: "Recorder | Distances") -> Iterator[None]:
    token = _recorder.set(function)
    try:
        yield
    finally:
        _recorder.reset(token)


def record_tower(
    model: PreTrainedModel, first_block: nn.Module, run: Callable[[], Tensor]
) -> ops.Graph:
    """Of a model of images or audio: from what its first block is given to what `run` returns."""
    recorder = Recorder(Tracer(ENCODED, whole=True))

    def begin(_: nn.Module, arguments: tuple) -> tuple:
        with recorder.tracer.paused():
            return recorder.add_input(arguments[0][:1, :ENCODED].clone(), 1), *arguments[1:]

    with (
        compat.attending_with(model, IMPLEMENTATION),
        first_block.register_forward_pre_hook(begin),
        recorder.tracing(model),
    ):
        output = run()
    recorder.require_known_masks(ENCODED)
    return recorder.finish(output)


def is_recording() -> bool:
    return _recorder.get(None) is not None


def _is_library_linear(module: nn.Module) -> bool:
    """A model's own subclass, such as a router, may do more than multiply."""
    library = not type(module).__module__.startswith("transformers")
    return is_linear(module) or (library and hasattr(module, "in_features"))


def _zeros(layer: Any, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], layer.out_features)


@contextmanager
def patch_methods(
    methods: Mapping[nn.Module, Callable[..., object]], name: str = "forward"
) -> Iterator[None]:
    with ExitStack() as undo:
        for module, method in methods.items():
            if own := vars(module).get(name):
                undo.callback(setattr, module, name, own)
            else:
                undo.callback(delattr, module, name)
            setattr(module, name, method)
        yield


class Recorder:
    """It is a decoder's `stoker_step`, so layers of the cache are numbered as they are called."""

    def __init__(self, tracer: Tracer, distances: Distances | None = None) -> None:
        self.tracer, self.shadows, self._distances = tracer, tracer.shadows, distances
        self.inputs: list[ops.Value] = []
        self.masks: list[Callable[..., Tensor]] = []
        self._calls = self._layers = self._states = 0

    def add_input(self, tensor: Tensor, token_axis: int) -> Tensor:
        own = tensor.movedim(token_axis, 0)
        rows = Rows(np.arange(len(own), dtype=np.int8).repeat(own[0].numel()))
        self.inputs.append(ops.Value(rows.width, tensor.dtype, tensor.device))
        self.shadows.write(own, rows, self.inputs[-1])
        return tensor

    @contextmanager
    def tracing(self, model: nn.Module) -> Iterator[None]:
        leaves = {
            module: partial(self._call_leaf, module.forward, record)
            for module in model.modules()
            if (record := self._leaf(module))
        }
        models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
        silent = dict.fromkeys(models, lambda *_: None)  # the warning looks at the tokens
        with (
            _attending(self),
            patch_methods(leaves),
            patch_methods(silent, "warn_if_padding_and_no_attention_mask"),
            Exports(self.tracer),
            self.tracer,
        ):
            yield

    def finish(self, output: Tensor) -> ops.Graph:
        value, rows = self.shadows.read_rows(output)
        known = {
            (0,): "first",
            (self.tracer.tokens - 1,): "last",
            (*range(self.tracer.tokens),): "each",
        }
        if (token := known.get((*np.unique(rows.tokens).tolist(),))) is None:
            raise Unsupported("its result is that of some tokens only")
        graph = ops.Graph(tuple(self.inputs), (), value, cast(Any, token)).with_nodes(
            self.shadows.nodes
        )
        require_known(graph)
        return graph

    def require_known_masks(self, length: int) -> None:
        """A short row would not show a window that lives only in a mask."""
        options = [op.options for op, _, _ in self.shadows.nodes if isinstance(op, ops.Attention)]
        query, keys, zero = (
            torch.tensor([[0], [length // 2], [length - 1]]),
            torch.arange(length),
            torch.tensor(0),
        )
        told = [
            ((keys <= query) | (not each.causal)) & ((keys - query).abs() < (each.window or length))
            for each in options
        ]
        made = [mask(zero, zero, query, keys) for mask in self.masks] or [keys >= 0]
        same = np.array([[bool((mask == seen).all()) for seen in told] for mask in made])
        if told and not (same.any(0).all() and same.any(1).all()):
            raise Unsupported("its masks are not those of which its attention function is told")

    def _leaf(self, module: nn.Module) -> Callable[..., None] | None:
        """What records a call of the module, given its result and its arguments."""
        tracer = self.tracer
        if isinstance(module, Collective):
            return partial(self._collective, module)
        if isinstance(module, TiedLookup):
            return partial(tracer.look_up, ops.TiedEmbedding(module.matrix), module.matrix.inputs)
        if isinstance(module, RoutedLinear):
            return partial(self._routed_linear, module)
        if isinstance(module, Linear | LoraLinear) or _is_library_linear(module):
            return partial(self._linear, module)
        if [*module.children(), *module.buffers()] or isinstance(
            module, nn.LayerNorm | nn.Dropout | nn.Identity
        ):
            return None
        if [*module.parameters()]:
            return partial(tracer.normalize, norm=norm) if (norm := norm_of(module)) else None
        return (name := activation_of(module)) and (lambda y, x: tracer.pointwise(y, name, x))

    def _call_leaf(
        self,
        forward: Callable[..., Tensor],
        record: Callable[..., None],
        *args: Tensor,
        **kwargs: Tensor,
    ) -> Tensor:
        if self.tracer.pauses or not self.shadows.is_traced(next(iter((*args, *kwargs.values())))):
            with self.tracer.paused():
                return forward(*args, **kwargs)
        with self.tracer.paused():
            result = forward(*args, **kwargs).clone()  # it may be a view of what it was given
            try:
                record(result, *args, *kwargs.values())
            except Unsupported as error:
                self.tracer.give_up(str(error), [result], (*args, *kwargs.values()))
        return result

    def _linear(self, module: nn.Module, result: Tensor, x: Tensor) -> None:
        matrix = module.matrix if isinstance(module, Linear) else cast(Matrix, module)
        tokens, width = self.shadows.tokens(x), x.shape[-1]
        parts = self.shadows.read_groups(x, Rows(tokens), width)  # a token may have several rows
        outputs = (
            self.shadows.add(ops.Linear((matrix,)), (part,), result.shape[-1], result)
            for part in parts
        )
        self.shadows.write(result, Rows.of_groups(tokens, result.shape[-1]), *outputs)

    def _routed_linear(
        self, module: RoutedLinear, result: Tensor, x: Tensor, choices: Tensor
    ) -> None:
        (value, _), (chosen, rows) = map(self.shadows.read_rows, (x, choices))
        own = Rows.of_groups(rows.tokens[..., None], result.shape[-1])
        self.shadows.define(result, own, ops.RoutedLinear(module.grouped), value, chosen)

    def _collective(self, module: Collective, result: Tensor, x: Tensor) -> None:
        (value, rows), width = self.shadows.read_rows(x), x.shape[-1]
        op = ops.Torch(module.name, lambda x: module(x.unflatten(1, (-1, width))).flatten(1))
        self.shadows.define(result, Rows.of_groups(rows.tokens, result.shape[-1]), op, value)

    def _define(
        self, like: Tensor, shape: Sequence[int], op: ops.Op, *given: Tensor | ops.Value
    ) -> Tensor:
        """An operator on [tokens, ...] that looks at other tokens. Nothing is computed."""
        with self.tracer.paused():
            result = like.new_zeros(shape)
            inputs = [self._each_token(x) if isinstance(x, Tensor) else x for x in given]
        tokens = np.arange(self.tracer.tokens, dtype=np.int8).repeat(result[0].numel())
        self.shadows.define(result, Rows(tokens), op, *inputs)
        return result

    def _each_token(self, x: Tensor, count: int = 0) -> ops.Value:
        if len(x) != (count or self.tracer.tokens):
            raise Unsupported("its attention is over something other than its tokens")
        tokens = np.arange(len(x), dtype=np.int8).reshape(-1, *[1] * (x.dim() - 1))
        return self.shadows.read(x, Rows(np.broadcast_to(tokens, x.shape)))

    def __call__(
        self,
        module: nn.Module,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        asked: AttentionOptions,
        bias: Tensor | None = None,
    ) -> Tensor:
        shape, heads = (*queries.shape[:2], values.shape[2]), (queries.shape[1], keys.shape[1])
        with self.tracer.paused():
            tables, biases = self._read_bias(bias)
            layer = None if self.tracer.whole else self._store(module, queries, keys, values, asked)
        op, given = ops.Attention(*heads, asked, layer, biases), (keys, values) * (layer is None)
        return self._define(queries, shape, op, queries, *given, *tables)

    def _store(
        self, _: nn.Module, __: Tensor, keys: Tensor, values: Tensor, asked: AttentionOptions
    ) -> int:
        """Returns the layer of the cache."""
        stored = self._each_token(keys), self._each_token(values)
        self.shadows.nodes.append(ops.Node(ops.Store(self._layers, asked.window), stored, ()))
        self._layers += 1
        return self._layers - 1

    def _read_bias(
        self, bias: Tensor | None
    ) -> tuple[tuple[ops.Value, ...], tuple[ops.BiasColumns, ...]]:
        self._calls += 1
        if bias is None:
            return (), ()
        if self.tracer.inputs_behind(bias) - {self.tracer.positions}:
            raise Unsupported("its attention has a bias that depends on more than distance")
        if self._distances is None:
            raise NeedsDistances
        if (found := self._distances.given_bias(self._calls - 1)) is None:
            return (), ()
        return (self.shadows.constant(found[0].flatten()),), (ops.BiasColumns(found[1], False),)

    def convolve(self, _: nn.Module, x: Tensor, taps: Tensor) -> Tensor:
        self._states += 1
        return self._define(taps, x.shape, ops.Convolution(self._states - 1, taps), x)

    def scan(self, _: nn.Module, recurrence: Recurrence) -> Tensor:
        self._states += 1
        values, given = recurrence.values, (x for x in recurrence[:5] if x is not None)
        op = ops.Scan(self._states - 1, values.shape[1], recurrence.keys.shape[1], recurrence.rates)
        return self._define(values, values.shape, op, *given)


def require_known(graph: ops.Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.op, Unknown):
            raise Unsupported(node.op.cause)


def _attention(module: nn.Module, *given: Any, **more: Any) -> tuple[Tensor, None]:
    """For whole sequences, which may attend both ways."""
    told = more.pop("is_causal", None)
    causal = getattr(module, "is_causal", True) if told is None else told
    attend = partial(_recorder.get(), bias=more.pop("position_bias", None))
    return call_attention(module, *given, stoker_step=attend, causal=causal, **more)


def _mask(
    *_: object, mask_function: Callable[..., Tensor], attention_mask: object = None, **__: object
) -> None:
    if isinstance(recorder := _recorder.get(None), Recorder):
        if attention_mask is not None and recorder.tracer.positions is None:
            raise Unsupported("some of its tokens may be padding")
        recorder.masks.append(mask_function)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
