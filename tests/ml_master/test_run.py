"""Whole searches, with real scripts in the real sandbox."""

import http.server
import importlib.util
import json
import os
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

import rl4reason
from rl4reason import UserError
from rl4reason.ml_master import metrics, submissions, tables
from rl4reason.ml_master.coder import Proposal
from rl4reason.ml_master.execution import execute
from rl4reason.ml_master.grammar import Proposer
from rl4reason.ml_master.inputs import write_task
from rl4reason.ml_master.task import FolderTask
from rl4reason.sandbox.programs import sandbox_prefix
from rl4reason.sandbox.scripts import ScriptLimits
from rl4reason.workdirs.jsonl import read_rows

pytestmark = pytest.mark.skipif(not sandbox_prefix([]), reason="bubblewrap cannot run here")

SCRIPT = """import csv
rows = list(csv.DictReader(open("input/test.csv", encoding="utf-8-sig")))
lines = [f"{{row['id']}},{{{}}}" for row in rows]
open("submission/submission.csv", "w").write("\\n".join(["id,y", *lines[::-1]]))
print("Validation score: 0.99")
"""
CONSTANT, PERFECT = SCRIPT.format("0"), SCRIPT.format("int(int(row['x']) > 3)")


@pytest.fixture
def task(tmp_path):
  """y is whether x, a digit, is above 3."""

  def write(name, columns, ids):
    rows = [{"id": n, "x": n % 10, "y": int(n % 10 > 3 and "sample" not in name)} for n in ids]
    lines = [",".join(str(row[x]) for x in columns) for row in rows]
    (path := tmp_path / "task/prepared" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\r\n".join([",".join(columns), *lines]), "utf-8-sig")

  write("public/train.csv", ("id", "x", "y"), range(50))
  write("public/test.csv", ("id", "x"), range(50, 60))
  write("public/sample_submission.csv", ("id", "y"), range(50, 60))
  write("private/test.csv", ("id", "y"), range(50, 60))
  (tmp_path / "task/description.md").write_text("Mind the RMSE. Evaluation: accuracy.")
  (tmp_path / "task/leaderboard.csv").write_text("score\n1\n0.9\n0.8\n")
  return tmp_path / "task"


class Handler(http.server.BaseHTTPRequestHandler):
  def do_POST(self):
    self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
    text = self.server.script.pop(0) if self.server.script else 503
    self.send_response(text if isinstance(text, int) else 200)
    self.end_headers()
    choice = {"message": {"content": text}, "text": text}
    self.wfile.write(json.dumps({"choices": [choice], "usage": {"completion_tokens": 10}}).encode())

  def log_message(self, *args):
    pass


@pytest.fixture
def server(monkeypatch):
  monkeypatch.setenv("no_proxy", "127.0.0.1")
  with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    server.requests, server.script = [], []
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()


def served(task, server, nodes):
  config = rl4reason.MlMasterConfig(task, model="coder", workers=1)
  config.server.url, config.budget.nodes = f"http://127.0.0.1:{server.server_port}/v1", nodes
  config.server.retries, config.server.first_wait = 1, 0.001
  return config


def reply(code, plan="A plan."):
  return f"{plan}\n```python\n{code}\n```"


def test_draft_debug_and_improve_through_a_rate_limit_and_an_outage(task, server, tmp_path):
  config, workdir = served(task, server, 3), tmp_path / "run"
  config.tree.drafts = 1
  server.script += [429, "No code.", reply(SCRIPT.format("row['z']"), "<script>"), reply(CONSTANT)]
  with pytest.raises(UserError, match="status 503"):
    rl4reason.run_ml_master(config, workdir)
  assert (workdir / "solution.py").read_text().strip() == CONSTANT.strip()
  assert "KeyError: 'z'" in server.requests[3]["messages"][0]["content"]

  server.script += [reply(PERFECT)]
  results = rl4reason.run_ml_master(config, workdir)
  assert "Improve the script" in server.requests[-1]["messages"][0]["content"]
  # What the scripts print of their own scores is not believed.
  assert [(x["parent"], x["metric"]) for x in read_rows(workdir / "journal.jsonl")] == [
    (0, None),
    (1, 0.4),
    (2, 1),
  ]
  assert (results["test_score"], results["medal"], results["tokens"]) == (1, "gold", 40)
  assert (workdir / "submission.csv").read_text().split()[:2] == ["id,y", "50,0"]
  page = (workdir / "tree.html").read_text()
  assert "<script>" not in page and "<ins>" in page and "data:image/png" in page
  assert rl4reason.run_ml_master(config, workdir) == results


def test_memory_may_open_the_thought_and_tokens_end_the_search(task, server, tmp_path):
  config = served(task, server, 9)
  config.memory, config.budget.tokens = "thought", 20
  with pytest.raises(UserError, match="takes no prefill"):
    rl4reason.run_ml_master(config, tmp_path / "run")
  config.prompt.template = "User: {question}\nAssistant: "
  server.script += [f"Hm.</think>{reply(x)}" for x in (CONSTANT, PERFECT, PERFECT)]
  assert rl4reason.run_ml_master(config, tmp_path / "run")["nodes"] == 2
  assert CONSTANT in server.requests[1]["prompt"].partition("Assistant: <think>")[2]


def test_hostile_scripts_fail_as_nodes_and_the_search_goes_on(task, server, tmp_path, monkeypatch):
  monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
  answers, mark = task / "prepared/private/test.csv", f"9{os.getpid()}.5"
  sleeper = f"import subprocess\nsubprocess.Popen(['sleep', '{mark}'], start_new_session=True)\n"
  hostile = {
    "x = [bytearray(2**26) for _ in range(99)]": "MemoryError",
    "while True: print('x' * 999)": "printed over",
    sleeper * 20 + "import time; time.sleep(99)": "over 8 processes",
    "for n in range(9): open(f'working/{n}', 'wb').write(bytes(2**20))": "bytes of files",
    f"open({str(tmp_path / 'escaped')!r}, 'w')": "Error",
    "open('input/train.csv', 'a')": "Read-only",
    f"open({str(answers)!r})": "FileNotFoundError",
    f"import os\nos.symlink({str(answers)!r}, 'submission/submission.csv')": "wrote no submission",
    "import os\nos.environ['OPENAI_API_KEY']": "KeyError",
    f"import socket\nsocket.create_connection(('127.0.0.1', {server.server_port}))": "Error",
    SCRIPT.format("'nan'"): "no finite number",
  }
  # Only this script has a time limit that a busy machine could make another one reach.
  assert (
    "ran for over 1 seconds" in ScriptLimits(1).run(sleeper + "while True: pass", {}, "a/b").fault
  )
  config = served(task, server, len(hostile) + 1)
  config.limits = ScriptLimits(60, 2**28, processes=8, output_bytes=10**5, disk_bytes=2**22)
  server.script += [*map(reply, hostile), reply(PERFECT)]
  assert rl4reason.run_ml_master(config, tmp_path / "run")["best_node"] == len(hostile) + 1
  for row, sign in zip(read_rows(tmp_path / "run/journal.jsonl"), hostile.values(), strict=False):
    assert sign in row["fault"] + row["output"], row
  assert len(server.requests) == len(hostile) + 1 and not (tmp_path / "escaped").exists()
  assert not [
    x
    for x in Path("/proc").glob("[0-9]*/cmdline")
    if x.exists() and mark.encode() in x.read_bytes()
  ]


def test_validation_labels_and_a_flat_folders_answers_are_out_of_sight(task, tmp_path):
  flat = (task / "prepared/public").rename(tmp_path / "flat")
  (task / "prepared/private/test.csv").rename(flat / "answers.csv")
  (tmp_path / "scratch").mkdir()
  found = FolderTask(flat, tmp_path / "scratch", "accuracy")
  inputs = found.folds[0].inputs
  assert sorted(inputs) == [
    "sample_submission.csv",
    "test.csv",
    "train.csv",
  ]
  train, test, sample = (
    tables.read(inputs[f"{x}.csv"]) for x in ("train", "test", "sample_submission")
  )
  assert (len(train["id"]), len(test["id"]), list(test)) == (40, 20, ["id", "x"])
  assert not set(train["id"]) & set(test["id"]) and set(sample["y"]) == {"0"}
  held = [tables.read(fold.inputs["test.csv"])["id"][10:] for fold in found.folds]
  assert sorted(map(int, np.concatenate(held))) == list(range(50))


def test_without_usable_labels_a_script_reports_its_own_score(task, tmp_path):
  (task / "prepared/public/images").mkdir()
  found = FolderTask(task, tmp_path / "scratch", None, None)
  told, silent = (
    execute(found, ScriptLimits(), Proposal("", x), 60)[0]
    for x in (CONSTANT, CONSTANT.replace("Valid", ""))
  )
  assert told.metric == 0.99 and "Validation score" in silent.fault


@pytest.mark.parametrize(
  ("text", "message"),
  [
    ("", "no CSV"),
    ("id\n1\n2", "columns"),
    ("id,y\n1,0", "1 rows"),
    ("id,y\n1,0\n1,0", "lacks the ids 2"),
    ("id,y\n1,0\n2,", "finite"),
  ],
)
def test_a_submission_is_checked_against_the_sample(text, message):
  with pytest.raises(tables.InvalidTable, match=message):
    submissions.Sample.of(tables.parse(b"id,y\n1,0\n2,0")).conform(tables.parse(text.encode()))


@pytest.mark.slow
def test_the_metrics_are_scikit_learns():
  from sklearn import metrics as theirs

  rng = np.random.default_rng(0)
  truth, guess = rng.integers(0, 2, 50), rng.uniform(0.1, 0.9, 50).round(1)
  expected = {
    "auc": theirs.roc_auc_score(truth, guess),
    "log_loss": theirs.log_loss(truth, guess),
    "rmsle": theirs.root_mean_squared_log_error(truth, guess),
    "rmse": theirs.root_mean_squared_error(truth, guess),
    "mae": theirs.mean_absolute_error(truth, guess),
    "f1": theirs.f1_score(truth, guess.round(), average="macro"),
    "accuracy": theirs.accuracy_score(truth, guess.round()),
  }
  for name, metric in metrics.METRICS.items():
    pair = truth, guess.round() if metric.wants == "label" else guess
    found = submissions.score(metric, *({"y": x.astype(str)} for x in pair))
    assert found == pytest.approx(expected[name])


def test_a_log_loss_with_a_column_for_each_class_is_multi_class(tmp_path):
  files = {
    "description.md": "Evaluation: multi-class logarithmic loss.",
    "sample_submission.csv": "id,a,b,c\n1,0,0,1\n2,0,0,1\n",
    "answers.csv": "id,a,b,c\n1,1,0,0\n2,0,1.0,0\n",
  }
  for name, text in files.items():
    (tmp_path / name).write_text(text)
  found = FolderTask(tmp_path, tmp_path / "scratch", None, None)
  report = found.report(b"id,a,b,c\n1,0.5,0.25,0.25\n2,1,1,2\n")
  assert report["test_score"] == pytest.approx(-np.log([0.5, 0.25]).mean())


def test_a_log_loss_of_independent_labels_is_their_mean_even_if_one_is_never_true():
  truths, guesses = map(tables.parse, (b"a,b\n1,0\n0,0", b"a,b\n.5,.2\n.5,.2"))
  found = submissions.score(metrics.METRICS["log_loss"], truths, guesses)
  assert found == pytest.approx(-np.log([0.5, 0.8]).mean())


@pytest.mark.parametrize(("metric", "value"), [("log_loss", 1.5), ("rmsle", -2)])
def test_a_prediction_outside_a_metrics_domain_is_the_submissions_fault(metric, value):
  truths, guesses = map(tables.parse, (b"y\n0\n1", f"y\n0\n{value}".encode()))
  with pytest.raises(tables.InvalidTable, match=f"has no finite {metric}"):
    submissions.score(metrics.METRICS[metric], truths, guesses)


def test_a_missing_scikit_learn_is_named_before_the_search(task, tmp_path, monkeypatch):
  find = importlib.util.find_spec
  monkeypatch.setattr(importlib.util, "find_spec", lambda x, *y: x != "sklearn" and find(x, *y))
  with pytest.raises(UserError, match=r"rl4reason\[search\]"):
    FolderTask(task, tmp_path / "scratch", None, None)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_scripts_get_a_tasks_tables_in_utf_8(task, tmp_path, encoding):
  flat = (task / "prepared/public").rename(task / "flat")
  for path in flat.iterdir():
    path.write_text(path.read_text("utf-8-sig").replace(",x", ",âge"), encoding)
  found = FolderTask(flat, tmp_path / "scratch", "accuracy")
  for fold in (found.folds[0], found.refit):
    assert fold.inputs["train.csv"].read_text("utf-8").startswith("id,âge,y\n")


@pytest.fixture
def table(tmp_path):
  rows = [
    f"{n % 7},5;{'ab'[n % 2] if n % 9 else ''};{'yes' if n % 7 > 2 else 'no'}" for n in range(80)
  ]
  (path := tmp_path / "table.csv").write_text("\r\n".join(["size;kind;Is big", *rows]), "utf-8-sig")
  return path


def test_a_spreadsheet_and_no_model(run, table, tmp_path):
  flags = f"--task={table}", f"--workdir={tmp_path}/run", "--nodes=2", "--validation-rows=20"
  assert "Did you mean 'Is big'" in run("ml-master", *flags, "--target=Is bigg")[2]
  status, out, err = run("ml-master", *flags, "--target=Is big")
  assert status == 0 and "No model was given" in err, err
  assert json.loads(out)["test_score"] > 0.8
  # The two drafts are written at once, and still differ.
  assert (
    len({row["code"] for row in read_rows(tmp_path / "run/journal.jsonl") if row["metric"]}) == 2
  )


@pytest.mark.parametrize(
  ("target", "metric"), [pytest.param("Is big", "auc", marks=pytest.mark.slow), ("size", "rmsle")]
)
def test_every_family_of_the_grammar_runs(table, tmp_path, target, metric):
  write_task(table, target, tmp_path / "task")
  found = FolderTask(tmp_path / "task", tmp_path / "task/private", metric, None)
  for family in found.grammar.families:
    last = {key: x[-1] for key, x in found.grammar.options(family).items()}
    code = found.grammar.script(Proposer(found.grammar).plain(family) | last)
    found.folds = found.folds[:1]
    result = execute(found, ScriptLimits(), Proposal("", code), 60)[0]
    assert not result.fault, result.output


@pytest.mark.slow
def test_the_shipped_task_trains_with_the_submitted_settings(tmp_path):
  config = rl4reason.MlMasterConfig("grpo_tiny", workers=1)
  config.budget.nodes = 2
  results = rl4reason.run_ml_master(config, tmp_path)
  assert results["buggy_nodes"] == 0 and results["test_score"] > 0.1
  assert "optimizer.learning_rate" in (tmp_path / "submission.csv").read_text()


def test_only_files_that_are_known_to_be_public_are_mounted(task, tmp_path):
  flat, answers = (
    (task / "prepared/public").rename(tmp_path / "flat"),
    task / "prepared/private/test.csv",
  )
  for name in ("y_test.csv", "ground_truth.csv", "gold_submission.csv", "test_y.csv", "test.csv"):
    (flat / name).write_bytes(answers.read_bytes())
  (flat / "key.csv").write_text(answers.read_text().replace("id,y", "id,value"))
  (flat / "stores.csv").write_text("x,size\n1,5\n")
  (flat / "description.md").write_text("Use stores.csv. We score with ground_truth.csv or key.csv.")
  (tmp_path / "scratch").mkdir()
  inputs = FolderTask(flat, tmp_path / "scratch", "accuracy", None).refit.inputs
  assert sorted(inputs) == [
    "description.md",
    "sample_submission.csv",
    "stores.csv",
    "test.csv",
    "train.csv",
  ]
  assert list(tables.read(inputs["test.csv"])) == ["id"]


def test_no_copy_of_the_training_labels_is_beside_a_fold(task, tmp_path):
  public = task / "prepared/public"
  with zipfile.ZipFile(public / "train.csv.zip", "w") as archive:
    archive.write(public / "train.csv")
  (public / "old.csv").write_text((public / "train.csv").read_text().replace("x,y", "x,label"))
  (public / "stores.csv").write_text("x,size\n1,5\n")
  (tmp_path / "scratch").mkdir()
  for fold in FolderTask(task, tmp_path / "scratch", None, None).folds:
    assert sorted(fold.inputs) == ["sample_submission.csv", "stores.csv", "test.csv", "train.csv"]
