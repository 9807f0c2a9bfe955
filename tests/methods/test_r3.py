import pytest

from rl4reason import ReverseCurriculum
from rl4reason.methods.r3 import start_lengths
from tests import guided


def hints(solution, **options):
  trace = guided.trace(solution, **options)
  return [guided.text(trace.hint(length)) for length in start_lengths(trace, 5)]


@pytest.mark.parametrize(
  ("steps", "revealed"),
  [
    (2, [0, 0, 1, 1, 1]),
    (3, [0, 1, 1, 2, 2]),
    (4, [0, 1, 2, 2, 3]),
    (6, [0, 1, 2, 4, 5]),
    (8, [0, 2, 3, 5, 6]),
  ],
)
def test_the_starts_are_whole_lines_without_the_last_break(steps, revealed):
  assert hints(guided.lines(steps)) == ["\n".join("x" * count) for count in revealed]


def test_one_line_is_cut_between_words_and_short_of_the_label():
  found = hints('It rains, so it is wet. So we say "yes". #### yes', answer="yes", question="yes?")
  assert found[:4] == ["", "It rains,", "It rains, so it", "It rains, so it is wet."]
  assert not any("yes" in hint for hint in found)


def test_a_trace_that_is_only_the_answer_gives_no_hint():
  assert hints("#### 42") == hints("42") == [""] * 5


def revealed(guide, step=0, **where):
  (proposal,) = guide.propose([guided.proposal(guided.lines(5), **where)], None, step)
  return guided.text(proposal.prefixes[0]).count("x")


def test_mixed_has_every_start_in_an_epoch_and_for_each_example():
  guide = ReverseCurriculum()
  assert sorted(revealed(guide, index=i) for i in range(5)) == [0, 1, 2, 3, 4]
  assert sorted(revealed(guide, index=3, visit=i) for i in range(2, 7)) == [0, 1, 2, 3, 4]


def test_staged_moves_back_from_the_answer():
  guide = ReverseCurriculum(order="staged", steps_per_start=2)
  assert [revealed(guide, step) for step in range(11)] == [4, 4, 3, 3, 2, 2, 1, 1, 0, 0, 0]
