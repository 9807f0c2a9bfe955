"""The advantages of MaxRL (arXiv:2602.02710) and of pass@k training (arXiv:2508.10751)."""

import itertools

import numpy as np
import pytest

import rl4reason
from rl4reason.learner.batch import make_batch
from rl4reason.learner.objectives import advantages
from tests import tiny


def batch_advantages(name, rewards, **changes):
  groups, _ = tiny.ragged_groups(count=1, rows=len(rewards))
  objective = rl4reason.Objective.named(name, **changes)
  batch = make_batch(tiny.scored(groups, [np.array(rewards, float)]), objective, None, None)
  return [float(x.advantages[0]) if len(x.advantages) else 0 for x in batch.sequences]


def test_maxrl_divides_by_the_mean():
  assert batch_advantages("maxrl", [1, 0, 0, 0]) == [3, -1, -1, -1]
  assert batch_advantages("maxrl", [1, 1, 1, 0]) == pytest.approx([1 / 3, 1 / 3, 1 / 3, -1])
  assert not any(batch_advantages("maxrl", [0, 0, 0, 0]))
  with pytest.raises(rl4reason.UserError, match="no reward may be below 0"):
    batch_advantages("maxrl", [1, -1, 0, 0])


def test_pass_at_k_by_hand():
  # Of the 6 pairs, 3 hold the right response, so the mean is 1/2 and so is the deviation. A wrong
  # response is in 3 pairs, of which one succeeds: (1/3 - 1/2) / (1/2).
  expected = [1, -1 / 3, -1 / 3, -1 / 3]
  assert batch_advantages("pass_at_k", [1, 0, 0, 0], k=2) == pytest.approx(expected)
  assert not any(batch_advantages("pass_at_k", [1, 1, 1, 0], k=2))  # Every pair succeeds.
  with pytest.raises(rl4reason.UserError, match="must be below the 4 samples"):
    rl4reason.Objective.named("pass_at_k").check_sampling(4, 8)


@pytest.mark.parametrize(("right", "k"), [(1, 1), (1, 4), (2, 3), (3, 4), (5, 2)])
def test_pass_at_k_is_the_mean_over_every_subset(right, k):
  rewards = 1.0 * (np.arange(8) < right)
  subsets = np.array(list(itertools.combinations(range(8), k)))
  best = rewards[subsets].max(1)
  standardised = (best - best.mean()) / best.std()
  expected = [standardised[(subsets == i).any(1)].mean() for i in range(8)]
  np.testing.assert_allclose(advantages(rewards, "pass_at_k", k=k), expected)
