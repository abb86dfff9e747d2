"""The `image-classification` and `image-feature-extraction` tasks."""

from collections.abc import Callable
from typing import Any, ClassVar, cast

import numpy as np
import pyarrow as pa

from ..engine.job import EncodeJob
from ..engine.request import EncodeRequest, Media
from ..errors import CheckpointError
from ..model_info.checkpoint import Checkpoint, Head
from ..params import LabelParams, Params
from ..preprocess.image import EXAMPLE, ImageInputs, read_image
from ..services.output_processor import Collector, OutputProcessor, Result, Row
from ..services.services import Services
from .classify import list_classes, pick_labels
from .columns import VECTOR, Inputs
from .encoding import top_schema
from .labels import Labels
from .task import P, Task


def reads_only_images(checkpoint: Checkpoint) -> bool:
    import transformers

    model: Any = getattr(transformers, checkpoint.architecture, None)
    return getattr(model, "main_input_name", "") == "pixel_values" and not model.can_generate()


class _ImageTask(Task[P]):
    columns = Inputs(("image",), media=("image",))
    example: ClassVar[Row] = {"image": EXAMPLE}

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        self._inputs = ImageInputs(services.config.checkpoint)
        self._config = services.config.checkpoint.config
        self._max_pixels = services.config.settings.max_image_pixels
        self._patches = services.config.footprint.context

    def _begin(self, row: Row, finish: Callable[[np.ndarray], Result]) -> OutputProcessor:
        media = Media.of(read_image(row.get("image"), "image", self._max_pixels, self._inputs))
        request = EncodeRequest(media=[media], positions=self._patches)
        return Collector([EncodeJob(0, request)], lambda rows: finish(cast(np.ndarray, rows[0])))


class ImageClassification(_ImageTask[LabelParams]):
    name = "image-classification"
    head = Head.CLASSIFY_IMAGE
    Params = LabelParams

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return "ForImageClassification" in checkpoint.architecture

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        if checkpoint.architecture and not cls.suits(checkpoint):
            raise CheckpointError(
                f"{checkpoint.architecture} has no trained head that classifies images. Choose "
                "another task, or a checkpoint that was fine-tuned for image classification."
            )

    @classmethod
    def outputs(cls, params: LabelParams) -> pa.Schema:
        return top_schema("label", params.top_k)

    def begin(self, row: Row, params: LabelParams, *, stream: bool = False) -> OutputProcessor:
        top_k, calibration = params.top_k, self.calibration_for(params)
        return self._begin(row, lambda logit: pick_labels(logit, self._config, top_k, calibration))

    def labels(self, params: LabelParams) -> Labels | None:
        return list_classes(self._config)


class ImageFeatureExtraction(_ImageTask[Params]):
    name = "image-feature-extraction"
    head = Head.EMBED_IMAGE
    span_type = "EMBEDDING"

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        headless = ("Model", "ForPreTraining", "ForMaskedImageModeling")
        return checkpoint.architecture.endswith(headless) and reads_only_images(checkpoint)

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        paired = hasattr(checkpoint.config, "vision_config")  # such as CLIP
        if paired and checkpoint.architecture.endswith("Model"):
            return
        if checkpoint.architecture and not reads_only_images(checkpoint):
            raise CheckpointError(
                f"{checkpoint.architecture} is no encoder of images. Choose another task."
            )

    @classmethod
    def outputs(cls, params: Params) -> pa.Schema:
        return pa.schema({"embedding": VECTOR})

    def begin(self, row: Row, params: Params, *, stream: bool = False) -> OutputProcessor:
        return self._begin(row, lambda vector: {"embedding": vector})
