"""How far a question's solutions agree. Each is compared with the others, never with itself."""

import collections
import itertools
import math
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rl4reason.consistency.steps import Solution

Classes = Sequence[Hashable | None]  # Each solution's answer, up to equivalence. None abstains.


class Agreement(NamedTuple):
  """How much of one solution the others share, each from 0 to 1."""

  atomic: float  # Of statements,
  logical: float  # of transitions,
  whole: float  # and of derivations.
  support: list[float]  # For each step, the share of the others that state the same.

  @property
  def structure(self) -> float:
    return (self.atomic + self.logical + self.whole) / 3


def agreements(solutions: Sequence[Solution]) -> list[Agreement]:
  """Returns each solution's agreement with the others."""
  others = max(1, len(solutions) - 1)
  statements = [{step.statement for step in x.steps} - {None} for x in solutions]
  edges = [{(used, step.statement) for step in x.steps for used in step.inputs} for x in solutions]
  graphs = [{mark for step in x.steps for mark in step.derivations} for x in solutions]
  counts = collections.Counter[object](itertools.chain(*statements, *edges))

  def support(items: set) -> float:
    return statistics.fmean((counts[item] - 1) / others for item in items) if items else 0.0

  return [
    Agreement(
      support(statements[i]),
      support(edges[i]),
      sum(len(own & x) / len(own | x) for j, x in enumerate(graphs) if j != i and own) / others,
      [support({step.statement} - {None}) for step in solutions[i].steps],
    )
    for i, own in enumerate(graphs)
  ]


def answer_agreement(classes: Classes) -> list[float]:
  """Returns, for each solution, the share of the others that have its answer."""
  counts = collections.Counter(classes)
  return [0.0 if x is None else (counts[x] - 1) / max(1, len(classes) - 1) for x in classes]


def entropy(classes: Classes) -> float:
  """Returns the entropy of the answers in nats. Each abstention is a class of its own."""
  counts = [*collections.Counter(x for x in classes if x is not None).values()]
  shares = [count / len(classes) for count in counts + [1] * classes.count(None)]
  return sum(share * math.log(1 / share) for share in shares)


def overall(classes: Classes, found: Sequence[Agreement]) -> float:
  """Returns the mean of the answers' certainty and the steps' agreement, from 0 to 1."""
  if len(classes) < 2:
    return 0.0
  certainty = 1 - entropy(classes) / math.log(len(classes))
  return (certainty + statistics.fmean(x.structure for x in found)) / 2
