"""Fonts for class names. Latin letters need none from the system; other scripts borrow one that has them."""

from functools import lru_cache
from pathlib import Path

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@lru_cache(maxsize=4096)
def font_for(text: str) -> Path | None:
    """Find a font file that has every letter of `text`; None if the default font has them, or if no font does."""
    if text.isascii() or _covers(ImageFont.load_default(16), text):
        return None
    for path in _font_files():
        font = open_font(path, 16)
        if font is not None and _covers(font, text):
            return path
    return None


@lru_cache(maxsize=64)
def open_font(font: Path | str | None, size: int) -> Font | None:
    """Open a font by path or file name, or Pillow's own for None. Returns None if there is no such font."""
    try:
        return ImageFont.load_default(size) if font is None else ImageFont.truetype(font, size)
    except OSError:
        return None


def _covers(font: Font, text: str) -> bool:
    # A font draws every letter that it lacks as the same placeholder, and U+FFFF is never a letter.
    placeholder = bytes(font.getmask("\uffff"))
    return all(letter.isspace() or bytes(font.getmask(letter)) != placeholder for letter in set(text))


@lru_cache(maxsize=1)
def _font_files() -> list[Path]:
    """List the system's fonts, then those that come with matplotlib; plain sans-serif faces first."""
    import matplotlib
    from matplotlib.font_manager import findSystemFonts

    bundled = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")

    def rank(path: Path) -> tuple[bool, bool, int, str]:
        name = path.stem.lower()
        styled = any(word in name for word in ("bold", "italic", "oblique", "light", "thin", "black", "mono"))
        return styled, "sans" not in name, len(name), name

    # A "last resort" font has a placeholder of its own for every script, so it would seem to cover them all.
    found = [Path(name) for name in findSystemFonts() if "lastresort" not in name.lower()]
    return [*sorted(found, key=rank), bundled]
