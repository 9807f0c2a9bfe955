"""Drive-R1's four rewards. The paper's constants are unconfirmed, so each is a setting."""

import dataclasses
import math
from collections.abc import Sequence

from rl4reason.data.example import Example
from rl4reason.drive_r1 import shortcuts
from rl4reason.drive_r1.actions import meta_action, stated_action
from rl4reason.drive_r1.frames import Frame, frame_of
from rl4reason.drive_r1.metrics import distances
from rl4reason.drive_r1.wording import is_well_formed, plan_in, thought_in
from rl4reason.rewards.protocol import Report, Respond
from rl4reason.rollouts.responses import Response
from rl4reason.runtime.settings import Count, NonNegative, Positive


@dataclasses.dataclass(slots=True)
class DrivingReward:
  """Rewards a plan's path, its stated meta action and its format, and penalises repetition."""

  trajectory: NonNegative = 1.0  # The four weights.
  meta_action: NonNegative = 1.0
  format: NonNegative = 1.0
  repetition: NonNegative = 1.0
  distance_scale: Positive = 1.0  # In metres.
  ngram: Count = 3
  tolerance: Positive = 1.0  # A plan whose mean error is below this counts towards `accuracy`.

  def __call__(self, example: Example, response: Response) -> dict[str, float]:
    frame, thought = frame_of(example), thought_in(response.text)
    near = math.exp(-_error(frame, response.text) / self.distance_scale)
    stated, true = stated_action(thought), meta_action(frame.history, frame.future)
    matched = sum(x == y for x, y in zip(stated, true, strict=True)) / 2 if stated else 0
    words = thought.split()
    grams = list(zip(*(words[i:] for i in range(self.ngram)), strict=False))
    return {
      "trajectory": self.trajectory * 2 * near / (1 + near),
      "meta_action": self.meta_action * matched,
      "format": self.format * is_well_formed(response.text),
      "repetition": self.repetition * (len(set(grams)) / len(grams) - 1) if grams else 0,
    }

  def measure(self, example: Example, response: Response) -> dict[str, float]:
    frame = frame_of(example)
    return {
      "correct": _error(frame, response.text) < self.tolerance,
      "agreement": shortcuts.agrees(frame, response.text),
    }

  def can_grade(self, example: Example) -> bool:
    return isinstance(example.extra.get("frame"), Frame)

  def reference_response(self, example: Example) -> str | None:
    """Returns the example's solution, if that holds a plan."""
    return None if plan_in(example.solution or "") is None else example.solution

  def report(
    self, examples: Sequence[Example], responses: Sequence[Response], respond: Respond
  ) -> Report:
    return shortcuts.report(examples, responses, respond)


def _error(frame: Frame, text: str) -> float:
  plan = plan_in(text)
  return math.inf if plan is None else float(distances(frame, plan).sum()) / len(frame.future)
