"""Embedding, classifying and ranking: from texts to an encoder's jobs."""

from collections.abc import Callable, Sequence
from itertools import groupby, starmap
from typing import Any

import numpy as np

from ..engine.job import EncodeJob
from ..engine.request import EncodeRequest, Media
from ..errors import CheckpointError, InputError
from ..model_info.checkpoint import Checkpoint, Head, tuned_head
from ..model_info.engine_config import EngineConfig
from ..model_info.processors import why_no_images
from ..model_info.sentence_config import (
    MODULES,
    PoolingSpec,
    SentenceConfig,
    ranking_activation,
    read_sentence_config,
    require_known,
    saved_as,
    unsupported_module,
)
from ..params import EmbeddingParams
from ..preprocess.chat_template import EncoderChat
from ..preprocess.encoder_input import Encoded, EncoderInput
from ..preprocess.image import ImageInputs, read_image
from ..validation import nearest
from .output_processor import Collector, Result

# A job goes to one replica, so long inputs go fewer at a time.
_SLICE_ROWS, _SLICE_TOKENS = 64, 8192


def slice_inputs(inputs: list[Encoded], unpooled: int) -> list[EncodeJob]:
    """A job for each run of the inputs, whether they are a table's rows or one request's."""
    longest = max((len(encoded.tokens) for encoded in inputs), default=1)
    rows = max(1, min(_SLICE_ROWS, _SLICE_TOKENS // longest))
    runs = (inputs[start : start + rows] for start in range(0, len(inputs), rows))
    return [
        EncodeJob(key, EncodeRequest([e.tokens for e in run], [e.segments for e in run], unpooled))
        for key, run in enumerate(runs)
    ]


class Encoding(Collector):
    def __init__(
        self,
        inputs: Sequence[Encoded | EncodeRequest],
        finish: Callable[[list[np.ndarray]], Result],
        unpooled: int = 0,
    ) -> None:
        """An input is a text, or the request for an image. `finish` makes the answer from each
        input's array."""
        truncated = sum(isinstance(each, Encoded) and each.truncated for each in inputs)
        requests: list[Any] = []
        for kind, run in groupby(inputs, type):
            own: list[Any] = [*run]
            requests += (
                (job.request for job in slice_inputs(own, unpooled)) if kind is Encoded else own
            )
        super().__init__([*starmap(EncodeJob, enumerate(requests))], finish, truncated)


def encoder_input(config: EngineConfig, declared: SentenceConfig, *, pairs: bool) -> EncoderInput:
    """Encoders truncate on the right unless told otherwise, as their reference libraries do."""
    tokenizer, model = config.checkpoint.bare_tokenizer, config.checkpoint.config
    chat = None
    if messages := declared.messages:
        chat = EncoderChat(
            config.checkpoint.tokenizer, model.model_type, messages.format, messages.options
        )
        chat.require_read(2 if pairs else 1, declared.default_prompt)
    return EncoderInput(
        tokenizer,
        config.plan.max_context,
        config.settings.truncation or tokenizer.truncation_side,
        model.get_text_config().vocab_size,
        lower_case=declared.lower_case,
        chat=chat,
        restore_suffix=bool(messages and messages.restore_suffix),
    )


def find_prompt(declared: SentenceConfig, name: str | None) -> str:
    if name is not None and name not in declared.prompts:
        raise InputError(
            f"The checkpoint declares no prompt named {name[:200]!r} (`prompt_name`). "
            f"{nearest(name, declared.prompts)}"
        )
    return declared.default_prompt if name is None else declared.prompts[name]


class Embedder:
    def __init__(self, config: EngineConfig) -> None:
        self._declared = read_sentence_config(config.checkpoint, Head.EMBED)
        self.input = encoder_input(config, self._declared, pairs=False)
        self._spec, self._config, dual = config.pooling or PoolingSpec(()), config, config.spec.dual
        self._width = dual.width if dual else self._spec.width(config.footprint.hidden)
        self._no_images = why_no_images(config.checkpoint) if dual else "It embeds only text."
        self._images = None if self._no_images else ImageInputs(config.checkpoint)

    def read_image(self, cell: object, name: str) -> EncodeRequest:
        if not (self._images and (dual := self._config.spec.dual)):
            raise InputError(f"This model cannot be given `{name}`. {self._no_images}")
        arrays = read_image(cell, name, self._config.settings.max_image_pixels, self._images)
        return EncodeRequest(media=[Media.of(arrays)], positions=dual.patches)

    def check_params(self, params: EmbeddingParams) -> None:
        if (params.dimensions or 0) > self._width:
            raise InputError(
                f"dimensions={params.dimensions} is more than the model's {self._width}."
            )
        self.prompt(params)

    def prompt(self, params: EmbeddingParams) -> str:
        return find_prompt(self._declared, params.prompt_name)

    def count_unpooled(self, params: EmbeddingParams) -> int:
        return 0 if self._spec.include_prompt else self.input.prefix_length(self.prompt(params))

    def shorten(self, vector: np.ndarray, params: EmbeddingParams) -> np.ndarray:
        """`dimensions` normalises again, as OpenAI's does. The checkpoint's `truncate_dim` does
        not, as in sentence-transformers."""
        head = vector[: params.dimensions or self._declared.truncate_dim]
        if params.normalize or (params.dimensions and self._spec.normalized):
            return head / max(np.linalg.norm(head), 1e-12)
        return vector if len(head) == len(vector) else head.copy()


class Classifier:
    """It reads a text or a pair. A ranker is a classifier of pairs that has one output."""

    def __init__(self, config: EngineConfig) -> None:
        declared = read_sentence_config(config.checkpoint, Head.CLASSIFY)
        self.input = encoder_input(config, declared, pairs=True)
        self.prompt = declared.default_prompt


def require_head(checkpoint: Checkpoint, head: Head, purpose: str) -> None:
    if checkpoint.architecture and tuned_head(checkpoint.architecture) != head:
        raise CheckpointError(
            f"{checkpoint.architecture} has no trained {purpose} head. Choose another task, or a "
            "checkpoint that was fine-tuned for this one."
        )


def require_classifier(checkpoint: Checkpoint) -> None:
    if saved_as(checkpoint) == "CrossEncoder" and len(listed := checkpoint.json(MODULES)) > 1:
        raise unsupported_module(listed[1]["type"], 1)
    require_head(checkpoint, Head.CLASSIFY, "classification")


def require_ranker(checkpoint: Checkpoint) -> None:
    ranking_activation(checkpoint)
    if checkpoint.answers:
        return _check_answers(checkpoint)
    if checkpoint.architecture.endswith("ForCausalLM") and not saved_as(checkpoint):
        raise CheckpointError(
            f"{checkpoint.architecture} has no trained head for ranking, and no {MODULES} "
            "that names the tokens of its answer. If it ranks by answering yes or no, pass "
            "`sentence_transformers.CrossEncoder(source)` as the source."
        )
    require_classifier(checkpoint)
    if (labels := checkpoint.config.num_labels) != 1:
        raise CheckpointError(
            f"text-ranking needs a model with one output, and this has {labels}. Use "
            "text-classification, with a `text_pair` column."
        )


def _check_answers(checkpoint: Checkpoint) -> None:
    if len(listed := checkpoint.json(MODULES)) > 2:
        raise unsupported_module(listed[2]["type"], 2)
    file, known = f"{listed[1]['path']}/config.json", ("true_token_id", "false_token_id")
    require_known(checkpoint, file, checkpoint.json(file), known, module_input_name="causal_logits")
    vocabulary = checkpoint.config.get_text_config().vocab_size
    if not all(0 <= token < vocabulary for token in checkpoint.answers):
        raise CheckpointError(f"{file} names a token that is not among the model's {vocabulary}.")
