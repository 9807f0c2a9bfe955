import random

import numpy as np
import pytest

from rl4reason import Bread
from rl4reason.learner.objectives import advantages
from rl4reason.methods.bread import episode_sizes, hint_lengths
from tests import guided


def search(guide, *all_counts):
  """Runs a batch in which prompt i has all_counts[i][m] of 8 right with m episodes."""
  proposals = [guided.proposal(guided.lines(10), slot=i) for i in range(len(all_counts))]
  tried, rounds = [[] for _ in all_counts], 0
  while proposals:
    outcomes = [guided.outcome(p, all_counts[p.slot][episodes(p)], form=0.1) for p in proposals]
    for outcome in outcomes:
      tried[outcome.proposal.slot].append(outcome)
    proposals, rounds = guide.observe(outcomes, guided.characters()), rounds + 1
  probes = [[episodes(outcome.proposal) for outcome in outcomes[1:]] for outcomes in tried]
  return probes, list(map(guide.choose, tried)), rounds


def episodes(proposal):
  return proposal.revealed()[0] // 2


def test_sentences_are_merged_evenly():
  assert episode_sizes(23, 10) == [3, 3, 3, 2, 2, 2, 2, 2, 2, 2]
  assert episode_sizes(4, 10) == [1, 1, 1, 1]
  trace = guided.trace("Pay 1.5. Go.\n\n" * 11 + "So \\boxed{42}.")
  lengths = hint_lengths(trace, 10)
  assert guided.text(trace.hint(lengths[4])) == "Pay 1.5. Go.\n\n" * 6 + "Pay 1.5. "
  assert guided.text(trace.hint(lengths[9])).endswith("Go.\n\nSo ")


def test_a_trace_of_one_sentence_is_cut_between_words():
  trace = guided.trace("10 + 20 + 5 + 7")
  hints = [guided.text(trace.hint(length)) for length in hint_lengths(trace, 3)]
  assert hints == ["10 + 20", "10 + 20 + 5", "10 + 20 + 5 + "]


COUNTS = [
  [0, 0, 0, 0, 0, 0, 2, 5, 8, 8, 8],
  [0, 0, 0, 1, 2, 4, 6, 8, 8, 8, 8],
  [0, 0, 0, 0, 0, 0, 0, 8, 8, 8, 8],
  [0] * 11,
  [1] + [8] * 10,
]


@pytest.mark.parametrize("placement", ["question", "answer"])
@pytest.mark.parametrize(("mode", "second"), [("first_mixed", [5]), ("shortest", [5, 2, 3])])
def test_a_batch_is_searched_together(placement, mode, second):
  guide = Bread(search=mode, placement=placement)
  probes, chosen, rounds = search(guide, *COUNTS)
  assert probes == [[5, 8, 6], second, [5, 8, 6, 7], [5, 8, 9, 10], []]
  assert [episodes(outcome.proposal) for outcome in chosen] == [6, second[-1], 7, 0, 0]
  assert rounds == 5
  assert guide.metrics(chosen) == {"anchored": 2, "too_easy": 1, "unsolved": 1}
  proposal = chosen[0].proposal
  assert (proposal.question, guided.text(proposal.prefixes[0])) == {
    "question": ("Q?\n\nHint: x\nx\nx\nx\nx\nx", ""),
    "answer": ("Q?", "x\n" * 6),
  }[placement]


@pytest.mark.parametrize("mode", ["first_mixed", "shortest"])
def test_the_search_ends_whatever_the_counts(mode):
  rng = random.Random(0)
  counts = [[0, *rng.choices([0, 0, 3, 8], k=10)] for _ in range(50)]
  probes, chosen, rounds = search(Bread(search=mode), *counts)
  assert rounds == 5
  for count, tried, outcome in zip(counts, probes, chosen, strict=True):
    assert episodes(outcome.proposal) == min((m for m in tried if count[m]), default=0)


def test_the_advantages_of_an_anchored_group():
  found = advantages(np.array([1.0, 1, 0, 0, 0, 0, 0, 0]), "standardised")
  assert found == pytest.approx([1.620182] * 2 + [-0.540061] * 6, abs=1e-6)


def test_hints_turn_rare_successes_into_mixed_groups():
  """Each of ten steps is right half of the time."""
  rng = np.random.default_rng(0)
  counts = rng.binomial(8, 0.5 ** np.arange(10, -1, -1), (200_000, 11))
  assert np.mean(counts[:, 0] > 0) == pytest.approx(0.007786, abs=1e-3)
  assert np.mean(counts[:, 8] % 8 > 0) == pytest.approx(0.899872, abs=3e-3)
  guide = Bread()
  assert guide.metrics(search(guide, *counts[:100])[1])["anchored"] > 90
