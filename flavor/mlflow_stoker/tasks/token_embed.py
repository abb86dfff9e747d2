"""The `token-embedding` task: the last layer's state for each token, with no pooling."""

from typing import Any, ClassVar

from ..model_info.checkpoint import Head
from ..model_info.engine_config import EngineConfig
from ..model_info.sentence_config import SentenceConfig
from ..params import TextParams
from ..services.encoding import Encoding, encoder_input
from ..services.output_processor import OutputProcessor, Row
from .columns import Fields
from .encoding import EncoderTask


class TokenEmbedding(EncoderTask):
    name = "token-embedding"
    head = Head.TOKEN_EMBED
    Params = TextParams
    required = ("text",)
    example: ClassVar[Row] = {"text": "Hi"}
    span_type = "EMBEDDING"

    def __init__(self, engine_config: EngineConfig, model_name: str) -> None:
        super().__init__(engine_config, model_name)
        self._input = encoder_input(engine_config, SentenceConfig(), pairs=False)

    @classmethod
    def answer_columns(cls, params: Any) -> Fields:
        return {"embeddings": [["float32"]]}

    def begin(self, row: Row, params: Any, *, stream: bool = False) -> OutputProcessor:
        encoded = self._input.encode(self._text(row, "text"))
        return Encoding([encoded], lambda states: {"embeddings": list(states[0])})
