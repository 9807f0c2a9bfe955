import json
from unittest import mock

import numpy as np
import pytest

from rl4reason import AdaBack
from tests import guided

BITS = " ".join("1" * 16) + " 1"  # All but the last of its 33 characters may be shown.


def test_an_interval_follows_the_published_rule():
  guide, found = AdaBack(), []
  for share, reward in [(0.6, 0.25), (0.8, 0.75), (0.3, 0.5), (0.1, 0)]:
    guide.record([(0, share, reward)])
    found.append(guide.get_state()["intervals"]["0"])
  assert found == [(0.6, 0.98), (0, 0.8), (0, 0.3), (0.1, 0.3)]


def test_the_average_interval_moves_once_a_batch():
  guide = AdaBack()
  guide.record([(0, 0.6, 0), (1, 0.4, 1)])
  assert guide.metrics([]) == pytest.approx({"low": 0.06, "high": 0.922})


@pytest.mark.parametrize(("share", "units"), [(0.98, 31), (0.9, 28)])
def test_a_share_of_32_units(share, units):
  proposal = guided.proposal("1" * 30 + " 1")
  with mock.patch.object(proposal.rng, "uniform", return_value=share):
    assert AdaBack().propose([proposal], None, 0)[0].revealed() == [units] * 8


def test_recovery_lets_the_top_rise_as_far_as_the_limit():
  guide = AdaBack(recovery=0.3)
  tops = []
  for reward in (1, 0, 0, 0):
    guide.record([(0, 0.2, reward)])
    tops.append(guide.get_state()["intervals"]["0"][1])
  assert tops == pytest.approx([0.2, 0.5, 0.8, 0.98])


def shares(guide, index):
  proposals = [guided.proposal(BITS, slot=i, index=index, seed=i) for i in range(100)]
  return np.array([p.revealed()[0] for p in guide.propose(proposals, None, 0)]) / 33


def test_a_new_example_draws_from_the_average_and_a_known_one_from_its_own():
  guide, restored = AdaBack(averaging=1.0), AdaBack()
  guide.record([(0, 0.8, 0)])
  guide.record([(1, 0.3, 1)])
  restored.set_state(json.loads(json.dumps(guide.get_state())))
  assert shares(restored, 0).min() > 0.75
  assert 0.2 < shares(restored, 2).max() <= 0.3


def test_an_unaided_draw_is_recorded_like_any_other():
  guide = AdaBack(unaided_share=0.5)
  guide.record([(0, 0.8, 0)])
  assert 0.3 < np.mean(shares(guide, 0) == 0) < 0.7
  guide.unaided_share = 1.0
  (proposal,) = guide.propose([guided.proposal(BITS)], None, 0)
  guide.observe([guided.outcome(proposal, 8)], None)
  assert guide.get_state()["intervals"]["0"] == (0, 0)


@pytest.mark.parametrize(("right", "succeeds"), [(3, False), (4, True)])
def test_the_format_reward_counts_towards_the_threshold(right, succeeds):
  guide = AdaBack(threshold=0.6)
  (proposal,) = guide.propose([guided.proposal(BITS)], None, 0)
  guide.observe([guided.outcome(proposal, right, form=0.1)], None)
  assert (guide.get_state()["intervals"]["0"][0] == 0) == succeeds
