"""One pass of a model of text or images that does not generate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from ..backends.cuda.indices import send
from ..backends.metadata import AttentionMetadata
from ..devices.memory import memory_errors
from ..devices.transfer import download
from ..engine.request import Source
from ..engine.step import EncodeBatch, TokenVectors, Vectors
from ..errors import CheckpointError
from ..graph.executor import Executor
from ..graph.ops import Graph, Step
from ..layers.pooling import Pooler, pooled_bounds
from ..model_info.checkpoint import Head
from ..model_info.spec import Inputs
from .inputs import Arrays, as_tensors, input_device, pad

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

    from ..graph.tower import Tower


class Graphs(Protocol):
    def compute(self, runner: EncoderRunner, step: EncodeBatch) -> Tensor | None:
        """The step's results from a recorded pass, or None if none suits it."""


class EncoderRunner:
    """Gives a vector for each row or for each token, as its head has it."""

    def __init__(
        self,
        model: PreTrainedModel | None,
        head: Head,
        inputs: Inputs,
        pooler: Pooler | None,
        answers: tuple[int, ...] = (),
    ) -> None:
        """`answers` are the tokens for yes and no of a language model that ranks. With no `model`,
        it must be given a graph."""
        self.model, self.device = model, input_device(model)
        self.graph: Executor | None = None  # from token ids, positions and token types
        self.graphs: Graphs | None = None
        self.by_row = bool(pooler) or head in (Head.CLASSIFY, Head.FILL_MASK)
        self._head = head
        self._inputs = inputs
        self._pooler, self._answers = pooler, list(answers)

    @property
    def reads_one_token(self) -> bool:
        """Whether a language model's logits are wanted at one token of each row."""
        return self._head is Head.FILL_MASK or bool(self._head is Head.CLASSIFY and self._answers)

    def selects(self, graph: Graph) -> bool:
        """Whether that graph is to give the results of some tokens only."""
        return self.reads_one_token or graph.token != "each"

    def encode(self, sources: Sequence[Source]) -> Tensor:
        """For a decoder."""
        return self.compute(EncodeBatch.of([source.tokens for source in sources]))

    def result(self, output: ModelOutput) -> Tensor:
        if self._head is Head.ANSWER:
            return torch.stack([output.start_logits, output.end_logits], dim=-1)
        return output.logits if "logits" in output else output.last_hidden_state

    def execute(self, step: EncodeBatch) -> Vectors | TokenVectors:
        return self.start(step)()

    def start(self, step: EncodeBatch) -> Callable[[], Vectors | TokenVectors]:
        with torch.inference_mode(), memory_errors():
            values = self.graphs.compute(self, step) if self.graphs else None
            wait = download({"values": (self.compute(step) if values is None else values).float()})
        return lambda: (Vectors if self.by_row else TokenVectors)(wait()["values"])

    def compute(self, step: EncodeBatch) -> Tensor:
        """[rows or tokens, width]."""
        metadata, arrays = self.prepare(step)
        sent = send(metadata, self.device, **arrays)
        if self.graph:
            return self.run_graph(metadata, sent)
        return self._finish(self._run_stock(step), sent)

    def prepare(self, step: EncodeBatch) -> tuple[AttentionMetadata, dict[str, np.ndarray]]:
        """All that the device reads of a step. Its last rows may be empty."""
        starts = step.query_start_loc
        metadata = AttentionMetadata(starts, np.diff(starts))
        types = step.token_types if len(step.token_types) else np.zeros_like(step.tokens)
        inputs = {"tokens": step.tokens, "positions": metadata.positions, "types": types}
        arrays = {name: array[:, None] for name, array in inputs.items()}
        if self._pooler:
            arrays["bounds"] = pooled_bounds(starts, step.unpooled)
        if (selected := self._selected(step)) is not None:
            arrays["selected"] = np.minimum(selected, starts[-1] - 1)
        return metadata, arrays

    def run_graph(self, metadata: AttentionMetadata, sent: Mapping[str, Tensor]) -> Tensor:
        assert self.graph
        inputs = [sent[name] for name in ("tokens", "positions", "types")]
        return self._finish(self.graph(inputs, Step(metadata, selected=sent.get("selected"))), sent)

    def _finish(self, values: Tensor, sent: Mapping[str, Tensor]) -> Tensor:
        if self._head is Head.CLASSIFY and self._answers:
            yes, *noes = (values[:, token, None].float() for token in self._answers)
            return yes - sum(noes)
        return self._pooler(values, sent["bounds"], sent["positions"]) if self._pooler else values

    def _places(self, step: EncodeBatch) -> np.ndarray:
        """Of the one token that is read in each row."""
        return step.unpooled if self._head is Head.FILL_MASK else np.diff(step.query_start_loc) - 1

    def _selected(self, step: EncodeBatch) -> np.ndarray | None:
        """The tokens whose results the graph gives, if not all."""
        starts, token = step.query_start_loc, self.graph and self.graph.graph.token
        if self.reads_one_token:
            return starts[:-1] + self._places(step)
        if token == "last":  # that is not padding, or else the first
            real = np.where(step.tokens != self._inputs.pad_token, np.arange(starts[-1]), 0)
            return np.maximum(np.maximum.accumulate(real)[starts[1:] - 1], starts[:-1])
        return starts[:-1] if token == "first" else None

    def _run_stock(self, step: EncodeBatch) -> Tensor:
        if self.reads_one_token:
            return self._logits_at(step, self._places(step))
        output, real = self.forward(step)
        values = self.result(output)
        return values if self._head is Head.CLASSIFY else values[real.to(values.device)]

    def close(self) -> None:
        pass

    def forward(self, step: EncodeBatch) -> tuple[ModelOutput, Tensor]:
        """The model's output for the padded rows, and the mask of their real tokens."""
        device, sizes = self.device, np.diff(step.query_start_loc)
        tokens, mask = pad(step.tokens, sizes, self._inputs.pad_token or 0, device)
        arguments: dict[str, object] = {"input_ids": tokens, "attention_mask": mask}
        if "use_cache" in self._inputs.arguments:
            arguments["use_cache"] = False
        if "token_type_ids" in self._inputs.arguments and len(step.token_types):
            arguments["token_type_ids"] = pad(step.token_types, sizes, 0, device)[0]
        assert self.model
        return self.model(**arguments), mask.bool()

    def _logits_at(self, step: EncodeBatch, places: np.ndarray) -> Tensor:
        """[rows, vocabulary]. The head is costly, so it is given only one token of each row."""
        chosen = torch.arange(len(places)), torch.from_numpy(places)

        def narrow(_: object, __: object, body: ModelOutput) -> None:
            if "last_hidden_state" in body:
                body.last_hidden_state = body.last_hidden_state[chosen][:, None]

        assert self.model
        with self.model.base_model.register_forward_hook(narrow):
            logits = self.forward(step)[0].logits
        return logits[:, 0] if logits.shape[1] == 1 else logits[chosen]


class ImageRunner:
    """Gives each image its logits or, if it `embeds`, the model's pooled output."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, *, embeds: bool) -> None:
        self.model, self._dtype, self._embeds = model, dtype, embeds
        self.graph: Tower | None = None
        self.alone = False  # its images may not share a pass, though they share a step

    def execute(self, step: EncodeBatch) -> Vectors:
        alike = defaultdict(list)  # a processor may keep each image's own proportions
        for row, image in enumerate(step.media):
            shapes = tuple(array.shape for array in image.arrays.values())
            alike[row if self.alone else shapes].append(row)
        results: dict[int, Tensor] = {}
        with torch.inference_mode(), memory_errors():
            for rows in alike.values():
                images = [step.media[row].arrays for row in rows]
                results.update(zip(rows, self.forward(images), strict=True))
            return Vectors(torch.stack([results[row] for row in sorted(results)]).numpy())

    def close(self) -> None:
        pass

    def forward(self, images: Sequence[Arrays]) -> Tensor:
        """[images, width]."""
        run = partial(self.run_stock, images)
        return (self.graph(run) if self.graph else run()).float().cpu()

    def run_stock(self, images: Sequence[Arrays]) -> Tensor:
        model = self.model
        arguments = as_tensors(images, input_device(model), self._dtype)
        if not self._embeds:
            return model(**arguments).logits
        output = getattr(model, "get_image_features", model)(**arguments)  # CLIP also reads text
        if (pooled := getattr(output, "pooler_output", None)) is None:
            pooled = self._class_token(output[0])
        return pooled.flatten(1)

    def _class_token(self, hidden_states: Tensor) -> Tensor:
        if not any("cls_token" in name for name, _ in self.model.named_parameters()):
            raise CheckpointError(
                f"{type(self.model).__name__} has neither a pooled output nor a class token, so "
                "it gives no one embedding of an image. Log it with `mlflow.transformers`."
            )
        return hidden_states[:, 0]
