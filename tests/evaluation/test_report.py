import base64
import csv
import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from markdown_it import MarkdownIt

import rl4reason
from rl4reason import UserError
from rl4reason.evaluation.reporting import report
from rl4reason.evaluation.reporting.curves import curve, mean_curve, panels_for, rows_of
from rl4reason.evaluation.reporting.runs import Run
from rl4reason.experiments.sweep import planned_runs
from rl4reason.runtime.files import write_json
from rl4reason.workdirs.jsonl import write_rows
from rl4reason.workdirs.kinds import EvalWorkdir, TrainWorkdir
from tests import tiny

HOSTILE = "</td><script>alert('$x^$')</script>{{ 7 * 7 }}"


def stored_run(path, seed, accuracy, finished=True, **config):
  """A run that has stored only the mean of each evaluation."""
  path.mkdir(parents=True)
  workdir = TrainWorkdir(path)
  workdir.write_config({"seed": seed, **config})
  rows = [{"step": n, "seconds": 1, "reward": n / 4, "generated_tokens": 100} for n in (1, 2)]
  write_rows(workdir.metrics, rows)
  sample = {"question": HOSTILE, "answer": "1", "response": HOSTILE + "\ud800", "reward": 0.0}
  after = {"step": 2, "accuracy": accuracy, "samples": [sample]}
  write_rows(workdir.evaluations, [{"step": 0, "accuracy": 0.0}, after])
  write_rows(workdir.samples, [sample | {"step": 1}])
  if finished:
    write_json(workdir.results, {"steps": 2})


def stored_evaluation(path, model, right, seed=0, k=2):
  """`right` says for each benchmark how many of each problem's `k` responses are right."""
  path.mkdir(parents=True)
  rows = [
    {"benchmark": name, "question": f"{name} {number}?", "answer": "1"}
    | {"responses": ["\\boxed{1}"] * count + ["\\boxed{2}"] * (k - count)}
    for name, counts in right.items()
    for number, count in enumerate(counts)
  ]
  config = {"kind": "eval", "model": str(model), "seed": seed, "problems": len(rows)}
  EvalWorkdir(path).write_config(config)
  write_rows(EvalWorkdir(path).responses, rows)


def cells(table):
  return {(row["method"], row["benchmark"], row["metric"]): row for row in table}


def test_seeds_are_pooled_and_everything_stays_text(tmp_path, run):
  stored_run(tmp_path / "sweep/a/seed-0", 0, 0.2)
  stored_run(tmp_path / "sweep/a/seed-1", 1, 0.6)
  stored_run(tmp_path / "sweep/a/seed-2", 2, 0.0, finished=False)
  stored_run(tmp_path / "sweep/<b>$x^$", 0, 0.9, guide=HOSTILE)
  status, _, _ = run("report", tmp_path / "sweep", f"--output={tmp_path}/out/r.html")
  page = (tmp_path / "out/r.html").read_text()
  assert status == 0 and "<td>a</td><td>3, 1 unfinished</td>" in page
  assert "<td>a</td><td>2</td><td>40.0 \u00b1 28.3\ntoo few seeds</td>" in page
  assert (
    page.count("<script") == 1 and "<b>" not in page and html.unescape(page).count(HOSTILE) == 5
  )
  groups = tiny.browsable_groups(tmp_path / "out/r.html")
  assert [(x["question"], x["rollouts"][0]["response"]) for x in groups] == [
    (HOSTILE, HOSTILE + "\ud800")
  ] * 2
  (picture,) = re.findall(r'(?:src|href)="([^"#]*)"', page)
  assert base64.b64decode(picture.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")


def test_evaluations_make_a_table_of_methods_by_benchmarks(tmp_path):
  for seed in range(3):
    for name, right in (("math", [2, 2, 1, 0, seed]), ("aime", [0, 1])):
      folder = tmp_path / f"ours-{name}-{seed}"
      stored_evaluation(folder, f"runs/ours/seed-{seed}", {name: right})
  stored_evaluation(tmp_path / "base", "org/base", {"math": [2, 0, 0, 0, 0], "aime": [0, 0]})
  table = cells(rl4reason.report(tmp_path, baseline=tmp_path / "base"))

  ours = table["ours", "math", "pass@1"]
  assert ours["values"] == [0.5, 0.6, 0.7] and ours["std"] == pytest.approx(0.1)
  assert (ours["low"], ours["high"]) == pytest.approx((0.3516, 0.8484), abs=1e-4)
  assert ours["difference"] == pytest.approx(0.4) and ours["baseline"] == "base"
  assert ours["difference_low"] < 0 and ours["p_value"] > 0.05  # Five problems prove little.
  assert ours["test_covers"] == "one side's seeds and problems"
  assert table["ours", "aime", "pass@2"]["mean"] == 0.5
  assert table["ours", "average", "pass@1"]["mean"] == pytest.approx((0.6 + 0.25) / 2)
  assert table["base", "math", "pass@1"]["difference"] is None
  with pytest.raises(UserError, match="Choose one of: base, ours"):
    rl4reason.report(tmp_path, baseline="grpo")


def test_evaluating_a_model_again_adds_no_seed(tmp_path):
  for seed in range(2):
    for repeat in range(3):
      stored_evaluation(tmp_path / f"{seed}-{repeat}", f"a/seed-{seed}", {"x": [repeat]}, repeat)
  assert cells(rl4reason.report(tmp_path))["a", "x", "pass@1"]["values"] == [0.5, 0.5]


def test_the_table_is_written_as_csv_json_markdown_and_latex_and_drawn(tmp_path, run):
  names = ["=1+1", "lr_5% & [more] #{x}~^$\\<"]
  for name in names:
    for seed in range(2):
      right = {"@sum_a&b%": [len(name) % 3, seed, 2, 0]}
      stored_evaluation(tmp_path / f"runs/{name}/seed-{seed}", f"{name}/seed-{seed}", right)
  outputs = [
    f"--output={tmp_path}/t.{suffix}" for suffix in ("csv", "json", "tex", "pdf", "svg", "md")
  ]
  assert run("report", tmp_path / "runs", *outputs)[0] == 0

  table = json.loads((tmp_path / "t.json").read_text())
  assert table == rl4reason.report([tmp_path / "runs"]) and table[0]["method"] == "=1+1"
  rows = list(csv.DictReader((tmp_path / "t.csv").open()))
  assert [rows[0][x] for x in ("method", "benchmark")] == ["'=1+1", "'@sum_a&b%"]
  assert float(rows[-1]["difference"]) == table[-1]["difference"] < 0  # A number keeps its sign.
  assert (tmp_path / "t.pdf").read_bytes().startswith(b"%PDF")
  assert "<image" not in (tmp_path / "t.svg").read_text()
  assert r"lr\_5\% \& " in (tmp_path / "t.tex").read_text()
  shown = MarkdownIt("js-default").render((tmp_path / "t.md").read_text())
  assert shown.count("<table>") == 2 and f"<td>{html.escape(names[1])}</td>" in shown
  if shutil.which("pdflatex"):
    paper = r"\documentclass{article}\begin{document}\input{t.tex}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True)


def gamed(example, response):
  """A bonus for brevity that is worth more than the right answer, so that silence earns most."""
  is_right = response.text.strip()[:1] == example.answer
  return {"correct": float(is_right), "brief": 3.0 * (not response.text.strip())}


def test_the_report_names_the_term_that_was_gamed(tmp_path, run):
  def honest(example, response):
    return gamed(example, response)["correct"]

  config = tiny.config(steps=8, evaluation__problems=64)
  config.reward, config.evaluation.reward = gamed, honest
  results = rl4reason.train(config, tmp_path / "run")
  assert results["reward_after"] == results["accuracy_after"]  # `honest` graded the held-out set.
  _, _, err = run("report", tmp_path / "run", f"--output={tmp_path}/r.html")
  page = html.unescape((tmp_path / "r.html").read_text())
  assert "may be gaming its reward" in err and "The term that rose most is 'brief'" in page
  assert re.search("Held out, lost: [1-9]", page)
  assert tiny.browsable_groups(tmp_path / "r.html")[-1]["step"] == 8


def test_curves_are_compared_where_every_seed_has_been():
  rows = [{"tokens": x, "y": y} for x, y in [(0, 9), (0, 0), (10, None), (20, 4)]]
  found = mean_curve([curve(rows, "tokens", "y"), np.array([[0, 10], [2, 6]])])
  assert found.tolist() == [[0, 10], [1, 4]]


def test_the_unaided_curve_runs_through_stages_with_and_without_a_guide():
  sft, plain = {"step": 1, "revealed": 1.0}, {"step": 2, "reward": 0.25}
  guided = {"step": 3, "revealed": 0.5, "reward": 0.75, "reward_unaided": 0.5}
  rows = rows_of(Run(None, {}, [sft, plain, guided], [], {}), "unaided")
  assert curve(rows, "step", "reward_unaided").tolist() == [[2, 3], [0.25, 0.5]]


def test_panels_that_say_nothing_are_left_out():
  steps = [
    {"step": n, "tokens": 9 * n, "reward": n / 4, "reward/correct": n / 4, "truncated": 0, "kl": n}
    for n in (1, 2)
  ]
  held_out = [
    {"step": n, "tokens": 9 * n, "accuracy": 0, "reward": 0, "pass@1": n / 8, "pass@4": 0.5}
    for n in (0, 2)
  ]
  assert [x.title for x in panels_for({"a": [Run(None, {}, steps, held_out, {})]})] == [
    *["Held-out accuracy (greedy)"] * 2,
    *("Held-out pass@1 (sampled)", "Held-out pass@4 (sampled)", "Held-out pass@k"),
    *["Training reward"] * 2,
    "KL from the reference",
  ]


def test_watching_waits_for_a_run_and_writes_again_only_when_it_changes(tmp_path, monkeypatch):
  def sleep(_):
    looks.append(page.exists() and page.stat().st_mtime_ns)
    if len(looks) == 1:
      stored_run(tmp_path / "runs/a", 0, 0.25, finished=False)
    if len(looks) == 3:
      write_rows(tmp_path / "runs/a/evaluations.jsonl", [{"step": 2, "accuracy": 0.75}])

  page, looks = tmp_path / "r.html", []
  monkeypatch.setattr(report.time, "sleep", sleep)
  tables = report.watch([tmp_path / "runs"], [page])
  assert [next(tables)[0]["mean"] for _ in range(2)] == [0.25, 0.75]
  assert not looks[0] and looks[1] == looks[2] and 'id="live"' in page.read_text()


def test_a_report_refuses_what_is_no_run(tmp_path, run):
  assert "no training run" in run("report", tmp_path, f"--output={tmp_path}/r.html")[2]
  stored_run(tmp_path / "a", 0, 0.5)
  assert "must be a file that ends in" in run("report", tmp_path, f"--output={tmp_path}/r.txt")[2]
  assert "is a file of the run" in run("report", tmp_path, f"--output={tmp_path}/a/config.json")[2]
  (tmp_path / "a/metrics.jsonl").write_text("not JSON\n")
  assert "is damaged" in run("report", tmp_path, f"--output={tmp_path}/r.html")[2]


def test_a_sweep_crosses_configs_values_and_seeds():
  runs = planned_runs(
    ["grpo_tiny", "r3_tiny"], [0, 1], {"guide": ["none", "bread"]}, {"steps": "3"}
  )
  assert len(runs) == 8 and list(runs)[:2] == [
    f"grpo_tiny,guide={x}/seed-0" for x in ("none", "bread")
  ]
  last = runs["r3_tiny,guide=bread/seed-1"]
  assert (last.seed, last.steps, last.guide.episodes, last.objective.advantage) == (1, 3, 10, "gae")


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    ((["r3_tiny"], [0], {"guide": ["none", "luffy"]}, {}), "guide=luffy: LUFFY cannot"),
    ((["r3_tiny"], [0, 0], {}, {}), "would share the folder"),
    ((["r3_tiny"], [0], {}, {"seed": "1"}), "seed is set twice"),
    ((["r3_tiny"], range(10**4), {}, {}), "at most 1000"),
  ],
)
def test_a_sweep_is_checked_before_any_run(arguments, message):
  with pytest.raises(UserError, match=message):
    planned_runs(*arguments)


def test_a_sweep_goes_on_past_a_failed_run_and_writes_its_report(tmp_path, run):
  args = ["--config=sft_tiny", "--vary=data.train=missing.csv,echo:train", "--config.steps=2"]
  args += ["--config.mesh.fsdp=1", "--config.data.eval=none", f"--workdir={tmp_path}"]
  status, out, err = run("sweep", *args)
  failed, done = map(json.loads, out.splitlines())
  assert status == 1 and "1 of 2 runs failed" in err
  assert "missing.csv" in failed["error"] and done["steps"] == 2
  assert "sft_tiny,data.train=echo_train" in (tmp_path / "report.html").read_text()
