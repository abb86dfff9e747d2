"""The `fill-mask` task."""

from functools import partial

import numpy as np
import pyarrow as pa
import torch

from ..errors import CheckpointError, InputError
from ..model_info.checkpoint import Checkpoint, Head, classes_for
from ..params import ClassificationParams
from ..preprocess.windows import ID
from ..services.encoding import Encoding
from ..services.output_processor import OutputProcessor, Result, Row
from ..services.services import Services
from .encoding import EncoderTask, pick_top, top_schema


def require_masked_model(checkpoint: Checkpoint) -> None:
    own_code = getattr(checkpoint.config, "auto_map", None) or {}
    if (
        checkpoint.config.model_type not in classes_for("MASKED_LM")
        and "AutoModelForMaskedLM" not in own_code
    ):
        raise CheckpointError(
            f"{checkpoint.architecture or 'This checkpoint'} is not a masked language model. "
            "Choose another task."
        )


class FillMask(EncoderTask[ClassificationParams]):
    """It is never inferred: a masked language model that is given no task is an embedder."""

    name = "fill-mask"
    head = Head.FILL_MASK
    Params = ClassificationParams
    main_output = "token"

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        self._tokenizer = tokenizer = services.config.checkpoint.tokenizer
        if tokenizer.mask_token_id is None:
            raise CheckpointError("fill-mask needs a tokenizer with a `mask_token`.")
        self._mask, self._spelt = tokenizer.mask_token_id, tokenizer.mask_token
        self._windows = services.splitter

    @classmethod
    def check(cls, checkpoint: Checkpoint) -> None:
        require_masked_model(checkpoint)

    @classmethod
    def outputs(cls, params: ClassificationParams) -> pa.Schema:
        return top_schema("token", params.top_k)

    def example_for(self, params: ClassificationParams) -> Row:
        """It needs this tokenizer's mask, unless the template has that."""
        row = dict(super().example_for(params))
        if self._spelt not in (params.template or ""):
            name = next(iter(row))
            row[name] = f"{row[name]} {self._spelt}"
        return row

    def begin(
        self, row: Row, params: ClassificationParams, *, stream: bool = False
    ) -> OutputProcessor:
        passage = self._windows.around(self._text(row, "text"), self._mask)
        if (count := int((passage.tokens[:, ID] == self._mask).sum())) != 1:
            raise InputError(f"`text` should have one {self._spelt}, and has {count}.")
        (encoded,) = passage.inputs
        if self._mask not in encoded.tokens:
            raise InputError(
                f"`truncation` cuts off the {self._spelt}. Load without it, to read the text "
                "around the mask."
            )
        finish = partial(self._tokens, params.top_k)
        return Encoding([encoded], finish, unpooled=encoded.tokens.index(self._mask))

    def _tokens(self, top_k: int | None, logits: list[np.ndarray]) -> Result:
        chances = torch.from_numpy(logits[0]).softmax(0)
        return pick_top("token", chances, top_k, lambda id: self._tokenizer.decode([id]))
