"""Frames as questions with chains of thought, and responses as plans."""

import dataclasses
import math
import os
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from rl4reason.data.example import Example
from rl4reason.data.files import read_rows
from rl4reason.drive_r1.actions import meta_action
from rl4reason.drive_r1.frames import STEP_SECONDS, STEPS, Frame, Notes
from rl4reason.runtime.errors import UserError
from rl4reason.runtime.settings import Probability

ASK = (
  "Plan the next 3 s as 6 points. Reason in <think></think>, ending with "
  '"Meta action: lateral, longitudinal", then give <trajectory>[(x,y),...]</trajectory>.'
)
HISTORY = "Past positions in metres, x right and y forward: "
STATUS = (". Speed in m/s: ", ". Acceleration in m/s2: ", ". Yaw rate in rad/s: ")
AREAS = ("Traffic knowledge: ", "Elements: ", "Traffic graph: ", "Targets: ", "Decision: ")

_NUMBER = r"\s*([-+]?\d{1,4}(?:\.\d{1,20})?)\s*"
_POINT = rf"\s*\({_NUMBER},{_NUMBER}\)\s*"
_POINTS = re.compile(rf"\s*\[{','.join([_POINT] * STEPS)}\]\s*", re.ASCII)
_NEAR, _MOST_NAMED = 30.0, 3


@dataclasses.dataclass(slots=True, kw_only=True)
class Wording:
  """What each frame's question tells, and which chain of thought its trace gets."""

  thoughts: Literal["mixed", "long", "short", "none"] = "mixed"
  # The plans.jsonl of a planner whose errors tell hard frames from easy. None: constant velocity.
  difficulty: str | os.PathLike[str] | None = None
  hidden_history: Probability = 0.0  # The share of questions that tell no history or status.

  def _examples(self, frames: Sequence[Frame], origin: str) -> list[Example]:
    lengths = self._by_difficulty(frames) if self.thoughts == "mixed" else None
    hidden = {x for x in frames if random.Random(x.token).random() < self.hidden_history}
    return [
      Example(
        ASK if frame in hidden else question(frame.history),
        written(frame.future),
        _solution(frame, length) if len(frame.future) == STEPS else None,
        images=frame.images,
        extra={"frame": frame, "thought": length},
        origin=f"{origin}, frame {frame.token}",
      )
      for frame, length in zip(frames, lengths or [self.thoughts] * len(frames), strict=True)
    ]

  def _by_difficulty(self, frames: Sequence[Frame]) -> list[str]:
    if self.difficulty is None:
      misses = [x.constant_velocity()[: len(x.future)] - x.future for x in frames]
      errors = [np.linalg.norm(x, axis=1).sum() / STEPS for x in misses]
    else:
      rows = [row for _, row in read_rows(Path(self.difficulty).expanduser())]
      known = {x.get("token"): x["l2"] for x in rows if isinstance(x.get("l2"), int | float)}
      if missing := [x.token for x in frames if x.token not in known]:
        raise UserError(
          f"{self.difficulty} has no l2 for the frame {missing[0]}. "
          "Give the plans.jsonl of a run whose data.eval holds these frames."
        )
      errors = [known[x.token] for x in frames]
    return ["long" if hard else "short" for hard in np.array(errors) > np.median(errors)]


def question(history: np.ndarray) -> str:
  """Writes the prompt, whose speed and steering use past positions only and so leak no future."""
  if not len(history):
    return ASK
  steps = np.diff([*history[-2:], (0, 0)], axis=0) / STEP_SECONDS
  speeds, status = np.linalg.norm(steps, axis=1), []
  if len(steps) > 1:
    # The heading of a car that hardly moves is noise.
    turn = np.angle(complex(*steps[1]) / complex(*steps[0])) if speeds.min() > 0.5 else 0
    status = [(speeds[1] - speeds[0]) / STEP_SECONDS, turn / STEP_SECONDS]
  told = "".join(x + _number(y) for x, y in zip(STATUS, [speeds[-1], *status], strict=False))
  return f"{HISTORY}{written(history)}{told}. {ASK}"


def written(points: np.ndarray) -> str:
  """Formats points [N, 2] as "[(x,y),(x,y),...]"."""
  return "[" + ",".join(f"({_number(x)},{_number(y)})" for x, y in points) + "]"


def plan_in(text: str) -> np.ndarray | None:
  """Returns the points [6, 2] of the last trajectory block, or None unless it has exactly six."""
  _, opened, rest = text.rpartition("<trajectory>")
  block, closed, _ = rest.partition("</trajectory>")
  match = _POINTS.fullmatch(block) if opened and closed and len(block) < 2000 else None
  return np.array(match.groups(), float).reshape(STEPS, 2) if match else None


def thought_in(text: str) -> str:
  """Returns the text before the trajectory, without its think tags."""
  return text.partition("<trajectory>")[0].replace("<think>", " ").replace("</think>", " ")


def is_well_formed(text: str) -> bool:
  """Returns whether the text is one thought, then one trajectory of six points, and no more."""
  tags = "<think>", "</think>", "<trajectory>", "</trajectory>"
  if plan_in(text) is None or any(text.count(tag) != 1 for tag in tags):
    return False
  thought, _, rest = text.strip().partition(tags[1])
  return (
    thought.startswith(tags[0]) and rest.lstrip().startswith(tags[2]) and rest.endswith(tags[3])
  )


def _number(x: float) -> str:
  return f"{round(float(x), 2) + 0.0:.2f}"


def _solution(frame: Frame, length: str) -> str:
  notes, action = frame.notes or _of_boxes(frame), str(meta_action(frame.history, frame.future))
  thought = {
    "long": "".join(f"{x}{y} " for x, y in zip(AREAS, notes, strict=False)) + AREAS[-1] + action,
    "short": f"{AREAS[1]}{notes.elements} {AREAS[-1]}{action}",
    "none": "",
  }[length]
  return f"<think>{thought}</think><trajectory>{written(frame.future)}</trajectory>"


def _of_boxes(frame: Frame) -> Notes:
  """Builds a chain of thought from the current positions of the road users ahead."""
  boxes, kinds = frame.agents(0)
  seen = [(x, y, kind) for (x, y), kind in zip(boxes[:, :2], kinds, strict=True) if kind != "other"]
  ahead = [x for x in seen if x[1] > 0 and math.hypot(*x[:2]) < _NEAR]
  nearest = sorted(ahead, key=lambda x: math.hypot(*x[:2]))[:_MOST_NAMED]
  counts = {kind: sum(x[2] == kind for x in ahead) for kind in ("vehicle", "pedestrian")}
  places = [
    f"A {kind} is {'in my way' if abs(x) < 2 else 'on my left' if x < 0 else 'on my right'}."
    for x, _, kind in nearest
  ]
  return Notes(
    "Give way to pedestrians." if counts["pedestrian"] else "Keep a safe distance.",
    " and ".join(f"{n} {kind}{'s' * (n != 1)}" for kind, n in counts.items()) + " ahead.",
    " ".join(dict.fromkeys(places)) or "Nothing is in my way.",
    ", ".join(f"{kind} at ({x:.0f},{y:.0f})" for x, y, kind in nearest) + "."
    if nearest
    else "None.",
  )
