"""Scripted, synthetic traces. A teacher that knows the scene stands in for a large model."""

import dataclasses
import random
from collections.abc import Sequence
from typing import NamedTuple

from rl4reason.data.example import Example, Turn
from rl4reason.vilasr.environment import Drawing
from rl4reason.vilasr.turns import Operation, answer_turn, drawing_turn

CORRECTION = "That mark is wrong. "


class Step(NamedTuple):
  """One step of a scripted trace: a thought, and the mark that goes with it."""

  thought: str
  operation: Operation  # Its index is that of one of the question's images.
  slip: tuple[float, ...]  # Wrong points, that it may be drawn with first.


def with_drawing_trace(
  example: Example, steps: Sequence[Step], conclusion: str, slips: float, rng: random.Random
) -> Example:
  """Returns the example with a trace that draws each step in a turn, on its image's newest copy.

  With the chance `slips`, one step is drawn wrongly, then again on the copy from before the slip.
  """
  slipped = rng.randrange(len(steps)) if rng.random() < slips else None
  newest, turns = {i: i for i in range(1, len(example.images) + 1)}, []
  for number, (thought, operation, slip) in enumerate(steps):
    drawn = dataclasses.replace(operation, index=newest[operation.index])
    if number == slipped:
      turns.append(Turn(drawing_turn(thought, dataclasses.replace(drawn, points=slip))))
      thought = CORRECTION + thought
    turns.append(Turn(drawing_turn(thought, drawn)))
    newest[operation.index] = len(example.images) + len(turns)
  solution = answer_turn(conclusion, example.answer)
  return dataclasses.replace(example, solution=solution, earlier_turns=tuple(turns))


def last_turn(example: Example, steps: Sequence[Step], conclusion: str, pad: Drawing) -> Example:
  """Returns an example whose question is the finished drawing, and whose trace only answers."""
  whole, shown = (
    with_drawing_trace(example, steps, conclusion, 0, random.Random()),
    pad.reset(example),
  )
  for turn in whole.earlier_turns:
    shown = pad.step(turn.text) or ()
  question = "".join(x for x in shown if isinstance(x, str))
  images = [x for x in shown if not isinstance(x, str)]
  return dataclasses.replace(whole, question=question, images=images, earlier_turns=())


def with_text_trace(
  example: Example, steps: Sequence[Step], conclusion: str, *, coordinates: bool = False
) -> Example:
  """Returns the example with a trace that has all the steps' thoughts in one turn, and no drawing.

  With `coordinates`, each thought is followed by the points that its drawing would have had.
  """
  thought = ""
  for step in steps:
    points = "".join(f", {x}" for x in step.operation.points) if coordinates else ""
    thought += f"{step.thought}{points} "
  thought += conclusion
  return dataclasses.replace(example, solution=answer_turn(thought, example.answer))
