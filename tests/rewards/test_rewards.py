import numpy as np
import pytest

from rl4reason import CorrectAnswer, Example, GroupReward, Response, UserError
from rl4reason.rewards.numbers import mentions_answer
from rl4reason.rewards.scoring import score_group

EXAMPLE = Example("What is 2 + 3?", "5", origin="sums.jsonl, line 7")


def response(text):
  return Response(text, np.zeros(1, int), "stop_token")


@pytest.mark.parametrize(
  ("text", "answer", "right"),
  [
    ("so 17 + 1 = 18.", "18", True),
    ("$1,200.00", "1200", True),
    ("1200", "$1,200", True),
    ("it is -3", "-3", True),
    ("a loss: -$3", "-3", True),
    ("about .5", "0.5", True),
    ("pages 5-3", "3", True),
    ("1,2,3", "3", True),
    ("it is -3", "3", False),
    ("18 or 19", "18", False),
    ("18.5", "18", False),
    ("118", "18", False),
    ("no idea", "0", False),
    ("no idea", "no idea", False),
    pytest.param("9" * 100_000, "9", False, id="huge"),
  ],
)
def test_the_last_number_is_compared_by_value(text, answer, right):
  assert CorrectAnswer("last-number")(Example("?", answer), response(text)) == right


@pytest.mark.parametrize(
  ("text", "right"),
  [("#### 5.0 apples", True), ("#### 4\n#### 5", True), ("5", False), ("5 ####", False)],
)
def test_a_marker_must_come_before_the_answer(text, right):
  assert CorrectAnswer("####")(EXAMPLE, response(text)) == right


def test_lenient_grading_takes_any_whole_number_in_the_text():
  assert mentions_answer(EXAMPLE, response("2 + 3 = 5, so 6")) == 1
  assert mentions_answer(EXAMPLE, response("15 or 5.5")) == 0


def test_terms_are_summed_and_correctness_is_kept_apart():
  def shaped(example, response):
    return {"correct": response.text == "5", "format": np.float32(1)}

  scores = score_group(shaped, EXAMPLE, [response("5"), response("6")])
  assert (scores.total.tolist(), scores.right.tolist()) == ([2, 1], [True, False])


def test_a_group_reward_sees_the_peers():
  @GroupReward
  def agreement(example, responses):
    return np.array([sum(r.text == peer.text for peer in responses) for r in responses])

  assert score_group(agreement, EXAMPLE, list(map(response, "aab"))).total.tolist() == [2, 2, 1]


@pytest.mark.parametrize(
  "reward",
  [
    lambda example, response: None,
    lambda example, response: "1",
    lambda example, response: float("nan"),
    lambda example, response: {"correct": [1]},
    lambda example, response: 1 / 0,
    GroupReward(lambda example, responses: [1, 2]),
  ],
)
def test_a_faulty_reward_is_never_a_zero(reward):
  with pytest.raises(UserError, match=r"sums.jsonl, line 7 \('What is 2 \+ 3\?'\)"):
    score_group(reward, EXAMPLE, [response("5")])
