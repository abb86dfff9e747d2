"""Files of every format that is read, at any size. The formats come from the readers' own lists."""

import gzip
import io
import json
from contextlib import suppress
from functools import partial

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter
from PIL import Image

from mlflow_stoker.batch.io.formats import _FORMATS, _TEXT
from mlflow_stoker.preprocess import audio, image
from mlflow_stoker.settings import Settings
from tests.soak.inputs import Dimension, words

_SETTINGS = Settings.of({})
_RATE = 16_000


def _image(format, pixels):
    side = int(pixels**0.5)
    mode = "1" if format in ("PNG", "BMP", "TIFF", "PPM") else "L"  # to fit in a request
    Image.new(mode, (side, side), 1).save(file := io.BytesIO(), format, speed=10, method=0)
    return file.getvalue()


def image_formats():
    limit = _SETTINGS.max_image_pixels
    return [Dimension(name, partial(_image, name), 2**20, limit, 4) for name in image.FORMATS]


def _audio(suffix, seconds):
    file = io.BytesIO()
    file.name = f"audio{suffix}"
    with av.open(file, "w") as container:
        codec = container.default_audio_codec.replace("vorbis", "opus")
        stream = container.add_stream(codec, _RATE, layout="mono")
        stream.bit_rate = 24_000
        for second in range(seconds):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, _RATE), np.int16), "s16", "mono")
            frame.rate, frame.pts = _RATE, second * _RATE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def audio_formats():
    """Those that this build of FFmpeg can write."""
    found, limit = [], int(_SETTINGS.max_audio_seconds) - 1
    for suffix in audio.SUFFIXES:
        with suppress(ValueError, av.FFmpegError):
            _audio(suffix, 1)
            found.append(Dimension(suffix, partial(_audio, suffix), 30, limit, 4 * _RATE))
    return found


def table_file(suffix, rows=2, columns=2, characters=20):
    """Its first column is `text`."""
    header = ["text", *(f"c{number}" for number in range(1, columns))]
    row = ["Hi", words(characters), *["1"] * (columns - 2)]
    kind, file = _FORMATS[suffix.removesuffix(".gz")], io.BytesIO()
    match kind:
        case "csv" | "tsv":
            first, line = (("\t" if kind == "tsv" else ",").join(cells) for cells in (header, row))
            file.write(f"{first}\n".encode() + f"{line}\n".encode() * rows)
        case "jsonl":
            file.write(f"{json.dumps(dict(zip(header, row, strict=True)))}\n".encode() * rows)
        case "parquet":
            pq.write_table(pa.table([pa.repeat(cell, rows) for cell in row], header), file)
        case "xlsx":
            with xlsxwriter.Workbook(file) as book:
                sheet = book.add_worksheet()
                for number, cells in enumerate([header, *[row] * rows]):
                    sheet.write_row(number, 0, cells)
        case _:
            raise NotImplementedError(f"The soak cannot write {suffix}.")
    return gzip.compress(file.getvalue(), 1) if suffix.endswith(".gz") else file.getvalue()


def table_formats():
    """By suffix. A file may have any number of rows, so those stop at an arbitrary size."""
    sizes = {"rows": (1000, 100_000), "columns": (10, 10**6), "characters": (1000, 10**8)}

    def bounds(suffix, name):
        excels = {"columns": 16_384, "characters": 32_767} if suffix == ".xlsx" else {}
        return sizes[name][0], excels.get(name, sizes[name][1])

    def make(suffix, name, size):
        return table_file(suffix, **{name: size})

    return {
        suffix: [
            Dimension(f"{suffix} {name}", partial(make, suffix, name), *bounds(suffix, name))
            for name in sizes
        ]
        for suffix in [*_FORMATS, *(f"{suffix}.gz" for suffix in _TEXT)]
    }
