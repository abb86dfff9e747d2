"""From an audio cell to the jobs that transcribe it."""

from functools import partial

from ...model_info.engine_config import EngineConfig
from ...model_info.processors import audio_processor
from ...model_info.speech import writes_windows
from ...params import SpeechParams
from ...preprocess.audio import read_audio
from ..output_processor import OutputProcessor
from .frames import FrameTranscriber
from .transcript import Finish
from .windows import WindowTranscriber


class Transcriber:
    def __init__(self, config: EngineConfig) -> None:
        processor = audio_processor(config.checkpoint)
        self._rate, self._max_seconds = processor.sampling_rate, config.settings.max_audio_seconds
        kind = WindowTranscriber if writes_windows(config.checkpoint.config) else FrameTranscriber
        self._model = kind(config, processor)
        self.check_params = self._model.check_params

    def transcribe(
        self, cell: object, name: str, params: SpeechParams, finish: Finish, *, scored: bool = False
    ) -> OutputProcessor:
        """`name` is what a refusal calls the cell."""
        self.check_params(params)
        begin = partial(self._model.begin, params=params, finish=finish, scored=scored)
        return read_audio(cell, name, self._rate, self._max_seconds, begin)
