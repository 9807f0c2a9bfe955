"""From an episode to rows of the published schema."""

import dataclasses
import hashlib
import io
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rl4reason.robo2vlm import spatial, temporal
from rl4reason.robo2vlm.asking import Asking, Question, Skip
from rl4reason.robo2vlm.episode import Episode
from rl4reason.robo2vlm.phases import Span
from rl4reason.robo2vlm.pictures import LONGEST_SIDE

# By the reference's tags.
FAMILIES: dict[str, Callable[[Asking], Iterator[Question]]] = {
  "vqa_robot_gripper_open": temporal.gripper_open,
  "is_stable_grasp": temporal.stable_grasp,
  "vqa_action_understanding": temporal.action_understanding,
  "vqa_next_action": temporal.next_action,
  "vqa_task_success_state": temporal.task_success,
  "vqa_goal_configuration": temporal.goal_configuration,
  "vqa_temporal_sequence": temporal.temporal_sequence,
  "vqa_object_reachable": spatial.object_reachable,
  "vqa_relative_direction": spatial.relative_direction,
  "vqa_relative_depth": spatial.relative_depth,
  "vqa_multi_view_correspondence": spatial.multi_view_correspondence,
  "vqa_trajectory_understanding": spatial.trajectory_understanding,
  "vqa_action_direction_selection": spatial.action_direction,
}


@dataclasses.dataclass
class Asked:
  """The questions made from one episode, and the reason why each other family made none."""

  rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
  skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # Reasons, by family.


def ask(
  name: str,
  episode: Episode,
  spans: Sequence[Span],
  seed: int,
  count: int,
  other_instructions: Callable[[], Sequence[str]],
) -> Asked:
  """Makes every family's questions about an episode, with draws fixed by `seed` and `name`."""
  asked, asking = Asked(), Asking(episode, spans, random.Random(), count, other_instructions)
  for tag, family in FAMILIES.items():
    asking.begin(f"{seed} {name} {tag}")
    try:
      if not episode.cameras:
        raise Skip("it has no camera")
      if not (rows := [_row(name, tag, question) for question in family(asking)]):
        raise Skip("no frame suits it")
    except Skip as reason:
      asked.skipped[tag] = str(reason)
      continue
    asking.rng.shuffle(rows)  # So that neither an id nor a row's place tells the answer.
    asked.rows += [{"id": f"{name}/{tag}/{number}", **row} for number, row in enumerate(rows)]
  return asked


def _row(name: str, tag: str, question: Question) -> dict[str, Any]:
  (image := question.image.copy()).thumbnail((LONGEST_SIDE, LONGEST_SIDE))
  image.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
  content = file.getvalue()
  return {
    "question": question.text,
    "choices": question.choices,
    "correct_answer": question.right,
    "image": {"bytes": content, "path": f"{hashlib.sha256(content).hexdigest()}.jpg"},
    "tag": tag,
    "episode": name,
  }
