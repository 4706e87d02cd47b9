import base64
import struct
import zlib

import numpy as np
import pytest
from data_samples import photo, put
from PIL import Image, ImageOps

from data_utils.errors import UserError
from data_utils.images.decoding import find_images, inspect_image, load_image, to_rgb
from data_utils.images.drawing import class_colour
from data_utils.images.fonts import font_for
from draw_box_utils import draw_objs
from faster_rcnn.inference.sources import to_picture


@pytest.mark.parametrize(
    "name", ["L.jpg", "CMYK.jpg", "RGBA.png", "LA.png", "P.png", "P.gif", "RGB.bmp", "RGB.webp", "CMYK.tif", "L.pgm"]
)
def test_colour_modes_keep_their_brightness(tmp_path, name):
    Image.new("RGB", (9, 7), (102, 102, 102)).convert(name.split(".")[0]).save(tmp_path / name)
    image = load_image(tmp_path / name)
    assert (image.mode, image.size) == ("RGB", (9, 7))
    assert np.abs(np.asarray(image, int) - 102).max() <= 2


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm", "float.tif"])
def test_deep_pixels_are_scaled_and_not_clamped(tmp_path, name):
    pixels = np.array([[0, 257, 128 * 257, 65535]], np.uint16)
    Image.fromarray((pixels / 65535).astype(np.float32) if "float" in name else pixels).save(tmp_path / name)
    assert np.asarray(load_image(tmp_path / name))[0, :, 0].tolist() == [0, 1, 128, 255]


def band(level, signal, dtype):
    """An object a little above a noisy level."""
    pixels = np.random.default_rng(0).normal(level, signal / 30, (60, 80))
    pixels[20:40, 10:50] += signal
    return pixels.astype(dtype)


def contrast(image):
    pixels = np.asarray(image, float)
    return pixels[22:38, 12:48].mean() - pixels[45:58, 5:70].mean()


@pytest.mark.parametrize(
    ("pixels", "faults"),
    [
        (band(200, 500, np.uint16), []),
        (band(7350, 90, np.uint16), [0, 65535]),
        (band(40000, 300, np.uint16), [0]),
        (band(21.5, 9, np.float32), [-9999, np.nan]),
        (band(0.1, 0.02, np.float32), [-3.4e38, np.inf]),
        (band(-800, 300, np.int32), [-32768]),
    ],
)
def test_deep_pixels_keep_their_contrast_in_files_and_arrays_alike(tmp_path, pixels, faults):
    for place, marker in enumerate(faults):
        pixels[5 * place : 5 * place + 5] = marker
    pixels[50, 75] = pixels[30, 30] * 1.5 if pixels[30, 30] > 0 else 3000  # a hot pixel
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    image = load_image(tmp_path / "a.tif")
    assert contrast(image) > 150 and image.tobytes() == to_picture(pixels).tobytes()


def test_rows_of_telemetry_do_not_flatten_a_thermal_image():
    pixels = band(7350, 90, np.uint16)
    pixels[:2] = np.random.default_rng(0).integers(0, 65535, (2, 80))
    assert contrast(to_picture(pixels)) > 40


def test_12_bit_colour_in_a_16_bit_png(tmp_path):
    pixels = np.stack([band(level, 900, ">u2") for level in (300, 400, 500)], axis=2).astype(">u2")

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 80, 60, 16, 2, 0, 0, 0))
    rows = chunk(b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)))
    image = load_image(put(tmp_path / "a.png", b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND")))
    assert contrast(image) > 150 and image.tobytes() == to_picture(pixels.astype(np.uint16)).tobytes()
    assert len(set(base64.b64decode(inspect_image(tmp_path / "a.png").thumbnail))) > 16


def test_a_dark_photo_in_a_deep_type_is_not_stretched():
    dark = np.random.default_rng(0).integers(5, 40, (9, 9), np.uint8)
    assert (
        to_picture(dark).tobytes()
        == to_picture(dark / 255).tobytes()
        == to_picture(dark.astype(np.uint16) * 257).tobytes()
    )


def test_transparent_pixels_are_white():
    assert to_rgb(Image.new("RGBA", (1, 1), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_turned_upright_once(tmp_path, orientation):
    path = photo(tmp_path / "a.jpg", (301, 203), orientation)
    image = load_image(path)
    with Image.open(path) as stored:
        assert ImageOps.exif_transpose(stored).tobytes() == image.tobytes() == to_rgb(image).tobytes()
    assert inspect_image(path)[:2] == image.size


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("decode", [load_image, inspect_image])
def test_bad_images_are_named_with_their_cause(tmp_path, decode):
    png = photo(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 30_000, 20_000) + png[24:29]
    cases = {
        "cut off": photo(tmp_path / "a.jpg", (600, 600)).read_bytes()[:-2000],
        "damaged": png[:5000],
        "empty": b"",
        "not an image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
        "limit of 500,000,000 pixels": png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
    }
    for cause, content in cases.items():
        with pytest.raises(UserError, match=rf"b\.jpg: .*{cause}"):
            decode(put(tmp_path / "b.jpg", content))
    with pytest.raises(UserError, match=r"gone\.jpg: cannot be read"):
        decode(tmp_path / "gone.jpg")


def test_find_images(tmp_path):
    for name in ("b.JPG", "a/c.png", "._b.JPG", "__MACOSX/d.jpg", ".cache/e.jpg", "f.txt"):
        put(tmp_path / name, "")
    assert find_images(tmp_path) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]


def drawn(*arguments, size=(200, 100), **options):
    return np.asarray(draw_objs(Image.new("RGB", size), *arguments, **options))


def test_draw_objs_draws_on_a_copy_above_the_threshold():
    image = Image.new("RGB", (200, 100))
    picture = draw_objs(image, [[10, 40, 60, 90], [120, 40, 180, 90]], [2, 3], [0.9, 0.05], font="no-such-font.ttf")
    assert (picture.getpixel((10, 70)), picture.getpixel((120, 70))) == (class_colour(2), (0, 0, 0))
    assert image.getbbox() is None and not drawn([], [], []).any()


def test_names_are_found_by_number_or_text():
    box = np.array([[10, 40, 60, 90]])
    by_number, by_text, unnamed = (drawn(box, [1], category_index=index) for index in ({1: "cat"}, {"1": "cat"}, None))
    assert (by_number == by_text).all() and (by_number != unnamed).any()


@pytest.mark.parametrize("box", [[0, 0, 3, 3], [196, 0, 230, 3], [196, 96, 199, 99], [-9, 96, 3, 120]])
def test_labels_are_whole_at_the_edges(box):
    def ink(box):
        return drawn([box], [1], category_index={1: "raccoon"})[..., 2].astype(int).sum()

    assert ink(box) == pytest.approx(ink([90, 50, 93, 53]), rel=0.1)


def test_labels_make_way_for_each_other():
    def ink(boxes):
        return drawn(boxes, [1, 1], category_index={1: "raccoon"})[..., 2] > 40

    near, apart = ink([[20, 40, 90, 90], [24, 42, 99, 95]]), ink([[20, 40, 90, 90], [110, 42, 185, 95]])
    assert near.sum() == apart.sum() > 0


def test_labels_grow_with_the_image():
    def label_height(side):
        return drawn([[0, side // 2, 9, side - 1]], [1], size=(side, side))[: side // 2].any(axis=(1, 2)).sum()

    assert label_height(64) >= 10 and label_height(2000) >= 40


def test_colours_are_distinct():
    assert len({class_colour(label) for label in range(1, 92)}) == 91


def test_other_scripts_get_a_font_that_has_them():
    assert font_for("cat") is None and font_for("\U0010fffd") is None
    assert font_for("собака").is_file()
    assert (drawn([[9, 50, 60, 90]], [1], None, {1: "жук"}) != drawn([[9, 50, 60, 90]], [1], None, {1: "лев"})).any()
