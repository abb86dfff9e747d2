"""Runs a language model's vision tower, and gives each step the features that its tokens need."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from ..backends.backend import Backend
from ..engine.request import Media
from ..engine.step import StepInput
from ..layers.bidirectional import WithBidirectionalRuns
from ..model_info.spec import VisionSpec
from ..model_info.vision import KEPT_FEATURES
from .inputs import as_tensors, input_device

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput


class ImageFeatures:
    """An image is encoded once, though its tokens may be spread over steps and rows."""

    def __init__(self, model: PreTrainedModel, vision: VisionSpec, dtype: torch.dtype) -> None:
        self._model, self._token, self._dtype = model, vision.token, dtype
        self._encode = model.base_model.get_image_features
        self._names = inspect.signature(self._encode).parameters
        # By digest, least recently used first. Each is [depths, tokens, hidden]: what replaces the
        # tokens' embeddings, and then what some models add after each of their first blocks.
        self._kept: OrderedDict[bytes, Tensor] = OrderedDict()
        self.only_embeds = not vision.bidirectional  # an image does no more than replace embeddings
        self._output_type: type[ModelOutput]  # the tower's own
        self._listed = False  # the model takes a list of images' features, and not one tensor

    def embeddings(self, step: StepInput, ids: Tensor) -> Tensor:
        """[tokens, hidden], for a step that has `media`, if the model `only_embeds` them."""
        tokens, features = self._features(step)
        own = self._model.get_input_embeddings()(ids)
        if features is not None:
            own[torch.from_numpy(tokens)] = features[0].to(own)
        return own

    def arguments(self, step: StepInput) -> dict[str, Any]:
        """The model's, for a step that has `media`."""
        tokens, features = self._features(step)
        if features is None:
            return {}
        slots = np.flatnonzero(step.tokens == self._token)
        if len(slots) > len(tokens):
            features = self._with_strays(features, np.isin(slots, tokens))
        first, *deeper = ([depth] if self._listed else depth[None] for depth in features)
        more = {"deepstack_features": deeper} if deeper else {}
        return {"mm_encoder_outputs": {"image": self._output_type(pooler_output=first, **more)}}

    def encode(self, media: Media) -> ModelOutput:
        """The tower's own output, whose features are kept."""
        arrays = {name: array for name, array in media.arrays.items() if name in self._names}
        pixels = as_tensors([arrays], input_device(self._model), self._dtype)
        output = self._encode(**pixels, return_dict=True)
        self._output_type, self._listed = type(output), not isinstance(output.pooler_output, Tensor)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat([p.reshape(-1, p.shape[-1]) for p in d]) for d in depths])
        if features.shape[1] != len(media.places):
            raise ValueError(
                f"the image has {len(media.places)} tokens and {features.shape[1]} features"
            )
        self._kept[media.digest] = features
        self.only_embeds &= len(features) == 1
        return output

    def _features(self, step: StepInput) -> tuple[np.ndarray, Tensor | None]:
        """The step's tokens that stand for images, and their features."""
        found = [_find_tokens(step, span, media) for span, media in step.media]
        tokens = np.concatenate([tokens for tokens, _ in found])
        if not len(tokens):  # the spans hold only separators between an image's tiles
            return tokens, None
        parts = zip(step.media, found, strict=True)
        features = torch.cat(
            [self._get_features(media)[:, own] for (_, media), (_, own) in parts], 1
        )
        self._evict(spared=len({media.digest for _, media in step.media}))
        return tokens, features

    def _get_features(self, media: Media) -> Tensor:
        if media.digest not in self._kept:
            self.encode(media)
        self._kept.move_to_end(media.digest)
        return self._kept[media.digest]

    def _evict(self, spared: int) -> None:
        held = sum(features.numel() for features in self._kept.values())
        while held > KEPT_FEATURES and len(self._kept) > spared:
            held -= self._kept.popitem(last=False)[1].numel()

    def _with_strays(self, features: Tensor, is_image: np.ndarray) -> Tensor:
        """A row may have written the image token as text, where it keeps its own embedding."""
        token = torch.tensor([self._token], device=input_device(self._model))
        every = features.new_zeros(len(features), len(is_image), features.shape[2])
        every[0] = self._model.get_input_embeddings()(token).to(features)
        every[:, torch.from_numpy(is_image)] = features
        return every


def backend_for(step: StepInput, backend: Backend) -> Backend:
    images = [
        _find_tokens(step, span, media)[0] for span, media in step.media if media.bidirectional
    ]
    return (
        cast(Backend, WithBidirectionalRuns(backend, images)) if sum(map(len, images)) else backend
    )


def _find_tokens(step: StepInput, span: int, media: Media) -> tuple[np.ndarray, slice]:
    """The step's tokens that stand for this image in this span, and which features are theirs."""
    end, offset = step.seq_lens[span], step.query_start_loc[span + 1]
    own = slice(
        *media.places.searchsorted([end - offset + step.query_start_loc[span], end]).tolist()
    )
    return media.places[own] + offset - end, own
