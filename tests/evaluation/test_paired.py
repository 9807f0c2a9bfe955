import numpy as np
import pytest
from scipy import stats

from benchmarks.experiments.paired_test import simulated
from rl4reason.evaluation.estimators import interval_over_seeds, paired_difference


def rejected(trials, seeds, noise, gain=0.0, pairs_seeds=True):
  rng = np.random.default_rng(0)
  runs = (simulated(rng, seeds, noise, gain) for _ in range(trials))
  found = [paired_difference([a], [b], pairs_seeds=pairs_seeds) for a, b in runs]
  return np.mean([x.p_value < 0.05 for x in found])


@pytest.mark.parametrize(
  ("seeds", "seed_effect", "problem_effect", "pairs_seeds"),
  [(3, 0.5, 0, True), (3, 0.3, 1, True), (5, 0.5, 1, False), (1, 0, 1, True)],
)
def test_no_true_difference_is_rejected_about_one_time_in_twenty(
  seeds, seed_effect, problem_effect, pairs_seeds
):
  assert (
    0.025 < rejected(2000, seeds, (seed_effect, problem_effect), pairs_seeds=pairs_seeds) < 0.075
  )


def test_a_test_over_seeds_or_problems_alone_would_fail_that():
  rng = np.random.default_rng(0)
  by_seed = [simulated(rng, 3, (0.5, 0)) for _ in range(200)]
  by_problem = [simulated(rng, 10, (0, 1)) for _ in range(200)]
  for runs, axis in ((by_seed, 0), (by_problem, 1)):
    p_values = [stats.ttest_rel(a.mean(axis), b.mean(axis)).pvalue for a, b in runs]
    assert np.mean(np.less(p_values, 0.05)) > 0.15


def test_a_planted_difference_is_found():
  assert rejected(100, 5, (0.2, 0.5), gain=1.0) > 0.9


def test_one_seed_or_one_problem_gives_students_paired_test():
  a, b = np.random.default_rng(0).normal(size=(2, 30))
  expected = stats.ttest_rel(a, b)
  for shape in ((1, -1), (-1, 1)):
    found = paired_difference([a.reshape(shape)], [b.reshape(shape)], pairs_seeds=True)
    assert found.p_value == pytest.approx(expected.pvalue)
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval()))
  assert interval_over_seeds(a) == pytest.approx(
    tuple(stats.ttest_1samp(a, 0).confidence_interval())
  )


def test_a_few_equal_differences_prove_little():
  ones, zeros = np.ones((1, 3)), np.zeros((1, 3))
  assert paired_difference([ones], [zeros]).p_value == 0.25
  assert paired_difference([ones], [ones]).p_value == 1
  assert paired_difference([ones[:, :1]], [zeros[:, :1]]).p_value is None


def test_benchmarks_count_equally_whatever_their_size():
  ours = [np.ones((2, 4)), np.zeros((2, 400))]
  assert paired_difference(ours, [0 * x for x in ours]).difference == 0.5
