"""The chance that a solution is right, by a logistic model of its agreement and its faults.

`python -m benchmarks.consistency` fits the weights, on every third question of GSM8K's test set.
"""

import math
from collections.abc import Mapping

WEIGHTS = {
  "bias": -1.7,
  "answer_agreement": 4.9,
  "structure": 0.6,
  "unreadable": -1.1,
  "false_arithmetic": -0.5,
  "unused_result": -0.9,
  "ignored_givens": -1.4,
  "endless_fraction": -0.4,
  "fraction_on_the_way": -0.3,
  "not_positive": -0.7,
  "fractional_answer": -2.3,
}
_REFUTED = (
  -3.0
)  # A derivation or a proof with a false step. No data has those, so this is a choice.


def credibility(signs: Mapping[str, float]) -> float:
  """Each of `signs` lies between 0 and 1."""
  weights = WEIGHTS | {"refuted": _REFUTED}
  logit = weights["bias"] + sum(weights[name] * x for name, x in signs.items())
  return 1 / (1 + math.exp(-logit))
