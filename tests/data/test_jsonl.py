import json
from pathlib import Path

import pytest

from rl4reason import CorrectAnswer, Response, UserError
from rl4reason.data import jsonl, order

GSM8K = Path(__file__).parents[3] / "shared/data/math/gsm8k"
ROWS = [
  {"question": "Zoë has 2.\u2028And 3?", "answer": "2 + 3 = 5\n#### 5", "level": 1},
  {"question": "1 + 1?", "answer": "2", "solution": "It is 2."},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, data):
  path = tmp_path / "rows.jsonl"
  path.write_bytes(data if isinstance(data, bytes) else data.encode())
  return [(e.question, e.answer, e.solution, e.extra) for e in jsonl.read_jsonl(path)]


@pytest.mark.parametrize(
  "data",
  [
    CLEAN,
    CLEAN.encode("utf-8-sig"),
    CLEAN.encode("utf-16"),
    CLEAN.replace("\n", "\r\n"),
    "\n" + CLEAN.replace("\n", "\n  \n").rstrip(),
    CLEAN.replace('"question"', '" Question"').replace('"answer": "2"', '"ANSWER": 2'),
  ],
)
def test_files_as_people_save_them_read_the_same(tmp_path, data):
  assert read(tmp_path, data) == [
    ("Zoë has 2.\u2028And 3?", "5", "2 + 3 = 5\n#### 5", {"level": 1}),
    ("1 + 1?", "2", "It is 2.", {}),
  ]


@pytest.mark.parametrize(
  ("data", "message"),
  [
    ("", "no examples"),
    (CLEAN + '{"question": "cut', "line 3 is not JSON"),
    (CLEAN + "[1]", "line 3 is not a JSON object"),
    ('{"question": "q", "target": 1}', "line 1 has no 'answer'.*question, target"),
    ('{"question": ["q"], "answer": 1}', "'question' must be text or a number"),
    ("[" * 100_000, "nested too deeply"),
    (b"PAR1\x15\x81\x8d\x00", "not UTF-8"),
  ],
  ids=range(7),
)
def test_a_broken_file_is_explained(tmp_path, data, message):
  with pytest.raises(UserError, match=message):
    read(tmp_path, data)


def test_an_endless_line_is_refused(tmp_path):
  with pytest.raises(UserError, match="line 1 is over 16,777,216 characters"):
    read(tmp_path, "x" * (jsonl.MAX_LINE_CHARACTERS + 1))


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout")
@pytest.mark.parametrize(("split", "count"), [("train", 7473), ("test", 1319)])
def test_every_gsm8k_solution_earns_its_own_reward(split, count):
  examples = jsonl.read_jsonl(GSM8K / f"{split}.jsonl")
  for reward in (CorrectAnswer(), CorrectAnswer("####")):
    assert sum(reward(e, Response(e.solution, None, None)) for e in examples) == count


def test_each_epoch_is_a_new_shuffle_of_every_example():
  drawn = [i for position in range(0, 30, 3) for i in order.draw(10, 0, position, 3)]
  epochs = [tuple(drawn[i : i + 10]) for i in (0, 10, 20)]
  assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and len(set(epochs)) == 3
  assert drawn == order.draw(10, 0, 0, 30) != order.draw(10, 1, 0, 30)
