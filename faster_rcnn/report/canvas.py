"""The look that all plots share. Only matplotlib's Figure is used, so a caller's pyplot is left alone."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D

from data_utils.images.fonts import font_for

INK, MUTED, FAINT = "#1c2430", "#5b6675", "#e4e8ee"
COLOURS = ["#2563c9", "#e07b12", "#16946b", "#d13b4a", "#8a56c9", "#1aa3c4", "#c957a5", "#8c6d31"]


def new_plot(title: str, x_label: str, *, left: float = 0.7, right: float = 0.2) -> Axes:
    """Start a plot, sized in inches. Fixed margins take half the time of a layout engine, and keep plots in line."""
    width, height = 5.4, 3.3
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((left / width, 0.5 / height, 1 - (left + right) / width, 1 - 0.9 / height))
    figure.text(0.1 / width, 1 - 0.22 / height, title, size=11, weight="bold", color=INK)
    axes.set_xlabel(x_label, size=9, color=MUTED)
    axes.tick_params(length=0, labelsize=9, labelcolor=MUTED)
    axes.spines[:].set_visible(False)
    axes.grid(color=FAINT)
    axes.set_axisbelow(True)
    return axes


def as_text(name: str, size: float) -> dict[str, Any]:
    """Return text properties for a user's name: a font that has its script, and no reading of $...$ as mathematics."""
    font = FontProperties(fname=font_for(name), size=size)
    return {"fontproperties": font, "color": INK, "parse_math": False, "usetex": False}


def add_legend(axes: Axes, lines: Sequence[Line2D], names: Sequence[str], **placement: Any) -> None:
    # The names go in afterwards, because a legend drops those that start with an underscore.
    legend = axes.legend(lines, ["-"] * len(lines), fontsize=9, edgecolor="none", handlelength=1.4, **placement)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **as_text(name, 9))


def to_png(axes: Axes) -> bytes:
    picture = io.BytesIO()
    with warnings.catch_warnings():
        # Where no installed font has a name's script, the page's tables still show the name.
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        axes.figure.figure.savefig(picture, format="png", dpi=150, pil_kwargs={"compress_level": 3})
    return picture.getvalue()
