import itertools
import math

import numpy as np
import pytest

from rl4reason.evaluation import estimators
from rl4reason.evaluation.estimators import majority_at_k, pass_at_k


@pytest.mark.parametrize(
  ("n", "c", "k", "expected"),
  [
    (10, 3, 1, 0.3),
    (10, 3, 2, 0.533333),
    (10, 3, 5, 0.916667),
    (10, 3, 8, 1),
    (256, 1, 128, 0.5),
    (1024, 3, 256, 0.578538),
    (4, 0, 4, 0),
  ],
)
def test_worked_values(n, c, k, expected):
  assert pass_at_k(n, c)[k - 1] == pytest.approx(expected, abs=1e-6)


def test_pass_at_k_is_unbiased():
  n, p = 12, 0.2
  mean = sum(math.comb(n, c) * p**c * (1 - p) ** (n - c) * pass_at_k(n, c) for c in range(n + 1))
  np.testing.assert_allclose(mean, 1 - (1 - p) ** np.arange(1, n + 1))


@pytest.mark.parametrize(("n", "slack"), [(6, 1e-12), (14, 0.05)])
def test_majority_matches_a_count_over_every_subset(n, slack):
  def won(votes):
    counts = {vote: votes.count(vote) for vote in votes if vote != estimators.NO_ANSWER}
    leaders = [vote for vote, count in counts.items() if count == max(counts.values())]
    return leaders.count(estimators.RIGHT) / max(len(leaders), 1)

  rng = np.random.default_rng(0)
  for kinds, k in itertools.product((2, 3, 5), (1, 2, n // 2, n)):
    votes = rng.integers(0, kinds, n)
    expected = np.mean(list(map(won, itertools.combinations(votes, k))))
    assert majority_at_k(votes, k) == pytest.approx(expected, abs=slack)


def test_entropy():
  assert estimators.answer_entropy(np.array([0, 0, 2, 3])) == pytest.approx(1.5 * math.log(2))


def test_intervals_have_the_binomial_width_and_repeats_do_not_narrow_them():
  figures, keys = (np.arange(400) % 2)[:, None], list(map(str, range(400)))
  once = estimators.bootstrap(figures, keys, 0)
  assert once.std() == pytest.approx(0.5 / 20, rel=0.1)
  np.testing.assert_allclose(estimators.bootstrap(np.tile(figures, (8, 1)), keys * 8, 0), once)
