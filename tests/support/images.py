"""Pictures as people have them, and tiny random-weight models that read them."""

import base64
import struct
import zlib
from io import BytesIO

import numpy as np
import torch
import transformers
from PIL import Image

_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER = {**_BLOCKS, "intermediate_size": 64, "image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_SQUARE = "ViTImageProcessorPil", {"size": {"height": 32, "width": 32}}
_UNCROPPED = "BitImageProcessorPil", {"size": {"shortest_edge": 32}, "do_center_crop": False}
ENCODERS = {
    "vit": (_TOWER, _SQUARE),
    "dinov2": ({**_BLOCKS, "image_size": 32, "patch_size": 8}, _UNCROPPED),
    "dinov2_with_registers": ({**_BLOCKS, "image_size": 32, "patch_size": 8}, _UNCROPPED),
    "resnet": ({**_STAGES, "embedding_size": 8}, _SQUARE),
    "swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 2},
        _SQUARE,
    ),
    "clip": (
        {"vision_config": _TOWER, "text_config": {**_BLOCKS, "intermediate_size": 8}},
        _SQUARE,
    ),
}


def picture(seed=0, size=(56, 40)):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size)


def encoded(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(encoded(image)).decode()}"


def files():
    """The bytes of one picture by each name, as cameras, scanners and editors save it."""
    image, turned = picture(), Image.Exif()
    turned[0x0112] = 6
    see_through = image.copy()
    see_through.putalpha(picture(1).convert("L"))
    return {
        "plain.jpg": encoded(image, "JPEG"),
        "rotated.JPG": encoded(image, "JPEG", exif=turned),
        "cmyk.jpeg": encoded(image.convert("CMYK"), "JPEG", progressive=True),
        "alpha.png": encoded(see_through),
        "grey.png": encoded(image.convert("L")),
        "palette.gif": encoded(image.convert("P"), "GIF"),
        "scan.tiff": encoded(image.convert("1"), "TIFF"),
        "web.webp": encoded(image, "WEBP"),
    }


def claiming(width, height):
    """A small PNG whose header says that it has this size."""
    png = encoded(picture())
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def randomised(model):
    """So that every weight sways the answer, those that start at 0 or 1 too."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    return model.eval()


def write_encoder(folder, kind="vit", auto="AutoModelForImageClassification"):
    config, (processor, options) = ENCODERS[kind]
    config = transformers.AutoConfig.for_model(kind, num_labels=5, **config)
    torch.manual_seed(0)
    randomised(getattr(transformers, auto).from_config(config)).save_pretrained(folder)
    getattr(transformers, processor)(**options).save_pretrained(folder)
    return folder
