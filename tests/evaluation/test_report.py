import base64
import html
import json
import re

import numpy as np
import pytest

from rl4reason import UserError
from rl4reason.evaluation.comparison_plot import curve, panels_of, spread
from rl4reason.evaluation.experiments import Run
from rl4reason.evaluation.workdirs import TrainWorkdir
from rl4reason.experiments.sweep import planned_runs
from rl4reason.runtime.metrics import write_rows

HOSTILE = "</td><script>alert('$x^$')</script>{{ 7 * 7 }}"


def stored_run(path, seed, accuracy, **config):
  path.mkdir(parents=True)
  workdir = TrainWorkdir(path)
  workdir.write_config({"seed": seed, **config})
  rows = [{"step": n, "seconds": 1, "reward": n / 4, "generated_tokens": 100} for n in (1, 2)]
  write_rows(workdir.metrics, rows)
  sample = {"question": HOSTILE, "answer": "1", "response": HOSTILE + "\ud800", "reward": 0.0}
  after = {"step": 2, "accuracy": accuracy, "samples": [sample]}
  write_rows(workdir.evaluations, [{"step": 0, "accuracy": 0.0}, after])
  write_rows(workdir.samples, [sample | {"step": 1}])


def test_seeds_are_pooled_and_everything_stays_text(tmp_path, run):
  stored_run(tmp_path / "sweep/a/seed-0", 0, 0.2)
  stored_run(tmp_path / "sweep/a/seed-1", 1, 0.6)
  stored_run(tmp_path / "sweep/<b>$x^$", 0, 0.9, guide=HOSTILE)
  status, _, _ = run("report", tmp_path / "sweep", f"--output={tmp_path}/out/r.html")
  page = (tmp_path / "out/r.html").read_text()
  assert status == 0 and "<td>a</td><td>2, 2 unfinished</td>" in page
  assert "<td>40.0%\n(20.0% to 60.0%)</td><td>2</td><td>200</td>" in page
  assert "<script" not in page and "<b>" not in page and html.unescape(page).count(HOSTILE) == 9
  (picture,) = re.findall(r'(?:src|href)="([^"]*)"', page)
  assert base64.b64decode(picture.removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")


def test_curves_are_compared_where_every_seed_has_been():
  rows = [{"tokens": x, "y": y} for x, y in [(0, 9), (0, 0), (10, None), (20, 4)]]
  found = spread([curve(rows, "tokens", "y"), np.array([[0, 10], [2, 6]])])
  assert found.tolist() == [[0, 10], [1, 4], [0, 2], [2, 6]]


def test_the_unaided_curve_runs_through_stages_with_and_without_a_guide():
  sft, plain = {"step": 1, "revealed": 1.0}, {"step": 2, "reward": 0.25}
  guided = {"step": 3, "revealed": 0.5, "reward": 0.75, "reward_unaided": 0.5}
  panels = panels_of(Run(None, {}, [sft, plain, guided], [], [], finished=True))
  rows, figure = panels["Training reward, unaided"]
  assert curve(rows, "step", figure).tolist() == [[2, 3], [0.25, 0.5]]


def test_a_report_refuses_what_is_no_run(tmp_path, run):
  assert "no training run" in run("report", tmp_path, f"--output={tmp_path}/r.html")[2]
  stored_run(tmp_path / "a", 0, 0.5)
  assert "one HTML file" in run("report", tmp_path, f"--output={tmp_path}/a/config.json")[2]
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
