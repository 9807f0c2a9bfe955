"""The phases of a manipulation: Robo2VLM's state machine, on a signal without false grasps."""

import itertools
from typing import NamedTuple

import numpy as np

from rl4reason.robo2vlm.episode import Episode

PHASES = ("pre_grasp", "immobilization", "contact", "detach", "post_grasp")
LOW, HIGH = 0.2, 0.9  # Of the episode's own range.
_GRIP, _SLACK = 0.7, 0.1  # Of that range: where fingers may touch, and how far a grip may ease.
_LEAST_RANGE, _NOISE = 0.1, 0.03  # Of the gripper's stroke.


class Span(NamedTuple):
  """A run of consecutive steps in one phase. Both ends are included."""

  phase: str
  first: int
  last: int


def spans_of(episode: Episode) -> list[Span]:
  """Divides an episode into phases, from the gripper's closure and any force signal."""
  closure = episode.closure
  idle = _shut_at_rest(closure)
  idle[: first_motion(episode)] = True
  if idle.all() or not moves(closure[~idle]):
    return [Span(PHASES[0], 0, len(closure) - 1)]
  x = scaled(np.where(idle, closure[~idle].min(), closure))
  x = _without_slack(x)
  if episode.force is not None:
    x = _until_felt(x, episode.force)
  spans, first = [], 0
  for phase, steps in itertools.groupby(_phases(x)):
    spans.append(Span(phase, first, (first := first + len(list(steps))) - 1))
  return spans


def is_clear(closure: np.ndarray, phase: str) -> np.ndarray:
  """Returns a mask [T] of the steps at which an image would leave no doubt about this phase.

  An approach or a retreat is clear while the fingers are still. A closing or a release is clear
  while they are too far apart to touch the object.
  """
  x = scaled(closure)
  if phase in ("immobilization", "detach"):
    return x <= _GRIP
  return (np.abs(np.diff(x, prepend=x[0])) <= _NOISE) | (phase == "contact")


def moves(closure: np.ndarray) -> bool:
  """Returns whether the gripper really moves, since scaling would turn its jitter into grasps."""
  return bool(np.ptp(closure) >= _LEAST_RANGE)


def scaled(closure: np.ndarray) -> np.ndarray:
  """Rescales the gripper's closure [T] to run from 0 to 1."""
  return (closure - closure.min()) / (np.ptp(closure) + 1e-6)


def first_motion(episode: Episode) -> int:
  """Returns the step at which the arm first moves, or 0 if it never does or is not recorded."""
  pose = episode.joints if episode.position is None else episode.position
  if pose is None:
    return 0
  away = np.linalg.norm(pose - pose[0], axis=1)
  return int(np.argmax(away > _NOISE * away.max()))


def _phases(x: np.ndarray) -> list[str]:
  approach, closing, contact, detach, after = PHASES
  phases = [approach]
  for before, now in itertools.pairwise(x):
    closes, opens, phase = now > before, now < before, phases[-1]
    if phase in (approach, after) and now > LOW and closes:
      phase = closing
    elif phase == closing:
      phase = contact if now >= HIGH else approach if now <= LOW and opens else phase
    elif phase == contact and now < HIGH and opens:
      phase = detach
    elif phase == detach:
      phase = after if now <= LOW else contact if now >= HIGH and closes else phase
    phases.append(phase)
  return phases


def _without_slack(x: np.ndarray) -> np.ndarray:
  """Returns the closure [T] with each grip's small dips raised to the level of contact.

  Fingers spring back a little after they strike an object, which would otherwise read as a release.
  """
  x, grips = x.copy(), np.flatnonzero(np.diff(x > _GRIP, prepend=False, append=False))
  for start, end in grips.reshape(-1, 2):
    if (x[start:end] >= HIGH).any():
      grip = x[start + np.argmax(x[start:end] >= HIGH) : end]
      level = np.median(grip)
      firm = np.flatnonzero(grip >= (HIGH if level >= HIGH else level - _SLACK))
      held = grip if end == len(x) else grip[: firm[-1] + 1]
      held[:] = np.maximum(held, HIGH)
  return x


def _shut_at_rest(closure: np.ndarray) -> np.ndarray:
  """Returns a mask [T] of the steps at which the gripper is shut without holding anything.

  This applies only to a gripper that starts the episode shut. The mask also covers its moves into
  and out of that resting position.
  """
  idle = np.zeros(len(closure), bool)
  if closure[0] < 1 - _LEAST_RANGE:
    return idle
  idle = closure > closure[0] - _NOISE
  for values, marks in ((closure, idle), (closure[::-1], idle[::-1])):
    for edge in np.flatnonzero(marks[:-1] & ~marks[1:]):
      rest = values[edge:]
      turns = rest > np.minimum.accumulate(rest) + _NOISE
      marks[edge : edge + rest[: np.argmax(turns) or None].argmin()] = True
  return idle


def _until_felt(x: np.ndarray, force: np.ndarray) -> np.ndarray:
  """Holds each closing below contact until the force departs from that of the open gripper."""
  change = np.linalg.norm(force - np.median(force[x <= LOW], axis=0), axis=1)
  if not change.any():  # The column is a placeholder.
    return x
  felt, x = change > 4 * np.median(change[x <= LOW]) + 0.1 * change.max(), x.copy()
  touched = False
  for step, value in enumerate(x):
    touched = value > LOW and (touched or felt[step])
    x[step] = value if touched else min(value, HIGH - 1e-3)
  return x
