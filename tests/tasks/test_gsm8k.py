import json

import pytest

from rl4reason import Dataset, JoinedAnswers, Response, UserError, load_examples
from rl4reason.collecting.traces import safe_length
from tests import shared

ROWS = [
  {"question": "8 boxes of 1,000?", "answer": "8*1000=<<8*1000=8000>>8,000\n#### 8,000"},
  {"question": "Half of 9, twice?", "answer": "<<9/2=4.5>>4.5\n<<4.5*2=9>>9\n#### 9"},
  {"question": "Odd one out?", "answer": "No sums.\n#### 7"},
]


@pytest.fixture
def rewritten(tmp_path):
  def load(name, rows=ROWS):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return load_examples(Dataset(tmp_path / "rows.jsonl", rewrite=name))

  return load


def test_base_seven(rewritten):
  first, last = rewritten("base7")
  assert (first.question, first.answer, last.answer) == ("11 boxes of 2626?", "32216", "10")
  assert first.solution == "11*2626=<<11*2626=32216>>32216\n#### 32216"
  with pytest.raises(UserError, match="leaves nothing"):
    rewritten("base7", ROWS[1:2])


@pytest.mark.parametrize(
  ("text", "reward"),
  [("#### 8000\nThen\n#### 9", 1), ("#### 9\n#### 8000", 0.1), ("#### 8000 and 9", 0), (None, 1)],
)
def test_joined_problems(rewritten, text, reward):
  (pair,) = rewritten("joined")
  assert pair.answer == "8000 and 9" and all(row["question"] in pair.question for row in ROWS[:2])
  assert sum(JoinedAnswers()(pair, Response(text or pair.solution)).values()) == reward
  assert pair.solution[: safe_length(pair.solution, pair)].endswith("<<4.5*2=")


def test_programs_reuse_their_results(rewritten):
  _, halves, bare = rewritten("programs")
  assert (
    halves.solution == "def solution():\n    step1 = 9/2\n    step2 = step1*2\n    return step2"
  )
  assert bare.solution is None


@shared.needed
def test_on_the_real_file_programs_are_right_and_hints_keep_the_answer_back():
  path = shared.DATA / "math/gsm8k/test.jsonl"
  programs = [x for x in load_examples(Dataset(path, rewrite="programs")) if x.solution]
  assert len(programs) > 1150
  for example in programs:
    exec(example.solution, names := {})  # Our own text: numbers and signs.
    assert names["solution"]() == pytest.approx(float(example.answer))
  hints = [(x, x.solution[: safe_length(x.solution, x)]) for x in load_examples(path)]
  assert [x for x, hint in hints if "####" in hint or f"={x.answer}>>" in hint] == []
  assert sum(len(hint) for _, hint in hints) > 0.75 * sum(len(x.solution) for x, _ in hints)
