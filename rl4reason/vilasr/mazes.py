"""Mazes: follow a list of moves from the green dot, and name the letter at which they end."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from PIL import Image, ImageDraw

from rl4reason.data.example import Example
from rl4reason.data.images import Picture, key_of
from rl4reason.runtime.settings import Probability, Rule, Seed
from rl4reason.vilasr import teacher
from rl4reason.vilasr.environment import ANSWER_NOW, GO_ON, Drawing, font
from rl4reason.vilasr.turns import Operation

Split = Literal["train", "dev", "test"]
Cell = tuple[int, int]  # Row and column.
Passages = frozenset[tuple[Cell, Cell]]  # Both ways.

_MOVES = {(-1, 0): "Go up.", (1, 0): "Go down.", (0, -1): "Go left.", (0, 1): "Go right."}
_LETTERS, _ASK, _END = "ABCD", "Start at the green dot. ", "At which letter do you end?"
_CONCLUSION = "The moves are done."
_SEEN = {letter: f"I am at {letter}. " for letter in _LETTERS} | {None: "I am at no letter. "}
_COMPACT_CELL = 16


@dataclasses.dataclass(slots=True)
class Mazes:
  """Generates maze problems with scripted traces. Calling it returns the examples."""

  split: Split = "train"
  size: Annotated[int, Rule("from 3 to 12", lambda n: 3 <= n <= 12)] = 4
  count: Annotated[int, Rule("from 1 to a million", lambda n: 1 <= n <= 10**6)] = 1000
  compact: bool = False  # 16 pixels a cell, in place of the paper's 616 for the image.
  drawn: bool = True  # Whether the traces draw, or only think.
  slips: Probability = 0.25  # The share of the traces that mend a wrong line.
  hidden_letters: Probability = 0.0  # The chance that each wrong letter is left out.
  finished: bool = False  # Shows the walk already drawn, so that only the letter is left to read.
  seed: Seed = 0
  # What belongs to one split alone: a layout of walls, or only a layout with one walk through it.
  held_out: Literal["walks", "layouts"] = "walks"
  # Whether traces that do not draw still write each line's coordinates, as those that draw must.
  coordinates: bool = False

  def __call__(self) -> list[Example]:
    rng = random.Random(f"{self.split} {self.size} {self.seed}")
    walks = itertools.islice(self._walks(rng), self.count)
    return [self._example(n, *found, rng) for n, found in enumerate(walks, 1)]

  def centre(self, cell: Cell) -> tuple[float, float]:
    """Returns the x and y of a cell's centre, in pixels."""
    left, top, right, bottom = self._box
    row, column = ((x + 0.5) / self.size for x in cell)
    return left + column * (right - left), top + row * (bottom - top)

  def phrases(self) -> list[str]:
    """Returns the text that recurs in these examples, as tokens for a model from scratch."""
    points = {str(round(x)) for n in range(self.size) for x in self.centre((n, n))}
    return [
      *(_ASK, _END, _CONCLUSION, teacher.CORRECTION, GO_ON, ANSWER_NOW, *_MOVES.values()),
      *_SEEN.values(),
      *("<think>", '</think> Action: Path Tracer\n```json\n[{"index": ', ', "start_point_2d": ['),
      *('], "end_point_2d": [', '], "label": "step ', '"}]\n```', ", ", "Image "),
      *("</think> Action: Answer\n<answer> ", " </answer>", f": {self._side} x {self._side}.\n"),
      *sorted(points),
    ]

  @property
  def stroke(self) -> int:
    """The width of a drawn line, in pixels, that suits these images."""
    return 2 if self.compact else 4

  @property
  def _side(self) -> int:
    return _COMPACT_CELL * self.size if self.compact else 616

  @property
  def _box(self) -> tuple[int, int, int, int]:
    return (0, 0, self._side, self._side) if self.compact else (77, 73, 555, 549)

  def _walks(self, rng: random.Random) -> Iterator[tuple[Passages, list[Cell]]]:
    """Yields this split's layouts, each with a walk of 2 to 2 x size moves and no way back."""
    while True:
      passages, length = _carved(self.size, rng), rng.randint(2, 2 * self.size)
      walk = [(rng.randrange(self.size), rng.randrange(self.size))]
      while len(walk) <= length:
        ways = [x for x in _around(walk[-1], self.size) if (walk[-1], x) in passages]
        if not (ways := [x for x in ways if x not in walk]):
          break
        walk.append(rng.choice(ways))
      key = key_of(sorted(passages), walk) if self.held_out == "walks" else key_of(sorted(passages))
      home = {0: "dev", 1: "test"}.get(key % 8, "train")
      if len(walk) > 2 and home == self.split:
        yield passages, walk

  def _example(
    self, number: int, passages: Passages, walk: list[Cell], rng: random.Random
  ) -> Example:
    cells = [divmod(n, self.size) for n in range(self.size**2)]
    free = [x for x in cells if x not in (walk[0], walk[-1])]
    lettered = [walk[-1], *rng.sample(free, 3)]
    rng.shuffle(lettered)
    pairs = zip(lettered, _LETTERS, strict=True)
    letters = {x: y for x, y in pairs if rng.random() >= self.hidden_letters or x == walk[-1]}
    key = key_of("maze", self.compact, sorted(passages), walk[0], letters)
    load, steps, moves = functools.partial(self._drawn, passages, walk[0], letters), [], []
    for n, (here, there) in enumerate(itertools.pairwise(walk), 1):
      astray = rng.choice([x for x in _around(here, self.size) if x != there])
      line = Operation(1, f"step {n}", self._line(here, there), is_box=False)
      moves.append(_MOVES[there[0] - here[0], there[1] - here[1]])
      thought = _SEEN[letters.get(here)] * (n > 1) + moves[-1]
      steps.append(teacher.Step(thought, line, self._line(here, astray)))
    example = Example(
      _ASK + "".join(f"{move} " for move in moves) + _END,
      letters[walk[-1]],
      images=[Picture(key, (self._side, self._side), load)],
      options=dict(zip(_LETTERS, _LETTERS, strict=True)),
      level=len(steps),
      extra={"layout": key_of(sorted(passages)), "walk": walk},
      origin=f"mazes:{self.split}, problem {number}",
    )
    conclusion = _SEEN[example.answer] + _CONCLUSION
    slips_rng = random.Random(rng.random())  # So that the traces' kind changes no later maze.
    if self.finished:
      return teacher.last_turn(example, steps, conclusion, Drawing(10**3, 10**3, None, self.stroke))
    if not self.drawn:
      return teacher.with_text_trace(example, steps, conclusion, coordinates=self.coordinates)
    return teacher.with_drawing_trace(example, steps, conclusion, self.slips, slips_rng)

  def _line(self, *cells: Cell) -> tuple[int, ...]:
    return tuple(round(x) for cell in cells for x in self.centre(cell))

  def _drawn(self, passages: Passages, start: Cell, letters: Mapping[Cell, str]) -> Image.Image:
    pen = ImageDraw.Draw(image := Image.new("RGB", (self._side, self._side), "white"))
    left, top, right, bottom = self._box
    wide = (right - left) / self.size
    high = (bottom - top) / self.size
    thickness = self._side // 150 + 1
    pen.rectangle((left, top, right - 1, bottom - 1), outline="black", width=thickness)
    for row, column in itertools.product(range(self.size), repeat=2):
      x, y = left + (column + 1) * wide, top + (row + 1) * high
      for other, wall in (((row, column + 1), (x, y - high)), ((row + 1, column), (x - wide, y))):
        if max(other) < self.size and ((row, column), other) not in passages:
          pen.line((*wall, x, y), "black", thickness)
    pen.circle(self.centre(start), wide / 4, "green")
    for cell, letter in letters.items():
      mask = _glyph(letter, round(wide))
      pen.bitmap([round(x - wide / 2) for x in self.centre(cell)], mask, "red")
    return image


@functools.cache
def _glyph(letter: str, side: int) -> Image.Image:
  mask = Image.new("L", (side, side))
  ImageDraw.Draw(mask).text((side / 2, side / 2), letter, 255, font(max(15, side // 2)), "mm")
  return mask


def _around(cell: Cell, size: int) -> list[Cell]:
  cells = ((cell[0] + rows, cell[1] + columns) for rows, columns in _MOVES)
  return [x for x in cells if 0 <= x[0] < size and 0 <= x[1] < size]


def _carved(size: int, rng: random.Random) -> Passages:
  """Returns the open passages of a random maze, carved by depth-first search."""
  stack = [(rng.randrange(size), rng.randrange(size))]
  seen, passages = set(stack), set()
  while stack:
    if not (ways := [x for x in _around(stack[-1], size) if x not in seen]):
      stack.pop()
      continue
    seen.add(there := rng.choice(ways))
    passages |= {(stack[-1], there), (there, stack[-1])}
    stack.append(there)
  return frozenset(passages)
