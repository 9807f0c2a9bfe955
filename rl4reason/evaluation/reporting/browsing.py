"""Chooses the groups and the problems of one run that the report's page shows.

A run may hold gigabytes of rollouts, so the page gets an even sample of bounded size.
"""

import dataclasses
import json
import math
from typing import Any, NamedTuple

import numpy as np

from rl4reason.evaluation.reporting.runs import Rows, Run
from rl4reason.evaluation.stored_rollouts import StoredGroups, read_attempts

_FEWEST_STEPS, _MOST_PROBLEMS = 3, 30
_LONGEST_TEXT = 3000


@dataclasses.dataclass(frozen=True)
class Listing:
  """The first few rows of a list, and the length of all of it."""

  rows: Rows
  total: int


class Groups(NamedTuple):
  """Stored groups with their rollouts, and whether any were left out."""

  groups: Rows
  is_thinned: bool


def stored_groups(run: Run, characters: int) -> Groups:
  """Returns a run's groups, or those of evenly spaced steps if they exceed `characters` in all."""
  stored = StoredGroups(run.workdir)
  if not stored.steps:
    return Groups([], False)

  def read(place: int) -> Rows:
    return _shortened(stored.at(stored.steps[place]))

  total = len(stored.steps)
  size = max(len(json.dumps(read(place))) for place in {0, total // 2, total - 1})
  count = min(total, max(_FEWEST_STEPS, characters // size))
  share, groups = min(1, characters / (count * size)), []
  for place in np.linspace(0, total - 1, count).round().astype(int):
    own = read(place)
    groups += own[: math.ceil(share * len(own))]
  return Groups(groups, count < total or share < 1)


def never_solved_in_training(run: Run) -> tuple[Listing, int]:
  """Returns the training problems that no response got right without a hint.

  The second result is the number of problems that were drawn and graded as right or wrong.
  """
  problems = [x for x in read_attempts(run.workdir.path) if x["solved"] is not None]
  unsolved = [problem for problem in problems if not problem["unaided_solved"]]
  unsolved.sort(key=lambda problem: (bool(problem["solved"]), -problem["attempts"]))
  has_hints = any(x["unaided_attempts"] < x["attempts"] for x in problems)
  shown = [
    {"Question": x["question"], "Problem": x["problem_id"], "Attempts": x["attempts"]}
    | ({"Unaided": x["unaided_attempts"], "Solved with a hint": x["solved"]} if has_hints else {})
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
  """Returns strict JSON data, in which each long text keeps only its start and its end."""
  if isinstance(value, dict):
    return {name: _shortened(item) for name, item in value.items()}
  if isinstance(value, list):
    return list(map(_shortened, value))
  if isinstance(value, float) and not math.isfinite(value):
    return None
  if not isinstance(value, str) or len(value) <= _LONGEST_TEXT:
    return value
  half = _LONGEST_TEXT // 2
  return f"{value[:half]}\n[{len(value) - 2 * half:,} characters left out]\n{value[-half:]}"


def _is_right(row: dict[str, Any]) -> bool:
  return row["scores"]["correct"][0]


def _listing(rows: Rows) -> Listing:
  return Listing(_shortened(rows[:_MOST_PROBLEMS]), len(rows))
