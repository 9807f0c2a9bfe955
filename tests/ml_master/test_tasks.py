"""How tasks are read, and how scripts are combined. The scripts here are our own."""

import contextlib
import gzip
import warnings
from pathlib import Path

import numpy as np
import pytest

from rl4reason import UserError
from rl4reason.ml_master import final_submission, tables
from rl4reason.ml_master.grammar import Proposer
from rl4reason.ml_master.inputs import write_task
from rl4reason.ml_master.metrics import metric_named, metric_stated_in
from rl4reason.ml_master.task import FolderTask
from rl4reason.sandbox.programs import sandbox_prefix
from rl4reason.sandbox.scripts import ScriptLimits


@pytest.mark.parametrize(
  ("text", "name"),
  [
    ("Predict the price at auction. Submissions are scored by RMSE.", "rmse"),
    (
      "## Evaluation\n\nEntries are evaluated on the [area under the ROC curve](http://a.b).",
      "auc",
    ),
    ("Submissions are evaluated using the multi-class logarithmic loss.", "log_loss"),
    ("The evaluation metric is Root Mean Squared Logarithmic Error.", "rmsle"),
    ("Help to improve the accuracy of diagnoses. Entries are scored by weighted kappa.", None),
    ("Submissions are evaluated on the log of the mean absolute error.", None),
    ("Submissions are evaluated on a weighted AUROC.", None),
    ("Submissions are evaluated on log loss, weighted by class.", None),
    ("Entries are evaluated on RMSE between the logarithm of each price and its own.", None),
    ("Accuracy matters at an auction.", None),
  ],
)
def test_a_metric_is_read_only_from_a_plain_statement(text, name):
  assert getattr(metric_stated_in(text), "name", None) == name


def test_a_graders_name_must_match_whole():
  known = ["auc-roc", "column-wise ROC AUC", "multi-class-log-loss", "mean-column-wise-rmsle"]
  assert [metric_named(x).name for x in known] == ["auc", "auc", "log_loss", "rmsle"]
  assert not any(map(metric_named, ["log-mean-absolute-error", "weighted-auroc", "top-3-accuracy"]))


def write(folder, files):
  for name, text in files.items():
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
  return folder


def opened(folder, *args, **options):
  (scratch := folder.parent / f"scratch-{folder.name}").mkdir(exist_ok=True)
  return FolderTask(folder, scratch, *args, **options)


def run_here(code, fold, folder):
  (folder / "submission").mkdir(exist_ok=True)
  with contextlib.chdir(folder), warnings.catch_warnings(action="ignore"):
    Path("input").unlink(missing_ok=True)
    Path("input").symlink_to(fold.inputs["train.csv"].parent)
    exec(code, {})
    return Path("submission/submission.csv").read_bytes()


def lines(header, row, numbers):
  return "\n".join([header, *(row(n) for n in numbers)]) + "\n"


def test_mle_bench_with_its_registry_and_the_target_in_the_first_column(tmp_path):
  def rows(form, numbers):
    return lambda header: lines(header, lambda n: form.format(n % 2, f"text {n}"), numbers)

  task = write(
    tmp_path / "data/insults/prepared",
    {
      "public/train.csv": rows("{},,{}", range(40))("Insult,Date,Comment"),
      "public/test.csv": rows(",{1}", range(40, 44))("Date,Comment"),
      "public/example.csv": rows("0,,{1}", range(40, 44))("Insult,Date,Comment"),
      "public/description.md": "Improve the accuracy of moderators.",
      "private/test.csv": rows("{},,{}", range(40, 44))("Insult,Date,Comment"),
    },
  ).parent
  config = (
    "grader:\n  name: auc-roc\n  grade_fn: mlebench.competitions.insults.grade:grade\ndataset:\n"
  )
  config += "  answers: insults/prepared/private/test.csv\n"
  config += "  sample_submission: insults/prepared/public/example.csv\n"
  grade = "def grade(submission, answers):\n  return submission.Insult.sum() + len(answers)"
  files = {"config.yaml": config, "grade.py": grade, "leaderboard.csv": "score\n9\n6\n1\n"}
  write(tmp_path / "repo/mlebench/competitions/insults", files)

  found = opened(task, registry=tmp_path / "repo")
  assert (found.metric.name, found.refit.sample.targets) == ("auc", ("Insult",))
  report = found.report((task / "prepared/private/test.csv").read_bytes())
  assert (report["test_score"], report["thresholds"]["gold"]) == (6, 9)
  code = found.grammar.script(Proposer(found.grammar).plain("linear"))
  assert 0 <= found.folds[0].judge(run_here(code, found.folds[0], tmp_path), "").score <= 1
  with pytest.raises(UserError, match="--registry"):
    opened(task)


PRICES = {
  "test.csv": lines("id,size", lambda n: f"{n},{n}.5", range(60, 64)),
  "sample_submission.csv": lines("id,price", lambda n: f"{n},0", range(60, 64)),
  "description.md": "Submissions are scored by RMSE.",
}
CLEAN = lines("id,size,price", lambda n: f"{n},{n}.5,{n}.304", range(60))


@pytest.mark.parametrize(
  ("name", "content"),
  [
    ("Train.CSV", CLEAN.replace(",", ";").replace(".", ",")),
    ("train.tsv", CLEAN.replace(",", "\t").encode("utf-16")),
    ("training_data.csv.gz", gzip.compress(CLEAN.encode())),
    ("train.csv", CLEAN.replace("price\n", "price\n,m2,EUR\n") + "99,1.5,n/a\n"),
    ("train.csv", "Prices, as exported\n\n" + CLEAN),
  ],
  ids=range(5),
)
def test_a_training_table_as_people_save_it(tmp_path, name, content):
  found = opened(write(tmp_path / "task", PRICES | {name: content}))
  assert found.refit.inputs["train.csv"].read_text() == CLEAN


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"train.csv": lines("id,size,price", lambda n: f"{n},1,", range(60))}, "No row .* price"),
    ({"train.csv": CLEAN, "description.md": "Accuracy matters."}, "Give --metric"),
  ],
)
def test_a_task_without_labels_or_a_metric_is_refused(tmp_path, changes, message):
  with pytest.raises(UserError, match=message):
    opened(write(tmp_path / "task", PRICES | changes))


def test_stray_text_among_prices_leaves_them_amounts(tmp_path):
  rows = lines("size,price\nm2,EUR", lambda n: f'{n},"${n + 1},200"', range(60)) + "3,ask\n"
  assert write_task(write(tmp_path, {"a.csv": rows}) / "a.csv", "price", tmp_path / "t") == "rmse"
  assert tables.read(tmp_path / "t/train.csv")["price"][0].endswith("200")


@pytest.mark.parametrize("metric", ["log_loss", "accuracy"])
def test_an_ensembles_script_gives_the_score_that_chose_it(tmp_path, metric):
  rng = np.random.default_rng(0)
  rows = lines("a,b,y", lambda n: f"{n % 3 + rng.normal():.2f},{n // 50},{n % 3}", range(150))
  write_task(write(tmp_path, {"a.csv": rows}) / "a.csv", "y", tmp_path / "task", metric)
  task = opened(tmp_path / "task", metric, validation_rows=1)
  (fold,), proposer = task.folds, Proposer(task.grammar)
  scripts = [task.grammar.script(proposer.plain(x)) for x in ("linear", "neighbours", "kernel")]
  found = [fold.judge(run_here(code, fold, tmp_path), "").predictions for code in scripts]
  members = list(zip((1, 2, 1), scripts, strict=True))
  code = final_submission.script(members, fold.sample.targets, are_labels=metric == "accuracy")
  together = fold.judge(run_here(code, fold, tmp_path), "").predictions
  expected = final_submission.combine([found[0], found[1], found[1], found[2]])
  assert (np.allclose if metric == "log_loss" else np.array_equal)(together, expected)


def test_errors_that_cancel_are_averaged_and_a_copy_adds_nothing(tmp_path):
  task = opened(write(tmp_path / "task", PRICES | {"train.csv": CLEAN}))
  truth = np.concatenate([x.truths["price"] for x in task.folds]).astype(float)[:, None]
  weights, score = final_submission.best_ensemble(task, {1: truth + 1, 2: truth - 1, 3: truth + 50})
  assert set(weights) == {1, 2} and score == pytest.approx(0, abs=1e-9)
  assert final_submission.best_ensemble(task, {1: truth + 1, 2: truth + 1}) is None


@pytest.mark.skipif(not sandbox_prefix([]), reason="bubblewrap cannot run here")
def test_deleted_files_count_and_shared_pages_count_once():
  hidden = "import tempfile, time\nfiles = [tempfile.TemporaryFile() for _ in range(9)]\n"
  hidden += "for file in files: file.write(bytes(2**20)); file.flush()\ntime.sleep(30)"
  assert "bytes of files" in ScriptLimits(disk_bytes=2**22).run(hidden, {}, "a/b").fault
  forks = "import os, time\nx = b'x' * 2**26\nos.fork(); os.fork(); os.fork(); time.sleep(0.4)"
  assert ScriptLimits(memory_bytes=2**28).run(forks, {}, "a/b").fault is None
