"""An image with the boxes and lines that were drawn on it."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from rl4reason.data.images import Picture, key_of
from rl4reason.vilasr.turns import Operation

_COLOURS = ("red", "green", "blue", "yellow", "orange", "pink", "purple", "brown", "gray", "beige")
_LONGEST_LABEL = 80


@dataclasses.dataclass(frozen=True)
class Canvas:
  """An image, together with the marks that are drawn on it."""

  picture: Picture
  marks: tuple[Operation, ...] = ()  # The latest box and the latest line of each label.

  def with_marks(self, operations: Sequence[Operation], stroke: int) -> "Canvas":
    """Returns a copy with these marks. A replaced mark leaves the list but stays in the pixels."""
    marks = tuple({(x.is_box, x.label): x for x in (*self.marks, *operations)}.values())
    key = key_of(self.picture.key, stroke, [(x.is_box, x.label, x.points) for x in marks])
    load = functools.partial(_drawn, self.picture, marks, stroke)
    return Canvas(Picture(key, self.picture.size, load), marks)


@functools.cache
def font(size: int) -> Any:
  """Returns Pillow's default font at this size."""
  return ImageFont.load_default(size)


def _drawn(picture: Picture, marks: Sequence[Operation], stroke: int) -> Image.Image:
  pen = ImageDraw.Draw(image := picture.load())
  for box, colour in zip((x for x in marks if x.is_box), itertools.cycle(_COLOURS)):
    (left, right), (top, bottom) = (sorted(map(int, box.points[i::2])) for i in (0, 1))
    pen.rectangle((left, top, right, bottom), outline=colour, width=stroke)
    label = ascii(box.label[:_LONGEST_LABEL])[1:-1]  # The font has little else.
    pen.text((left + 2 * stroke, top + 1.5 * stroke), label, colour, font(3 * stroke + 2))
  for line in (x for x in marks if not x.is_box):
    pen.line(line.points, "black", stroke)
    pen.circle(line.points[:2], stroke, "red")
    pen.circle(line.points[2:], stroke, "blue")
  return image
