"""Chooses the groups and the problems of one run that the report's page shows.

A run may hold gigabytes of rollouts, so the page gets an even sample of bounded size.
"""

import dataclasses
import json
from typing import Any

import numpy as np

from rl4reason.evaluation.reporting.runs import Rows, Run
from rl4reason.evaluation.stored_rollouts import StoredGroups, read_attempts

_MOST_STEPS, _FEWEST_STEPS = 50, 3
_MOST_GROUPS, _MOST_ROLLOUTS, _MOST_PROBLEMS = 8, 16, 30
_LONGEST_TEXT = 3000


@dataclasses.dataclass(frozen=True)
class Listing:
  """The first few rows of a list, and the length of all of it."""

  rows: Rows
  total: int


def sample_steps(run: Run, characters: int) -> Listing:
  """Returns evenly spaced steps with a few groups each, whose text totals about `characters`."""
  stored = StoredGroups(run.workdir)
  if not stored.steps:
    return Listing([], 0)
  largest = max(len(json.dumps(_step(stored, stored.steps[i], _MOST_GROUPS))) for i in (0, -1))
  groups = max(1, min(_MOST_GROUPS, _MOST_GROUPS * characters // (_FEWEST_STEPS * largest)))
  count = min(len(stored.steps), _MOST_STEPS, max(_FEWEST_STEPS, characters // largest))
  places = np.linspace(0, len(stored.steps) - 1, count).round().astype(int)
  return Listing([_step(stored, stored.steps[i], groups) for i in places], len(stored.steps))


def never_solved_in_training(run: Run) -> tuple[Listing, int]:
  """Returns the training problems that no response got right without a hint.

  The second result is the number of problems that were drawn and graded as right or wrong.
  """
  problems = [x for x in read_attempts(run.workdir.path) if x["solved"] is not None]
  unsolved = [problem for problem in problems if not problem["unaided_solved"]]
  unsolved.sort(key=lambda problem: (bool(problem["solved"]), -problem["attempts"]))
  shown = [
    {"Question": x["question"], "Problem": x["problem_id"], "Attempts": x["attempts"]}
    | {"Unaided": x["unaided_attempts"], "Solved with a hint": x["solved"]}
    for x in unsolved
  ]
  return _listing(shown), len(problems)


def held_out_changes(run: Run) -> dict[str, Listing]:
  """Returns the held-out problems that were gained, lost and never solved, by a title for each.

  Gains and losses are from the first evaluation to the last. A run without the verdicts of two
  evaluations gets a few samples instead.
  """
  steps = [row["step"] for row in run.evaluations if row["accuracy"] is not None]
  steps = [step for step in steps if run.workdir.held_out_at(step).exists()]
  if len(steps) < 2:
    samples = run.evaluations[-1].get("samples", []) if run.evaluations else []
    names = ("question", "answer", "response", "reward")
    rows = [{name.capitalize(): sample.get(name) for name in names} for sample in samples]
    return {"Held out, samples of the last evaluation": _listing(rows)} if rows else {}
  ever = {x["problem_id"] for step in steps for x in run.held_out(step) if _is_right(x)}
  first = {row["problem_id"]: row for row in run.held_out(steps[0])}
  lists: dict[str, Rows] = {"gained": [], "lost": [], "never solved": []}
  for after in run.held_out(steps[-1]):
    if (before := first.get(after["problem_id"])) is None:
      continue
    shown = {name.capitalize(): after[name] for name in ("question", "answer")}
    shown |= {f"At step {steps[i]}": x["responses"][0] for i, x in ((0, before), (-1, after))}
    if _is_right(after) != _is_right(before):
      lists["gained" if _is_right(after) else "lost"].append(shown)
    elif after["problem_id"] not in ever:
      lists["never solved"].append(shown)
  return {f"Held out, {title}": _listing(rows) for title, rows in lists.items()}


def _shortened(value: Any) -> Any:
  """Returns JSON data in which each long text keeps only its start and its end."""
  if isinstance(value, dict):
    return {name: _shortened(item) for name, item in value.items()}
  if isinstance(value, list):
    return list(map(_shortened, value))
  if not isinstance(value, str) or len(value) <= _LONGEST_TEXT:
    return value
  half = _LONGEST_TEXT // 2
  return f"{value[:half]}\n[{len(value) - 2 * half:,} characters left out]\n{value[-half:]}"


def _step(stored: StoredGroups, step: int, most: int) -> dict[str, Any]:
  """Returns a step's first groups, each with its rollouts from the highest reward to the lowest."""
  groups, shown = stored.at(step), []
  for group in groups[:most]:
    rollouts = sorted(group["rollouts"], key=lambda row: -(row["reward"] or 0))
    places = np.linspace(0, len(rollouts) - 1, min(len(rollouts), _MOST_ROLLOUTS)).round()
    summary = {"size": len(rollouts), "reward": _mean_reward(rollouts)}
    shown.append(_shortened(group | summary | {"rollouts": [rollouts[int(i)] for i in places]}))
  reward = _mean_reward([row for group in groups for row in group["rollouts"]])
  return {"step": step, "groups": shown, "size": len(groups), "reward": reward}


def _mean_reward(rollouts: Rows) -> float | None:
  rewards = [row["reward"] for row in rollouts if row["reward"] is not None and row["tokens"] != 0]
  return sum(rewards) / len(rewards) if rewards else None


def _is_right(row: dict[str, Any]) -> bool:
  return row["scores"]["correct"][0]


def _listing(rows: Rows) -> Listing:
  return Listing(_shortened(rows[:_MOST_PROBLEMS]), len(rows))
