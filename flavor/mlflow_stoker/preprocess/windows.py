"""Tokens for an encoder that reads a text of any length, in overlapping windows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Encoding, models

from ..errors import InputError, TooLongError
from .encoder_input import Encoded, require_readable
from .tokenizer import copy_backend, encode_text, encode_texts
from .truncation import CHARACTERS_PER_TOKEN, CHUNK, TOO_LONG

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

STRIDE = 128  # tokens that a window shares with the one before, as in transformers' pipelines
# One row may not take unbounded memory. Its windows overlap, so they hold more than its text.
_MOST_CHARACTERS = 2**22
_MOST_TOKENS = 2**21
_MOST_WINDOWS = 2**14
# A long text is judged by samples, since counting to those limits takes seconds. The samples get
# the benefit of a doubt, and the count stops a text that they misjudged.
_SAMPLES, _DOUBT, _MISJUDGED = 256, 1.1, 1.5
_LONGEST_WORD = 2**18  # characters, which must be tokenized at once
_MARGIN = 1024  # characters that a chunk is read beyond the tokens that are taken from it

ID, START, END, BEGINS_WORD = range(4)  # the columns of a table of tokens


@dataclass(frozen=True)
class WindowedText:
    """A tokenized text. Each input has one window of it, and all that lies around that: the
    special tokens, and a question or a hypothesis."""

    tokens: np.ndarray
    windows: list[slice]  # of `tokens`
    inputs: list[Encoded]
    opening: int  # how many tokens an input has before its window

    def inside(self, window: slice) -> slice:
        """Where the window lies in its input."""
        return slice(self.opening, self.opening + window.stop - window.start)


class _Frame:
    """What the tokenizer puts around a text, learnt from a short one in its place."""

    def __init__(self, encoding: Encoding, long: int, max_length: int) -> None:
        places = [at for at, text in enumerate(encoding.sequence_ids) if text == long]
        self.opening, self._closing = (places[0], places[-1] + 1) if places else (0, 0)
        self._ids, self._types = encoding.ids, encoding.type_ids
        self.length = len(encoding) - len(places)
        self.room = max_length - self.length

    def tokens(self, window: list[int]) -> tuple[int, ...]:
        return *self._ids[: self.opening], *window, *self._ids[self._closing :]

    def segments(self, count: int) -> tuple[int, ...]:
        types, at = self._types, self.opening
        return *types[:at], *types[at : at + 1] * count, *types[self._closing :]


class WindowSplitter:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        truncation: str | None,
        vocabulary: int,
    ) -> None:
        """With `truncation`, a long text is refused, or only its first or last window is read."""
        self._backend = copy_backend(tokenizer)
        self._has_segments = "token_type_ids" in tokenizer.model_input_names
        self._max_length = max_length
        self._truncation = truncation
        self._vocabulary = vocabulary

    def check_stride(self, stride: int | None) -> None:
        if stride is not None and self._truncation:
            raise InputError(
                f"`stride` is for overlapping windows, and truncation={self._truncation!r} reads "
                "only one. Leave out one of them."
            )
        if stride is not None and stride >= self._max_length:
            raise InputError(f"stride={stride} must be less than max_context={self._max_length}.")

    def cover(
        self, text: str, stride: int | None, beside: Sequence[str] = (), *, long: int = 0
    ) -> list[WindowedText]:
        """Windows over all of `text`: alone, or paired with each of `beside`. `long` is its place
        in a pair."""
        frames, chunks, count = self._frames(text, beside, long), [], 0
        if sampled := len(text) > 4 * CHUNK and not self._truncation:
            self._place_windows(frames, self._estimate(text), stride, _DOUBT)
        for chunk in self._chunks(text):  # so that a refusal need not wait for the text's end
            chunks.append(chunk)
            count += len(chunk)
            starts = self._place_windows(frames, count, stride, _MISJUDGED if sampled else 1)
        tokens = np.concatenate(chunks)
        return [self._split(tokens, *each) for each in zip(frames, starts, strict=True)]

    def _estimate(self, text: str) -> int:
        """About how many tokens it has. Each sample may cut a word in two."""
        size, step = CHUNK // _SAMPLES, len(text) // _SAMPLES
        samples = [text[at * step : at * step + size] for at in range(_SAMPLES)]
        return (sum(map(len, encode_texts(self._backend, samples))) - _SAMPLES) * step // size

    def _place_windows(
        self, frames: list[_Frame], count: int, stride: int | None, slack: float
    ) -> list[Sequence[int]]:
        starts = [self._starts(frame, count, stride) for frame in frames]
        sizes = (min(count + frame.length, self._max_length) for frame in frames)
        total = sum(len(own) * size for own, size in zip(starts, sizes, strict=True))
        if total > slack * _MOST_TOKENS or sum(map(len, starts)) > slack * _MOST_WINDOWS:
            raise TooLongError(
                f"{TOO_LONG} Its windows have more than {_MOST_TOKENS:,} tokens, or are more than "
                f"{_MOST_WINDOWS:,}. Split it into several rows, lower `stride`, or give fewer "
                "`choices`."
            )
        return starts

    def around(self, text: str, token: int) -> WindowedText:
        """One window, with the first such token as near to its middle as can be."""
        (frame,), tokens = self._frames(text, (), 0), np.concatenate(list(self._chunks(text)))
        if self._truncation:
            return self._split(tokens, frame, self._starts(frame, len(tokens), None))
        place = int((tokens[:, ID] == token).argmax()) if len(tokens) else 0
        start = max(0, min(place - frame.room // 2, len(tokens) - frame.room))
        return self._split(tokens, frame, [start])

    def _frames(self, text: str, beside: Sequence[str], long: int) -> list[_Frame]:
        passes, longest = len(beside) or 1, max(map(len, beside), default=0)
        if (size := len(text) + longest) > (most := _MOST_CHARACTERS // passes):
            each = f" for each of {passes:,} `choices`" if passes > 1 else ""
            raise TooLongError(
                f"{TOO_LONG} It has {size:,} characters, and the limit is {most:,}{each}. Split it "
                "into several rows."
            )
        short, frames = f"a {text[:8]}", []
        pairs = ((other, short) if long else (short, other) for other in beside)
        for inputs in pairs if beside else [short]:
            if longest <= self._max_length * CHARACTERS_PER_TOKEN:
                encoding = encode_text(self._backend, inputs, special=True)
                frames.append(_Frame(encoding, long, self._max_length))
            if not frames or frames[-1].room < 1:
                raise TooLongError(
                    f"{TOO_LONG} The question or hypothesis alone fills max_context="
                    f"{self._max_length} tokens. Shorten it."
                )
        return frames

    def _chunks(self, text: str) -> Iterator[np.ndarray]:
        """The text's tokens, found a part at a time, so that this takes little memory and can be
        stopped. Two parts overlap, and are joined where they agree that a word begins, or with
        BPE, on any token."""
        origin, taken, end = 0, 0, CHUNK
        own = self._table(text, origin, end)
        while end < len(text):
            here = self._joint(own, end - _MARGIN)
            following = self._table(text, end - 2 * _MARGIN, end + CHUNK) if here else own
            there = self._joint(following, end - _MARGIN)
            if here and there and np.array_equal(own[here], following[there]):
                yield own[taken:here]
                own, origin, taken, end = following, end - 2 * _MARGIN, there, end + CHUNK
            elif end - origin >= _LONGEST_WORD:
                raise TooLongError(
                    f"{TOO_LONG} One word of it passes the limit of about {_LONGEST_WORD:,} "
                    "characters. Split it."
                )
            else:  # as in the middle of a very long word
                end += 3 * (end - origin)
                own = self._table(text, origin, end)
        yield own[taken:]

    def _joint(self, table: np.ndarray, place: int) -> int:
        """The first token from this character on at which parts may be joined, or else 0."""
        joins = (table[:, BEGINS_WORD] > 0) | isinstance(self._backend.model, models.BPE)
        return int(np.append((table[:, START] >= place) & joins, False).argmax())

    def _table(self, text: str, start: int, end: int) -> np.ndarray:
        encoding = encode_text(self._backend, text[start:end], offsets=True)
        table, words = np.ones((len(encoding), 4), np.int32), np.array(encoding.word_ids)
        table[:, ID] = encoding.ids
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32)
        table[:, START : END + 1] = offsets.reshape(-1, 2) + start
        table[1:, BEGINS_WORD] = words[1:] != words[:-1]
        return table

    def _starts(self, frame: _Frame, count: int, stride: int | None) -> Sequence[int]:
        """Of the windows over so many tokens."""
        if count > (room := frame.room) and self._truncation == "error":
            raise TooLongError(
                f"{TOO_LONG} It has at least {count + frame.length:,} tokens, and max_context="
                f"{self._max_length}. Shorten it, or load without `truncation` to read it in "
                "windows."
            )
        if count <= room or self._truncation:
            return [max(0, count - room) if self._truncation == "left" else 0]
        if (stride := min(STRIDE, room // 2) if stride is None else stride) >= room:
            raise InputError(
                f"stride={stride} must be less than the {room} tokens that a window has for this "
                "text. Lower it."
            )
        return range(0, count - stride, room - stride)

    def _split(self, tokens: np.ndarray, frame: _Frame, starts: Sequence[int]) -> WindowedText:
        windows = [slice(start, min(start + frame.room, len(tokens))) for start in starts]
        truncated, inputs = len(windows) == 1 and frame.room < len(tokens), []
        for window in windows:
            require_readable(ids := frame.tokens(tokens[window, ID].tolist()), self._vocabulary)
            segments = frame.segments(window.stop - window.start) if self._has_segments else ()
            inputs.append(Encoded(ids, segments, truncated))
        return WindowedText(tokens, windows, inputs, frame.opening)


def strip_span(text: str, start: int, end: int) -> tuple[str, int, int]:
    """Without the space that some tokenizers count as part of the token after it."""
    found = text[start:end].lstrip()
    return found, end - len(found), end
