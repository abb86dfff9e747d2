"""What both kinds of model give for a clip."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..output_processor import Result


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str


def evidence(seek: int, tokens: list[int], text: str, logprob: float, no_speech: float) -> Result:
    """How a segment was decoded, in OpenAI's words. `seek` is where its window or chunk begins, in
    hundredths of a second."""
    content = text.strip().encode(errors="replace")
    return {
        "seek": seek,
        "tokens": tokens,
        "temperature": 0.0,
        "avg_logprob": float(logprob),
        "compression_ratio": len(content) / len(zlib.compress(content)),
        "no_speech_prob": float(no_speech),
    }


@dataclass(frozen=True)
class Transcript:
    text: str
    segments: list[Segment]  # if `timestamps` asked for them
    evidence: list[Result]  # for each segment, if the clip was `scored`
    seconds: float
    language: str = ""  # its name, if the model tells


Finish = Callable[[Transcript], Result]
