"""The services of one model. Its task and all its routes share them."""

from functools import cached_property

from tokenizers import Tokenizer

from ..generation.generator import Generator
from ..model_info.engine_config import EngineConfig
from ..preprocess.tokenizer import copy_backend
from .encoding import Classifier, Embedder
from .speech.transcriber import Transcriber


class Services:
    """Each is made when it is first used, since each copies a tokenizer or reads a processor."""

    def __init__(self, config: EngineConfig, task_name: str) -> None:
        self.config, self.task_name = config, task_name

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.config)

    @cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.config)

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier(self.config)

    @cached_property
    def transcriber(self) -> Transcriber:
        return Transcriber(self.config)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if "generator" in vars(self):
            return self.generator.renderer.backend
        return copy_backend(self.config.checkpoint.tokenizer)
