"""Shows, on the user's own model, that a prompt with an image gets the stock model's logits when
it is cut into steps beside another row."""

from itertools import pairwise

import torch
from transformers import PreTrainedModel

from ..engine.batch import Span
from ..engine.request import Request
from ..layers.attention import IMPLEMENTATION
from ..model_info import compat
from ..model_info.engine_config import EngineConfig
from ..preprocess.multimodal import MultiModalProcessor
from ..runners.decoder import DecoderRunner
from ..runners.image_features import ImageFeatures
from ..runners.padded import input_device
from .verify import Disagreement, own_states, random_rows, require_close_logits, step_of


class VisionCheck:
    def __init__(self, model: PreTrainedModel, engine_config: EngineConfig) -> None:
        vision, self._model = engine_config.spec.require_vision(), model
        processor = MultiModalProcessor(engine_config, vision)
        text = f"Look:\n{processor.marker}\nWhat is in it?"
        stock = dict(processor.stock_inputs(text))
        text = processor.expand_markers(text, [processor.sample])
        tokens = engine_config.checkpoint.tokenizer.encode(text, add_special_tokens=False)
        if tokens != stock["input_ids"][0].tolist():
            raise Disagreement(
                "its processor does more to a prompt than put each image in its place"
            )
        media, positions = processor.locate_images(tokens, [processor.sample])
        self._tokens = tokens
        self._request = Request((), 1, media=media, positions=positions)
        (image,), self.length = media, len(tokens)
        ends = (image.start + 1, (image.start + image.end) // 2, image.end + 1, self.length - 1)
        self._ends = sorted({*(self._request.uncut(end).stop for end in ends), self.length})
        (self._neighbour,) = random_rows(engine_config.spec.inputs, [len(self._ends)])

        self.features = ImageFeatures(model, vision, getattr(torch, engine_config.plan.dtype))
        encoded, device = self.features.encode(image), input_device(model)
        compat.use_attention(model, "eager")
        try:
            self._expected = model(
                **{
                    name: value.to(device)
                    for name, value in stock.items()
                    if name in engine_config.spec.inputs.arguments and not name.startswith("pixel")
                },
                mm_encoder_outputs={"image": encoded},
                logits_to_keep=[end - 1 for end in self._ends],
            ).logits[0]
        finally:
            compat.use_attention(model, IMPLEMENTATION)

    def require_stock_logits(self, runner: DecoderRunner) -> None:
        """Each step is held to the tolerance on its own: only some show a wrong mask."""
        runner.images, tokens = self.features, self._tokens
        tables = [[*range(row, runner.cache.blocks, 2)] for row in range(2)]
        for at, (start, end) in enumerate(pairwise([0, *self._ends])):
            beside = Span(0, Request((), 1), self._neighbour[: at + 1], at, at + 1, tables[0])
            step = step_of(
                own_states([beside, Span(1, self._request, tokens[:end], start, end, tables[1])])
            )
            require_close_logits(runner.logits(step)[1:], self._expected[at : at + 1], self._model)
