"""Rendered roads from above. The car has gone straight, and only the image shows if it goes on."""

import dataclasses
import functools
import math
import random
from typing import Annotated, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from rl4reason.data.example import Example
from rl4reason.data.images import Picture, key_of
from rl4reason.drive_r1 import actions, wording
from rl4reason.drive_r1.frames import STEP_SECONDS, STEPS, Frame, Notes, agents_of
from rl4reason.drive_r1.metrics import corners
from rl4reason.runtime.settings import Probability, Rule, Seed

_METRES, _BEHIND, _FINE = 40, 3, 4  # The side of the view; it is drawn this many times too large.
_LANE, _CAR, _GAP = 3.5, (1.9, 4.5), {"red": 3.0, "car": 6.0}
_KINDS = {
  "clear": ("Keep the speed on a free road.", "A free road.", "Nothing is in my way."),
  "green": ("Green means go.", "A green light.", "The light lets me pass."),
  "red": ("Red means stop.", "A red light.", "The light holds my lane."),
  "car": ("Keep a safe distance.", "A stopped car.", "The car blocks my lane."),
  "left": ("Follow the lane.", "A left bend.", "My lane leads left."),
  "right": ("Follow the lane.", "A right bend.", "My lane leads right."),
}
_ORDINARY = ("clear", "green")  # In these the car keeps its speed and its direction.
_TARGETS = ("It is ahead by metres: ", "Its radius in metres: ", "None")


class _Road(NamedTuple):
  kind: str
  speed: int
  curvature: float  # Positive to the right.
  distance: float  # To the light or the stopped car.
  parked: tuple[tuple[float, float], ...]  # Along the lane, and to its right.

  def at(self, along: float, aside: float = 0) -> tuple[float, float, float]:
    """Returns x, y and the heading from the x axis, at a point along the lane and to its right."""
    turned = along * self.curvature
    chord = along * np.sinc(turned / (2 * math.pi))
    x, y = chord * math.sin(turned / 2), chord * math.cos(turned / 2)
    return x + aside * math.cos(turned), y - aside * math.sin(turned), math.pi / 2 - turned

  def boxes(self) -> np.ndarray:
    places = [self.at(*x) for x in (*self.parked, *[(self.distance, 0)] * (self.kind == "car"))]
    return np.array([(x, y, *_CAR, heading) for x, y, heading in places])


@dataclasses.dataclass(slots=True)
class Roads(wording.Wording):
  """Generates driving scenes with scripted traces. Calling it returns the examples."""

  split: Literal["train", "dev", "test"] = "train"
  count: Annotated[int, Rule("from 1 to a million", lambda n: 1 <= n <= 10**6)] = 1000
  pixels: Annotated[int, Rule("from 32 to 1024", lambda n: 32 <= n <= 1024)] = 64
  seed: Seed = 0
  # The share of scenes in which the car must brake or turn, which its history does not foretell.
  # With None, all six kinds of scene are equally common, and so two thirds are exceptions.
  exceptions: Probability | None = None

  def __call__(self) -> list[Example]:
    rng = random.Random(f"roads {self.split} {self.seed}")
    frames = [self._frame(_road(self._kind(rng), rng)) for _ in range(self.count)]
    return self._examples(frames, f"roads:{self.split}")

  def phrases(self) -> list[str]:
    """Returns tokens for a model from scratch. A coordinate takes two, for metres and tenths."""
    ends = (",", "),(", ")]")
    return [
      *(wording.ASK, f"{wording.HISTORY}[(", *wording.STATUS, ".00", ". ", "<think>", *_TARGETS),
      *(*wording.AREAS, *(f"{text} " for texts in _KINDS.values() for text in texts)),
      *(actions.MARKER, *(f"{x}, " for x in actions.LATERAL), *actions.LONGITUDINAL),
      *("</think><trajectory>[(", "</trajectory>", "-0", *map(str, range(-20, 100))),
      *(f".{tenths}0{end}" for tenths in range(10) for end in ends),
    ]

  def _kind(self, rng: random.Random) -> str:
    if self.exceptions is None:
      return rng.choice(list(_KINDS))
    is_exception = rng.random() < self.exceptions
    return rng.choice([kind for kind in _KINDS if (kind not in _ORDINARY) == is_exception])

  def _frame(self, road: _Road) -> Frame:
    times = STEP_SECONDS * np.arange(1, STEPS + 1)
    travelled = road.speed * times
    if road.kind in _GAP:  # It brakes evenly, to stand short of what is ahead.
      braking = 2 * (road.distance - _GAP[road.kind]) / road.speed
      times = np.minimum(times, braking)
      travelled = road.speed * (times - times**2 / (2 * braking))
    target = _TARGETS[2] if road.kind == "clear" else f"{_TARGETS[0]}{road.distance:.0f}"
    if road.curvature:
      target = f"{_TARGETS[1]}{5 * round(0.2 / abs(road.curvature))}"
    key, boxes = key_of("road", road, self.pixels), road.boxes()
    agents = agents_of(boxes, ["vehicle"] * len(boxes))
    return Frame(
      f"{key_of(road):x}",
      history=np.array([(0, -2), (0, -1)]) * road.speed * STEP_SECONDS,
      future=np.round([road.at(x)[:2] for x in travelled], 1),
      agents=lambda step: agents,
      images=[Picture(key, (self.pixels,) * 2, functools.partial(_drawn, road, self.pixels))],
      notes=Notes(*_KINDS[road.kind], f"{target}."),
    )


def _road(kind: str, rng: random.Random) -> _Road:
  speed = rng.randint(5, 10)
  curvature = {"left": -1, "right": 1}.get(kind, 0) * rng.uniform(1 / 80, 1 / 30)
  distance = _GAP.get(kind, _GAP["red"]) + speed * rng.uniform(1, 2.5)
  parked = tuple((rng.uniform(5, 34), side * (_LANE + 1)) for side in (-1, 1, rng.choice((-1, 1))))
  return _Road(kind, speed, curvature, distance, parked)


def _drawn(road: _Road, pixels: int) -> Image.Image:
  side = pixels * _FINE
  pen, scale = ImageDraw.Draw(image := Image.new("RGB", (side, side), "white")), side / _METRES

  def on_image(points: object) -> list[float]:
    return (
      ((np.array(points)[:, :2] * (1, -1) + (_METRES / 2, _METRES - _BEHIND)) * scale)
      .ravel()
      .tolist()
    )

  edges = [[road.at(x, aside) for x in range(-_BEHIND, 60)] for aside in (-_LANE / 2, _LANE / 2)]
  pen.polygon(on_image(edges[0] + edges[1][::-1]), "#555555")
  if road.kind in ("red", "green"):
    bar = [road.at(road.distance, aside) for aside in (-_LANE, _LANE)]
    pen.line(on_image(bar), {"red": "red", "green": "lime"}[road.kind], round(1.5 * scale))
  for outline in corners(road.boxes()):
    pen.polygon(on_image(outline), "blue")
  pen.polygon(on_image(corners(np.array([(0, 0.5, *_CAR, math.pi / 2)]))[0]), "orange")
  return image.reduce(_FINE)
