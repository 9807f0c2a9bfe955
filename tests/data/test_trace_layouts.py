"""The files that the guided methods' papers train on, and their rewards."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rl4reason
from rl4reason import CorrectAnswer, Example, PartialCredit, Response, load_examples
from rl4reason.training.config import stage_configs
from rl4reason.training.datasets import Problems
from tests import tiny


def test_luffys_parquet(tmp_path):
  def row(question, trace):
    return {
      "data_source": "olympiads",
      "prompt": [{"role": "system", "content": "Think."}, {"role": "user", "content": question}],
      "target": [{"role": "assistant", "content": trace}],
      "reward_model": {"ground_truth": "4", "style": "rule"},
      "extra_info": {"index": -1, "split": "default"},
    }

  trace = "<think>\nTwice two.\n</think>\n\\boxed{4}"
  pq.write_table(
    pa.Table.from_pylist([row("2+2?", trace), row("8/2?", "")]), tmp_path / "a.parquet"
  )
  config = tiny.config(data__train=tmp_path / "a.parquet")
  problems = Problems.read(config, stage_configs(config))
  found = [(x.question, x.answer, x.solution) for x in problems.train[""]]
  assert found == [("2+2?", "4", trace), ("8/2?", "4", None)]
  assert problems.system_message() == "Think."


@pytest.mark.parametrize(
  ("text", "right"),
  [("</think>\\boxed{4}", 1), ("\\boxed{4}", 0), ("\\boxed{4}</think>No.</think>\\boxed{4}", 0)],
)
def test_luffys_reward_reads_what_follows_the_thinking(text, right):
  reward, example = rl4reason.load_config("luffy_math_7b").reward, Example("?", "4")
  assert reward.can_grade(example) and reward(example, Response(text)) == right


def test_r3s_files(tmp_path):
  rows = [
    {"item_id": "gsm8k_1", "question": "6*3?", "answer_cot": "18\n#### 18", "answer_value": "18"},
    {"instruction": "Does it follow?", "input": "", "output": "Hm. ### it is not possible to tell"},
    {"instruction": "Pick.", "input": "A) cat\nB) dog", "output": "It barks.\n#### B"},
  ]
  (tmp_path / "a.json").write_text(json.dumps(rows))
  sums, entails, picks = load_examples(tmp_path / "a.json")
  assert (sums.answer, sums.solution) == ("18", "18\n#### 18")
  assert (entails.question, entails.answer) == ("Does it follow?", "it is not possible to tell")
  assert (picks.question, picks.answer) == ("Pick.\n\nA) cat\nB) dog", "B")
  for example, wrong in [(entails, "### no"), (picks, "### A")]:
    grades = [CorrectAnswer("###")(example, Response(x)) for x in (example.solution, wrong)]
    assert grades == [1, 0]


@pytest.mark.parametrize(
  ("ending", "reward"), [("#### 18.005", 1), ("#### 17", 0.2), ("#### 18 eggs", 0), ("18", 0)]
)
def test_r3s_partial_reward(ending, reward):
  assert sum(PartialCredit()(Example("?", "18"), Response(f"So\n{ending}")).values()) == reward
