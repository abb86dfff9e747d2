"""Decodes an image within the memory budget, once its header has shown its size, to the pixels that
a viewer shows, and makes an encoder's arguments of those."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..budget import run_within_budget
from ..cancellation import raise_if_stopped
from ..errors import InputError, StokerError, describe
from ..model_info.checkpoint import Checkpoint
from ..model_info.processors import image_processor
from .compat import decode_webp
from .media_cells import open_cell

if TYPE_CHECKING:
    from PIL.Image import Image

# Of Pillow's other formats, some decode as they open, and one runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".pbm", ".pgm", ".ppm"),
    *(".heic", ".heif"),  # so that a phone's photos are refused by name, and not passed over
)
EXAMPLE = (  # a white square
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAFElEQVR42mP8"
    "zwABTAyjjFEGyQwAzx8Bf7QK4E8AAAAASUVORK5CYII="
)
_MOST_ELONGATED = 200  # a processor that scales the short side up would make a thin image huge
_MOST_SCANS = 500  # cameras and editors write about ten
_MOST_PREVIEWS = 64
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # a tag of TIFF, and its bits
_PEAK_BYTES = 16  # for each pixel, while it is decoded and a processor copies it
_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 274, 258, 262  # tags of EXIF and TIFF
_GREY = ("1", "L", "LA", "La")
_DIMMEST = 16  # floats that pass 1 and stay below this could be on either scale
_T = TypeVar("_T")


def read_image(value: Any, name: str, max_pixels: int, prepare: Callable[["Image"], _T]) -> _T:
    """What `prepare` makes of the image, which it is given upright, opaque, and in L or RGB."""
    from PIL import Image

    def work() -> _T:
        with _as_input_error(name, max_pixels):
            webp = image.format == "WEBP" and image is not value
            plain = normalize_image(decode_webp(image, file) if webp else image, name)
        if plain is not image and image is not value:
            image.close()  # which frees its pixels
        raise_if_stopped()
        try:
            return prepare(plain)
        except Exception as error:  # as for an image that is smaller than a patch
            raise InputError(f"The model's processor refused `{name}`: {describe(error)}") from None

    with ExitStack() as stack:
        with _as_input_error(name, max_pixels):
            if isinstance(value, Image.Image):
                image = value
            elif isinstance(value, list) or hasattr(value, "__array__"):
                image = Image.fromarray(_to_pixels(np.asarray(value), name, max_pixels))
            else:
                image = _open(file := stack.enter_context(open_cell(value, name)))
            _check_size(*image.size, name, max_pixels)
            _check_frames(image, name)
        return run_within_budget(_PEAK_BYTES * image.width * image.height, work)


class _StoppableFile:
    """A file whose decoder can be stopped at each read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.scans: int | None = None  # counted only in a progressive JPEG

    def read(self, size: int = -1) -> bytes:
        raise_if_stopped()
        data = self._file.read(size)
        if self.scans is not None:
            self.scans += data.count(b"\xff\xda")
            if self.scans > _MOST_SCANS:
                raise ValueError(f"a progressive JPEG may have at most {_MOST_SCANS} scans")
        return data

    def close(self) -> None:
        pass


def _open(file: IO[bytes]) -> "Image":
    from PIL import Image

    Image.init()
    stoppable: Any = _StoppableFile(file)
    image = Image.open(stoppable, formats=[f for f in FORMATS if f in Image.OPEN])
    if image.info.get("progressive"):  # a few bytes can ask for a pass over every pixel
        stoppable.scans, image.decodermaxblock = 0, 1024
    return image


@contextmanager
def _as_input_error(name: str, max_pixels: int) -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except StokerError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name, "more", max_pixels) from None
    except Image.UnidentifiedImageError:
        raise InputError(
            f"`{name}` is damaged, or is not in one of the formats {', '.join(FORMATS)}. Convert "
            "others, such as HEIC, SVG and PDF, to JPEG or PNG."
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise_if_stopped()
        raise InputError(f"`{name}` cannot be read as an image: {describe(error)}") from None


def _check_frames(image: "Image", name: str) -> None:
    """The further frames of a phone's MPO are previews and depth maps. Whoever has turned a PIL
    image to a later frame, or has closed its file, has chosen one."""
    several = False
    with suppress(ValueError):
        several = (
            image.format != "MPO" and not image.tell() and getattr(image, "is_animated", False)
        )
        if several and image.format == "TIFF":
            several = _has_more_pages(image)
    if several:
        raise InputError(
            f"`{name}` has several pages or frames, and a row takes one. Give each a row of its "
            "own, as a file or as the `copy()` of a PIL image."
        )


def _has_more_pages(tiff: Any) -> bool:
    """A smaller copy of the first page, or its mask, is none."""
    try:
        for frame in range(1, _MOST_PREVIEWS):
            tiff.seek(frame)
            if not tiff.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
                break
    except EOFError:
        return False
    finally:
        tiff.seek(0)
    return True


def _check_size(width: int, height: int, name: str, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise _too_large(name, f"{width:,} by {height:,}", max_pixels)
    if not width * height or max(width, height) > _MOST_ELONGATED * min(width, height):
        raise InputError(
            f"`{name}` is {width:,} by {height:,} pixels, and one side may be at most "
            f"{_MOST_ELONGATED} times the other. Crop it."
        )


def _too_large(name: str, size: str, max_pixels: int) -> InputError:
    return InputError(
        f"`{name}` is too large: max_image_pixels={max_pixels:,}, and it has {size}. Shrink it."
    )


def _to_pixels(array: np.ndarray, name: str, max_pixels: int) -> np.ndarray:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if (array.ndim == 2 or array.shape[2:] in ((3,), (4,))) and array.dtype.kind in "ui":
        _check_size(array.shape[1], array.shape[0], name, max_pixels)
        if 0 <= array.min() <= array.max() <= 255:
            return array.astype(np.uint8, copy=False)
        if array.dtype.name == "uint16":
            return np.right_shift(array, 8, out=np.empty(array.shape, np.uint8), casting="unsafe")
    raise InputError(
        f"`{name}` is an array of {array.dtype} in the shape {array.shape}. It should hold whole "
        "numbers from 0 to 255, or to 65,535 in uint16, as [height, width] or "
        "[height, width, 3 or 4]."
    )


def dummy_image(seed: int, size: tuple[int, int] = (64, 64)) -> "Image":
    """Noise, for the checks at load."""
    from PIL import Image

    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype="u1"))


def to_arrays(prepared: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.ascontiguousarray(value) for name, value in prepared.items()}


def normalize_image(image: "Image", name: str) -> "Image":
    """Upright, on white, and in L or RGB. The image is not changed, and is copied if need be."""
    from PIL import Image, ImageOps

    image.load()
    tags, is_file = getattr(image, "tag_v2", {}), image.format in ("PNG", "PPM")
    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        image = _to_eight_bits(image, name, tags, is_file or image.mode.startswith("I;16"))
    mode = "L" if image.mode in _GREY else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    ink = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
    paper = Image.new(mode, image.size, "white")
    paper.paste(ink, mask=ink)
    return paper


def _to_eight_bits(image: "Image", name: str, tags: Any, sixteen: bool) -> "Image":
    """Floats and 32-bit numbers declare no scale, so they get the first usual one that fits."""
    from PIL import Image

    values = np.asarray(image)
    low, high = values.min(), values.max()
    if image.mode == "F" and 0 <= low <= high <= 1:
        white = 1
    elif not 0 <= low <= high < 2**16 or (image.mode == "F" and high < _DIMMEST):
        raise InputError(
            f"`{name}` has values from {low:g} to {high:g}, so it does not show which is black and "
            "which is white. Scale it to 8 or 16 bits, or to floats from 0 to 1."
        )
    elif tags.get(_BITS_PER_SAMPLE) == (12,):
        white = 2**12 - 1
    else:
        white = 2**16 - 1 if sixteen or high > 255 else 255
    scaled = np.multiply(values, 255 / white, dtype=np.float32)
    grey = np.rint(scaled, out=scaled).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == 0:  # zero is white, which Pillow heeds only up to 8 bits
        np.invert(grey, out=grey)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)


class ImageInputs:
    """The arguments of a model that classifies or embeds. A processor copies an image several
    times before it resizes it, so it is resized first if that is seen to give the same result."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._processor = processor = image_processor(checkpoint)
        self._mode, self._options = "RGB", dict[str, Any]()
        config = getattr(checkpoint.config, "vision_config", checkpoint.config)
        if getattr(config, "num_channels", 3) == 1:
            self._mode, self._options = "L", {"do_convert_rgb": False}
            for name in ("image_mean", "image_std"):  # which are often left at three equal values
                values = getattr(processor, name, None)
                if isinstance(values, list | tuple) and len(set(values)) == 1:
                    self._options[name] = values[0]
        self._resizes = False
        with suppress(Exception):  # it has a way of its own
            samples = dummy_image(0, (61, 97)), dummy_image(1, (83, 47))
            self._resizes = all(map(self._may_resize, samples))

    def __call__(self, image: "Image") -> dict[str, np.ndarray]:
        if self._mode == "L" and image.mode != "L":
            image = image.convert("L")
        return self._process(self._resize(image) if self._resizes else image)

    def _process(self, image: "Image") -> dict[str, np.ndarray]:
        image = image if image.mode == self._mode else image.convert(self._mode)
        return to_arrays(self._processor(images=[image], **self._options))

    def _resize(self, image: "Image") -> "Image":
        processor = self._processor
        size: Any = processor.size.get("width"), processor.size.get("height")
        if edge := processor.size.get("shortest_edge"):
            edge = int(edge / (getattr(processor, "crop_pct", None) or 1))
            size = tuple(int(edge * side / min(image.size)) for side in image.size)
        return image.resize(size, processor.resample)

    def _may_resize(self, image: "Image") -> bool:
        image = image.convert(self._mode)
        own, ours = self._process(image), self._process(self._resize(image))
        return all(np.array_equal(own[name], ours[name]) for name in own)
