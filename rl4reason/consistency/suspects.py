"""Decides whether a solution is likely to be flawed, and which of its steps to look at first.

A refuted step always comes first. Otherwise, for arithmetic, a logistic model says whether there is
a flaw, and a softmax over the steps says where. Both are fitted on the even rows of ProcessBench's
GSM8K part, of which half are flawed, by `python -m benchmarks.experiments.first_errors --fit`.
That also prints how often a nested cross-validation chooses each feature.

A logistic model gives the chance that a solution is right.
`make bench-consistency` fits its weights, on every third question of GSM8K's test set.
"""

import collections
import math
from collections.abc import Hashable, Mapping, Sequence

from rl4reason.consistency.steps import REFUTED, Solution

FLAW_WEIGHTS = {
  "bias": -0.5,
  "hedged": 2.3,
  "odd_count": 1.4,  # A fractional or negative answer, where the question or peers expect a count.
  "ignored_numeral": 1.1,
  "unused_result": 0.8,
  "has_peers": 0.2,
  "answer_agreement": -1.4,
}
PLACE_WEIGHTS = {
  "sets_up": 0.9,  # It uses no earlier result, so it is where the question is interpreted.
  "reuses_given": -0.6,
  "returns_a_given": 0.7,
  "untraced": 0.6,
  "is_equation": -1.0,
  "restates": -0.6,
  "first_unsupported": 0.4,  # The first value that under half of the other solutions have.
  "first_unmatched": 0.6,  # The first value that none of them has.
}
DOUBTS = ("hedged", "odd_count", "ignored_givens", "unused_result", "outvoted")
_FLAWED = 0.45  # The chance of a flaw from which a step is named.
_SUPPORTED = 0.5
_SLIPS = ("misquoted_given", "miscarried_result")

WEIGHTS = {
  "bias": -1.8,
  "answer_agreement": 5.0,
  "structure": 0.6,
  "unreadable": -0.6,
  "false_arithmetic": -1.1,
  "unused_result": -1.7,
  "untraced_number": -1.9,
  "ignored_givens": -2.1,
}
# For a step that sympy or the checker refutes. No stored solutions have those, so it is a choice.
_REFUTED = -3.0


def value_support(solutions: Sequence[Solution]) -> list[list[float]]:
  """Returns, for each step of each solution, the share of the others in which its value occurs."""
  counts = collections.Counter[Hashable](x for solution in solutions for x in solution.values)
  others = max(1, len(solutions) - 1)
  return [
    [1.0 if step.value is None else (counts[step.value] - 1) / others for step in solution.steps]
    for solution in solutions
  ]


def cues_of(solution: Solution, support: Sequence[float] | None) -> list[dict[str, float]]:
  """Returns the signs that each step is the first wrong one. Without peers, `support` is None."""
  cues, seen = [], set[str]()
  for number, step in enumerate(solution.steps):
    share = 1.0 if support is None else support[number]
    events = set[str](step.faults)
    events |= {"first_unsupported"} if share < _SUPPORTED else set()
    events |= {"first_unmatched"} if share == 0 else set()
    # A doubt that recurs is mostly an echo of its first occurrence.
    cues.append(step.cues | dict.fromkeys(events - seen, 1.0))
    seen |= events
  return cues


def chance_of_a_flaw(signs: Mapping[str, float]) -> float:
  """Returns the chance that a solution with these signs, and no refuted step, has a wrong step."""
  return 1 / (1 + math.exp(-_weighted(FLAW_WEIGHTS, flaw_features(signs))))


def flaw_features(signs: Mapping[str, float]) -> dict[str, float]:
  """Returns the inputs of the logistic model."""
  return {"bias": 1.0, "has_peers": "answer_agreement" in signs, **signs}


def first_refuted(solution: Solution) -> int | None:
  """Returns the first step that is certainly false, or that the checker rejects."""
  return _first_with(solution, REFUTED)


def first_in_arithmetic(
  solution: Solution, signs: Mapping[str, float], cues: Sequence[Mapping[str, float]]
) -> int | None:
  """Returns the step of an arithmetic solution to look at first, or None if it seems sound."""
  if (certain := first_refuted(solution)) is not None:
    return certain
  if (slip := _first_with(solution, _SLIPS)) is not None:
    return slip
  is_flawed = chance_of_a_flaw(signs) >= _FLAWED or signs.get("outvoted", 0) > _SUPPORTED
  if not solution.steps or not is_flawed:
    # A number from nowhere is harmless if the solution still uses all that it was given.
    return _first_with(solution, ["unfounded_number"]) if signs.get("ignored_givens") else None
  # The steps of a paragraph share one idea, so their odds are added up before one is chosen.
  odds = [math.exp(_weighted(PLACE_WEIGHTS, x)) for x in cues]
  totals = collections.defaultdict[int, float](float)
  for step, x in zip(solution.steps, odds, strict=True):
    totals[step.paragraph] += x
  return max(range(len(odds)), key=lambda n: (totals[solution.steps[n].paragraph], odds[n]))


def _first_with(solution: Solution, faults: Sequence[str]) -> int | None:
  return next((n for n, x in enumerate(solution.steps) if set(x.faults) & set(faults)), None)


def _weighted(weights: Mapping[str, float], values: Mapping[str, float]) -> float:
  return sum(weight * values.get(name, 0) for name, weight in weights.items())


def credibility(signs: Mapping[str, float]) -> float:
  """Returns the chance that a solution is right. Each of `signs` lies between 0 and 1."""
  weights = WEIGHTS | {"refuted": _REFUTED}
  logit = weights["bias"] + sum(weights.get(name, 0) * x for name, x in signs.items())
  return 1 / (1 + math.exp(-logit))


def checked_vote(signs: Mapping[str, float], voters: int) -> float:
  """Returns a solution's vote. Credibility adds under one vote in all, so it only breaks ties."""
  return 1 + credibility(signs) / voters
