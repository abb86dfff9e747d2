"""What both kinds of model give for a clip."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

from ..output_processor import Result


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


Finish = Callable[[Transcript], Result]
