"""What all families of questions share: key frames, balanced answers and shuffled choices."""

import dataclasses
import functools
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from PIL import Image

from rl4reason.robo2vlm import pictures
from rl4reason.robo2vlm.episode import Camera, Episode
from rl4reason.robo2vlm.phases import Span, first_motion, is_clear

T = TypeVar("T")
NONE_OF_THESE, _NONE_SHARE = "None of the above", 0.2
_OBJECT = re.compile(
  r"\b(?:the|an?) ((?:[\w'-]+ ){0,5}?[\w'-]+)"
  r"(?= (?:across|against|along|and|around|at|away|behind|beside|between|by|from|in|inside|into"
  r"|near|next|of|off|on|onto|out|over|through|to|towards?|under|up|with)\b|[.,]|$)"
)


class Question(NamedTuple):
  """A multiple-choice question about one image, with the index of the right choice."""

  text: str
  image: Image.Image
  choices: list[str]
  right: int


class Skip(Exception):
  """Why a family cannot be asked of an episode."""


@dataclasses.dataclass
class Asking:
  """One episode, with the random draws and the helpers that every family of questions uses."""

  episode: Episode
  spans: Sequence[Span]
  rng: random.Random
  count: int  # The most questions with one answer, in one family.
  other_instructions: Callable[[], Sequence[str]]

  def __post_init__(self) -> None:
    self.image = functools.lru_cache(maxsize=32)(self._image)
    self._is_clear = functools.cache(functools.partial(is_clear, self.episode.closure))
    self._first_motion = first_motion(self.episode)
    # Dealt like cards: drawn freely, one place would be right more often in a small data set.
    self._places: dict[int, list[int]] = {}

  def begin(self, seed: str) -> None:
    """Makes the next family's questions independent of those before."""
    self.rng.seed(seed)
    self._places.clear()

  @property
  def target(self) -> str:
    """The instruction's first noun phrase."""
    found = _OBJECT.search(self.episode.instruction[:500].lower().strip())
    return f"the {found[1]}" if found else "the object"

  @property
  def task(self) -> str:
    if not (instruction := self.episode.instruction.strip().rstrip(".")):
      raise Skip("it needs an instruction")
    return f'The robot\'s task is "{instruction}".'

  def steps(self, *phases: str) -> list[int]:
    """Returns the steps whose images clearly show one of `phases`.

    If no phase is given, it returns every step that has images.
    """
    if not phases:
      return [step for span in self.spans for step in self._with_images(span)]
    return [step for span in self.spans if span.phase in phases for step in self.steps_of(span)]

  def steps_of(self, span: Span) -> list[int]:
    """Returns the steps of a span whose images clearly show its phase."""
    clear = self._is_clear(span.phase)
    return [step for step in self._with_images(span) if clear[step]]

  def _with_images(self, span: Span) -> range:
    stride, first = self.episode.stride, max(span.first, self._first_motion)
    return range(first + -first % stride, span.last + 1, stride)

  def spread(self, items: Sequence[T], count: int) -> list[T]:
    """Draws one item from each of `count` equal parts, so that few key frames look alike."""
    count = min(count, len(items))
    edges = [len(items) * i // max(count, 1) for i in range(count + 1)]
    return [items[self.rng.randrange(edges[i], edges[i + 1])] for i in range(count)]

  def balanced(
    self, by_answer: Mapping[str, Sequence[int]]
  ) -> Iterator[tuple[str, int, list[str]]]:
    """Yields an answer, a step at which it is right, and all the choices.

    Every choice is right equally often in an episode, so the text cannot reveal the answer.
    """
    possible = {answer: steps for answer, steps in by_answer.items() if steps}
    if len(possible) < 2:
      raise Skip("only one answer occurs in the episode")
    count = min(self.count, *map(len, possible.values()))
    for answer, steps in possible.items():
      for step in self.spread(steps, count):
        yield answer, step, list(possible)

  def question(
    self, text: str, image: Image.Image, answer: str, choices: Sequence[str]
  ) -> Question:
    """Sometimes "None of the above" takes the place of a choice, be it right or wrong."""
    listed = self.rng.sample([x for x in choices if x != answer], len(choices) - 1)
    if not (places := self._places.setdefault(len(choices), [])):
      places += self.rng.sample(range(len(choices)), len(choices))
    listed.insert(right := places.pop(), answer)
    if len(listed) > 2 and self.rng.random() < _NONE_SHARE:
      listed[-1] = NONE_OF_THESE
    return Question(text, image, listed, right)

  def grid(self, step: int) -> Image.Image:
    cameras = self.episode.cameras
    images = [self.image(i, step) for i in range(len(cameras))]
    return pictures.tiled(images, [x.name if len(cameras) > 1 else "" for x in cameras])

  def view(self, camera: Camera, step: int) -> Image.Image:
    return self.image(self.episode.cameras.index(camera), step)

  def fixed_camera(self) -> Camera:
    cameras = self.episode.cameras
    return self.rng.choice([x for x in cameras if not x.on_wrist] or cameras)

  def _image(self, camera: int, step: int) -> Image.Image:
    return self.episode.cameras[camera].image(step)
