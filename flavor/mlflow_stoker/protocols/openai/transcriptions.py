"""OpenAI's `/v1/audio/transcriptions`."""

from collections.abc import Iterable
from functools import partial
from html import escape
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, WithJsonSchema

from ...errors import InputError
from ...params import SpeechParams
from ...services.output_processor import OutputProcessor, Row
from ...services.speech.transcript import Segment, Transcript
from ...tasks.transcribe import SpeechRecognition
from ..route import PLAIN_TEXT, Route
from .requests import OpenAiRequest

_TIMED = ("verbose_json", "srt", "vtt")


class TranscriptionRequest(OpenAiRequest):
    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    language: str | None = None
    prompt: str | None = None
    num_beams: int | None = Field(None, ge=1)
    temperature: float = Field(0, ge=0, le=0)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field(default_factory=list)

    refused: ClassVar[dict[str, Any]] = {
        "stream": "false",
        **dict.fromkeys(("chunking_strategy", "include")),
        **dict.fromkeys(("known_speaker_names", "known_speaker_references")),
    }


class Transcriptions(SpeechRecognition):
    required = media = ("file",)
    route = Route("/v1/audio/transcriptions", TranscriptionRequest, ("text",), form=True)

    def begin(self, row: Row, params: SpeechParams, *, stream: bool = False) -> OutputProcessor:
        request = TranscriptionRequest.parse(row)
        if request.timestamp_granularities and request.response_format != "verbose_json":
            raise InputError("`timestamp_granularities` needs the `response_format` verbose_json.")
        given = request.model_dump(include={"language", "prompt", "num_beams"})
        params = params.overridden(given | {"timestamps": request.response_format in _TIMED})
        finish, scored = partial(_reply, kind := request.response_format), kind == "verbose_json"
        return self._transcriber.transcribe(request.file, "file", params, finish, scored=scored)


def _reply(kind: str, transcript: Transcript) -> dict[str, Any]:
    text, seconds = transcript.text, transcript.seconds
    match kind:
        case "text":
            return {PLAIN_TEXT: f"{text.strip()}\n"}
        case "srt":
            cues = enumerate(_cues(transcript.segments, ","), 1)
            return {PLAIN_TEXT: "".join(f"{number}\n{cue}" for number, cue in cues)}
        case "vtt":
            return {
                PLAIN_TEXT: "".join(["WEBVTT\n\n", *_cues(transcript.segments, ".", markup=True)])
            }
    reply = {"text": text, "usage": {"type": "duration", "seconds": seconds}}
    if kind == "json":
        return reply
    pairs = enumerate(zip(transcript.segments, transcript.evidence, strict=True))
    segments = [{"id": number, **segment, **evidence} for number, (segment, evidence) in pairs]
    about = {"task": "transcribe", "language": transcript.language, "duration": seconds}
    return reply | about | {"segments": segments}


def _cues(segments: list[Segment], point: str, *, markup: bool = False) -> Iterable[str]:
    def clock(seconds: float) -> str:
        minutes, rest = divmod(round(1000 * seconds), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{point}{rest % 1000:03}"

    for segment in segments:
        if text := " ".join(segment["text"].split()):  # a blank line would end the cue
            text = escape(text, quote=False) if markup else text
            yield f"{clock(segment['start'])} --> {clock(segment['end'])}\n{text}\n\n"
