"""Averages the predictions of several of a search's scripts, chosen on their validation rows.

The choice is Caruana et al.'s (2004): add, again and again, the script that most improves the
average. It is repeated on random halves of the scripts, which keeps it from fitting noise.
"""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rl4reason.ml_master.tables import InvalidTable

_MOST_CANDIDATES, _MOST_MEMBERS, _BAGS, _ROUNDS = 24, 8, 6, 6

_SCRIPT = '''\
"""Runs several scripts, and {combines} their submissions."""

import pandas as pd

TARGETS = {targets!r}
# Each script, with its weight.
MEMBERS = [
{members}]

submissions = []
for weight, script in MEMBERS:
    exec(script, {{"__name__": "__main__"}})
    table = pd.read_csv("submission/submission.csv", dtype=str, keep_default_na=False)
    keys = [name for name in table if name not in TARGETS]
    submissions += [table.sort_values(keys, kind="stable") if keys else table] * weight

result = submissions[0].copy()
for target in TARGETS:
    columns = pd.DataFrame({{n: x[target].to_numpy() for n, x in enumerate(submissions)}})
    result[target] = columns.{reduce}.to_numpy()
result.sort_index().to_csv("submission/submission.csv", index=False)
'''


def choose(
  predictions: Mapping[int, np.ndarray], loss: Callable[[np.ndarray], float]
) -> tuple[dict[int, int], float]:
  """Chooses an ensemble.

  Args:
    predictions: each node's numbers or labels for the validation rows, as [rows, targets].
    loss: the validation loss of such predictions, where lower is better.

  Returns:
    The whole-number weight of each member, and the ensemble's loss.
  """

  def loss_of(members: Sequence[int]) -> float:
    with contextlib.suppress(InvalidTable):
      return loss(combine([predictions[x] for x in members]))
    return np.inf

  distinct = {x.tobytes(): node for node, x in reversed(list(predictions.items()))}.values()
  candidates = sorted(distinct, key=lambda node: (loss_of([node]), node))[:_MOST_CANDIDATES]
  rng, counts = np.random.default_rng(0), collections.Counter[int]()
  for _ in range(_BAGS):
    bag = sorted(rng.permutation(candidates)[: max(3, len(candidates) // 2)].tolist())
    members: list[int] = []
    for _ in range(_ROUNDS):
      members.append(min(bag, key=lambda node: loss_of([*members, node])))
    counts.update(members)
  weights = dict(counts.most_common(_MOST_MEMBERS))
  return weights, loss_of(list(collections.Counter(weights).elements()))


def combine(predictions: Sequence[np.ndarray]) -> np.ndarray:
  """Returns the mean of numbers, or the most common of labels, with ties going to the first."""
  stacked = np.stack(predictions)
  if stacked.dtype.kind == "f":
    return stacked.mean(0)
  labels, codes = np.unique(stacked, return_inverse=True)
  codes = codes.reshape(stacked.shape)
  votes = np.stack([(codes == x).sum(0) for x in codes])
  return labels[np.where(votes == votes.max(0), codes, len(labels)).min(0)]


def script(members: Sequence[tuple[int, str]], targets: Sequence[str], *, are_labels: bool) -> str:
  """Returns one script that runs the members, given as (weight, code), and combines them."""
  listed = ""
  for weight, code in members:
    lines = "".join(f"        {line!r}\n" for line in code.splitlines(keepends=True))
    listed += f"    (\n        {weight},\n{lines}    ),\n"
  return _SCRIPT.format(
    combines="takes a vote on" if are_labels else "averages",
    targets=list(targets),
    members=listed,
    reduce="mode(axis=1)[0]" if are_labels else "astype(float).mean(axis=1)",
  )
