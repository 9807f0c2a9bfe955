"""Carries out a turn's operations, and shows the model what it drew."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import field
from typing import Any, ClassVar, Literal

from PIL import Image, ImageDraw, ImageFont

from rl4reason.data.example import Example
from rl4reason.data.images import Message, Picture, key_of
from rl4reason.models.vision.processor import fitted
from rl4reason.runtime.settings import Count
from rl4reason.sampling.environments import Environment
from rl4reason.vilasr.turns import SYSTEM, Operation, answer_in, operations_in

_COLOURS = ("red", "green", "blue", "yellow", "orange", "pink", "purple", "brown", "gray", "beige")
_LONGEST_LABEL = 80

Ending = Literal[
  "answered", "no_action", "malformed", "out_of_range", "repeated", "image_limit", "turn_limit"
]

GO_ON, ANSWER_NOW = "Check the drawing, then go on.", "No more drawing. Give your answer."
_UNIT = 28  # Qwen2.5-VL would scale any other size again, and the coordinates with it.
_MARGIN = 0.1  # A point may lie outside its image by this share of the side.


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


@dataclasses.dataclass(slots=True)
class Drawing(Environment):
  """VILASR's environment, which draws each turn's boxes and lines and shows the result."""

  SYSTEM: ClassVar[str] = SYSTEM  # A system message for a pretrained model.

  max_turns: Count = 10  # With the answer's.
  max_images: Count = 42  # With the question's.
  max_pixels: Count | None = 200_704  # None leaves the question's images as they are.
  stroke: Count = 4  # In pixels.

  ending: Ending | None = field(default=None, init=False)  # None if it was cut off.
  _canvases: list[Canvas] = field(default_factory=list, init=False, repr=False)
  _drawn: list[set[Operation]] = field(default_factory=list, init=False, repr=False)  # By turn.

  def reset(self, example: Example) -> Message:
    self.ending, self._canvases, self._drawn = None, [], []
    parts: list[str | Picture] = []
    for part in example.message():
      parts += [part] if isinstance(part, str) else self._shown(Canvas(self._fitted(part)))
    return tuple(parts)

  def step(self, turn: str) -> Message | None:
    operations = operations_in(turn)
    self.ending = "answered" if answer_in(turn) is not None else self._fault(operations)
    if self.ending or not operations:
      return None
    self._drawn.append(set(operations))
    parts: list[str | Picture] = []
    for index in dict.fromkeys(x.index for x in sorted(operations, key=lambda x: not x.is_box)):
      own = [x for x in operations if x.index == index]
      parts += self._shown(self._canvases[index - 1].with_marks(own, self.stroke))
    is_last = len(self._drawn) + 1 == self.max_turns or len(self._canvases) == self.max_images
    return (*parts, ANSWER_NOW if is_last else GO_ON)

  def _fault(self, operations: list[Operation] | None) -> Ending | None:
    if not operations:
      return "malformed" if operations is None else "no_action"
    faults: dict[Ending, bool] = {
      "out_of_range": not all(map(self._is_in_range, operations)),
      "repeated": any(not earlier.isdisjoint(operations) for earlier in self._drawn),
      "image_limit": len(self._canvases) + len({x.index for x in operations}) > self.max_images,
      "turn_limit": len(self._drawn) + 1 >= self.max_turns,
    }
    return next((name for name, found in faults.items() if found), None)

  def _is_in_range(self, operation: Operation) -> bool:
    if not 1 <= operation.index <= len(self._canvases):
      return False
    sides = self._canvases[operation.index - 1].picture.size * 2
    pairs = zip(operation.points, sides, strict=True)
    return all(-_MARGIN * side <= x <= (1 + _MARGIN) * side for x, side in pairs)

  def _fitted(self, picture: Picture) -> Picture:
    if self.max_pixels is None:
      return picture
    return picture.resized(fitted(picture.size, _UNIT, 4 * _UNIT**2, self.max_pixels))

  def _shown(self, canvas: Canvas) -> Message:
    self._canvases.append(canvas)
    width, height = canvas.picture.size
    return canvas.picture, f"Image {len(self._canvases)}: {width} x {height}.\n"
