"""Training without a config file, rewards by name, and tables in the terminal."""

import json
import sys

import pytest

import rl4reason
from rl4reason.cli import doctor, eval, report
from rl4reason.cli.flags.terminal import print_table
from rl4reason.devices.compiling import Compiled
from rl4reason.experiments.suited import suited_config
from rl4reason.models.model import write_folder
from rl4reason.runtime import progress, settings
from rl4reason.workdirs.jsonl import read_rows, write_rows
from tests import tiny
from tests.training.test_sizing import with_memory

FLAGS = ["--config.model.path=model", "--config.data.train=train.jsonl", "--config.mesh.fsdp=1"]


@pytest.fixture
def home(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(sys, "path", [*sys.path])
  write_folder(rl4reason.init_model(tiny.config().model, tiny.mesh()), tmp_path / "model")
  for name, digits in (("train", range(6)), ("test", range(6, 10))):
    rows = [{"question": f"{n}", "answer": f"{n}"} for n in digits]
    write_rows(tmp_path / f"{name}.jsonl", rows)
  return tmp_path


def test_a_model_and_a_file_train_and_the_results_are_tables(home, run, monkeypatch):
  flags = [*FLAGS, "--config.reward=last-number", "--config.prompt.template=raw"]
  flags += ["--config.sampling.max_new_tokens=4", "--config.logging.pictures=false"]
  status, _, err = run("train", *flags, "--config.steps=1")
  assert status == 0 and "data.eval is not set" in err and "prompts_per_step=4" in err
  assert "Resuming from step 1" in run("train", *flags, "--config.steps=2")[2]

  for command in (doctor, eval, report):
    monkeypatch.setattr(command, "is_terminal", lambda: True)
  asked = ["--eval-dataset=test.jsonl", "--k=2"]
  assert "pass@2" in run("eval", "--model-path=runs/model", *asked, "--workdir=runs/after")[1]
  out = run("eval", "--model-path=model", *asked, "--against=runs/after", "--workdir=runs/base")[1]
  assert "Against" in out and "Difference" in out and "{" not in out
  assert "Paired differences from" in run("report", "runs")[1]


def test_a_table_shows_text_and_obeys_none_of_it(capsys):
  print_table([{"a": "[red]x[/] \x1b[2J"}, {"b": 1}])
  assert "[red]x[/] \ufffd[2J" in capsys.readouterr().out


@pytest.mark.parametrize("screen", [40, 80, 200])
def test_a_wide_table_fits_the_screen_and_breaks_no_word(capsys, monkeypatch, screen):
  monkeypatch.setenv("COLUMNS", str(screen))
  row = {"Method": "objective=grpo"} | {f"Difference{i}": f"-6.8 to +{i}1.0" for i in range(9)}
  print_table([row])
  out = capsys.readouterr().out
  assert set(" ".join([*row, *row.values()]).split()) <= set(out.split())
  assert max(map(len, out.splitlines())) <= screen
  assert out.count("objective=grpo") == {40: 9, 80: 3, 200: 1}[screen]


@pytest.mark.parametrize(
  ("flag", "message"),
  [
    ("reward=boxd", "Did you mean 'boxed'"),
    ("reward=json:load_s", "has no function 'load_s'. Did you mean 'loads'"),
    ("reward=absent:f", "No module named 'absent'"),
    ("data.train=trian.jsonl", "Set with --config.data.train=PATH"),
    ("model.path=none", "Give --config.model.path"),
  ],
)
def test_a_mistake_names_its_fix_before_any_compile(home, run, monkeypatch, flag, message):
  monkeypatch.delattr(Compiled, "__call__")
  others = [x for x in FLAGS if not x.startswith(f"--config.{flag.partition('=')[0]}")]
  status, _, err = run("train", *others, f"--config.{flag}")
  assert status == 1 and message in err and not (home / "runs").exists()


def test_a_large_model_gets_lora_or_the_flags_that_fit(home, run, monkeypatch):
  file = home / "model/config.json"
  sizes = {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32}
  file.write_text(json.dumps(json.loads(file.read_text()) | sizes | {"head_dim": 512}))
  given = {"model.path": "model", "data.train": "train.jsonl", "mesh.fsdp": "1"}
  with_memory(monkeypatch, 48 * 2**30)
  config = suited_config(given, "runs")
  assert (config.model.lora_rank, config.optimizer.learning_rate) == (16, 1e-5)
  with_memory(monkeypatch, 16 * 2**30)
  monkeypatch.delattr(Compiled, "__call__")
  status, _, err = run("train", *FLAGS, "--config.mesh.data=8")
  assert status == 1 and "It should fit with --config.model.quantise=nf4" in err


def test_rewards_are_named_summed_and_imported(home):
  (home / "my_rewards.py").write_text("def brief(example, response):\n  return 0.5\n")
  settings.override(config := rl4reason.Config(), {"reward": "#### + my_rewards.py:brief"})
  assert config.reward[0] == rl4reason.CorrectAnswer("####") and config.reward[1](None, None) == 0.5
  settings.override(config, {"reward.tolerance": "0.1", "reward": "last-number"})
  assert config.reward == rl4reason.CorrectAnswer("last-number", 0.1)


def test_a_log_gets_a_line_every_few_seconds(monkeypatch, capsys):
  with progress.progress_bar(0, 12, "step") as advance:
    for second in range(12):
      monkeypatch.setattr(progress.time, "monotonic", lambda second=second: second)
      advance({"reward": 1})
  lines = capsys.readouterr().err.splitlines()
  assert [line.split()[1] for line in lines] == ["1/12", "6/12", "11/12", "12/12"]


def test_pass_at_k_is_measured_during_training_and_changes_no_step(tmp_path):
  config = tiny.config(steps=3, evaluation__k=4, evaluation__every=0)
  rl4reason.train(config, tmp_path / "plain")
  config.evaluation.k_every, config.logging.pictures = 2, True
  results = rl4reason.train(config, tmp_path / "run")
  rows = read_rows(tmp_path / "run/evaluations.jsonl")
  assert [row["step"] for row in rows] == [0, 2, 3] and rows[1]["pass@4"] > rows[1]["pass@1"]
  assert rows[-1]["pass@4"] == results["pass_at_k"]["pass@4"]
  assert tiny.metrics(tmp_path / "run") == tiny.metrics(tmp_path / "plain")
