"""The `image-text-to-text` task."""

from typing import cast

from ..errors import CheckpointError, InputError
from ..model_info.checkpoint import Checkpoint
from ..model_info.meta_model import read_spec
from ..model_info.processors import whole_processor
from ..model_info.vision import has_tower, with_vision
from ..params import ImageTextParams
from ..preprocess.image import SUFFIXES
from ..preprocess.media_cells import split_cell
from ..preprocess.multimodal import ImagePart
from ..preprocess.prompts import Content
from ..services.output_processor import Row
from ..services.services import Services
from ..settings import Settings
from .columns import Inputs
from .generate import TextGeneration


class ImageTextToText(TextGeneration):
    name = "image-text-to-text"
    Params = ImageTextParams
    columns = Inputs(("prompt",), ("image", *TextGeneration.columns.optional), media=("image",))

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        try:
            self._generator.renderer.image_processor()
        except (InputError, CheckpointError) as error:
            raise CheckpointError(
                f"{error} For text alone, use the task text-generation."
            ) from None

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        """One that could not be given images here is left to text-generation."""
        if not (has_tower(checkpoint) and super().suits(checkpoint)):
            return False
        try:
            spec = with_vision(read_spec(checkpoint, cls.head), checkpoint, Settings.of({}))
            if spec.vision and checkpoint.has_weights:  # a plan is made without a tokenizer
                whole_processor(checkpoint)
        except CheckpointError:
            return False
        return spec.vision is not None

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        super().check(checkpoint)
        if not has_tower(checkpoint):
            raise CheckpointError(
                f"{checkpoint.architecture or 'This model'} is not a decoder with a vision tower, "
                f"which {cls.name} needs. Choose another task."
            )

    def content(self, row: Row) -> Content:
        """The images come first, as models are trained to expect."""
        text, cells = cast(str, super().content(row)), split_cell(row.get("image"))
        if not cells and len(text.split()) == 1 and text.strip().lower().endswith(SUFFIXES):
            raise InputError(
                "The prompt is only a file's name, and the row has no image. Put the file in the "
                "column `image`, and a question in `prompt` or a `template`."
            )
        names = ["image"] if len(cells) == 1 else [f"image[{at}]" for at in range(len(cells))]
        return [*map(ImagePart, cells, names), text] if cells else text
