"""Records the decoder of an encoder-decoder, and the keys and values that it reads of a source."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from ..backends.operands import AttentionOptions
from ..layers.attention import Survey
from ..model_info import compat
from . import ops
from .inline_attention import Distances, with_distances
from .record import ANY_TOKEN, ENCODED, IMPLEMENTATION, Recorder, measure_distances, require_known
from .shadow import Unsupported
from .trace import Tracer

_SOURCE = 5  # positions of an encoder's output, by which cross attention is known


def record_cross_decoder(
    model: PreTrainedModel, encoded: Tensor, max_length: int
) -> tuple[ops.Graph, ops.Graph, Survey]:
    """Of an encoder-decoder, given a row of its encoder's output. The first graph stores the keys
    and values of such rows, and the second goes from token ids and positions to logits."""

    def made_up(length: int) -> tuple[Tensor, Tensor]:
        tokens = torch.full((1, length), ANY_TOKEN, device=encoded.device)
        return tokens, encoded.repeat(1, _SOURCE, 1)

    def record(distances: Distances | None) -> tuple[ops.Graph, ops.Graph, Survey]:
        recorder = _CrossRecorder(model, tracer := Tracer(ENCODED, whole=False), distances)
        tokens, source = made_up(ENCODED)
        for each in (tokens, torch.arange(ENCODED, device=encoded.device)[None], source):
            recorder.add_input(each, 1)
        tracer.positions, tracer.counts = recorder.inputs[1], True
        with recorder.tracing(model):
            given = BaseModelOutput(last_hidden_state=source)
            logits = model(encoder_outputs=given, decoder_input_ids=tokens, use_cache=False).logits
        recorder.require_known_masks(max_length)
        return *recorder.split(recorder.finish(logits)), recorder.survey

    def run(length: int) -> None:
        tokens, source = made_up(length)
        model.get_decoder()(input_ids=tokens, encoder_hidden_states=source, use_cache=False)

    with compat.attending_with(model, IMPLEMENTATION):
        return with_distances(record, partial(measure_distances, model, run, max_length))


class _CrossRecorder(Recorder):
    """A source's keys and values go to the layer of the cache that was written last."""

    def __init__(self, model: nn.Module, tracer: Tracer, distances: Distances | None) -> None:
        super().__init__(tracer, distances)
        self.masks.append(lambda _, __, query, keys: query + keys >= 0)  # a source needs none
        self.survey = Survey(model)
        self._stores: dict[int, ops.Node] = {}  # of the source, by layer

    def __call__(
        self,
        module: nn.Module,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        asked: AttentionOptions,
        bias: Tensor | None = None,
    ) -> Tensor:
        asked = (
            replace(asked, window=None, causal=False)
            if len(keys) == _SOURCE
            else replace(asked, causal=True)
        )
        return super().__call__(module, queries, keys, values, asked, bias)

    def _store(
        self,
        module: nn.Module,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        asked: AttentionOptions,
    ) -> int:
        if asked.causal:
            self.survey(module, queries, keys, values, asked)
            return super()._store(module, queries, keys, values, asked)
        layer = self._layers - 1
        if layer < 0 or layer in self._stores:
            raise Unsupported("its cross attention does not follow self-attention")
        own, given = self.survey.layers[layer].shape, (*keys.shape[1:], values.shape[2], None)
        if (own.heads, own.key_width, own.value_width, own.owner) != given:
            raise Unsupported("its cross attention has other heads than its self-attention")
        stored = self._each_token(keys, _SOURCE), self._each_token(values, _SOURCE)
        self._stores[layer] = ops.Node(ops.Store(layer, None), stored, ())
        return layer

    def split(self, whole: ops.Graph) -> tuple[ops.Graph, ops.Graph]:
        if not self._stores:
            raise Unsupported("its cross attention calls no registered attention function")
        nodes, stores = self.shadows.nodes, [*self._stores.values()]
        stored = {value: store for store in stores for value in store.inputs[1:]}
        # Each store follows its values at once, so that they need not all be held.
        others = (node for node in nodes if not isinstance(node.op, ops.Store))
        ordered = (n for own in others for n in (own, *filter(None, map(stored.get, own.outputs))))
        source = ops.Graph(whole.inputs[2:], (), stores[-1].inputs[1]).with_nodes(ordered)
        graphs = source, replace(whole, inputs=whole.inputs[:2])
        for graph in graphs:
            require_known(graph)
            made = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
            if not all(made.issuperset(node.inputs) for node in graph.nodes):
                raise Unsupported("it reads its source outside attention")
        return graphs
