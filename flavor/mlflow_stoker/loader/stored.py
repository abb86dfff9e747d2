"""The passes that start a model from the graphs that logging stored, with no modelling code.

A load checks its own kernels, as any does, and then the graphs against the stock model's outputs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ..devices.memory import memory_errors
from ..engine.micro_batcher import EncodeBatcher, NoPadding
from ..engine.request import Source
from ..engine.step import EncodeBatch
from ..errors import CheckpointError, EngineError, StokerError, describe
from ..graph.ops import Attention, Convolution, Graph, Scan
from ..graph.storage import GraphReader
from ..layers.attention import AttentionLayer, StateLayer, Survey
from ..logs import phase
from ..model_info.checkpoint import Head, Kind
from ..model_info.compiled import FOLDER
from ..model_info.engine_config import EngineConfig
from ..planning.precision import EXPANDABLE
from ..runners.decoder import DecoderRunner
from ..runners.encoder import EncoderRunner
from ..runners.sources import SourceEncoder
from . import cache_passes as cache
from . import decoder_probes as probes
from .packing import read_pooler
from .passes import Finding, Load, Pass
from .probes import ANY_TOKEN, Disagreement, require_close

CONSTANTS = f"{FOLDER}/constants.safetensors"
_KEPT_COLUMNS = 2048  # of each row of a probe's outputs, evenly spaced


class WrongAnswers(EngineError):
    """The stored graphs are sound, but this host does not get the probe's outputs from them."""


class Contents(NamedTuple):
    graphs: Sequence[Graph]  # one, or an encoder-decoder's encoder, decoder and stores
    layers: Sequence[AttentionLayer]
    states: Sequence[StateLayer]
    rows: Sequence[Sequence[int]]  # that the probe gives an encoder
    outputs: Tensor  # of the stock model
    tolerance: float


def file_for(dtype: str) -> str:
    return f"{FOLDER}/graph-{dtype}.json"


def conditions_of(config: EngineConfig) -> dict[str, str]:
    """What a recording depends on, besides its type and its context."""
    plan = config.plan
    return {
        "head": config.head.name,
        "quantization": plan.quantization,
        "path": config.footprint.path,
    }


def find_obstacle(config: EngineConfig) -> str | None:
    """Why the model needs its class, whatever was stored."""
    spec = config.spec
    obstacles = {
        f"the backend is {config.plan.backend}": config.plan.backend != "cpu",
        "its layers are sharded": config.plan.tensor_parallel > 1,
        "it has adapters": config.adapters,
        "it reads images or audio": config.head.modality != "text" or spec.vision or spec.dual,
        "it runs through `generate`": config.footprint.path == "generate",
        "its weights are expanded as they are read": config.footprint.quantization in EXPANDABLE,
        "`int8_threshold` is set": config.settings.int8_threshold,
    }
    return next((cause for cause, holds in obstacles.items() if holds), None)


@dataclass
class StoredGraphs:
    name: str
    data: dict[str, Any]

    @classmethod
    def find(cls, config: EngineConfig) -> Self | str | None:
        """Or why they are of no use, if the model was logged with a compiled folder."""
        checkpoint, plan = config.checkpoint, config.plan
        if checkpoint.compiled is None:
            return None
        if obstacle := find_obstacle(config):
            return obstacle
        if (data := checkpoint.json(name := file_for(plan.dtype))) is None:
            return f"none was stored for {plan.dtype}"
        with _refusing(name):
            if data["conditions"] != conditions_of(config):
                return "it was recorded for another task or `quantization`"
            if data["max_context"] < plan.max_context:
                return f"it was recorded for a `max_context` of {data['max_context']}"
        return cls(name, data)

    def read(self, load: Load[Any]) -> None:
        checkpoint = load.config.checkpoint
        with phase("Reading weights"), _refusing(self.name):
            tensors = checkpoint.tensors() | load_file(checkpoint.path(CONSTANTS))
            self._contents = Contents(**GraphReader(tensors, load.backend.pack).read(self.data))
        load.note(stored=True)

    def passes_for(self, load: Load[Any]) -> Sequence[Pass]:
        if load.report.kind is Kind.ENCODER:
            return self._start_encoder, self._check_probe
        checks = cache.check_cache_size, cache.check_attention_kernels
        passes = self._start_decoder, *checks, self._compile_decoder
        return (
            *(partial(self._guard, each) for each in passes),
            self._check_probe,
            cache.allocate_cache,
        )

    def _guard(self, run: Pass, load: Load[Any]) -> Finding | None:
        with _refusing(self.name):
            return run(load)

    def _start_encoder(self, load: Load[EncoderRunner]) -> None:
        checkpoint, spec, pooler = load.config.checkpoint, load.spec, read_pooler(load)
        runner = EncoderRunner(None, load.config.head, spec.inputs, pooler, checkpoint.answers)
        with _refusing(self.name):
            (graph,) = self._contents.graphs
            runner.graph = load.compile_graph(graph, selects=runner.selects(graph))
        load.runner, load.scheduler = runner, EncodeBatcher(NoPadding())

    def _start_decoder(self, load: probes.DecoderLoad) -> None:
        survey = Survey()
        survey.layers, survey.states = [*self._contents.layers], [*self._contents.states]
        _require_its_layers(self._contents.graphs[load.spec.footprint.has_source], survey)
        size = probes.probe_cross_cache if load.spec.footprint.has_source else probes.probe_cache
        load.runner = DecoderRunner(None, survey, load.backend, size(load))

    def _compile_decoder(self, load: probes.DecoderLoad) -> None:
        footprint, graphs = load.spec.footprint, self._contents.graphs
        if footprint.has_source:
            encoder = EncoderRunner(None, Head.TOKEN_EMBED, load.spec.inputs, None)
            encoder.graph = load.compile_graph(graphs[0])
            load.runner.sources = SourceEncoder(
                encoder.encode,
                load.compile_graph(graphs[2]),
                lambda size: Source.of(np.full(size, ANY_TOKEN)),
                footprint.longest_source(load.plan.max_context),
            )
        own = graphs[footprint.has_source]
        load.runner.graph = load.compile_graph(own, selects=True, prefiltered=footprint.prefiltered)

    def _check_probe(self, load: Load[Any]) -> None:
        contents = self._contents
        with _refusing(self.name):
            try:
                outputs = run_probe(load, contents.rows, self.data["max_context"])
                require_close(outputs, contents.outputs.view(outputs.shape), contents.tolerance)
            except Disagreement as error:
                raise WrongAnswers(str(error)) from None
        load.note(compiled=True)


def _require_its_layers(graph: Graph, survey: Survey) -> None:
    """The cache and the kernels' checks are sized by the survey, before the graph runs."""
    layers, states = list[tuple[int, ...]](), list[tuple[int, ...]]()
    for op, inputs, outputs in graph.nodes:
        if isinstance(op, Attention) and not op.is_cross:
            layers.append((op.heads, op.key_heads, inputs[0].width, outputs[0].width))
        elif isinstance(op, Convolution):
            states.append((len(op.taps) - 1, inputs[0].width))
        elif isinstance(op, Scan):
            states.append((op.heads, inputs[1].width // op.key_heads, inputs[2].width // op.heads))
    surveyed = [
        (heads, shape.heads, heads * shape.key_width, heads * shape.value_width)
        for heads, shape in ((layer.heads, layer.shape) for layer in survey.layers)
    ]
    if (layers, states) != (surveyed, [each.shape.shape for each in survey.states]):
        raise ValueError("its cache is not that of its layers")


def run_probe(load: Load[Any], rows: Sequence[Sequence[int]], max_context: int) -> Tensor:
    """What the runner gives for made-up rows, in the form that is stored. `max_context` is that of
    the recording."""
    runner, inputs = load.runner, load.spec.inputs
    if load.report.kind is Kind.ENCODER:
        values = torch.from_numpy(runner.execute(EncodeBatch.of(rows)).values)
        return _thin(values).reshape(1, -1)
    if load.report.kind is Kind.ENCODER_DECODER:
        own, steps = probes.rows_and_steps(inputs, max_context)
        sources = [Source.of(np.array(row)) for row in rows]
        logits = partial(probes.probe_cross_logits, runner, sources, own)
    else:
        steps, logits = probes.STEPS, partial(probes.probe_logits, runner, inputs)
    outputs = logits(steps=steps)
    if runner.graph and load.spec.footprint.prefiltered:
        probes.require_largest(logits(steps=steps[:1], greedy=True), outputs[: len(steps[0])])
    if load.report.kind is Kind.DECODER:
        far = max(0, max_context - max(probes.LENGTHS))
        outputs = torch.cat([outputs, logits(shift=far, steps=steps[:1])])
    return thin_logits(outputs)


def thin_logits(logits: Tensor) -> Tensor:
    """Each row is taken from its mean, as in `require_close_logits`."""
    kept = _thin(logits).float()
    return kept - kept.mean(1, keepdim=True)


def _thin(values: Tensor) -> Tensor:
    return values[:, :: -(-values.shape[1] // _KEPT_COLUMNS)]


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        with memory_errors():
            yield
    except (StokerError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(
            f"The model's file {name} is damaged or out of range ({describe(error)}). Log it again."
        ) from error
