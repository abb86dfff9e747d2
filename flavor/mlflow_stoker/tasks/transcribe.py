"""The `automatic-speech-recognition` task."""

from collections.abc import Sequence
from typing import ClassVar

import pyarrow as pa

from ..model_info.checkpoint import Head
from ..model_info.speech import require_transcriber, transcribes
from ..params import SpeechParams
from ..services.output_processor import OutputProcessor, Result, Row
from ..services.services import Services
from ..services.speech.transcript import Transcript
from .columns import Inputs
from .task import Task


class SpeechRecognition(Task[SpeechParams]):
    name = "automatic-speech-recognition"
    head = Head.TRANSCRIBE
    Params = SpeechParams
    columns = Inputs(("audio",), ("language",), media=("audio",))
    example: ClassVar[Row] = {  # a tenth of a second of silence
        "audio": "data:audio/flac;base64,"
        "ZkxhQ4AAACIQABAAAAANAAANA+gA8AAABkCfCt/b50DLnNgYijV2HiR2//h1CAAGPzQAAABnvw=="
    }
    main_output = "text"
    suits, check = staticmethod(transcribes), staticmethod(require_transcriber)

    def __init__(self, services: Services, model_name: str) -> None:
        super().__init__(services, model_name)
        self._transcriber = services.transcriber

    @classmethod
    def outputs(cls, params: SpeechParams) -> pa.Schema:
        segment = pa.struct({"start": pa.float64(), "end": pa.float64(), "text": pa.string()})
        more = {"segments": pa.list_(segment)} if params.timestamps else {}
        return pa.schema({"text": pa.string(), **more})

    @classmethod
    def is_one_cell(cls, items: Sequence[object]) -> bool:
        return isinstance(items[0], float) and items[0] == items[0]  # NaN is a null cell

    def check_params(self, params: SpeechParams) -> None:
        self._transcriber.check_params(params)

    def begin(self, row: Row, params: SpeechParams, *, stream: bool = False) -> OutputProcessor:
        params = params.override({"language": row.get("language") or None})

        def columns(transcript: Transcript) -> Result:
            segments = [segment._asdict() for segment in transcript.segments]
            return {
                "text": transcript.text,
                **({"segments": segments} if params.timestamps else {}),
            }

        return self._transcriber.transcribe(row.get("audio"), "audio", params, columns)
