"""The classic name for drawing boxes on a picture."""

from data_utils.images.drawing import draw_objs

__all__ = ["draw_objs"]
