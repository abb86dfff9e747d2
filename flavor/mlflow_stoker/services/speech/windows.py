"""Transcribes a clip a window at a time, as Whisper's own `generate` does. Each window starts where
the last whole segment of the one before ended, and is a row in the engine's steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import exp
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from ...cancellation import current_scope, raise_if_stopped
from ...engine.events import Event, Finished
from ...engine.job import Job, Probe, Search, Strategy
from ...engine.request import Media, Request, Sampling, Source
from ...generation.beam_search import beam_search
from ...generation.detokenizer import Detokenizer
from ...model_info import compat
from ...model_info.engine_config import EngineConfig
from ...params import SpeechParams
from ..output_processor import Collector, OutputProcessor, Result
from .prompts import DETECT, Prompts
from .transcript import Finish, Segment, Transcript, evidence

if TYPE_CHECKING:
    from transformers import SequenceFeatureExtractor

_PIECE = 6_000  # frames of a spectrogram that are computed at once
_LEAST_LOGPROB = -9999.0  # a result must be finite
_RANGE = 2.0  # the processor raises every value to within this of a clip's greatest


@dataclass(frozen=True)
class _Window:
    seek: int
    tokens: list[int]
    logprob: float
    no_speech: float


@dataclass
class _Progress:
    features: np.ndarray  # [1, bins, frames]
    window: int  # frames
    stride: int  # frames in each step of a timestamp
    prompts: Prompts
    given: list[int]  # the caller's `prompt`
    start: list[int]  # the tokens of the language and the task
    seek: int = 0
    earlier: list[int] = field(default_factory=list)  # tokens that a window may be told of
    runs: list[list[_Window]] = field(default_factory=lambda: [[]])  # between silent windows

    def transcribe(self, request: Request, width: int, *, scored: bool) -> Strategy[None]:
        """`request` says how each window is written, by so many sibling beams."""
        prompts, ended = self.prompts, False
        while not ended:
            request = replace(request, source=self._next_window())
            if DETECT in self.start:
                chances = yield from _watch(request, self.start[:1], prompts.languages)
                self.start[self.start.index(DETECT)] = prompts.languages[np.argmax(chances)]
            context = prompts.context_after(self.given, self.earlier)
            prompt = (*context, *self.start)
            request = prompts.for_window(request, prompt)
            if width > 1:
                tokens = (yield from beam_search(request, width, prompts.early_stopping)).tokens
            else:
                (tokens,) = yield [Probe(request)]
            written, logprob, no_speech = tuple(token.id for token in tokens), 0.0, 0.0
            if scored:
                logprob = yield from _mean_logprob(request, written)
                asked = prompt[: len(context) + 1], [prompts.first_timestamp - 2]
                no_speech = exp(*(yield from _watch(request, *asked)))
            ended = self._take(np.array(written), logprob, no_speech)

    def _next_window(self) -> Source:
        features = np.zeros((self.features.shape[1], self.window), np.float32)
        rest = self.features[0, :, self.seek : self.seek + self.window]
        features[:, : rest.shape[-1]] = rest
        return Source.of(features, self.window // self.stride)

    def _take(self, written: np.ndarray, logprob: float, no_speech: float) -> bool:
        """Whether the clip has ended."""
        ended = np.isin(written, self.prompts.ends)
        written = written[: ended.argmax() if ended.any() else None]
        timed, decoded, told = written >= self.prompts.first_timestamp, self.window, None
        if self.prompts.is_silent(logprob, no_speech):
            self.runs.append([])
        else:
            # Two timestamps end a segment and begin the next, which is redone unless it ended.
            turns = np.flatnonzero(timed[:-1] & timed[1:])
            if len(turns) and (timed[-2] or not timed[-1]):
                written, told = written[: turns[-1] + 2], -1
                decoded = int(written[-2] - self.prompts.first_timestamp) * self.stride or decoded
            self.runs[-1].append(_Window(self.seek, written.tolist(), logprob, no_speech))
            self.earlier += written[:told].tolist()
        self.seek += decoded
        return self.seek >= self.features.shape[-1]


def _watch(
    request: Request, prompt: Sequence[int], tokens: Sequence[int]
) -> Strategy[tuple[float, ...]]:
    """The model's own log-probabilities of those tokens, after that prompt."""
    sampling = Sampling(logprobs=0, watched=(tuple(tokens),))
    ((token,),) = yield [
        Probe(replace(request, tokens=(*prompt,), max_tokens=1, sampling=sampling))
    ]
    return token.watched


def _mean_logprob(request: Request, written: tuple[int, ...]) -> Strategy[float]:
    """Among the tokens that the rules leave."""
    sampling = replace(request.sampling, forced=written, logprobs=0, beams=1, scoring="ruled")
    (tokens,) = yield [Probe(replace(request, max_tokens=len(written), sampling=sampling, memo={}))]
    return max(fmean(token.logprob or 0 for token in tokens), _LEAST_LOGPROB)


@dataclass(frozen=True, kw_only=True)
class _ClipJob(Job):
    progress: _Progress

    def finish(self, sequence: object, reply: None) -> list[Event]:
        progress = self.progress
        written = sum(len(window.tokens) for run in progress.runs for window in run)
        return [Finished(self.key, "", len(progress.given + progress.start), written)]


class WindowTranscriber:
    def __init__(self, config: EngineConfig, processor: SequenceFeatureExtractor) -> None:
        self._processor, self._tokenizer = processor, config.checkpoint.tokenizer
        self._prompts = Prompts(config.checkpoint, config.plan.max_context)
        self._positions = config.footprint.source_size
        self._paged = config.footprint.path == "continuous"

    def check_params(self, params: SpeechParams) -> None:
        self._prompts.tokens(params, timestamps=False)
        self._prompts.context(params.prompt)

    def begin(
        self, samples: np.ndarray, params: SpeechParams, finish: Finish, *, scored: bool
    ) -> OutputProcessor:
        processor, prompts, features = self._processor, self._prompts, self._features(samples)
        window, seconds = processor.nb_max_frames, len(samples) / processor.sampling_rate
        timed = bool(params.timestamps) or features.shape[-1] > window or prompts.always_timed
        progress = _Progress(
            features,
            window,
            window // self._positions,
            prompts,
            prompts.context(params.prompt),
            prompts.tokens(params, timestamps=timed),
        )

        def answer(_: object) -> Result:
            precision = processor.chunk_length / self._positions
            text, segments, proof = "", list[Segment](), list[Result]()
            for run in filter(None, progress.runs):  # timestamps do not count a silent window
                tokens = [token for window in run for token in window.tokens]
                said, chunks = compat.decode_speech(self._tokenizer, tokens, precision, timed)
                offset = run[0].seek * processor.hop_length / processor.sampling_rate
                text += said
                segments += _segments(chunks, offset, seconds)
                proof += self._evidence(run, chunks) if scored else []
            language = prompts.language_of(progress.start)
            return finish(Transcript(text, segments, proof, seconds, language))

        salt = scope.cache_salt if (scope := current_scope.get()) else b""
        sampling, width = prompts.sampling(params, timestamps=timed), 1
        if self._paged:  # or else `generate` searches
            sampling, width = replace(sampling, beams=1), sampling.beams
        request = Request((), 1, sampling, frozenset(prompts.ends), cache_salt=salt)
        strategy = progress.transcribe(request, width, scored=scored or prompts.skips_silence)
        # The job holds the whole clip, by which a call bounds what it has in flight.
        whole = replace(request, media=(Media(b"", {"input_features": features}),))
        unused, search = (
            Detokenizer(self._tokenizer.backend_tokenizer, (), ()),
            Search(strategy, width),
        )
        return Collector([_ClipJob(0, whole, unused, search=search, progress=progress)], answer)

    def _evidence(self, run: list[_Window], chunks: list[dict[str, Any]]) -> Iterator[Result]:
        """A chunk's text is that of the next few segments between timestamps. As in OpenAI's own
        code, its figures are those of its window."""
        decode, special = self._tokenizer.decode, set(self._tokenizer.all_special_ids)
        texts, is_time = deque[tuple[_Window, list[int]]](), self._prompts.first_timestamp.__le__
        for window in run:
            tokens = [token for token in window.tokens if token not in special]
            texts += [(window, [*own]) for time, own in groupby(tokens, is_time) if not time]
        for chunk in chunks:
            window, tokens = texts[0][0] if texts else run[-1], []
            while texts and decode(tokens) != chunk["text"]:
                tokens += texts.popleft()[1]
            text = decode([t for t in window.tokens if not is_time(t)], skip_special_tokens=True)
            yield evidence(window.seek, tokens, text, window.logprob, window.no_speech)

    def _features(self, samples: np.ndarray) -> np.ndarray:
        """The processor's own for the whole clip. It would take 2 GB for an hour at once."""
        processor, hop = self._processor, self._processor.hop_length

        def extract(part: np.ndarray, **options: Any) -> np.ndarray:
            return processor(part, sampling_rate=processor.sampling_rate, **options).input_features

        if len(samples) <= processor.n_samples:
            return extract(samples)
        margin, frames = -(-processor.n_fft // hop), len(samples) // hop
        features = np.empty((1, processor.feature_size, frames), np.float32)
        for start in range(0, frames, _PIECE):
            raise_if_stopped()
            before = min(start, margin)
            part = samples[(start - before) * hop : (start + _PIECE + margin) * hop]
            piece = extract(part, truncation=False, padding="longest")
            features[..., start : start + _PIECE] = piece[..., before:][..., :_PIECE]
        return np.maximum(features, features.max() - _RANGE, out=features)


def _segments(chunks: list[dict[str, Any]], offset: float, seconds: float) -> list[Segment]:
    """The pipeline has None where the model gave no time, as when a clip ends in a word."""
    segments: list[Segment] = []
    for chunk in chunks:
        start, end = (None if t is None else round(offset + t, 2) for t in chunk["timestamp"])
        if start is None:
            start = segments[-1].end if segments else offset
        end = max(start, round(seconds, 2)) if end is None else end
        segments.append(Segment(start, end, chunk["text"]))
    return segments
