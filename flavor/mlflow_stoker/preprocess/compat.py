"""What we use of Pillow beyond its public names."""

import ctypes
from typing import IO, TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image


def decode_webp(image: "Image", file: IO[bytes]) -> "Image":
    """Pillow holds four copies of the pixels, and the interpreter's lock while it makes one. The
    libwebp that it links gives the same pixels in one. What that declines is left to Pillow."""
    from PIL import Image, _webp

    if not (decode := getattr(ctypes.CDLL(_webp.__file__), "WebPDecodeRGBAInto", None)):
        return image
    decode.argtypes = [*[ctypes.c_void_p, ctypes.c_size_t] * 2, ctypes.c_int]
    decode.restype = ctypes.c_void_p
    file.seek(0)
    data, pixels = file.read(), np.zeros((image.height, image.width, 4), np.uint8)
    if not decode(data, len(data), pixels.ctypes.data, pixels.nbytes, pixels.strides[0]):
        return image
    mode = "RGBA" if image.mode == "RGBA" else "RGBX"
    decoded = Image.frombuffer(mode, image.size, pixels, "raw", mode, 0, 1)
    decoded.info = image.info
    return decoded
