"""One pass of a model that classifies or embeds images."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..devices.memory import memory_errors
from ..engine.step import EncodeBatch, Vectors
from ..errors import CheckpointError
from .padded import input_device

Arrays = Mapping[str, np.ndarray]


def as_tensors(
    images: Sequence[Arrays], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Prepared images of one shape, as a model's arguments."""
    joined = {name: np.concatenate([image[name] for image in images]) for name in images[0]}
    return {
        name: torch.from_numpy(array).to(device, dtype if array.dtype.kind == "f" else None)
        for name, array in joined.items()
    }


class ImageRunner:
    """Gives each image its logits or, if it `embeds`, the model's pooled output."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, *, embeds: bool) -> None:
        self.model, self._dtype, self._embeds = model, dtype, embeds

    def execute(self, step: EncodeBatch) -> Vectors:
        alike = defaultdict(list)  # a processor may keep each image's own proportions
        for span, image in enumerate(step.media):
            alike[tuple(array.shape for array in image.arrays.values())].append(
                (span, image.arrays)
            )
        rows: dict[int, Tensor] = {}
        with torch.inference_mode(), memory_errors():
            for group in alike.values():
                spans, images = zip(*group, strict=True)
                rows.update(zip(spans, self.forward(images), strict=True))
            return Vectors(torch.stack([rows[span] for span in sorted(rows)]).numpy())

    def close(self) -> None:
        pass

    def forward(self, images: Sequence[Arrays]) -> Tensor:
        """[images, width]."""
        model = self.model
        arguments = as_tensors(images, input_device(model), self._dtype)
        if not self._embeds:
            return model(**arguments).logits.float().cpu()
        output = getattr(model, "get_image_features", model)(**arguments)  # CLIP also reads text
        if (pooled := getattr(output, "pooler_output", None)) is None:
            pooled = self._class_token(output[0])
        return pooled.flatten(1).float().cpu()

    def _class_token(self, hidden_states: Tensor) -> Tensor:
        if not any("cls_token" in name for name, _ in self.model.named_parameters()):
            raise CheckpointError(
                f"{type(self.model).__name__} has neither a pooled output nor a class token, so "
                "it gives no one embedding of an image. Log it with `mlflow.transformers`."
            )
        return hidden_states[:, 0]
