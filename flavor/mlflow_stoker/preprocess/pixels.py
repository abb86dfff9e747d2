"""From an image in any mode to the pixels that a viewer shows, and from those to a model's."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 274, 258, 262  # tags of EXIF and TIFF
_GREY = ("1", "L", "LA", "La")
_DIMMEST = 16  # floats that pass 1 and stay below this could be on either scale


def as_shown(image: "Image", name: str) -> "Image":
    """Upright, on white, and in L or RGB. The image is not changed, and is copied if need be."""
    from PIL import Image, ImageOps

    image.load()
    tags, is_file = getattr(image, "tag_v2", {}), image.format in ("PNG", "PPM")
    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        image = _in_eight_bits(image, name, tags, is_file or image.mode.startswith("I;16"))
    mode = "L" if image.mode in _GREY else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    ink = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
    paper = Image.new(mode, image.size, "white")
    paper.paste(ink, mask=ink)
    return paper


def _in_eight_bits(image: "Image", name: str, tags: Any, sixteen: bool) -> "Image":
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
