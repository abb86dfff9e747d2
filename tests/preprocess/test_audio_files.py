"""A recording is decoded to its end, or is an error."""

import struct
import tracemalloc
from io import BytesIO

import av
import numpy as np
import pytest

from mlflow_stoker import DeadlineError, InputError
from mlflow_stoker.cancellation import Deadline
from mlflow_stoker.preprocess import audio
from tests.soak import fuzz_media
from tests.support.audio import RATE, audio_files, muxed, recorded, tune, wav_claiming

FILES = audio_files(2)
NO_LENGTH = ("piped.wav", "bare.mp3")  # nothing in these shows where they should end
ID3V1, ID3V2 = b"TAG" + b"x" * 125, b"ID3\3\0\0\0\0\2\0" + b"\xff\xfb\x90\x00" * 64
APE = b"".join(
    [
        b"APETAGEX" + struct.pack("<4I8x", 2000, 332, 1, 0xA000_0000),
        b"x" * 300,
        b"APETAGEX" + struct.pack("<4I8x", 2000, 332, 1, 0x8000_0000),
    ]
)


def read(cell, max_seconds=3600):
    return audio.read_audio(cell, "audio", RATE, max_seconds)


def patched(content, marker, offset, new):
    at = content.index(marker) + offset
    return content[:at] + new + content[at + len(new) :]


@pytest.mark.parametrize("name", FILES)
def test_every_format_is_the_same_audio(name):
    decoded, end = read(FILES[name]), tune(2)[-8000:-1000]
    assert len(decoded) / RATE == pytest.approx(2, abs=0.1)
    match = np.correlate(decoded[-11_000:], end).max() / (end @ end)  # a codec may delay it
    assert match == pytest.approx(1, abs=0.1)
    assert name.endswith(audio.SUFFIXES)


@pytest.mark.parametrize("between", [b"", ID3V1, APE + ID3V1 + ID3V2], ids=["", "v1", "all"])
@pytest.mark.parametrize("name", FILES)
def test_joined_files_are_each_decoded_as_they_are_alone(name, between):
    content = FILES[name]
    decoded, alone = read(ID3V2 + content + between + content + between), read(content)
    assert len(decoded) == pytest.approx(2 * len(alone), abs=2)
    np.testing.assert_allclose(decoded[: len(alone) - 999], alone[:-999], atol=1e-4)


@pytest.mark.parametrize(
    "names",
    [
        ("plain.mp3", "bare.mp3", "variable.mp3", "plain.aac"),
        ("vorbis.ogg", "opus.ogg", "flac.oga"),
        ("piped.wav", "plain.flac", "plain.m4a", "browser.webm", "plain.wav", "bare.mp3"),
    ],
)
def test_parts_may_differ_in_rate_channels_and_format(names):
    alone = np.concatenate([read(FILES[name]) for name in names])
    assert len(read(b"".join(FILES[name] for name in names))) == pytest.approx(len(alone), abs=2)


@pytest.mark.parametrize("kind", ["AU", "CAF", "W64", "NIST"])
def test_rarer_formats(kind):
    content = recorded(tune(2), kind=kind)
    assert (read(content * 2) - np.tile(tune(2), 2)).std() < 1e-4
    with pytest.raises(InputError, match="cut short"):
        read(content[:30_000])


@pytest.mark.parametrize("name", [name for name in FILES if name not in NO_LENGTH])
def test_a_cut_file_is_an_error(name):
    content = FILES[name]
    for size in (len(content) // 2 | 1, len(content) * 9 // 10 | 1):
        for cut in (content[:size], content[:size] + content):
            with pytest.raises(InputError, match="cut short"):
                read(cut)


@pytest.mark.parametrize("name", [name for name in FILES if not name.endswith(("wav", "aiff"))])
def test_a_damaged_file_is_an_error(name):
    content = FILES[name]
    at, size = len(content) * 6 // 10, len(content) // 10
    for filler in (b"", bytes(size), np.random.default_rng(0).bytes(size)):
        with pytest.raises(InputError, match="damaged"):
            read(content[:at] + filler + content[at + size :])


def test_a_damaged_index_is_an_error():
    fragments = FILES["fragments.mp4"]
    at = fragments.index(b"moof", fragments.index(b"mdat"))
    for content in (
        patched(FILES["plain.m4a"], b"stsz", 16 + 4 * 30, b"\x7f"),
        patched(fragments, b"trun", 40, b"\x7f" * 4),
        fragments[:at] + fragments[at:].replace(b"traf", b"free", 1).replace(b"trun", b"free", 1),
        fragments[:at] + b"free" + fragments[at + 4 :],
        patched(FILES["browser.webm"], b"\x81\x00\x15\x80", 0, b"\x99"),
    ):
        with pytest.raises(InputError, match="damaged"):
            read(content)


def test_a_length_that_is_too_short_hides_nothing():
    for content in (
        patched(FILES["plain.mp3"], b"Info", 8, struct.pack(">I", 20)),
        patched(FILES["variable.mp3"], b"Xing", 0, bytes(4)),
        patched(FILES["plain.flac"], b"fLaC", 22, struct.pack(">I", 8000)),
        patched(FILES["plain.m4a"], b"mdhd", 20, struct.pack(">I", 8000)),
        patched(FILES["plain.webm"], b"\x44\x89\x88", 3, struct.pack(">d", 500)),
        patched(FILES["plain.wav"], b"data", 4, bytes(4)),
    ):
        assert len(read(content)) / RATE == pytest.approx(2, abs=0.15)
    for content in (wav_claiming(8000), FILES["plain.flac"] + FILES["bare.mp3"]):
        with pytest.raises(InputError, match="damaged"):
            read(content)


def test_an_edit_list_trims_as_in_a_player():
    trimmed = patched(FILES["plain.m4a"], b"elst", 12, struct.pack(">I", 1000))
    assert len(read(trimmed)) / RATE == pytest.approx(1, abs=0.05)


def test_a_broadcast_may_begin_and_end_within_a_frame():
    assert len(read(FILES["bare.mp3"][50:-50])) / RATE == pytest.approx(2, abs=0.1)


def test_no_file_that_a_file_names_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (private := tmp_path / "private.m4a").write_bytes(movie := FILES["plain.m4a"])
    alias = bytes(10) + b"\1v".ljust(28, b"\0") + bytes(12) + b"\x0bprivate.m4a".ljust(64, b"\0")
    alias += bytes(16) + struct.pack(">HH16xHH", 1, 1, 2, 14) + b"v:private.m4a\0\xff\xff\0\0"
    reference = struct.pack(">I4s4x", 12 + len(alias), b"alis") + alias
    refers = movie.replace(b"\0\0\0\x0curl \0\0\0\1", reference)
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size = int.from_bytes(refers[refers.index(box) - 4 :][:4])
        refers = patched(refers, box, -4, (size + len(alias)).to_bytes(4))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{private}\n#EXT-X-ENDLIST\n"
    for content in (b"ffconcat version 1.0\nfile private.m4a\n", playlist.encode(), refers):
        (path := tmp_path / "call.m3u8").write_bytes(content)
        for cell in (content, ID3V2 + content, path):
            with pytest.raises(InputError):
                read(cell)
    for content in (b"ffconcat version 1.0\nfile private.m4a\n", refers):  # FFmpeg would
        path.write_bytes(content)
        with av.open(str(path), container_options={"enable_drefs": "1"}) as container:
            assert sum(frame.samples for frame in container.decode(audio=0)) > 80_000


def test_a_film_without_audio_and_a_huge_index_are_refused():
    with av.open(film := BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 1, width=32, height=32)
        container.mux([*stream.encode(av.VideoFrame(32, 32)), *stream.encode(None)])
    with pytest.raises(InputError, match="no audio track"):
        read(film.getvalue())
    with pytest.raises(InputError, match="over 4,000,000 packets"):
        read(patched(FILES["plain.m4a"], b"stsz", 8, struct.pack(">II", 1, 10**7)))
    assert len(read(muxed(2, "mov", "pcm_s16le"))) == 2 * RATE


def test_memory_is_asked_for_before_it_is_used(monkeypatch):
    """Also where the header says nothing, and the limit then stops it."""
    asked = []
    monkeypatch.setattr(audio, "run_within_budget", lambda n, work: asked.append(n) or work())
    known = recorded(np.zeros(600 * RATE, np.int16), kind="FLAC")
    unknown = patched(known, b"fLaC", 22, bytes(4))
    assert len(read(known)) == 600 * RATE
    assert len(asked) == 2 and 4 * 600 * RATE < asked[1] < 16 * 600 * RATE
    assert len(read(unknown)) == 600 * RATE
    assert asked[-1] > 4 * 600 * RATE
    tracemalloc.start()
    with pytest.raises(InputError, match="max_audio_seconds=30,"):
        read(unknown, 30)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 2**20
    with pytest.raises(InputError, match="max_audio_seconds=3, and it has 4"):
        read(FILES["opus.ogg"] * 2, 3)


def test_decoding_stops_at_the_deadline(monkeypatch, tmp_path):
    (path := tmp_path / "call.wav").write_bytes(recorded(tune(20)))
    deadline, mixed = Deadline(60), []

    def expire(block, _):
        mixed.append(block)
        deadline.timeout = 0
        return block[:, 0]

    monkeypatch.setattr(audio, "_mix_down", expire)
    monkeypatch.setattr(audio, "run_within_budget", lambda _, work: work())
    with pytest.raises(DeadlineError):
        deadline.run(lambda: read(path))
    assert len(mixed) == 1


def test_mutated_files_raise_only_our_own_errors():
    finding = fuzz_media.run(seed=0, cases=400)
    assert finding.holds, finding
