"""Questions on coloured shapes: in one picture, or in the frames of a camera that pans."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, get_args

from PIL import Image, ImageDraw

from rl4reason.data.example import Example
from rl4reason.data.images import Picture, key_of
from rl4reason.data.options import with_options
from rl4reason.runtime.settings import Count, Probability, Rule, Seed
from rl4reason.vilasr import teacher
from rl4reason.vilasr.turns import Operation

_COLOURS, _SHAPES = ("red", "green", "blue", "orange", "purple"), ("circle", "square", "triangle")
Kind = Literal["direction", "distance", "count"]
_KINDS = get_args(Kind)
_DIRECTIONS = ("to the left", "to the right", "above", "below")
# A frame has 4 x 4 places for a thing, and overlaps the next one by half.
_SIDE, _PLACE, _RADIUS = 224, 56, 18


class _Thing(NamedTuple):
  colour: str
  shape: str
  x: int  # In the whole scene.
  y: int

  def __str__(self) -> str:
    return f"{self.colour} {self.shape}"

  def box(self, frame: int) -> tuple[int, ...]:
    x = self.x - frame * _SIDE // 2
    return x - _RADIUS, self.y - _RADIUS, x + _RADIUS, self.y + _RADIUS

  @property
  def place(self) -> str:
    """Its column and row in the whole scene, counted from 1."""
    return f"{self.x // _PLACE + 1},{self.y // _PLACE + 1}"

  @property
  def first_frame(self) -> int:
    return max(0, self.x // (_SIDE // 2) - 1)


@dataclasses.dataclass(slots=True)
class Scenes:
  """Generates questions on directions, distances and counts. Calling it returns the examples."""

  split: Literal["train", "dev", "test"] = "train"
  frames: Annotated[int, Rule("from 1 to 16", lambda n: 1 <= n <= 16)] = 1
  count: Annotated[int, Rule("from 1 to a million", lambda n: 1 <= n <= 10**6)] = 1000
  drawn: bool = True  # Whether the traces draw, or only think.
  slips: Probability = 0.25  # The share of the traces that mend a wrong box.
  seed: Seed = 0
  kind: Kind | None = None  # The one kind of question to ask. None asks each kind in turn.
  questions_per_scene: Count = 1
  # Whether each trace is one line without tags, which gives the things' columns and rows and then
  # the answer. Such a trace never draws, so `drawn` and `slips` do not apply to it.
  brief: bool = False

  def __call__(self) -> list[Example]:
    return list(map(self._example, range(self.count)))

  def _example(self, number: int) -> Example:
    scene, asked_before = divmod(number, self.questions_per_scene)
    rng = random.Random(f"{self.split} {self.frames} {self.seed} {scene}")
    things, kind = self._things(rng), self.kind or _KINDS[number % 3]
    marked = things[:2]
    if asked_before:
      rng = random.Random(f"{rng.random()} {asked_before}")
      marked = list(rng.choice([x for x in itertools.permutations(things, 2) if _is_clear(*x)]))
    a, b = marked
    options, across, down = None, a.x - b.x, a.y - b.y
    if kind == "direction":
      options = dict(zip("ABCD", rng.sample(_DIRECTIONS, 4), strict=True))
      truth = _DIRECTIONS[across > 0 if abs(across) > abs(down) else 2 + (down > 0)]
      question = with_options(f"Seen from the {b}, where is the {a}, mainly?", options)
      answer, end = "ABCD"[list(options.values()).index(truth)], f"The {a} is {truth}."
    elif kind == "distance":
      question = f"Each thing is 1 metre wide. How many metres from the {a}'s centre to the {b}'s?"
      answer = f"{math.hypot(across, down) / (2 * _RADIUS):.1f}"
      end = f"They are {abs(across)} pixels apart across, and {abs(down)} down."
    else:
      marked = sorted((x for x in things if x.shape == a.shape), key=lambda x: x.x)
      question, answer, end = f"How many {a.shape}s are there?", str(len(marked)), "That is all."
    pans = "The camera moves right by half a frame each time. " * (self.frames > 1)
    example = Example(
      pans + question,
      answer,
      images=[
        Picture(key_of("scene", things, n), (_SIDE, _SIDE), functools.partial(_frame, things, n))
        for n in range(self.frames)
      ],
      options=options,
      subject=kind,
      extra={"question_type": "multiple choice" if options else "regression"},
      origin=f"scenes:{self.split}, problem {number + 1}",
    )
    if self.brief:
      places = "".join(f" The {x} is at {x.place}." for x in marked)
      return dataclasses.replace(example, solution=f"{places} {end} Answer: {answer}")
    steps = [_marking(thing, rng) for thing in marked]
    if not self.drawn:
      return teacher.with_text_trace(example, steps, end)
    return teacher.with_drawing_trace(example, steps, end, self.slips, rng)

  def _things(self, rng: random.Random) -> list[_Thing]:
    """Places distinct shapes, of which the first two lie in a clear direction from each other."""
    places = list(itertools.product(range(2 * self.frames + 2), range(4)))
    while True:
      kinds = rng.sample(list(itertools.product(_COLOURS, _SHAPES)), rng.randint(4, 8))
      things = [
        _Thing(*kind, *(x * _PLACE + _PLACE // 2 + rng.randint(-8, 8) for x in place))
        for kind, place in zip(kinds, rng.sample(places, len(kinds)), strict=True)
      ]
      if _is_clear(*things[:2]):
        return things


def _is_clear(a: _Thing, b: _Thing) -> bool:
  """Returns whether two things are clearly further apart on one axis than on the other."""
  short, long = sorted([abs(a.x - b.x), abs(a.y - b.y)])
  return long > 1.5 * short


def _marking(thing: _Thing, rng: random.Random) -> teacher.Step:
  box = thing.box(thing.first_frame)
  top = (box[1] // _PLACE + rng.randint(1, 3)) % 4 * _PLACE + box[1] % _PLACE
  operation = Operation(thing.first_frame + 1, str(thing), box, is_box=True)
  thought = f"The {thing} is in image {operation.index}."
  return teacher.Step(thought, operation, (box[0], top, box[2], top + 2 * _RADIUS))


def _frame(things: Sequence[_Thing], number: int) -> Image.Image:
  pen = ImageDraw.Draw(image := Image.new("RGB", (_SIDE, _SIDE), "whitesmoke"))
  for thing in things:
    left, top, right, bottom = box = thing.box(number)
    if thing.shape == "triangle":
      pen.polygon([(left, bottom), (right, bottom), (left + _RADIUS, top)], thing.colour)
    else:
      (pen.ellipse if thing.shape == "circle" else pen.rectangle)(box, thing.colour)
  return image
