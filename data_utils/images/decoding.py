"""The one image decoder: any ordinary file -> upright 8-bit RGB, the same in training and in prediction."""

import base64
import hashlib
import importlib
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from data_utils.errors import BadFile
from data_utils.images.depth import deep_colours, to_8_bits
from data_utils.io.files import walk
from data_utils.records import AnnotatedImage

MAX_PIXELS = 500_000_000  # about 22,000 x 22,000, which takes 2 GB decoded
THUMBNAIL_SIDE = 16

_SUFFIXES_BY_FORMAT = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png",
    "WEBP": ".webp",
    "BMP": ".bmp",
    "TIFF": ".tif .tiff",
    "GIF": ".gif",
    "PPM": ".ppm .pgm .pbm .pnm",
    "JPEG2000": ".jp2",
    "AVIF": ".avif",
    "HEIF": ".heic .heif",
}
IMAGE_SUFFIXES = frozenset(" ".join(_SUFFIXES_BY_FORMAT.values()).split())

# What turns the stored pixels upright, by EXIF orientation. From 5 on, width and height change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_DAMAGE = (ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error)  # as Pillow's decoders report it
_lifting_limit = threading.RLock()
with suppress(ImportError):
    importlib.import_module("pillow_heif").register_heif_opener()


class ImageFacts(NamedTuple):
    """What a scan keeps of an image."""

    width: int  # upright
    height: int
    orientation: int
    file_hash: int
    pixel_hash: int  # the same for copies that differ only in their metadata
    thumbnail: str  # THUMBNAIL_SIDE ** 2 grey bytes in base64, to find copies by


class Page(NamedTuple):
    picture: Image.Image  # upright RGB
    number: int | None  # None if the file has no other
    seconds: float | None  # in an animation


def find_images(folder: Path) -> list[Path]:
    """List the image files in `folder` and below it, sorted."""
    return [folder / name for name in sorted(walk(folder)) if Path(name).suffix.lower() in IMAGE_SUFFIXES]


def load_image(path: Path | str) -> Image.Image:
    """Decode a file to upright RGB, or raise a UserError that names it and the cause."""
    with _opened(Path(path)) as image:
        return to_rgb(image, copy=False)


def load_pages(source: Any, every: int = 1) -> Iterator[Page]:
    """Decode a path or an open file: its one picture, or every so many of an animation's frames or a stack's pages."""
    with _opened(source if hasattr(source, "read") else Path(source)) as image:
        # The further pictures of a phone's JPEG or HEIC are depth and gain maps.
        numbers = list(range(1 if image.format in ("MPO", "HEIF") else getattr(image, "n_frames", 1)))
        numbers = [number for number in numbers if len(numbers) == 1 or not _is_auxiliary(image, number)] or [0]
        if len(numbers) > 1:
            yield from _pages(image, numbers, every)
            return
        image.seek(numbers[0])
        only = to_rgb(image, copy=False)
    yield Page(only, None, None)  # once the file is closed


def _pages(image: Any, numbers: list[int], every: int) -> Iterator[Page]:
    seconds = 0.0
    for number, index in enumerate(numbers):
        image.seek(index)
        picture = to_rgb(image)  # which also reads the frame's duration
        if number % every == 0:
            yield Page(picture, number, None if image.format == "TIFF" else seconds)
        seconds += (image.info.get("duration") or 0) / 1000


def _is_auxiliary(image: Any, number: int) -> bool:
    """Tell whether a page is a TIFF's overview or mask, or the still that an animated PNG holds for other viewers."""
    if image.format != "TIFF":
        return number == 0 and getattr(image, "default_image", False)
    image.seek(number)
    return bool(image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101)


def load_annotated(record: AnnotatedImage) -> Image.Image:
    """Decode a labelled image, which must still be what its boxes were fitted to."""
    image = load_image(record.path)
    if image.size != (record.width, record.height):
        sizes = f"{record.width} x {record.height} to {image.width} x {image.height}"
        raise BadFile(record.path, f"has changed from {sizes} since its labels were read")
    return image


def to_rgb(image: Image.Image, copy: bool = True) -> Image.Image:
    """Make an upright RGB image without metadata. Deep pixels are scaled, and a fourth band is dropped."""
    pillows_limit = Image.MAX_IMAGE_PIXELS or 2**26  # None while another thread has lifted it
    is_huge = pillows_limit < image.width * image.height <= MAX_PIXELS
    with _without_pixel_limit() if is_huge else nullcontext():  # Pillow checks a TIFF again as it decodes
        deep = deep_colours(image)
        image.load()  # first, because Pillow turns a TIFF itself as it loads
    turn = _TURNS.get(_orientation(image))
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(to_8_bits(np.asarray(image)))
    elif deep is not None:
        alpha = image.split()[3:]
        image = Image.merge(image.mode, [*Image.fromarray(to_8_bits(deep)).split(), *alpha])
    if image.has_transparency_data:
        image = _without_alpha(image.convert("RGBA"))
    if turn is not None:
        image = image.transpose(turn)
    image = image.convert("RGB") if copy or image.mode != "RGB" else image._new(image.im)
    image.info = {}  # or a viewer would turn a saved copy a second time
    return image


def _without_alpha(image: Image.Image) -> Image.Image:
    """Drop the fourth band, which may be infrared or a mask as well as transparency.

    Wholly transparent pixels with nothing beneath them turn white, or a black drawing would vanish in its background.
    """
    colours, hidden = image.convert("RGB"), image.getchannel("A").point(lambda alpha: 0 if alpha else 255)
    colours_beneath = np.count_nonzero(colours.histogram(hidden))
    if colours_beneath == 3:  # one level in each band
        colours.paste("white", mask=hidden)
    return colours


def inspect_image(path: Path) -> ImageFacts:
    """Decode a file to its end, so that a broken one is found now and not hours into training."""
    with _opened(path) as image:
        full_size = image.size
        # A JPEG is read in full but rebuilt at down to 1/8, which is faster.
        shrunk = image.draft(None, (64, 64))
        orientation = _orientation(image) if image.format == "TIFF" else None  # loading takes it out of a TIFF
        upright = to_rgb(image)
        orientation = orientation or _orientation(image)  # and asking a PNG for it loads the pixels
        width, height = upright.size if not shrunk else full_size[::-1] if orientation >= 5 else full_size
        pixels = hashlib.sha256(f"{width}x{height}".encode())
        pixels.update(upright.tobytes())
        # A shrunk JPEG is rounded up to whole pixels. The thumbnail leaves that rim out, and need not be upright.
        source, box = (image, shrunk[1]) if shrunk else (upright, None)
        grey = source.convert("L").resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, box)
        hashes = hash_file(path), int.from_bytes(pixels.digest()[:8], "big")
        return ImageFacts(width, height, orientation, *hashes, base64.b64encode(grey.tobytes()).decode())


def hash_file(path: Path) -> int:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**18):
            digest.update(chunk)
    return int.from_bytes(digest.digest()[:8], "big")


@contextmanager
def _opened(source: Path | IO[bytes]) -> Iterator[Image.Image]:
    name = source if isinstance(source, Path) else "The image's data"
    too_large = f"has more than the limit of {MAX_PIXELS:,} pixels; cut it into parts"
    try:
        with ExitStack() as held:
            file = held.enter_context(source.open("rb")) if isinstance(source, Path) else source
            try:
                with _without_pixel_limit():
                    image = Image.open(file, formats=_photo_formats())
            except UnidentifiedImageError as error:
                if str(name).lower().endswith((".heic", ".heif")) and "HEIF" not in Image.OPEN:
                    raise BadFile(name, "is a HEIC photo; `pip install pillow-heif` to read it") from error
                raise BadFile(name, "is not an image" if file.seek(0, 2) else "is empty (0 bytes)") from error
            if image.width * image.height > MAX_PIXELS:
                raise BadFile(name, too_large)
            yield image
    except Image.DecompressionBombError as error:
        raise BadFile(name, too_large) from error
    except (OSError, *_DAMAGE, RuntimeError) as error:
        reason = getattr(error, "strerror", None)
        raise BadFile(name, f"cannot be read ({reason})" if reason else f"is cut off or damaged ({error})") from error


def _photo_formats() -> list[str]:
    """List the formats that may be opened. Given all, Pillow would hand a PostScript file to another program."""
    Image.init()
    return [name for name in _SUFFIXES_BY_FORMAT if name in Image.OPEN]


@contextmanager
def _without_pixel_limit() -> Iterator[None]:
    """Lift Pillow's limit, which is too low for aerial images. It is the whole process's, so it is put back."""
    with _lifting_limit:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError):  # damaged metadata does not spoil the pixels
        return 1
    return int(orientation) if orientation in _TURNS else 1
