"""The chance that a solution is right, by a logistic model of its agreement and its faults.

`make bench-consistency` fits the weights, on every third question of GSM8K's test set.
"""

import math
from collections.abc import Mapping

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


def credibility(signs: Mapping[str, float]) -> float:
  """Returns the chance that a solution is right. Each of `signs` lies between 0 and 1."""
  weights = WEIGHTS | {"refuted": _REFUTED}
  logit = weights["bias"] + sum(weights.get(name, 0) * x for name, x in signs.items())
  return 1 / (1 + math.exp(-logit))


def checked_vote(signs: Mapping[str, float], voters: int) -> float:
  """Returns a solution's vote. Credibility adds under one vote in all, so it only breaks ties."""
  return 1 + credibility(signs) / voters
