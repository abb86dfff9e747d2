"""The pass that watches a 16-bit model compute: in which type it really does, and whether its
numbers stay within that type's range."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..logs import logger
from ..model_info.checkpoint import Kind
from ..model_info.processors import audio_processor, why_no_images
from ..preprocess.image import ImageInputs, dummy_image
from ..preprocess.multimodal import MultiModalProcessor
from ..runners.encoder import ImageRunner
from ..runners.inputs import as_tensors, input_device
from .passes import Load
from .probes import ANY_TOKEN, Overflow, failure_of, random_rows

_TOKENS = 24
_TEXT = "The first train left at 7:45, and nobody knew why."
_FLOAT16_LIMIT = 64_000  # some models clamp what has overflowed to just under 65,504


def check_arithmetic(load: Load[Any]) -> None:
    """Raises Overflow. A model that cannot run the sample is left to the later passes."""
    if load.dtype == torch.float32 and not load.spec.footprint.overflows:
        return
    with watching(load) as multiplied:
        failure = failure_of(lambda: _run_sample(load))
    if failure:
        logger.debug("The range of the model's numbers is not checked: %s", failure)
    elif multiplied == {torch.float32} and load.plan.quantization == "none":
        load.arithmetic = torch.float32


@contextmanager
def watching(load: Load[Any], *others: nn.Module) -> Iterator[set[torch.dtype]]:
    """Gives the types of what the matrices of the model, and of `others`, multiply meanwhile. Only
    layers with a weight are looked at, since between them a mask may put infinities on purpose."""
    multiplied: set[torch.dtype] = set()
    names = {each: name for root in (load.model, *others) for name, each in root.named_modules()}

    def look(module: nn.Module, given: tuple, result: object) -> None:
        inputs = [x for x in given[:1] if isinstance(x, Tensor) and x.is_floating_point()]
        multiplied.update(x.dtype for x in inputs if len(module.weight.shape) > 1)  # type: ignore[arg-type]
        for x in [*inputs, result] if isinstance(result, Tensor) else inputs:
            if x.dtype == load.dtype == torch.float16 and not (x.abs() < _FLOAT16_LIMIT).all():
                raise Overflow(f"its numbers pass the largest float16, in {names[module]}")
            if load.spec.footprint.overflows and not x.isfinite().all():
                raise Overflow(f"it computes NaN or infinity, in {names[module]}")

    with ExitStack() as hooks:
        for module in names:
            if isinstance(getattr(module, "weight", None), Tensor) and not [*module.children()]:
                hooks.enter_context(module.register_forward_hook(look))
        yield multiplied


def _run_sample(load: Load[Any]) -> None:
    model, checkpoint, inputs = load.model, load.config.checkpoint, load.spec.inputs
    if load.report.modality == "image" or (load.spec.dual and not why_no_images(checkpoint)):
        runner = ImageRunner(model, load.dtype, embeds=load.config.head.body_only)
        runner.run_stock([ImageInputs(checkpoint)(dummy_image(0))])
        if not load.spec.dual:
            return
    arrays = {name: np.asarray(array) for name, array in _sample(load).items()}
    if load.report.kind is Kind.ENCODER_DECODER:
        start = checkpoint.generation_config.decoder_start_token_id
        arrays["decoder_input_ids"] = np.array([[start or 0, ANY_TOKEN]])
    last = {"logits_to_keep": 1} if "logits_to_keep" in inputs.arguments else {}
    model(**as_tensors([arrays], input_device(model), load.dtype), **last)


def _sample(load: Load[Any]) -> Mapping[str, Any]:
    checkpoint, vision = load.config.checkpoint, load.spec.vision
    if load.report.modality == "audio":
        processor = audio_processor(checkpoint)
        noise = np.random.default_rng(0).normal(0, 0.1, processor.sampling_rate)
        return processor(noise, sampling_rate=processor.sampling_rate)
    if vision:
        images, first = MultiModalProcessor(load.config, vision), checkpoint.tokenizer.bos_token
        return images.stock_inputs(f"{first or ''}{images.marker}\n{_TEXT}")
    if load.report.kind is Kind.DECODER:  # a rank has no tokenizer
        (row,) = random_rows(load.spec.inputs, [min(_TOKENS, load.plan.max_context)])
        # The largest numbers are often those of the token that starts a text.
        start = getattr(checkpoint.config.get_text_config(), "bos_token_id", None)
        known = isinstance(start, int) and 0 <= start < load.spec.inputs.vocabulary
        return {"input_ids": [[start, *row[1:]] if known else row]}
    *tokens, end = checkpoint.tokenizer.encode(_TEXT)
    return {"input_ids": [[*tokens[: load.plan.max_context - 1], end]]}
