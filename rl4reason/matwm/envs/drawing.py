"""Pictures of the games that have none of their own."""

from collections.abc import Iterable
from typing import Any

import numpy as np

ALLY, ENEMY, GOAL = "#2563a8", "#d9730d", "#999999"
_SIDE, _SMOOTHING = 320, 3

Disc = tuple[Any, float, str]  # A centre, a radius and a colour.
Line = tuple[Any, Any, str]


def draw(low: float, high: float, discs: Iterable[Disc], lines: Iterable[Line] = ()) -> np.ndarray:
  """Renders discs and lines in the square from `low` to `high`, with y pointing upwards."""
  from PIL import Image, ImageDraw

  side = _SIDE * _SMOOTHING
  image, scale = Image.new("RGB", (side, side), "white"), side / (high - low)
  pen = ImageDraw.Draw(image)

  def pixel(point: Any) -> tuple[float, float]:
    return float(point[0] - low) * scale, float(high - point[1]) * scale

  for start, end, colour in lines:
    pen.line([pixel(start), pixel(end)], colour, _SMOOTHING)
  for centre, radius, colour in discs:
    pen.circle(pixel(centre), float(radius) * scale, colour)
  return np.asarray(image.reduce(_SMOOTHING))
