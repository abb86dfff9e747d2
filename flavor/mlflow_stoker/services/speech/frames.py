"""Transcribes with a CTC model. A long clip is cut as the pipeline cuts it with `chunk_length_s`:
into chunks that overlap, of which only the middles are kept."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from ...cancellation import raise_if_stopped
from ...engine.job import EncodeJob
from ...engine.request import EncodeRequest, Media
from ...engine.step import AudioTokens
from ...errors import InputError
from ...model_info.engine_config import EngineConfig
from ...model_info.speech import CHUNK_SECONDS
from ...params import SpeechParams
from ...preprocess.image import to_arrays
from ..output_processor import Collector, OutputProcessor, Result
from .transcript import Finish, Segment, Transcript, evidence

if TYPE_CHECKING:
    from transformers import SequenceFeatureExtractor

_CONTEXT_SECONDS = CHUNK_SECONDS / 6  # at each end of a chunk
_SHORTEST_SECONDS = 0.1  # a few frames


class FrameTranscriber:
    def __init__(self, config: EngineConfig, processor: SequenceFeatureExtractor) -> None:
        self._processor, self._tokenizer = processor, config.checkpoint.tokenizer
        self._rate = processor.sampling_rate
        self._frame = config.checkpoint.config.inputs_to_logits_ratio  # samples
        self._positions = config.footprint.context

    def check_params(self, params: SpeechParams) -> None:
        for name in (n for n, value in params.given().items() if value and n != "timestamps"):
            raise InputError(
                f"`{name}` does not apply to a CTC model, which labels each frame in the language "
                "that it was trained on. Leave it out."
            )

    def begin(
        self, samples: np.ndarray, params: SpeechParams, finish: Finish, *, scored: bool
    ) -> OutputProcessor:
        if (seconds := len(samples) / self._rate) < _SHORTEST_SECONDS:
            raise InputError(
                f"The clip has {seconds:.3f} s, and needs {_SHORTEST_SECONDS} or more."
            )
        jobs: list[EncodeJob] = []
        middles, masks = [], dict[bytes, np.ndarray]()
        for chunk, middle in self._chunks(samples):
            raise_if_stopped()
            prepared = self._processor(chunk, sampling_rate=self._rate, return_attention_mask=True)
            arrays = to_arrays(prepared)
            if (mask := arrays.get("attention_mask")) is not None:  # as large as the samples
                arrays["attention_mask"] = masks.setdefault(mask.tobytes(), mask)
            media = [Media.of(arrays)]
            jobs.append(EncodeJob(len(jobs), EncodeRequest(media=media, positions=self._positions)))
            middles.append(middle)

        def answer(chunks: list[AudioTokens]) -> Result:
            kept = [[part[at] for part in own] for own, at in zip(chunks, middles, strict=True)]
            frames = AudioTokens(*map(np.concatenate, zip(*kept, strict=True)))
            labels, words = frames.tokens, []
            if params.timestamps:
                words = self._tokenizer.decode(labels, output_word_offsets=True).word_offsets
            ends = np.cumsum([len(own[0]) for own in kept])
            proof = [self._evidence(word, frames, ends) for word in words if scored]
            text = self._tokenizer.decode(labels)
            return finish(Transcript(text, list(map(self._segment, words)), proof, seconds))

        return Collector(jobs, answer)

    def _chunks(self, samples: np.ndarray) -> Iterator[tuple[np.ndarray, slice]]:
        """Each with the frames to keep of it."""
        frame = self._frame
        size, context = (round(s * self._rate / frame) for s in (CHUNK_SECONDS, _CONTEXT_SECONDS))
        for start in range(0, len(samples), (size - 2 * context) * frame):
            last = start + size * frame >= len(samples)
            middle = slice(context if start else 0, None if last else size - context)
            yield samples[start : start + size * frame], middle
            if last:
                return

    def _segment(self, word: dict[str, Any]) -> Segment:
        start, end = (word[at] * self._frame / self._rate for at in ("start_offset", "end_offset"))
        return Segment(float(start), float(end), word["word"])

    def _evidence(self, word: dict[str, Any], frames: AudioTokens, ends: np.ndarray) -> Result:
        """There is no speech if every frame is blank. `ends` are those of the chunks' middles."""
        labels, logprobs, blanks = (
            part[word["start_offset"] : word["end_offset"]] for part in frames
        )
        blank = self._tokenizer.pad_token_id
        tokens = [int(label) for label, _ in groupby(labels) if label != blank]
        chunk = int(np.searchsorted(ends, word["start_offset"], "right"))
        seek = round(100 * chunk * (CHUNK_SECONDS - 2 * _CONTEXT_SECONDS))
        return evidence(seek, tokens, word["word"], logprobs.mean(), np.exp(blanks.sum()))
