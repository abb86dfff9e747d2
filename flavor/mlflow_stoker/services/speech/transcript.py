"""What both kinds of model give for a clip."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

import numpy as np

from ...engine.job import Job
from ...params import SpeechParams
from ...tasks.task import OutputProcessor


class Segment(TypedDict):
    start: float  # in seconds
    end: float
    text: str


class Evidence(TypedDict):
    """How a segment was decoded, in OpenAI's words."""

    seek: int  # where its window or chunk begins, in hundredths of a second
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


def evidence(seek: int, tokens: list[int], text: str, logprob: float, no_speech: float) -> Evidence:
    content = text.strip().encode(errors="replace")
    return Evidence(
        seek=seek,
        tokens=tokens,
        temperature=0.0,
        avg_logprob=float(logprob),
        compression_ratio=len(content) / len(zlib.compress(content)),
        no_speech_prob=float(no_speech),
    )


@dataclass(frozen=True)
class Transcript:
    text: str
    segments: list[Segment]  # if `timestamps` asked for them
    evidence: list[Evidence]  # for each segment, if the clip was `scored`
    seconds: float
    language: str = ""  # its name, if the model tells


Finish = Callable[[Transcript], dict[str, Any]]


class Transcriber(Protocol):
    def check_params(self, params: SpeechParams) -> None: ...

    def begin(
        self, samples: np.ndarray, params: SpeechParams, finish: Finish, *, scored: bool
    ) -> OutputProcessor: ...


class Transcribing(OutputProcessor):
    def __init__(self, jobs: list[Job], answer: Callable[[list[Any]], dict[str, Any]]) -> None:
        """`answer` is given the value of each job."""
        super().__init__(jobs)
        self._answer = answer

    def result(self) -> dict[str, Any]:
        return self._answer([end.value for end in self.finished])
