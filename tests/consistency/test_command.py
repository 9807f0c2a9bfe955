import json

import pytest

import rl4reason
from rl4reason.models.model import write_folder
from rl4reason.workdirs.jsonl import read_rows
from tests import tiny

RIGHT, FALSE = "2 + 3 = 5\n5 * 2 = 10\n\\boxed{10}", "2 + 3 = 5\n5 * 2 = 11 <b>\n\\boxed{11}"


def test_stored_rows_need_no_answers_and_the_page_marks_the_false_step(run, tmp_path):
  rows = [{"question": "<script>", "responses": [FALSE, RIGHT]}, {"question": "?", "responses": []}]
  (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
  status, out, _ = run("consistency", f"--responses={path}", f"--page={tmp_path}/steps.html")
  first, second = map(json.loads, out.splitlines())
  assert (status, first["answer"], second["answer"], second["confidence"]) == (0, "10", None, 0)
  assert first["suspect_steps"][0]["reasons"] == ["false_arithmetic", "unsupported"]
  page = (tmp_path / "steps.html").read_text()
  assert '<li class="refuted">5 * 2 = 11 &lt;b&gt;' in page and "<script>" not in page


def test_eval_scores_an_answer_rule_beside_the_majority(run, tmp_path):
  row = {"question": "?", "answer": "10", "responses": [FALSE, RIGHT]}
  (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
  results = json.loads(run("eval", f"--responses={path}", "--answer-rule=checked")[1])
  assert (results["majority@2"], results["checked@2"]) == (0.5, 1)


class Scripted:
  """A model whose solutions to "hard" never agree, and which mends a solution that it is given."""

  def __init__(self, start):
    self.start = start

  def generate(self, examples, n, seed):
    for example in examples:
      texts = [f"\\boxed{{{seed + i}}}" if "hard" in example.question else FALSE for i in range(n)]
      mended = self.start + RIGHT.removeprefix(self.start)
      yield list(map(rl4reason.Response, [mended] if self.start else texts))


def test_sampling_stops_when_settled_and_repairs_start_at_the_false_step(
  run, tmp_path, monkeypatch
):
  starts = []
  monkeypatch.setattr(
    "rl4reason.evaluation.run.generators_of", lambda _: lambda x: starts.append(x) or Scripted(x)
  )
  (path := tmp_path / "questions.csv").write_text("question\neasy\nhard\n")
  flags = [
    f"--model-path={tmp_path}",
    f"--eval-dataset={path}",
    "--k=7",
    "--repairs=1",
    f"--workdir={tmp_path}/w",
  ]
  status, out, err = run("consistency", *flags)
  assert status == 0, err
  easy, hard = (row["responses"] for row in read_rows(tmp_path / "w/responses.jsonl"))
  assert (easy, len(hard), starts) == ([FALSE] * 3 + [RIGHT], 7, ["", "2 + 3 = 5\n"])
  assert run("consistency", *flags)[1] == out == run("consistency", f"--responses={tmp_path}/w")[1]
  assert len(starts) == 2


@pytest.mark.slow
def test_it_runs_on_our_sampler_and_trains_without_labels(run, model, tmp_path):
  write_folder(model, tmp_path / "model")
  flags = [
    f"--model-path={tmp_path}/model",
    "--eval-dataset=echo:test",
    "--limit=3",
    "--max-tokens=2",
  ]
  flags += ["--answer-format=last-number", "--k=5", f"--workdir={tmp_path}/w"]
  assert [
    3 <= len(json.loads(x)["confidences"]) <= 5 for x in run("consistency", *flags)[1].splitlines()
  ] == [True] * 3
  config = tiny.config(reward=rl4reason.Consistency("last-number"), steps=80)
  config.data.train, config.data.eval = [rl4reason.Example(str(n), "") for n in range(8)], None
  rl4reason.train(config, tmp_path / "run")
  rewards = [row["reward"] for row in tiny.metrics(tmp_path / "run")]
  assert rewards[-1] > 2 * rewards[0]


def test_a_format_that_finds_no_answer_at_all_is_refused(run, tmp_path):
  (path := tmp_path / "a.json").write_text('{"question": "q", "responses": ["2 + 3 = 5\\n#### 5"]}')
  status, out, err = run("consistency", f"--responses={path}")
  assert (status, out) == (1, "") and "--answer-format" in err
