"""Decodes audio to one channel at a model's rate, within the memory budget."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ..budget import run_within_budget
from ..cancellation import raise_if_stopped
from ..errors import InputError, StokerError
from .audio_containers import SLACK, Bytes, Part, find_parts
from .media_cells import open_cell

if TYPE_CHECKING:
    from av import AudioStream, Packet
    from av.container import InputContainer

SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".mp2", ".mpga", ".ogg", ".oga", ".opus", ".aac", ".wma", ".amr"),
    *(".m4a", ".m4b", ".mp4", ".mov", ".3gp", ".webm", ".weba", ".mka", ".mkv"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".sph"),
)
_RATES = range(4_000, 384_001)
_MOST_CHANNELS = 16
_MOST_PARTS = 10_000
_BLOCK = 2**16  # frames that are mixed and resampled at a time
_LOUDEST = 16  # a lossy codec or a mix can overshoot 1, but not by this much
_PADDING = 0.25  # seconds that a codec may add to a part's length in its header
_PEAK_BYTES = 12  # for each sample, while it is held and a processor prepares it
_LEAST_SECONDS = 60  # for which memory is asked, since a header may say nothing
_INDEX_BYTES = 80  # for each packet of an MP4
_COUNTED = ("flac", "aiff", "au", "nistsphere")  # whose header gives the number of samples
_CONVERT = "Copy it again, or save what there is as a new file, as by `ffmpeg -i FILE new.flac`."

Block = tuple[float, np.ndarray]  # a sampling rate, and [frames, channels]


def read_audio(
    value: Any, name: str, rate: int, max_seconds: float, prepare: Callable[..., Any] = np.asarray
) -> Any:
    """What `prepare` makes of the samples, in float32. A bare array is taken to be at `rate`."""

    def read(blocks: Callable[[], Iterable[Block]], claimed: float, index_bytes: int = 0) -> Any:
        def work() -> Any:
            samples = _resample(blocks(), name, rate, max_seconds, seconds)
            return None if samples is None else prepare(samples)

        _check_length(claimed, name, max_seconds)
        seconds = max(claimed + 1, _LEAST_SECONDS)
        while True:
            result = run_within_budget(index_bytes + int(_PEAK_BYTES * rate * seconds), work)
            if result is not None:
                return result
            seconds = min(8 * seconds, max_seconds + 1)  # it is longer than its header says

    given = rate
    if isinstance(value, Mapping) and "sampling_rate" in value:  # as a pipeline takes it
        given = value["sampling_rate"]
        value = next((value[key] for key in ("raw", "array") if value.get(key) is not None), None)
    elif not (isinstance(value, list) or hasattr(value, "__array__")):
        with open_cell(value, name) as file:
            recording = _Recording(Bytes(file), name, max_seconds)
            return read(recording.blocks, recording.claimed, recording.index_bytes)
    frames = _to_frames(value, given, name)
    starts = range(0, len(frames), _BLOCK)
    return read(lambda: ((given, frames[at : at + _BLOCK]) for at in starts), len(frames) / given)


class _Recording:
    """A file of one or more parts."""

    def __init__(self, file: Bytes, name: str, max_seconds: float) -> None:
        self._file, self._name, self._max_seconds = file, name, max_seconds
        with _as_input_error(name):
            self._parts = list(islice(find_parts(file), _MOST_PARTS + 1))
            if len(self._parts) > _MOST_PARTS:
                raise InputError(f"`{name}` joins over {_MOST_PARTS:,} files. {_CONVERT}")
            self.index_bytes = _INDEX_BYTES * max(part.indexed for part in self._parts)
            self._claims = run_within_budget(
                self.index_bytes, lambda: [p.seconds or self._claim(p) for p in self._parts]
            )
        self.claimed = sum(self._claims)

    def blocks(self) -> Iterator[Block]:
        name = self._name
        for part, claimed in zip(self._parts, self._claims, strict=True):
            seconds = 0.0
            with _as_input_error(name), self._stream(part) as stream:
                for rate, block in _decode(stream, part, name):
                    seconds += len(block) / rate
                    yield rate, block
            if part.held < 1 or (part.format in _COUNTED and seconds < claimed - _PADDING):
                whole = seconds / part.held if 0 < part.held < 1 else claimed
                _check_length(whole, name, self._max_seconds)
                raise InputError(
                    f"`{name}` is damaged or cut short: it has {seconds:,.2f} s of the "
                    f"{whole:,.2f} s that its header declares. {_CONVERT}"
                )

    def _claim(self, part: Part) -> float:
        with self._stream(part) as stream:
            if part.unsized or part.held < 1:
                return 0
            if stream.duration and stream.time_base:
                return float(stream.duration * stream.time_base)
            return (cast("InputContainer", stream.container).duration or 0) / 1e6

    @contextmanager
    def _stream(self, part: Part) -> Iterator["AudioStream"]:
        """The format is named, so nothing is taken for a playlist. No protocol is allowed, so
        nothing else can be opened, and no codec of pictures, which would be tried on a frame."""
        import av

        raise_if_stopped()
        options = {"protocol_whitelist": "none", "codec_whitelist": _audio_codecs()}
        options |= {"ignore_length": "1"} if part.unsized else {}
        with av.open(
            _Slice(self._file, part), "r", part.format, None, options, metadata_errors="ignore"
        ) as container:
            if not (tracks := container.streams.audio):
                raise InputError(f"`{self._name}` has no audio track.")
            stream = next((t for t in tracks if t.disposition & t.disposition.default), tracks[0])
            if stream.codec_context is None:
                raise InputError(f"`{self._name}` is damaged, or its codec is unknown. {_CONVERT}")
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
            stream.codec_context.thread_count = 1
            yield stream


class _Slice(io.RawIOBase):
    def __init__(self, file: Bytes, part: Part) -> None:
        self._file, self._start, self._size, self._at = file, part.start, part.end - part.start, 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(self._start + self._at, max(0, min(size, self._size - self._at)))
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, (0, self._at, self._size)[whence] + offset)
        return self._at

    def readable(self) -> bool:
        return True

    seekable = readable


@cache
def _audio_codecs() -> str:
    import av

    def is_audio(name: str) -> bool:
        try:
            return av.Codec(name, "r").type == "audio"
        except ValueError:  # it only encodes
            return False

    return ",".join(filter(is_audio, av.codecs_available))


@contextmanager
def _as_input_error(name: str) -> Iterator[None]:
    from av import FFmpegError

    try:
        yield
    except StokerError:
        raise
    except (FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"`{name}` is damaged or cut short, or is not in a format such as M4A, MP3, MP4, WAV, "
            f"FLAC, Ogg or WebM ({cause}). {_CONVERT}"
        ) from None


def _decode(stream: "AudioStream", part: Part, name: str) -> Iterator[Block]:
    from av import AudioResampler

    decoded = (frame for packet in _demux(stream, part) for frame in stream.decode(packet))
    for (rate, *_), alike in groupby(decoded, lambda f: (f.rate, f.layout.name, f.format.name)):
        _check_rate(rate, name)
        as_floats = AudioResampler("flt", frame_size=_BLOCK)
        for frame in chain(alike, [None]):
            if frame and (channels := frame.layout.nb_channels) > _MOST_CHANNELS:
                raise InputError(f"`{name}` has {channels} channels. Mix it down to one or two.")
            for block in as_floats.resample(frame):
                yield rate, block.to_ndarray().reshape(block.samples, -1)


def _demux(stream: "AudioStream", part: Part) -> Iterator["Packet | None"]:
    """FFmpeg passes over what it cannot read, so that only the packets that are left show it."""
    count, last, due = 0, None, 0
    container = cast("InputContainer", stream.container)
    for packet in container.demux(*([] if part.packets else [stream])):
        raise_if_stopped()
        count += bool(packet.size)
        if packet.size and packet.stream.index == stream.index:
            if part.format == "flac" and last is not None and packet.pts != due:
                raise ValueError("frames are missing")
            last, due = packet, (packet.pts or 0) + (packet.duration or 0)
            yield packet
    early = ((stream.duration or 0) - due) * (stream.time_base or 0) > _PADDING
    if count < part.packets or (part.format == "mov" and early):
        raise ValueError("packets are missing")
    if part.format == "flac" and last is not None and _hides_more(stream, bytes(last)):
        raise ValueError("its last frame is followed by something else")
    yield None  # which empties the decoder


def _hides_more(stream: "AudioStream", packet: bytes) -> bool:
    from av import FFmpegError, Packet

    try:
        return bool((shorter := packet.rstrip(b"\0")[:-SLACK]) and stream.decode(Packet(shorter)))
    except FFmpegError:
        return False


def _check_rate(rate: Any, name: str) -> None:
    if not isinstance(rate, int | float) or not _RATES.start <= rate < _RATES.stop:
        raise InputError(
            f"`{name}` has the sampling rate {rate!r:.40}, which should be from {_RATES[0]:,} to "
            f"{_RATES[-1]:,} Hz."
        )


def _check_length(seconds: float, name: str, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise InputError(
            f"`{name}` is too long: max_audio_seconds={max_seconds:,g}, and it has "
            f"{seconds:,.1f} or more. Split it, or raise that setting."
        )


def _to_frames(value: Any, rate: Any, name: str) -> np.ndarray:
    _check_rate(rate, name)
    try:
        array = np.asarray(value)
    except ValueError:  # lists of several lengths
        array = np.empty(0, object)
    frames = array[:, None] if array.ndim == 1 else array
    if array.ndim == 2 and len(frames) < frames.shape[1]:
        frames = frames.T
    if frames.ndim != 2 or frames.shape[1] > 2 or array.dtype.kind != "f":
        raise InputError(
            f"`{name}` is an array of {array.dtype} in the shape {array.shape}. It should hold "
            "floats from -1 to 1, in one channel or two. Divide 16-bit samples by 32768."
        )
    return frames


def _resample(
    blocks: Iterable[Block], name: str, rate: int, max_seconds: float, capacity: float
) -> np.ndarray | None:
    """None if there are more than `capacity` seconds."""
    import soxr

    samples, seconds = bytearray(), 0.0  # which grows in place
    for given, alike in groupby(blocks, itemgetter(0)):
        resampler = None if given == rate else soxr.ResampleStream(given, rate, 1)
        for _, block in alike:
            raise_if_stopped()
            seconds += len(block) / given
            _check_length(round(seconds, 6), name, max_seconds)
            if seconds > capacity:
                return None
            mono = _mix_down(block, name)
            samples += (resampler.resample_chunk(mono) if resampler else mono).data
        if resampler:
            samples += resampler.resample_chunk(np.empty(0, np.float32), last=True).data
    if not samples:
        raise InputError(f"`{name}` has no samples.")
    return np.frombuffer(samples, np.float32)


def _mix_down(block: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        mono = block.astype(np.float32, copy=False).mean(1)
    if not np.isfinite(mono).all():
        raise InputError(f"`{name}` has samples that are NaN or infinite.")
    if (peak := np.abs(mono).max(initial=0)) > _LOUDEST:
        raise InputError(
            f"`{name}` has samples of up to {peak:,.0f}, and they should be from -1 to 1. "
            "Divide 16-bit samples by 32768."
        )
    return mono
