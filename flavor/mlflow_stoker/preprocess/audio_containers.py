"""Finds where each recording in a file begins and ends, by its container's own framing.

FFmpeg stops at the end of the first of several joined files, and steps over what is damaged, in
both cases with no error: it reads half a WAV, MP3, WebM or CAF, or an Opus file with a broken
page, as a shorter recording. So it is given one whole part at a time, and every byte is accounted
for.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Literal, NamedTuple

from ..cancellation import raise_if_stopped

_CHUNK = 2**20
SLACK = 256  # bytes that may end a file unexplained, and are too few for a word
_LEAD = 2048  # bytes of a broken frame with which a recording of a broadcast may begin
_MOST_ZEROS = 4096  # that pad a tag or an MP3. More stand where audio was
_MOST_PACKETS = 4_000_000  # in an MP4's index. An hour of video and audio has about 400,000
_ID3 = re.compile(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", re.DOTALL)
_TAGS = (_ID3, re.compile(rb"APETAGEX"), re.compile(rb"LYRICSBEGIN"))
_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_BIG_ENDIAN = (b"FORM", b"RIFX")
_EBML, _SEGMENT, _CLUSTER = b"\x1aE\xdf\xa3", b"\x18S\x80g", b"\x1fC\xb6u"
_BLOCKS = (b"\xa0", b"\xa3")
# The ids of Matroska's two top levels, and of what a cluster holds.
_ELEMENT = re.compile(rb"[\x10-\x1f].{3}|XT|[\xa0\xa3\xa7\xab\xaf\xbf\xe7\xec]", re.DOTALL)
_INTRODUCTION = re.compile(  # with the number of frames that follow
    rb".{0,2}\0{9,32}(?:(?:Xing|Info)\0\0\0(?:[\1\3\5\7\t\v\r\17](?P<xing>.{4}))?"
    rb"|VBRI.{10}(?P<vbri>.{4}))",
    re.DOTALL,
)
_AAC_RATES = (96000, 88200, 64000, 48000, 44100, 32000, 24000, 22050, 16000, 12000, 11025, 8000)
_KILOBITS = {  # by MPEG-1's layer, and for MPEG-2
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    0: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}


class DamagedError(ValueError):
    def __init__(self, at: int, size: int) -> None:
        super().__init__(f"it cannot be followed past byte {at:,} of {size:,}")


@dataclass(frozen=True)
class Part:
    format: str  # FFmpeg's name for its demuxer
    start: int
    end: int
    held: float = 1  # the share of what its header declares that is there
    seconds: float = 0  # if its frames were counted
    unsized: bool = False  # the size in its header is a placeholder
    packets: int = 0  # of all its tracks, if they were counted
    indexed: int = 0  # packets, for each of which FFmpeg takes memory as it opens it


class Bytes:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size = file, file.seek(0, 2)

    def read(self, at: int, count: int) -> bytes:
        self._file.seek(min(at, self.size))
        return self._file.read(count)

    def peek(self, at: int, count: int) -> bytes:
        raise_if_stopped()
        return self.read(at, count)

    def find(self, start: int, *patterns: re.Pattern[bytes]) -> int:
        """Where any of them first matches, or else the end."""
        step = 512
        while start < self.size:
            chunk = self.peek(start, step + 32)
            found = [match.start() for p in patterns if (match := p.search(chunk))]
            if found and min(found) < step:
                return start + min(found)
            start, step = start + step, min(2 * step, _CHUNK)
        return self.size


def find_parts(file: Bytes) -> Iterator[Part]:
    at = _skip_tags(file, 0)
    if not _reader_at(file, at) or _parse_frame(file.peek(at, 7)):
        at = _first_frame(file, at) or at
    if not _reader_at(file, at):
        raise DamagedError(at, file.size)
    while found := _reader_at(file, at):
        yield (part := found[1](file, found[0], at))
        at = _skip_tags(file, part.end)
        if part.seconds and file.peek(part.end, 1) == b"\0":  # padding, or frames that were lost
            head = file.peek(at, 56)
            resumes = _parse_frame(head) and not _INTRODUCTION.match(head, 4)
            if resumes or (not head and at - part.end > _MOST_ZEROS):
                raise DamagedError(part.end, file.size)
    if file.size - at > SLACK:
        raise DamagedError(at, file.size)


def _reader_at(file: Bytes, at: int) -> "tuple[str, _Reader] | None":
    head = file.peek(at, 16)
    for format, (signature, reader) in _FORMATS.items():
        if signature.match(head):
            return format, reader
    return (frame.format, _scan_mpeg) if (frame := _parse_frame(head)) else None


def _begins_other(file: Bytes, at: int) -> bool:
    head = file.peek(at, 16)
    return head[:3] == b"TAG" or any(tag.match(head) for tag in _TAGS) or bool(_reader_at(file, at))


def _skip_tags(file: Bytes, at: int) -> int:
    """And past zeros, with which they are padded."""
    while head := file.peek(at, 32):
        if _ID3.match(head):
            size = sum(byte << 7 * (3 - place) for place, byte in enumerate(head[6:10]))
            if (end := at + 10 + size + 10 * bool(head[5] & 16)) > file.size:
                raise DamagedError(at, file.size)
            at = end
        elif head.startswith(b"TAG"):
            at += 227 if head[3:4] == b"+" and file.peek(at + 227, 3) == b"TAG" else 128
        elif head.startswith(b"APETAGEX") and len(head) == 32:
            at += 32 + int.from_bytes(head[12:16], "little") * bool(head[23] & 32)
        elif head.startswith(b"LYRICSBEGIN"):
            at = file.find(at, re.compile(rb"LYRICS(200|END)")) + 9
        elif head[0] or _reader_at(file, at):
            break
        else:  # an MP4 begins with up to three
            end = file.find(at, re.compile(rb"[^\0]"))
            introduced = _INTRODUCTION.match(file.peek(end, 56), 4)
            if end - at > _MOST_ZEROS and not introduced and _first_frame(file, end):
                raise DamagedError(at, file.size)
            at = next((a for a in range(max(at, end - 3), end) if _reader_at(file, a)), end)
    return at


def _next_part(file: Bytes, at: int) -> int:
    """Where a tag or another file begins, after a part that gives no size."""
    end = file.find(at, *_TAGS, *(signature for signature, _ in _FORMATS.values()))
    return end - 128 * (end - at >= 128 and file.peek(end - 128, 3) == b"TAG")


def _scan_unframed(file: Bytes, format: str, start: int) -> Part:
    return Part(format, start, _next_part(file, start + 1))


def _scan_flac(file: Bytes, format: str, start: int) -> Part:
    """Its metadata may keep the header of the WAV that it was made from."""
    at, last = start + 4, False
    while not last and (head := file.peek(at, 4)):
        at, last = at + 4 + int.from_bytes(head[1:]), head[0] > 127
    return Part(format, start, _next_part(file, at))


def _scan_wave64(file: Bytes, format: str, start: int) -> Part:
    size, end = int.from_bytes(file.peek(start + 16, 8), "little"), _next_part(file, start + 1)
    return Part(format, start, end, (end - start) / size if end - start < size < 2**62 else 1)


def _scan_caf(file: Bytes, format: str, start: int) -> Part:
    at, end = start + 8, _next_part(file, start + 1)
    while at + 12 <= end and (size := int.from_bytes(file.peek(at + 4, 8))) < 2**63:
        at += 12 + size
    return Part(format, start, end, min(1, (end - start) / (at - start)))


def _scan_riff(file: Bytes, format: str, start: int) -> Part:
    """WAV, and AIFF, which has the same chunks."""
    order: Literal["big", "little"] = "big" if file.peek(start, 4) in _BIG_ENDIAN else "little"
    at, wide, found = start + 12, 0, False
    while re.fullmatch(rb"[ -~]{4}.{4}", head := file.peek(at, 8), re.DOTALL):
        name, size = head[:4], int.from_bytes(head[4:], order)
        if found and (at + 8 + size > file.size or _begins_other(file, at)):
            break
        at += 8
        if name == b"ds64":
            wide = int.from_bytes(file.peek(at + 8, 8), order)
        elif name in (b"data", b"SSND") and not found:
            found, size = True, wide or size
            # A program that writes to a pipe claims nothing, or about 2 or 4 GiB.
            if not size or (at + size > file.size and not wide and _is_placeholder(size)):
                return Part(format, start, _next_part(file, at), unsized=True)
            if at + size > file.size:
                return Part(format, start, file.size, (file.size - at) / size)
        at += size
        at += size % 2 and file.peek(at, 1) == b"\0"
    if not found:
        raise DamagedError(min(at, file.size), file.size)
    return Part(format, start, at)


def _is_placeholder(size: int) -> bool:
    return 2**31 - 2**25 <= size <= 2**31 or size >= 2**32 - 2**13


def _scan_mp4(file: Bytes, format: str, start: int) -> Part:
    """MP4 and its kin. `order` has a bracket for each fragment's index, and one for its samples."""
    at, indexed, order = start, 0, bytearray()
    while re.match(rb".{4}[ -~]{4}", head := file.peek(at, 16), re.DOTALL):
        name, size = head[4:8], int.from_bytes(head[:4])
        if at > start and _begins_other(file, at):
            break
        if size == 1:
            size = int.from_bytes(head[8:])
        size = size or file.find(at + 8, _FORMATS[format][0]) - at
        if not 8 <= size <= file.size - at:
            raise DamagedError(at, file.size)
        if name != b"mdat":
            indexed += _count_packets(box := file.peek(at, min(size, 64 * _CHUNK)), file.size)
            order += b"(" * (name == b"moof" and b"trun" in box)
        elif size > 8 or order.endswith(b"("):
            order += b")"
        at += size
    if order.endswith(b"(") or b"((" in order or b"())" in order:  # an index or samples alone
        raise DamagedError(at, file.size)
    if indexed > _MOST_PACKETS:
        raise ValueError(f"its index is compressed, or has over {_MOST_PACKETS:,} packets")
    return Part(format, start, at, indexed=indexed)


def _count_packets(box: bytes, size: int) -> int:
    """A few bytes can claim any number. Uncompressed audio is indexed by chunks, not by samples."""
    total = (_MOST_PACKETS + 1) * (b"dcomzlib" in box)
    for track in box.split(b"trak"):
        counts = re.findall(rb"(?:st(?:sz|z2).{8}|trun.{4})(.{4})", track, re.DOTALL)
        count = sum(map(int.from_bytes, counts))
        plain = b"smhd" in track and re.search(rb"stts\0{7}\x01.{4}\0{3}\x01", track, re.DOTALL)
        total += 0 if plain and count <= size else count
    return total


def _scan_ogg(file: Bytes, format: str, start: int) -> Part:
    """One link of a chain."""
    at, numbers, begun = start, dict[bytes, int](), False
    while (head := file.peek(at, 27 + 255)).startswith(b"OggS"):
        if len(head) < 27:
            raise DamagedError(at, file.size)
        if (first := head[5] & 2) and begun:
            break
        page = file.peek(at, 27 + head[26] + sum(head[27 : 27 + head[26]]))
        # Ogg's checksum is zlib's with the bits in the other order.
        unsigned = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED)
        checksum = (zlib.crc32(unsigned, 2**32 - 1) ^ (2**32 - 1)).to_bytes(4).translate(_REVERSED)
        serial, number = head[14:18], int.from_bytes(head[18:22], "little")
        # A broadcast gives a listener its headers, and then the page that it has reached.
        decoded = int.from_bytes(head[6:14], "little", signed=True) > 0
        if checksum != head[22:26] or numbers.get(serial, number) != number:
            raise DamagedError(at, file.size)
        if decoded or serial in numbers:
            numbers[serial] = number + 1
        at, begun = at + len(page), not first
    return Part(format, start, at)


def _scan_matroska(file: Bytes, format: str, start: int) -> Part:
    """WebM and Matroska. A browser gives no size for the segment or for its clusters."""
    at, declared, packets = start, start, 0
    while match := _ELEMENT.match(head := file.peek(at, 13)):
        name, rest = match[0], head[match.end() :]
        if not rest or (name == _EBML and at > start):
            break
        width = 9 - rest[0].bit_length()
        size = int.from_bytes(rest[:width]) & (unknown := 2 ** (7 * width) - 1)
        body = at + len(name) + width
        if name in (_SEGMENT, _CLUSTER):
            declared = max(declared, body + size * (size != unknown))
            size = 0
        if width > 8 or body + size > file.size:
            raise DamagedError(at, file.size)
        at, packets = body + size, packets + (name in _BLOCKS and size > 4)
    if at < declared or at == start:
        raise DamagedError(at, file.size)
    return Part(format, start, at, packets=packets)


class _Frame(NamedTuple):
    format: str
    rate: int
    mono: bool
    size: int
    samples: int


def _parse_frame(head: bytes) -> _Frame | None:
    """From the header of a frame of MP3, MP2 or AAC."""
    if len(head) < 7 or head[0] != 0xFF or head[1] < 0xE0:
        return None
    version, layer = head[1] >> 3 & 3, 4 - (head[1] >> 1 & 3)
    if layer == 4:
        index, size = head[2] >> 2 & 15, int.from_bytes(head[3:6]) >> 5 & 0x1FFF
        valid = version > 1 and index < len(_AAC_RATES) and size > 7
        return _Frame("aac", _AAC_RATES[index], head[3] >> 6 == 1, size, 1024) if valid else None
    bitrate, index = head[2] >> 4, head[2] >> 2 & 3
    if version == 1 or layer == 1 or bitrate in (0, 15) or index == 3:
        return None
    rate = (44_100, 48_000, 32_000)[index] >> min(3 - version, 2)
    samples = 1152 if version == 3 or layer == 2 else 576
    size = samples * 125 * _KILOBITS[layer if version == 3 else 0][bitrate - 1] // rate
    return _Frame("mp3", rate, head[3] >> 6 == 3, size + (head[2] >> 1 & 1), samples)


def _first_frame(file: Bytes, start: int) -> int | None:
    """The first that three more follow."""
    for first in range(start, min(start + _LEAD, file.size)):
        at, count = first, 0
        while count < 4 and (frame := _parse_frame(file.peek(at, 7))):
            at, count = at + frame.size, count + 1
        if count == 4:
            return first
    return None


def _scan_mpeg(file: Bytes, format: str, start: int) -> Part:
    """Up to another rate, or to a frame with which an encoder introduces a file."""
    at, count, declared, kind, seconds = start, 0, 0, None, 0.0
    while frame := _parse_frame(head := file.peek(at, 56)):
        about = _INTRODUCTION.match(head, 4)
        previous, kind = kind, (frame.format, frame.rate, frame.mono)
        if previous not in (None, kind) or (about and count):
            break
        if about:
            declared = int.from_bytes(about["xing"] or about["vbri"] or b"")
        at, seconds = at + frame.size, seconds + frame.samples / frame.rate
        count += at <= file.size
    held = count / declared if count < declared else 1
    return Part(format, start, min(at, file.size), held, seconds)


_Reader = Callable[[Bytes, str, int], Part]
_FORMATS: dict[str, tuple[re.Pattern[bytes], _Reader]] = {
    format: (re.compile(signature, re.DOTALL), reader)
    for format, signature, reader in (
        ("wav", rb"R(?:IFF|IFX|F64).{4}WAVE", _scan_riff),
        ("aiff", rb"FORM.{4}AIF[FC]", _scan_riff),
        ("mov", rb"\0\0\0.ftyp", _scan_mp4),
        ("ogg", rb"OggS\0\x02\0\0", _scan_ogg),
        ("matroska", _EBML + rb".{1,8}B[\x82\x85-\x87\xf2\xf3\xf7][\x81-\x88]", _scan_matroska),
        ("flac", rb"fLaC[\0\x80]\0\0\x22", _scan_flac),
        ("au", rb"\.snd\0\0", _scan_unframed),
        ("caf", rb"caff\0\x01\0\0", _scan_caf),
        ("w64", rb"riff\x2e\x91\xcf\x11", _scan_wave64),
        ("nistsphere", rb"NIST_1A\n", _scan_unframed),
        ("amr", rb"#!AMR(?:-WB)?\n", _scan_unframed),
        ("asf", rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", _scan_unframed),
    )
}
