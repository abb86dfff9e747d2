"""Damaged images and audio, from a seed. Each must be read, or refused with an `InputError`."""

import warnings
from functools import cache
from random import Random

import numpy as np
from PIL import Image

from mlflow_stoker import InputError
from mlflow_stoker.preprocess.audio import read_audio
from mlflow_stoker.preprocess.image import read_image
from tests.soak.report import Finding
from tests.support.audio import RATE, audio_files, recorded, tune
from tests.support.images import encoded, files, picture

_EXTREMES = (0, 1, 2**7, 2**15, 2**16 - 1, 2**24, 2**31 - 1, 2**31, 2**32 - 1)


def _image(content):
    read_image(content, "image", 2**22, np.asarray)


def _audio(content):
    read_audio(content, "audio", RATE, 30)


@cache
def _originals():
    deep = Image.fromarray(np.asarray(picture().convert("L")).astype(np.uint16) * 257)
    images = files() | {"deep.png": encoded(deep), "float.tiff": encoded(deep.convert("F"), "TIFF")}
    images |= {kind: encoded(picture(), kind) for kind in ("BMP", "PPM", "AVIF")}
    images["lzw.tiff"] = encoded(picture(), "TIFF", compression="tiff_lzw")
    for kind in ("TIFF", "GIF", "PNG", "MPO"):
        images[f"frames.{kind}"] = encoded(
            picture(), kind, save_all=True, append_images=[picture(1)]
        )
    clips = audio_files(1) | {k: recorded(tune(1), kind=k) for k in ("AU", "CAF", "W64", "NIST")}
    return [(name, _image, content) for name, content in images.items()] + [
        (name, _audio, content) for name, content in clips.items()
    ]


def _mutated(random, content):
    content = bytearray(content)
    for _ in range(random.choice((1, 1, 2, 5))):
        # Headers and indexes are at the ends.
        reach = min(len(content), random.choice((64, 900, len(content))))
        at = random.choice((near := random.randint(0, reach), near, len(content) - near))
        size = random.choice((1, 4, 50, 2000))
        match random.randrange(7):
            case 0 | 1:
                content[at : at + 1] = random.randbytes(1)
            case 2 | 3:
                order = random.choice(("big", "little"))
                content[at : at + 4] = random.choice(_EXTREMES).to_bytes(4, order)
            case 4:
                content[at : at + size] = random.choice((b"", bytes(size), random.randbytes(size)))
            case 5:
                content[at:at] = content[at : at + size]
            case 6:
                content[at:] = random.choice((b"", random.choice(_originals())[2]))
    return bytes(content)


def run(seed, cases):
    faults, refused = [], 0
    for case in range(cases):
        random = Random(f"{seed} {case}")
        name, read, content = random.choice(_originals())
        try:
            with warnings.catch_warnings(action="ignore"):  # Pillow's, of broken metadata
                read(_mutated(random, content))
        except InputError:
            refused += 1
        except Exception as error:
            faults.append(f"seed {seed}, case {case}, {name}: {error!r}")
    figure = f"{cases:,} files, {refused:,} refused, {len(faults)} other errors"
    holds = not faults and 0 < refused < cases
    return Finding("Damaged images and audio", "\n".join([figure, *faults[:10]]), holds)
