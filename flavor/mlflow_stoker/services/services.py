"""The services of one model. Its task and all its routes share them."""

from functools import cached_property, partial

from tokenizers import Tokenizer

from ..generation.decisions import Decider
from ..generation.generator import Generator
from ..model_info.engine_config import EngineConfig
from ..model_info.processors import audio_processor
from ..model_info.sentence_config import SentenceConfig
from ..model_info.speech import writes_windows
from ..params import SpeechParams
from ..preprocess.audio import read_audio
from ..preprocess.encoder_input import EncoderInput
from ..preprocess.tokenizer import copy_backend
from ..preprocess.windows import WindowSplitter
from .encoding import Classifier, Embedder, encoder_input
from .output_processor import OutputProcessor
from .speech.frames import FrameTranscriber
from .speech.transcript import Finish
from .speech.windows import WindowTranscriber


class Transcriber:
    """From an audio cell to the jobs that transcribe it."""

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


class Services:
    """Each is made when it is first used, since each copies a tokenizer or reads a processor."""

    def __init__(self, config: EngineConfig, task_name: str) -> None:
        self.config, self.task_name = config, task_name

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.config)

    @cached_property
    def decider(self) -> Decider:
        return Decider(self.config.checkpoint, self.generator)

    @cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.config)

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier(self.config)

    @cached_property
    def splitter(self) -> WindowSplitter:
        config, checkpoint = self.config, self.config.checkpoint
        vocabulary = checkpoint.config.get_text_config().vocab_size
        return WindowSplitter(
            checkpoint.tokenizer, config.plan.max_context, config.settings.truncation, vocabulary
        )

    @cached_property
    def plain_input(self) -> EncoderInput:
        """It heeds nothing that the checkpoint declares for sentence-transformers."""
        return encoder_input(self.config, SentenceConfig(), pairs=False)

    @cached_property
    def transcriber(self) -> Transcriber:
        return Transcriber(self.config)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if "generator" in vars(self):
            return self.generator.renderer.backend
        return copy_backend(self.config.checkpoint.bare_tokenizer)
