"""The families of questions that need only phases and images."""

import itertools
from collections.abc import Iterator, Sequence

from PIL import Image

from rl4reason.robo2vlm import pictures
from rl4reason.robo2vlm.asking import Asking, Question, Skip
from rl4reason.robo2vlm.phases import PHASES, moves, scaled

_DOING = dict(
  zip(
    PHASES,
    ("Approaching {}", "Closing on {}", "Holding {}", "Releasing {}", "Moving away from {}"),
    strict=True,
  )
)
_OPEN, _CLOSED = 0.2, 0.8  # Between these, either answer could be defended.
_ENDING = 0.1  # The share of an episode's last steps in which its task counts as done.


def gripper_open(asking: Asking) -> Iterator[Question]:
  """Asks whether the gripper is open, at steps when it is clearly open or clearly shut."""
  if not moves(asking.episode.closure):
    raise Skip("the gripper never moves")
  x, steps = scaled(asking.episode.closure), asking.steps()
  answers = {"Yes": [t for t in steps if x[t] <= _OPEN], "No": [t for t in steps if x[t] > _CLOSED]}
  for answer, step, choices in asking.balanced(answers):
    yield asking.question("Is the robot's gripper open?", asking.grid(step), answer, choices)


def stable_grasp(asking: Asking) -> Iterator[Question]:
  """Asks whether the grasp is stable, showing the wrist camera if there is one."""
  _need_grasp(asking)
  wrist = next((x for x in asking.episode.cameras if x.on_wrist), None)
  answers = {"Yes": asking.steps("contact"), "No": asking.steps("immobilization", "detach")}
  for answer, step, choices in asking.balanced(answers):
    image = asking.view(wrist, step) if wrist else asking.grid(step)
    yield asking.question(
      f"Is the robot's grasp of {asking.target} stable?", image, answer, choices
    )


def action_understanding(asking: Asking) -> Iterator[Question]:
  """Asks which phase of the manipulation an image shows."""
  _need_grasp(asking)
  answers = {text.format(asking.target): asking.steps(phase) for phase, text in _DOING.items()}
  for answer, step, choices in asking.balanced(answers):
    yield asking.question("What is the robot doing?", asking.grid(step), answer, choices)


def next_action(asking: Asking) -> Iterator[Question]:
  """Asks which phase comes next, without naming the present one, which would give it away."""
  _need_grasp(asking)
  answers: dict[str, list[int]] = {}
  for now, then in itertools.pairwise(asking.spans):
    answers.setdefault(_DOING[then.phase].format(asking.target), []).extend(asking.steps_of(now))
  for answer, step, choices in asking.balanced(answers):
    yield asking.question("Which phase comes after this one?", asking.grid(step), answer, choices)


def task_success(asking: Asking) -> Iterator[Question]:
  """Asks whether the task is done, at early and at late steps."""
  early, late = _before_and_after(asking)
  for answer, step, choices in asking.balanced({"Yes": late, "No": early}):
    yield asking.question(f"{asking.task} Is it done?", asking.grid(step), answer, choices)


def goal_configuration(asking: Asking) -> Iterator[Question]:
  """Asks which of five shuffled frames shows the finished task."""
  early, late = _before_and_after(asking)
  if len(early) < 4 or not late:
    raise Skip("it has too few frames")
  for goal in asking.spread(late, asking.count):
    image, numbers = _shuffled(asking, [goal, *asking.spread(early, 4)], across=3)
    choices = [f"Frame {number}" for number in numbers]
    yield asking.question(f"{asking.task} Which frame shows the goal?", image, choices[0], choices)


def temporal_sequence(asking: Asking) -> Iterator[Question]:
  """Tiles are shuffled. An order of phases would be the same in every episode."""
  if len(steps := asking.steps()) < 16:
    raise Skip("it has too few frames")
  for _ in range(asking.count):
    image, numbers = _shuffled(asking, asking.spread(steps, 8)[::2], across=2)
    true, *others = (", ".join(map(str, x)) for x in itertools.permutations(numbers))
    text = f"{asking.task} In which order were these frames taken?"
    yield asking.question(text, image, true, [true, *asking.rng.sample(others, 4)])


def _need_grasp(asking: Asking) -> None:
  if all(span.phase != "contact" for span in asking.spans):
    raise Skip("nothing is grasped")


def _before_and_after(asking: Asking) -> tuple[Sequence[int], Sequence[int]]:
  """Steps at which the task is surely not done yet, and steps at which it surely is."""
  if not asking.episode.success:
    unknown = asking.episode.success is None
    raise Skip("its outcome is unknown (see --assume-success)" if unknown else "the episode failed")
  length, steps = len(asking.episode.closure), asking.steps()
  grasps = [x for x in asking.spans if x.phase == "contact"]
  # An object that is still held may be at its goal already.
  undone = grasps[-1].first if grasps else length // 2
  done = max(asking.spans[-1].first, (1 - _ENDING) * length)
  return [t for t in steps if t < undone], [t for t in steps if t >= done]


def _shuffled(asking: Asking, steps: Sequence[int], across: int) -> tuple[Image.Image, list[int]]:
  """Returns the steps as numbered tiles in a random order, and the number of each step."""
  camera, order = asking.fixed_camera(), asking.rng.sample(steps, len(steps))
  captions = [str(number) for number in range(1, len(steps) + 1)]
  image = pictures.tiled([asking.view(camera, step) for step in order], captions, across)
  return image, [order.index(step) + 1 for step in steps]
