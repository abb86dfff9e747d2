"""Images in every mode are read as a viewer shows them."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from mlflow_stoker import DeadlineError, InputError
from mlflow_stoker.cancellation import Deadline
from mlflow_stoker.preprocess import image as images
from tests.support.images import encoded, picture

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
DEEP = GREY.astype(np.uint16) * 257


def read(cell):
    return images.read_image(cell, "image", 2**26, lambda image: np.array(image.convert("RGB")))


def forms(image, kind, **options):
    content = encoded(image, kind, **options)
    return content, Image.open(BytesIO(content))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        *((DEEP, kind) for kind in ("PNG", "TIFF", "PPM")),
        (DEEP.astype(">u2"), "TIFF"),
        *((values.astype(np.int32), "TIFF") for values in (GREY, DEEP)),
        *((values.astype(np.float32), "TIFF") for values in (GREY / 255, GREY, DEEP)),
    ],
)
def test_deep_grey_is_scaled(values, kind):
    for cell in (image := Image.fromarray(values), *forms(image, kind)):
        assert (read(cell) == GREY[..., None]).all()


def test_a_deep_image_keeps_its_brightness_and_its_orientation():
    assert (read(DEEP) == GREY[..., None]).all()
    assert (read(np.dstack([DEEP] * 3)) == GREY[..., None]).all()
    assert read(encoded(Image.fromarray(DEEP // 257))).max() == 1
    turned = Image.Exif()
    turned[0x0112] = 6
    for kind in ("PNG", "TIFF"):
        content = encoded(Image.fromarray(DEEP), kind, exif=turned)
        assert (read(content)[..., 0] == np.rot90(GREY, -1)).all()


@pytest.mark.parametrize("values", [GREY - 9.0, GREY / 200, DEEP * 4.0, GREY * np.nan])
def test_values_on_no_usual_scale_are_refused(values):
    with pytest.raises(InputError, match="which is black and which is white"):
        read(Image.fromarray(values.astype(np.float32)))


def test_ink_on_a_transparent_ground_is_put_on_white():
    ink = np.dstack([0 * GREY] * 3 + [GREY])
    rgba, palette = Image.fromarray(ink), Image.fromarray(GREY).convert("P")
    palette.putpalette(bytes(768))
    cells = [ink, rgba, rgba.convert("RGBa"), *forms(rgba.convert("LA"), "PNG")]
    cells += [*forms(rgba, "PNG"), *forms(rgba, "TIFF"), *forms(rgba, "WEBP", lossless=True)]
    for cell in (*cells, *forms(palette, "PNG", transparency=GREY.tobytes())):
        assert (read(cell) == 255 - GREY[..., None]).all()
    assert (np.asarray(rgba) == ink).all()


@pytest.mark.parametrize(
    ("values", "kind", "clear"),
    [
        (GREY, "PNG", 0),
        (GREY, "GIF", 0),
        (DEEP, "PNG", 0),
        (np.dstack([GREY] * 3), "PNG", (0,) * 3),
    ],
)
def test_a_transparent_colour_is_white(values, kind, clear):
    for cell in forms(Image.fromarray(values), kind, transparency=clear):
        assert (read(cell)[..., 0] == np.where(GREY, GREY, 255)).all()


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_webp_has_pillows_pixels_without_its_copies(mode, lossless, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(37, 51, 4), dtype="u1")
    (turned := Image.Exif())[0x0112] = 6
    image = Image.fromarray(noise).convert(mode)
    content, opened = forms(image, "WEBP", lossless=lossless, exif=turned)
    expected = read(opened)
    monkeypatch.setattr(type(opened), "load", None)
    assert expected.shape == (51, 37, 3) and (read(content) == expected).all()


def test_cmyk_is_the_same_picture():
    assert (read(encoded(picture().convert("CMYK"), "TIFF")) == picture()).all()


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_several_frames_are_refused_until_one_is_chosen(kind):
    content, image = forms(picture(), kind, save_all=True, append_images=[picture(1)])
    for cell in (content, image):
        with pytest.raises(InputError, match="several pages or frames"):
            read(cell)
    first = read(image.copy())
    image.seek(1)
    assert (read(image) != first).any()


def test_a_preview_is_no_second_page():
    small = picture().reduce(2)
    photo = encoded(picture(), "MPO", save_all=True, append_images=[small])
    assert (read(photo) == read(encoded(picture(), "JPEG"))).all()
    scan = encoded(
        picture(), "TIFF", save_all=True, append_images=[small.copy()], tiffinfo={254: 1}
    )
    assert (read(scan) == picture()).all()


def test_an_image_whose_file_is_closed_is_read():
    with Image.open(BytesIO(content := encoded(picture(), "GIF"))) as image:
        image.load()
    assert (read(image) == read(content)).all()


def test_a_jpeg_of_endless_scans_is_refused():
    content = encoded(picture(), "JPEG", progressive=True)
    last = content[content.rindex(b"\xff\xda") : -2]
    with pytest.raises(InputError, match="at most 500 scans"):
        read(content[:-2] + last * 600 + content[-2:])


def test_decoding_stops_at_the_deadline(monkeypatch, tmp_path):
    images.dummy_image(0, (250, 250)).save(path := tmp_path / "a.png")
    deadline, opening = Deadline(60), images._open

    def expire(file):
        image, deadline.timeout = opening(file), 0
        return image

    monkeypatch.setattr(images, "_open", expire)
    monkeypatch.setattr(images, "run_within_budget", lambda _, work: work())
    monkeypatch.setattr(Image.Image, "getexif", lambda _: pytest.fail("decoded"))
    with pytest.raises(DeadlineError):
        deadline.run(lambda: read(path))
