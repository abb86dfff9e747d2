"""Runs a decoder's graph, or its stock class, on a step's tokens, over the paged cache."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from ..backends.backend import Backend
from ..backends.cuda.indices import send
from ..backends.kv_cache import PagedCache
from ..backends.lora import LoraMapping
from ..backends.metadata import AttentionMetadata
from ..devices.memory import memory_errors
from ..engine.kv_cache.groups import CacheConfig
from ..engine.step import SampledTokens, StepInput
from ..graph.executor import Executor
from ..graph.ops import Step
from ..layers.attention import (
    ForwardContext,
    Survey,
    layer_ids,
)
from ..model_info import compat
from .image_features import ImageFeatures, backend_for
from .inputs import input_device
from .sampler import fill_awaited, is_plain, sample, start_sampling
from .sources import SourceEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Graphs(Protocol):
    def logits(
        self, runner: "DecoderRunner", step: StepInput, yielded: Tensor | None = None
    ) -> Tensor | None:
        """The step's logits from a recorded forward pass, or None if none fits it."""


class DecoderRunner:
    def __init__(
        self, model: "PreTrainedModel | None", found: Survey, backend: Backend, size: CacheConfig
    ) -> None:
        """With no `model`, it must be given a graph."""
        self.model, self.backend, self.device = model, backend, input_device(model)
        self.survey = found
        self.allocate(size)
        self.graphs: Graphs | None = None
        self.graph: Executor | None = None  # from token ids and positions
        self.graph_for_images: Executor | None = None  # from embeddings and positions
        self.axes = 0  # on each of which a token has a position, if there are several
        self.images: ImageFeatures | None = None
        self.sources: SourceEncoder | None = None
        self.lora = LoraMapping()
        self._yielded: Tensor | None = None  # by the latest step that was started
        self._layer_ids = layer_ids(model, found.layers, found.states) if model else {}

    def allocate(self, size: CacheConfig) -> None:
        """A new cache, in place of the one that it has."""
        shapes = [layer.shape for layer in self.survey.layers]
        self.cache = PagedCache(shapes, size, [layer.shape for layer in self.survey.states])

    def execute(self, step: StepInput) -> SampledTokens:
        with torch.inference_mode(), memory_errors():
            return sample(self._fastest_logits(step), step.sampling)

    def start(self, step: StepInput) -> Callable[[], SampledTokens]:
        with torch.inference_mode(), memory_errors():
            yielded = self._yielded if step.awaits else None
            logits = self._fastest_logits(step, yielded)
            self._yielded, wait = start_sampling(logits, step.sampling, yielded)
            return wait

    def _fastest_logits(self, step: StepInput, yielded: Tensor | None = None) -> Tensor:
        self.cache.copy(step.copies)
        plain = not (step.media or step.sources) and step.positions is None
        logits = self.graphs.logits(self, step, yielded) if self.graphs and plain else None
        if logits is None:
            greedy = bool(self.graph) and is_plain(step.sampling)
            return self.logits(step, greedy=greedy, yielded=yielded)
        return logits

    def close(self) -> None:
        pass

    def logits(
        self,
        step: StepInput,
        shift: int = 0,
        *,
        greedy: bool = False,
        yielded: Tensor | None = None,
    ) -> Tensor:
        """[rows, vocabulary], for the spans that sample. A check may `shift` the positions. With
        `greedy`, only each row's largest logit need be exact. `yielded` has the awaited tokens."""
        metadata = AttentionMetadata(
            step.query_start_loc,
            step.seq_lens,
            step.block_tables["full"],
            self.cache.block_size,
            block_tables=step.block_tables,
            state_segments=step.state_segments,
            source_lens=step.source_lens,
        )
        if self.sources and step.sources:
            self.sources.store(step, self.cache)
        # Not every kernel takes an empty input, so a step that samples nothing keeps one row.
        read = step.query_start_loc[step.sampled + 1] - 1 if len(step.sampled) else np.array([0])
        adapters = [] if step.adapters is None else [step.adapters]
        inputs = np.stack([step.tokens, metadata.positions + shift, *adapters])
        if self.graph and self.device.type == "cpu" and not step.media and yielded is None:
            last = read[: len(step.sampled)]
            return self.forward(torch.from_numpy(inputs), last, metadata, step, greedy=greedy)
        sent = send(metadata, self.device, inputs=inputs, read=read)
        if yielded is not None:
            fill_awaited(sent["inputs"][0], yielded)
        # In a split model, accelerate would move a tensor to the first GPU, away from the head.
        stock = not self.graph or step.media
        some = read if stock and self.model and compat.is_dispatched(self.model) else sent["read"]
        keep = None if len(read) == len(step.tokens) else some
        return self.forward(sent["inputs"], keep, metadata, step).narrow(0, 0, len(step.sampled))

    def forward(
        self,
        inputs: Tensor,
        keep: Tensor | np.ndarray | None,
        metadata: AttentionMetadata,
        step: StepInput | None = None,
        *,
        greedy: bool = False,
    ) -> Tensor:
        """`inputs` is [2 or 3, tokens]: ids, positions, and perhaps adapters. The logits are those
        of the tokens to `keep`, or of all."""
        tokens, positions, *adapters = inputs.split(1)
        if step and step.positions is not None:
            positions = torch.from_numpy(step.positions[:, None]).to(self.device)
        seen = step if step and step.media else None
        assert self.images or not seen, "a model that failed its check with an image was given one"
        with self.lora.chosen(adapters[0].squeeze(0) if adapters else None):
            if graph := self.graph_for_images if seen else self.graph:
                first = (
                    self.images.embeddings(seen, tokens[0]) if seen and self.images else tokens.T
                )
                places = positions.flatten(0, -2).T.expand(-1, self.axes or 1)
                banned = step.sampling.edits.get("banned") if step and greedy else None
                return graph([first, places], Step(metadata, self.cache, keep, greedy, banned))
            assert self.model
            backend = backend_for(seen, self.backend) if seen else self.backend
            output = self.model(
                input_ids=tokens,
                position_ids=positions,
                use_cache=False,
                logits_to_keep=keep.tolist()
                if isinstance(keep, np.ndarray)
                else 0
                if keep is None
                else keep,
                stoker_step=ForwardContext(backend, self.cache, metadata, self._layer_ids),
                **self.images.arguments(seen) if seen and self.images else {},
            )
        return output.logits.squeeze(0)
